"""Is each budget of one test held, broken or not measured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from .._leaks.thresholds import FINEST_BUDGET
from .._model.accuracy import TRACKER_ACCURACY
from .._model.budgets import BUDGETS, Budget
from .._model.records import TestRecord
from .thresholds import SAMPLING_ERROR, SAMPLING_ERROR_RANGE, SLACK, TOLERANCE
from .verdict import Check, Gap, described


def allowance(budgets: Mapping[str, float], figure: float | None = None) -> int | None:
    """The figure, by default the expected one, with the tolerance and the slack."""
    figure = budgets.get("expected") if figure is None else figure
    if figure is None:
        return None
    return round(figure * (1 + budgets.get("tolerance", TOLERANCE)) + budgets.get("slack", SLACK))


def checks(test: TestRecord, unmeasured: Mapping[str, str]) -> list[Check]:
    """`unmeasured` is the run's. The `growth` budget is left out: it belongs to the sweep."""
    if not test.budgets or test.outcome in ("skipped", "killed"):
        return []
    found = []
    for key, budget in BUDGETS.items():
        if key in test.budgets and budget.read:
            limit = (test.allowed or allowance(test.budgets) or 0) if key == "expected" else test.budgets[key]
            try:
                check = Check(test.nodeid, key, limit, budget.read(test))
                found.append(_judged(check, budget, test, unmeasured))
            except Exception as error:
                found.append(Check(test.nodeid, key, limit, gap=Gap.FAULT, reason=described(error)))
    return found


def unchecked(test: TestRecord, unmeasured: Mapping[str, str]) -> list[Check]:
    return [check for check in checks(test, unmeasured) if check.gap]


def lower_bound(test: TestRecord, figure: str) -> str | None:
    return test.lower_bounds.get(figure) or (test.lower_bound if figure == "peak" else None)


def _judged(check: Check, budget: Budget, test: TestRecord, unmeasured: Mapping[str, str]) -> Check:
    is_category = budget.figure == "categories"
    limit = check.limit + (_attribution_error(test) if is_category else 0)
    if check.key == "retained":
        limit = max(limit, FINEST_BUDGET)
    if check.figure is None:
        if budget.at_least and (known := budget.at_least(test) or 0) > limit:
            return replace(check, figure=known, broken=True)
        reasons = {**unmeasured, **test.unmeasured}
        reason = next((reasons[name] for name in (check.key, "peak", *budget.needs) if name in reasons), None)
        return replace(check, gap=Gap.MISSING, reason=reason)
    if check.figure > limit:
        return replace(check, broken=True)
    if reason := lower_bound(test, budget.figure):
        return replace(check, gap=Gap.LOWER_BOUND, reason=reason)
    if is_category and check.figure + _unattributed(test) > limit:
        return replace(check, gap=Gap.UNATTRIBUTED)
    warmup = (budget.warmup(test) or 0) if budget.warmup else 0
    return with_warmup(check, warmup, [test]) if check.figure + warmup > limit else check


def with_warmup(check: Check, warmup: int, tests: list[TestRecord]) -> Check:
    """For a budget that held thanks to warm-up. Up to the slack, that is what every test is granted."""
    if warmup <= max(test.budgets.get("slack", SLACK) for test in tests):
        return check
    return replace(check, set_aside=warmup, warmup_parts=_largest_first(test.warmup_parts for test in tests))


def _largest_first(tables: Iterable[Mapping[str, int]]) -> tuple[str, ...]:
    return tuple(name for name, _ in sum(map(Counter, tables), Counter[str]()).most_common())


def _attribution_error(test: TestRecord) -> float:
    if test.attribution in ("tracker", "memray"):
        return TRACKER_ACCURACY
    least, most = SAMPLING_ERROR_RANGE
    return min(max(least, SAMPLING_ERROR * (test.peak or 0)), most)


def _unattributed(test: TestRecord) -> int:
    if not test.sites and not test.category_peaks:
        return test.peak or 0
    return sum(site.bytes for site in test.sites if site.category == "unattributed")
