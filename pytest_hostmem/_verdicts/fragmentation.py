"""A peak that is mostly free heap: resident holes between blocks that live on, or a pool's freed pages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .._leaks.thresholds import LARGE_POOL
from .._model.kinds import Kind
from .._model.place import first_place, large_holes_in
from .._model.records import TestRecord
from .thresholds import FRAGMENTED_BYTES, FRAGMENTED_RATIO
from .verdict import Fragmentation, Verdict


def fragmentation_verdicts(subject: str, cases: Sequence[TestRecord]) -> Iterator[Verdict]:
    """One verdict for the sweep, about its worst case. A case with an accumulation is left to that finding."""
    without_piles = (case for case in cases if all(pile.memory != "host" for pile in case.accumulations))
    fragmented = list(filter(_is_fragmented, without_piles))
    if not fragmented:
        return
    worst = max(fragmented, key=_free)
    yield Verdict(
        Kind.FRAGMENTATION,
        subject if "::" in subject else worst.nodeid,
        _free(worst),
        Fragmentation(worst),
        site=first_place(worst.sites),
        worker=worst.worker,
        count=len(fragmented),
    )


def pool_verdicts(cases: Sequence[TestRecord]) -> Iterator[Verdict]:
    """A verdict on the freed pages that a loop, or a few cases, have left in a library's own allocator."""
    left = [(case.kept.allocator, case) for case in cases if case.kept and case.kept.pool]
    if (size := sum(own for own, _ in left)) >= LARGE_POOL:
        _, worst = max(left, key=lambda each: each[0])
        evidence, site = Fragmentation(worst, is_in_a_pool=True), first_place(worst.sites)
        yield Verdict(Kind.FRAGMENTATION, worst.nodeid, size, evidence, site=site, worker=worst.worker)


def _free(case: TestRecord) -> int:
    return large_holes_in(case.sites)


def _is_fragmented(case: TestRecord) -> bool:
    """Only the free heap that large blocks left counts, since the remedy is for that.

    A private pool's bytes are outside the live peak too, but they are in use.
    """
    if case.peak is None or case.live_peak is None:
        return False
    free = _free(case)
    return free >= FRAGMENTED_BYTES and case.peak >= FRAGMENTED_RATIO * max(case.live_peak, case.peak - free)
