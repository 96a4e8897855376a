"""What the process holds between two stretches of a test, and what the change from one level to the next is made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from .._host.allocators import HAS_MIMALLOC, Heap, SmallObjects
from .._host.pools import empty_arrows_pool
from .._host.process import ProcessProbe
from .._host.tracker import Tracker
from .._model.accuracy import PEAK_ACCURACY
from .._model.readings import HeapUse, HeldChange, Reading, Tracked
from .._model.sizes import KiB, MiB

_HUGE_PAGE = 2 * MiB + 128 * KiB  # a new block can lie within one that is already resident

Counts = TypeVar("Counts", Reading, HeapUse, Tracked)


class Level(NamedTuple):
    reading: Reading
    tracked: Tracked | None = None
    # These two are needed only without the tracker, which counts blocks and objects itself.
    objects: HeapUse = HeapUse(0, 0)
    heap: HeapUse | None = None

    def shifted(self, before: Level, after: Level) -> Level:
        """This level, had the change from `before` to `after` already happened."""
        return Level(
            _shifted(self.reading, before.reading, after.reading),
            self.tracked
            and before.tracked
            and after.tracked
            and _shifted(self.tracked, before.tracked, after.tracked),
            _shifted(self.objects, before.objects, after.objects)
            if before.objects.used and after.objects.used
            else self.objects,
            self.heap and before.heap and after.heap and _shifted(self.heap, before.heap, after.heap),
        )


def _shifted(counts: Counts, before: Counts, after: Counts) -> Counts:
    return tuple.__new__(
        type(counts), (own + new - old for own, old, new in zip(counts, before, after, strict=True))
    )


def change(before: Level, after: Level) -> HeldChange:
    if before.tracked and after.tracked:
        return HeldChange(
            after.tracked.large + after.tracked.small - before.tracked.large - before.tracked.small, 0
        )
    if not (before.objects.used and after.objects.used):  # Python does not count while tracemalloc runs
        after = after._replace(objects=before.objects)
    return HeldChange(_counted_change(before, after), after.objects.used - before.objects.used)


def _counted_change(before: Level, after: Level) -> int:
    """The change in held bytes, without the tracker.

    The allocator counts what was requested, and RSS what was touched, free heap included. Each caps the other.
    """
    resident = after.reading.host - before.reading.host
    if before.heap is None or after.heap is None:
        return 0 if HAS_MIMALLOC else resident
    objects = after.objects.used - before.objects.used
    used = after.heap.used - before.heap.used + objects
    if used > max(resident, objects, 0) + _HUGE_PAGE:
        return max(resident, objects, 0)  # the rest was never touched, so it is not memory
    freed_unseen = used < min(resident, objects, 0) - _HUGE_PAGE and resident > -MiB
    if freed_unseen and after.heap.free <= before.heap.free:
        used = max(used, objects)  # what was freed had never been touched either
    if HAS_MIMALLOC:
        return used  # the rest of RSS may be objects that were freed
    owned = sum(after.heap) + sum(after.objects) - sum(before.heap) - sum(before.objects)
    shared = after.reading.shared - before.reading.shared
    mappings = after.reading.mapped - before.reading.mapped - owned + shared
    rest = resident - used
    if rest <= 0:
        return used + max(rest, min(mappings, 0))
    mapped = min(rest, max(mappings, shared, 0))
    free = max(after.heap.free - before.heap.free, 0) + max(after.objects.free - before.objects.free, 0)
    touched = rest - mapped - free  # pages of an older reservation, or the noise of huge pages
    return used + mapped + (touched if touched >= PEAK_ACCURACY else 0)


class Levels:
    """Reads levels and trims the heap.

    Counting Python's objects takes 0.1 ms or more. Trimming takes microseconds, or 200 ms on a fragmented heap.
    """

    def __init__(self, process: ProcessProbe, heap: Heap, tracker: Tracker, *, may_trim: bool) -> None:
        self.process = process
        self.heap = heap
        self.may_trim = may_trim
        self.tracker = tracker
        self.objects = SmallObjects()

    def trim(self) -> int:
        """Returns what Arrow's pool gave back. The heap goes first, since that pool can be set to use it."""
        if not self.may_trim:
            return 0
        self.heap.trim()
        return empty_arrows_pool(lambda: self.process.read().host)

    def count(self) -> Level:
        if self.tracker.is_on:
            return Level(self.process.read(), self.tracker.totals())
        self.trim()  # Trim first, or free heap is counted as held.
        return Level(self.process.read(), None, self.objects.use(), self.heap.use())

    def moved_by(self, action: Callable[[], object]) -> HeldChange:
        before = self.count()
        action()
        return change(before, self.count())

    def free_bytes(self) -> int:
        """The bytes that the allocators own and have not handed out."""
        heap = self.heap.use()
        return self.objects.use().free + (heap.free if heap else 0)
