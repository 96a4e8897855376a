"""Levels of memory between tests, and what the change between two of them is made of."""

from __future__ import annotations

from typing import NamedTuple

from .._host.allocators import Heap, HeapUse, SmallObjects
from .._host.process import ProcessProbe, Reading
from .._model.sizes import KiB, MiB
from .allowance import Allowance

_HUGE_PAGE = 2 * MiB + 128 * KiB  # a new block can lie within one that is already resident
_NUMERIC = ("anonymous", "shared", "swapped", "mapped", "threads", "host", "rss")


class Level(NamedTuple):
    reading: Reading
    heap: HeapUse | None = None
    objects: HeapUse | None = None

    def shifted(self, before: Level, after: Level) -> Level:
        """This level, had the change from `before` to `after` already happened."""
        moved = {
            name: getattr(self.reading, name) + getattr(after.reading, name) - getattr(before.reading, name)
            for name in _NUMERIC
        }
        return Level(
            self.reading._replace(**moved),
            _shifted(self.heap, before.heap, after.heap),
            _shifted(self.objects, before.objects, after.objects),
        )


def _shifted(use: HeapUse | None, before: HeapUse | None, after: HeapUse | None) -> HeapUse | None:
    if use is None or before is None or after is None:
        return None
    return HeapUse(use.used + after.used - before.used, use.free + after.free - before.free)


class Change(NamedTuple):
    held: int  # still allocated; negative where older memory was freed
    objects: int = 0  # the part of `held` that is small Python objects
    allocator: int = 0  # resident but free


def change(before: Level, after: Level) -> Change:
    resident = after.reading.host - before.reading.host
    if before.heap is None or after.heap is None or before.objects is None or after.objects is None:
        return Change(resident)
    objects = after.objects.used - before.objects.used
    used = after.heap.used - before.heap.used + objects
    if used > max(resident, objects, 0) + _HUGE_PAGE:
        return Change(max(resident, objects, 0), objects)  # the rest was never touched, so it is not memory
    freed_unseen = used < min(resident, objects, 0) - _HUGE_PAGE and resident > -MiB
    if freed_unseen and after.heap.free <= before.heap.free:
        used = max(used, objects)  # what was freed had never been touched either
    owned = sum(after.heap) + sum(after.objects) - sum(before.heap) - sum(before.objects)
    shared = after.reading.shared - before.reading.shared
    mappings = after.reading.mapped - before.reading.mapped - owned + shared
    rest = resident - used
    if rest <= 0:
        return Change(used + max(rest, min(mappings, 0)), objects)
    mapped = min(rest, max(mappings, shared, 0))
    free = min(
        rest - mapped,
        max(after.heap.free - before.heap.free, 0) + max(after.objects.free - before.objects.free, 0),
    )
    touched = rest - mapped - free  # pages of an older reservation, or the noise of huge pages
    return Change(used + mapped + (touched if touched >= 4 * MiB else 0), objects, free)


class Leveller:
    """Trimming and counting the heap take microseconds, or 200 ms on a fragmented one."""

    def __init__(self, process: ProcessProbe, heap: Heap, *, may_trim: bool) -> None:
        self._process = process
        self._heap = heap
        self._objects = SmallObjects()
        self._may_trim = may_trim
        self.allowance = Allowance(share=0.005, credit=0.06)
        self.last_counted: Level | None = None
        self.cost = 0.0  # the seconds that the last count took

    def trim(self) -> Reading:
        if self._may_trim:
            with self.allowance:
                self._heap.trim()
        return self._process.read()

    def count(self, reading: Reading) -> Level:
        with self.allowance:
            self.last_counted = Level(reading, self._heap.use(), self._objects.use())
        self.cost = self.allowance.last_cost
        return self.last_counted

    def level(self) -> Level:
        return self.count(self.trim())
