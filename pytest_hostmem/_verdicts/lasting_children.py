"""Growth in child processes that last from case to case, as a pool's workers do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from .._leaks.growth import Trend
from .._leaks.history import History
from .._leaks.thresholds import FEWEST_EPOCHS, NOTICEABLE
from .._model.accuracy import PEAK_ACCURACY, SMALLEST_STEP
from .._model.place import Place
from .._model.records import TestRecord


def has_lasting_children(cases: Iterable[TestRecord]) -> bool:
    """Whether the same child processes grow from case to case: most of the rise comes without any more of them."""
    counts: dict[str | None, int] = {}
    in_new = in_the_same = 0
    for case in cases:
        if case.kept and (count := case.kept.child_count):
            if case.worker in counts and count > counts[case.worker]:
                in_new += case.kept.children
            elif case.worker in counts:
                in_the_same += case.kept.children
            counts[case.worker] = count
    return in_the_same > in_new


def is_of_lasting_children(trend: Trend) -> bool:
    return trend.site.memory == "children" and bool(trend.kept) and has_lasting_children(_cases(trend))


def without_their_start(trends: Iterable[Trend]) -> Iterator[Trend]:
    """They are started once, so of their first case only what their own blocks kept is growth."""
    for trend in trends:
        if is_of_lasting_children(trend):
            first = min(trend.kept)
            yield from _with(trend, trend.kept | {first: trend.kept[first] - _start_of(trend)[1]})
        else:
            yield trend


def untold_growth(cases: Iterable[TestRecord], trends: Iterable[Trend]) -> int:
    """What children that are not followed gained outside the trends' steps: as their start, or in steps too small.

    No blocks can show that this was not a leak.
    """
    steps = [(case, case.kept.children) for case in cases if case.kept]
    small = sum(min(size, _unfollowed(case)) for case, size in steps if abs(size) < SMALLEST_STEP)
    starts = (_start_of(trend) for trend in trends if is_of_lasting_children(trend))
    return max(small, 0) + sum(min(size, _unfollowed(case)) for case, size in starts)


def are_mostly_copies(cases: Sequence[TestRecord]) -> bool:
    """Whether in most cases most of the children's rise is pages that they had shared with their parents."""
    return 2 * sum(map(_has_mostly_copied, cases)) > len(cases)


def without_a_trickle(trends: Iterable[Trend]) -> Iterator[Trend]:
    """Any job touches a few more pages. That would hide that a cache has stopped filling."""
    for trend in trends:
        steps = {at: size for at, size in trend.kept.items() if size >= PEAK_ACCURACY // 4}
        is_little = trend.total - sum(steps.values()) < NOTICEABLE
        yield from _with(trend, steps) if is_little and is_of_lasting_children(trend) else [trend]


def piles_up_in_a_holder(trend: Trend) -> bool:
    """Whether a holder was found, and the children still rose with its new blocks in the latest cases.

    A cache that has filled drops old blocks from then on. Earlier cases may only have used up free heap.
    """
    cases = _cases(trend)
    lines = {holder.allocated_at for case in cases for holder in case.child_holders}
    steps = [(case.kept.children, new) for case in cases if case.kept and (new := in_blocks(case, lines))]
    return bool(lines) and all(2 * rise >= new for rise, new in steps[-FEWEST_EPOCHS:])


def _cases(trend: Trend) -> Sequence[TestRecord]:
    return [case for case in trend.row if isinstance(case, TestRecord)]


def _start_of(trend: Trend) -> tuple[TestRecord, int]:
    """The first case in which they rose, and the part of that rise which their blocks do not explain."""
    case = _cases(trend)[first := min(trend.kept)]
    return case, max(trend.kept[first] - in_blocks(case), 0)


def _has_mostly_copied(case: TestRecord) -> bool:
    """The copies are known only at the peak, which can have been that of a child that has ended."""
    rise = case.kept.children if case.kept else 0
    copied = sum(site.bytes for site in case.child_sites or () if site.category == "forked")
    return 2 * min(copied, rise - in_blocks(case) - _unfollowed(case)) > rise


def _unfollowed(case: TestRecord) -> int:
    return case.kept.unfollowed if case.kept else 0


def in_blocks(case: TestRecord, lines: set[Place | None] | None = None) -> int:
    """What the children took during the case and still had at its end, on these lines or on any."""
    sites = (site for child in case.child_processes for site in child.kept_sites)
    return sum(site.bytes for site in sites if lines is None or site.place in lines)


def _with(trend: Trend, steps: dict[int, int]) -> list[Trend]:
    """The trend with other steps, unless none is left."""
    born = {at: size for at, size in steps.items() if size}
    return [replace(trend, parts=[History([trend.site], born)])] if born else []
