"""A test's broken budgets, and the warnings about those that were not checked or only just held."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from ..._model.budgets import BUDGETS, DRIVER, Unit
from ..._model.children import CUT_SHORT, NO_SOURCE, NOT_FOLLOWED
from ..._model.place import Site
from ..._model.records import NO_ROOM, TestRecord
from ..._model.sizes import format_size
from ..._verdicts.verdict import Check, Gap, OverBudget, Verdict
from ..text import plural
from . import devices
from .children import children_words, shares
from .sites import advice, site_table
from .words import Words, some_of

_UNCHECKED = "budget was not checked"
_THANKS_TO_WARMUP = "of warm-up was set aside"
_MOST_WARMUP_PARTS = 2
_WITH_THE_TRACKER = "Install pytest-hostmem where there is a C compiler and leave tracing on"
_CURES_BY_REASON = {
    NO_ROOM: "Do the heavy setup, such as a compile, in a wider fixture. A larger budget also needs less room",
    NOT_FOLLOWED: "Leave hostmem_follow_children on and pass them the environment, or use a `children` budget",
    NO_SOURCE: "Define them at the top of a module that the workers can import",
    CUT_SHORT: "Let it end by itself, as a pool's workers do after close() and join()",
    "the tracker": _WITH_THE_TRACKER,
}
_CURES: dict[Gap | None, str] = {
    Gap.GUESSED: _WITH_THE_TRACKER,
    Gap.MAYBE_WARMUP: _WITH_THE_TRACKER,
    Gap.NOT_FOLLOWED: (
        "Start such a process in a wider fixture and give it its first job there, or stop it with its test. If it is "
        "Python, leave hostmem_follow_children on and pass it the environment"
    ),
}


def over(check: Check) -> str:
    excess = format_size((check.figure or 0) - check.limit)
    return f"{excess} over the `{check.key}` budget of {format_size(check.limit)}"


def over_budget(verdict: Verdict, evidence: OverBudget) -> Words:
    key = evidence.check.key
    return _WORDINGS.get(BUDGETS[key].figure or key, _figure_alone)(evidence)


def _or_allow_for_it(words: Words, sites: Sequence[Site]) -> Words:
    """Inputs and the computation can be what the test needs, so the fault may be the budget's."""
    may_be_needed = words.remedy and sites and sites[0].category in ("input", "compute")
    return Words(words.lines, f"{words.remedy} Or allow for it in the budget.") if may_be_needed else words


def peak_words(test: TestRecord, headline: str, model: int | None = None) -> Words:
    peak = test.peak or 0
    totals: Counter[str] = Counter()
    for site in test.sites:
        totals[site.category] += site.bytes
    lines = [headline, *site_table(test.sites, peak)]
    if not totals:
        return Words(lines)
    ((worst, size),) = totals.most_common(1)
    needs = (
        f"needs {size / model:.1f}x the expected size"
        if model
        else f"holds {size / max(peak, 1):.0%} of the peak"
    )
    name = {"unattributed": "unattributed part", "compute": "computation"}.get(worst, worst)
    return Words(lines, f"The {name} {needs}. {advice(worst, test.sites, test.attribution)}")


def _peak(evidence: OverBudget) -> Words:
    test, check = evidence.test, evidence.check
    peak = f"host peak {format_size(test.peak or 0)}"
    if check.key != "expected":
        return _or_allow_for_it(peak_words(test, f"{peak}, {over(check)}"), test.sites)
    expected = round(test.budgets["expected"])
    ratio = f"{(test.peak or 0) / expected:.1f}x" if expected else "over"
    headline = f"{peak}, {ratio} the expected {format_size(expected)} (allowed: {format_size(check.limit)})"
    return _or_allow_for_it(peak_words(test, headline, expected), test.sites)


def _category(evidence: OverBudget) -> Words:
    test, category, held = evidence.test, evidence.check.key, evidence.check.figure or 0
    sites = [site for site in test.category_sites if site.category == category]
    headline = f"{category} held {format_size(held)} at once, {over(evidence.check)}"
    lines = [headline, *site_table(sites, held), *(f"  {row}" for row in shares(test))]
    return Words(lines, advice(category, sites, test.attribution))


