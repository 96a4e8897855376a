"""Checks whether each budget of one test is held, broken or not measured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from .._leaks.thresholds import FINEST_BUDGET
from .._leaks.warmup import FIRST_CALLS
from .._model.accuracy import PEAK_ACCURACY, TRACKER_ACCURACY
from .._model.budgets import BUDGETS, Budget
from .._model.device import NO_CARD, NO_DRIVER, NOT_LINUX
from .._model.records import Policy, TestRecord
from .._model.sizes import format_size
from .thresholds import SAMPLING_ERROR, SAMPLING_ERROR_RANGE, SLACK, TOLERANCE
from .verdict import Check, Gap, described

_EXACT = ("tracker", "memray")


def allowance(budgets: Mapping[str, float], figure: float | None = None) -> int | None:
    """The figure, by default the expected one, with the tolerance and the slack."""
    figure = budgets.get("expected") if figure is None else figure
    if figure is None:
        return None
    return round(figure * (1 + budgets.get("tolerance", TOLERANCE)) + budgets.get("slack", SLACK))


def checks(test: TestRecord, unmeasured: Mapping[str, str]) -> list[Check]:
    """Checks the test's budgets, except `growth`, which belongs to the sweep. `unmeasured` is the run's."""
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


def failing_gaps(results: Iterable[Check], policy: Policy) -> list[Check]:
    """The unmeasured budgets that fail under this policy. One with nothing to measure never does."""
    if not (policy.fails_unmeasured or policy.strict):
        return []
    return [check for check in results if check.gap not in (None, Gap.ONE_CASE, Gap.NO_DEVICE)]


def with_possible_reuse(test: TestRecord, left: int) -> TestRecord:
    """Marks doubtful peaks as lower bounds.

    Without the tracker, a test can replace the `left` bytes of earlier tests while RSS does not move.
    """
    if test.peak is None or test.attribution in _EXACT or left < PEAK_ACCURACY:
        return test
    reason = f"without the tracker it may have replaced {format_size(left)} that earlier tests left"
    limits = {**test.budgets, "expected": test.allowed}
    doubtful = {
        budget.figure: reason
        for key, budget in BUDGETS.items()
        if budget.figure in ("peak", "categories") and (limit := limits.get(key)) is not None
        if ((budget.read and budget.read(test)) or 0) <= limit < test.peak + left
    }
    return replace(test, lower_bounds=doubtful | test.lower_bounds) if doubtful else test


def lower_bound(test: TestRecord, figure: str) -> str | None:
    return test.lower_bounds.get(figure) or (test.lower_bound if figure == "peak" else None)


def _judged(check: Check, budget: Budget, test: TestRecord, unmeasured: Mapping[str, str]) -> Check:
    is_category = budget.figure == "categories"
    limit = check.limit + (_attribution_error(test) if is_category else 0)
    if check.key == "step_growth" and test.steps is None and check.key not in test.unmeasured:
        return replace(check, broken=True)
    if check.key in ("retained", "step_growth"):
        limit = max(limit, FINEST_BUDGET)
    if check.figure is None:
        if budget.at_least and (known := budget.at_least(test) or 0) > limit:
            return replace(check, figure=known, broken=True)
        reasons = {**unmeasured, **test.unmeasured}
        reason = next((reasons[name] for name in (check.key, "peak", *budget.needs) if name in reasons), None)
        has_no_device = budget.needs and reasons.get("gpu") in (NO_DRIVER, NO_CARD, NOT_LINUX)
        return replace(check, gap=Gap.NO_DEVICE if has_no_device else Gap.MISSING, reason=reason)
    if check.figure > limit:
        return replace(check, broken=True)
    if reason := lower_bound(test, budget.figure):
        return replace(check, gap=Gap.LOWER_BOUND, reason=reason)
    if is_category and test.attribution == "sampler" and (test.peak or 0) > limit:
        return replace(check, gap=Gap.GUESSED, reason=unmeasured.get("exact_sites"))
    if is_category and check.figure + _unattributed(test) > limit:
        return replace(check, gap=Gap.UNATTRIBUTED)
    warmup = (budget.warmup(test) or 0) if budget.warmup else 0
    guessed = 0 if test.attribution in _EXACT else min(test.warmup_parts.get(FIRST_CALLS, 0), warmup)
    if check.figure + guessed > limit and guessed > test.budgets.get("slack", SLACK):
        return replace(check, gap=Gap.MAYBE_WARMUP, reason=format_size(guessed))
    return with_warmup(check, warmup, [test]) if check.figure + warmup > limit else check


def with_warmup(check: Check, warmup: int, tests: list[TestRecord]) -> Check:
    """Notes that a budget held only because warm-up was left out, unless every test's slack covers that."""
    if warmup <= max(test.budgets.get("slack", SLACK) for test in tests):
        return check
    return replace(check, set_aside=warmup, warmup_parts=_largest_first(test.warmup_parts for test in tests))


def _largest_first(tables: Iterable[Mapping[str, int]]) -> tuple[str, ...]:
    return tuple(name for name, _ in sum(map(Counter, tables), Counter[str]()).most_common())


def _attribution_error(test: TestRecord) -> float:
    if test.attribution in _EXACT:
        return TRACKER_ACCURACY
    least, most = SAMPLING_ERROR_RANGE
    return min(max(least, SAMPLING_ERROR * (test.peak or 0)), most)


def _unattributed(test: TestRecord) -> int:
    """The peak's unattributed bytes.

    Less than a peak's accuracy is only pages of stacks and pools, and counts as 0.
    """
    size = sum(site.bytes for site in test.sites if site.category == "unattributed")
    size = size if test.sites or test.category_peaks else test.peak or 0
    return size if size > PEAK_ACCURACY else 0
