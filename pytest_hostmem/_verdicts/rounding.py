"""A baseline as it is committed: so coarse that another run of the same code gives the same file."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from .._leaks.thresholds import FEWEST_EPOCHS
from .._model.accuracy import PEAK_ACCURACY
from .._model.baseline import SavedCase, SavedSuite
from .._model.place import Place, Site
from .._model.sizes import KiB, MiB
from . import thresholds
from .costs import Cost, kind_of, loaded
from .matching import CaseIndex, may_be_equal
from .peaks import by_code, caller_key, site_key
from .saved import identity, is_same, largest
from .sweeps import subject_of

_FIGURE_BITS = 5  # significant ones: off by 4% at most, which still reads as unchanged
_STEP_BITS = 4  # off by 8% at most, well inside the tolerance
_LEAST_STEP = 64 * KiB
# Tensors come in round sizes and halves of them, so the edge between two values is put where few sizes lie.
_ROUNDS_UP_FROM = 0.4
_VOLATILE = ("kernel",)  # hosted runners change it every week


def step_of(size: int, least: int = MiB, bits: int = _FIGURE_BITS) -> int:
    return max(least, 1 << max(size.bit_length() - bits, 0))


def _rounded(size: int, least: int = MiB, bits: int = _FIGURE_BITS) -> int:
    step = step_of(size, least, bits)
    return step * math.floor(size / step + 1 - _ROUNDS_UP_FROM)


def rounded(suite: SavedSuite, earlier: SavedSuite | None = None) -> SavedSuite:
    """The suite with rounded figures. Whatever has not really changed since `earlier` stays as it is there."""
    keepers = Counter((_group(case), memory) for case in suite.cases for memory in case.growth)
    sizes = Counter(_group(case) for case in suite.cases if case.figures)
    old = {identity(case): case for case in earlier.cases} if earlier else {}
    index = CaseIndex(old.values())
    cases = []
    for case in suite.cases:
        most = max(FEWEST_EPOCHS, thresholds.SAVED_SHARE * sizes[_group(case)])
        growth = {
            memory: step
            for memory, step in case.growth.items()
            if step >= thresholds.SAVED_STEP or keepers[_group(case), memory] >= most
        }
        coarse, before = _rounded_case(replace(case, growth=growth)), _earlier_line(case, index)
        before = before and old.pop(identity(before), None)
        if before and before.figures and "children_peak" in coarse.figures:  # which earlier releases left out
            before = replace(
                before, figures={"children_peak": coarse.figures["children_peak"]} | before.figures
            )
        if before and _still_holds(before, case, coarse):
            cases.append(replace(before, params=case.params))
        else:
            cases.append(coarse)
    ran = {(case.nodeid, case.rank) for case in suite.cases}
    left_out = [c for c in old.values() if (c.nodeid, c.rank) not in ran and not _is_covered(c.nodeid, suite)]
    is_partial = bool(left_out) or any(
        new.figures and not now.figures for new, now in zip(cases, suite.cases, strict=True)
    )
    cases += left_out
    churn = {subject: _rounded(total) for subject, total in suite.churn.items()}
    for subject, total in earlier.churn.items() if earlier else ():
        if (
            is_same(total, suite.churn[subject])
            if subject in churn
            else left_out and not _is_covered(subject, suite)
        ):
            churn[subject] = total
    machine = {key: value for key, value in suite.machine.items() if key not in _VOLATILE}
    libraries = (earlier.libraries if earlier and is_partial else {}) | suite.libraries
    updated = replace(
        suite, cases=tuple(cases), churn=churn, machine=machine, libraries=libraries, rounded=True
    )
    return replace(updated, costs=_costs(updated, earlier, is_partial=is_partial))


def _is_covered(nodeid: str, suite: SavedSuite) -> bool:
    """Whether the runs would have had this test, if it still existed."""
    return suite.finished and any(selection.covers(nodeid) for selection in suite.selections)


def _costs(
    suite: SavedSuite, earlier: SavedSuite | None, *, is_partial: bool
) -> tuple[SavedCase, ...] | None:
    """The costs to save. A part of the suite pays only some of them, so it can raise a cost but never lower one."""
    if suite.costs is None or (earlier and earlier.costs is None and is_partial):
        return earlier.costs if earlier else None
    old = {cost.nodeid: cost for cost in (earlier.costs if earlier else None) or ()}
    now = {cost.nodeid: cost for cost in suite.costs}
    total = loaded(()).nodeid
    # Who pays for a package changes with the order, and the total does not.
    loads_the_same = total in old and total in now and _cost_holds(old[total], now[total])
    has_same_tests = earlier is not None and _by_identity(earlier) == _by_identity(suite)
    costs: list[SavedCase] = []
    for name in sorted(old.keys() | now.keys()):
        before, cost = old.get(name), now.get(name)
        kind = kind_of(before or now[name])
        if kind == Cost.RUN and (is_partial or not cost):
            cost = before if has_same_tests else None
        elif (kind == Cost.IMPORT and loads_the_same) or (before and not cost and is_partial):
            cost = before
        elif cost:
            cost = replace(largest([before, cost]), noise={}) if before and is_partial else cost
            cost = before if before and _cost_holds(before, cost) else _rounded_cost(cost)
        costs += filter(None, [cost])
    return tuple(costs)


def _by_identity(suite: SavedSuite) -> dict[Hashable, SavedCase]:
    return {identity(case): case for case in suite.cases}


def _cost_holds(before: SavedCase, now: SavedCase) -> bool:
    return all(
        is_same(before.figures.get(name, 0), now.figures.get(name, 0))
        for name in (*before.figures, *now.figures)
    )


def _rounded_cost(cost: SavedCase) -> SavedCase | None:
    """The cost rounded, or `None` if it is so small that the slack covers it."""
    if max(cost.figures.values(), default=0) < PEAK_ACCURACY:
        return None
    coarse = _rounded_case(cost)
    return replace(
        coarse, figures={name: size for name, size in coarse.figures.items() if size}, holders=cost.holders
    )


def _earlier_line(case: SavedCase, index: CaseIndex) -> SavedCase | None:
    """The earlier case with the same id and values. Either may hide text that the other shows."""
    for each in index.find(case.nodeid, case.sweep, case.params):
        if (each.nodeid, each.rank) == (case.nodeid, case.rank) and may_be_equal(each.params, case.params):
            return each
    return None


def _group(case: SavedCase) -> str:
    return subject_of(case.nodeid, case.sweep)


def _rounded_case(case: SavedCase) -> SavedCase:
    figures = {name: _rounded(size) for name, size in case.figures.items()}
    if "live_peak" in figures:
        figures.pop("peak", None)  # it depends on the order of the tests
    peak = case.figures.get("live_peak", case.figures.get("peak", 0))
    return replace(
        case,
        figures=figures | {name: max(figures[name], MiB) for name in figures.keys() & {"peak", "live_peak"}},
        noise={name: _rounded(size) for name, size in case.noise.items() if name in figures},
        growth={memory: _rounded(step, _LEAST_STEP, _STEP_BITS) for memory, step in case.growth.items()},
        holders=case.holders if case.growth else (),
        sites=_rounded_sites(case.sites, peak),
        child_sites=_rounded_sites(case.child_sites, case.figures.get("children_peak", 0)),
    )


def _rounded_sites(sites: Sequence[Site], peak: int) -> tuple[Site, ...]:
    least = max(thresholds.SAVED_SITE, thresholds.SAVED_SITE_SHARE * peak)
    return tuple(
        Site("compute", _rounded(size), file, code=code, callers=_callers(sites, (file, code)))
        for (file, code), size in sorted(by_code([site for site in sites if site.file]).items())
        if size >= least
    )


def _callers(sites: Sequence[Site], line: tuple[str | None, str]) -> tuple[Place, ...]:
    callers = {caller_key(each) for site in sites if site_key(site) == line for each in site.callers}
    return tuple(Place(file, 0, code) for file, code in sorted(callers))


def _still_holds(before: SavedCase, exact: SavedCase, coarse: SavedCase) -> bool:
    if not exact.figures:  # it was skipped or failed this time, which says nothing about its memory
        return True
    return (
        before.figures.keys() == coarse.figures.keys()
        and before.lower_bounds == exact.lower_bounds
        and all(_is_within_noise(before, name, exact.figures[name]) for name in before.figures)
        and all(size <= before.noise.get(name, 0) + step_of(size) for name, size in coarse.noise.items())
        and _keeps_the_same(before.growth, coarse.growth)
        and (not before.holders or set(coarse.holders) <= set(before.holders))
    )


def _is_within_noise(before: SavedCase, figure: str, size: int) -> bool:
    most = before.figures[figure]
    return is_same(most, size) or 0 <= most - size <= before.noise.get(figure, 0) + step_of(most)


def _keeps_the_same(before: Mapping[str, int], now: Mapping[str, int]) -> bool:
    return all(
        abs(now.get(memory, 0) - before.get(memory, 0))
        <= max(_LEAST_STEP, thresholds.SAME_BYTES * before.get(memory, 0))
        for memory in before.keys() | now.keys()
    )