def _children(evidence: OverBudget) -> Words:
    headline = f"child processes held {format_size(evidence.check.figure or 0)}, {over(evidence.check)}"
    return _or_allow_for_it(children_words(evidence.test, headline), evidence.test.child_sites or ())


def _figure_alone(evidence: OverBudget) -> Words:
    check = evidence.check
    if BUDGETS[check.key].unit is Unit.BYTES:
        return Words([f"{format_size(check.figure or 0)}, {over(check)}"])
    return Words([f"{check.figure}, over the `{check.key}` budget of {check.limit:g}"])


# By the budget's figure, or else its key.
_WORDINGS: dict[str, Callable[[OverBudget], Words]] = {
    "peak": _peak,
    "categories": _category,
    "children": _children,
    "pinned": devices.over_pinned,
    "gpu_peak": devices.over_gpu,
    "pinned_allocations": devices.over_pinned_allocations,
    "pageable_readback": devices.over_pageable_readback,
}


def not_measured(verdict: Verdict, check: Check) -> Words:
    cures = (cure for words, cure in _CURES_BY_REASON.items() if words in (check.reason or ""))
    cure = next(cures, _CURES.get(check.gap, "Mend that"))
    return Words(
        [f"the `{check.key}` budget cannot be measured: {_why(check)}"],
        f"{cure}, or waive the budget with `{check.key}=None`. For a warning in place of a failure, "
        "set hostmem_unmeasured = warn and leave --hostmem-strict off.",
    )


def _why(check: Check) -> str:
    match check.gap:
        case Gap.LOWER_BOUND:
            return f"its figure is only a lower bound, since {check.reason}"
        case Gap.UNATTRIBUTED:
            return "enough of the peak is unattributed to break it"
        case Gap.GUESSED:
            return f"the peak is enough to break it, and {check.reason or 'sites are approximate'}"
        case Gap.MAYBE_WARMUP:
            return f"{check.reason} stayed, and without the tracker it is unknown whether that is a library's warm-up"
        case Gap.NOT_FOLLOWED:
            return (
                f"child processes that are not followed stay, and {check.reason}, which is enough to break it"
            )
        case Gap.ONE_CASE:
            return "it takes two cases that ran"
        case Gap.FAULT:
            return f"an error in pytest-hostmem ({check.reason})"
    if check.reason is None and BUDGETS[check.key].needs == DRIVER:
        return "it came too late to trace the driver: put it in the test's marker, or use --hostmem-cuda"
    return check.reason or "it was not measured"


def budget_warnings(of_tests: Sequence[Check], of_sweeps: Sequence[Check]) -> Iterator[str]:
    for checks in _alike([check for check in of_tests if check.gap]):
        yield f"the `{checks[0].key}` {_UNCHECKED} in {plural(len(checks), 'test')}: {_why(checks[0])}"
    for checks in _alike([check for check in of_sweeps if check.gap]):
        subjects = some_of(list(dict.fromkeys(check.subject for check in checks)))
        yield f"the `{checks[0].key}` {_UNCHECKED} in {subjects}: {_why(checks[0])}"
    spared = [check for check in (*of_tests, *of_sweeps) if check.set_aside]
    for checks in _alike(sorted(spared, key=lambda check: -check.set_aside)):
        most = checks[0]
        parts = f" ({some_of(most.warmup_parts, _MOST_WARMUP_PARTS)})" if most.warmup_parts else ""
        yield (
            f"the `{most.key}` budget holds in {some_of([check.subject for check in checks])} "
            f"only because {format_size(most.set_aside)} {_THANKS_TO_WARMUP}{parts}"
        )


def is_budget_warning(warning: str) -> bool:
    """Whether it is a budget's warning. A saved run's give way to new ones when it is judged again, perhaps merged."""
    return _UNCHECKED in warning or _THANKS_TO_WARMUP in warning


def _alike(checks: Sequence[Check]) -> list[list[Check]]:
    """Groups the checks. Reasons for lower bounds and errors name sizes and values, so the first stands for all."""
    groups: dict[tuple[object, ...], list[Check]] = {}
    for check in checks:
        groups.setdefault((check.key, check.gap, check.gap is Gap.MISSING and check.reason), []).append(check)
    return list(groups.values())
