"""A baseline as it is committed: so coarse that another run of the same code gives the same file."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from .._leaks.thresholds import FEWEST_EPOCHS
from .._model.baseline import SavedCase, SavedSuite
from .._model.place import Site
from .._model.sizes import KiB, MiB
from . import thresholds
from .matching import CaseIndex, may_be_equal
from .peaks import by_code
from .saved import identity, is_same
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
    """Whatever has not really changed since `earlier` stays as it is there."""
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
        if before and old.pop(identity(before), None) and _still_holds(before, case, coarse):
            cases.append(replace(before, params=case.params))
        else:
            cases.append(coarse)
    if not suite.finished:  # the run may not have come to them
        cases += old.values()
    churn = {subject: _rounded(total) for subject, total in suite.churn.items()}
    for subject, total in earlier.churn.items() if earlier else ():
        if subject in churn and is_same(total, suite.churn[subject]):
            churn[subject] = total
    machine = {key: value for key, value in suite.machine.items() if key not in _VOLATILE}
    return replace(suite, cases=tuple(cases), churn=churn, machine=machine, rounded=True)


def _earlier_line(case: SavedCase, index: CaseIndex) -> SavedCase | None:
    """The one with the same id and values. Either may hide text that the other shows."""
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
    least = max(thresholds.SAVED_SITE, thresholds.SAVED_SITE_SHARE * peak)
    return replace(
        case,
        figures=figures | {name: max(figures[name], MiB) for name in figures.keys() & {"peak", "live_peak"}},
        noise={name: _rounded(size) for name, size in case.noise.items() if name in figures},
        growth={memory: _rounded(step, _LEAST_STEP, _STEP_BITS) for memory, step in case.growth.items()},
        holders=case.holders if case.growth else (),
        sites=tuple(
            Site("compute", _rounded(size), file, code=code)
            for (file, code), size in sorted(by_code([s for s in case.sites if s.file]).items())
            if size >= least
        ),
    )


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
