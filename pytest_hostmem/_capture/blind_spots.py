"""Two things that RSS and its high-water mark get wrong, and how a window corrects for them."""

from __future__ import annotations

from .._host import system
from .._host.allocators import Heap, SmallObjects
from .._host.process import ProcessProbe
from .._model.sizes import GiB, MiB
from .settling import Level

_WORTH_WATCHING = 3 * MiB
_FASTEST_ZEROING = 40 * GiB  # a second of one core


class SpikeCheck:
    """Tells a spike of host memory from a file that was mapped, read and closed between two samples.

    Both raise the kernel's high-water mark. Only the first needs the time to fill its pages with zeros, and
    hands them back to the machine afterwards.
    """

    def __init__(self, process: ProcessProbe) -> None:
        self._process = process
        self._freed: int | None = None
        self._read_at = float("-inf")

    def refresh(self, *, older_than: float = 0.0) -> None:
        if system.now() - self._read_at > older_than:
            self._freed, self._read_at = self._process.pages_freed(), system.now()

    def was_memory(self, size: int, busy: float) -> bool:
        """`busy`: the process's CPU seconds since the last sample."""
        if size > busy * _FASTEST_ZEROING:
            return False
        before = self._freed
        self.refresh()
        return before is None or self._freed is None or self._freed - before >= size / 2


class Reuse:
    """How much a test has filled of the free memory that trimming cannot release, so that RSS does not show it.

    That is Python's pools for small objects, and the top of other threads' arenas.
    """

    def __init__(self, start: Level, stuck: int, heap: Heap, objects: SmallObjects) -> None:
        self.in_arenas = False
        self._pools = start.objects.free if start.objects and start.objects.free >= _WORTH_WATCHING else 0
        self._stuck = stuck if stuck >= _WORTH_WATCHING else 0
        self._start = start
        self._heap = heap
        self._objects = objects
        self.due = self._affordable = self._moved_at = system.now() + 0.001
        self._reused = 0

    def __bool__(self) -> bool:
        return bool(self._pools or self._stuck)

    def bytes(self, moment: float, risen: int) -> int:
        if moment >= self._affordable:
            earlier = self._reused
            self._reused = max(self._pools - self._objects.use().free, 0) if self._pools else 0
            before, use = self._start.heap, self._heap.use() if self._stuck else None
            if before and use:
                filled = max(min(self._stuck, before.free - use.free, use.used - before.used - risen), 0)
                self._reused += filled
                self.in_arenas |= filled >= _WORTH_WATCHING
            pause = 60 * (system.now() - moment)
            if abs(self._reused - earlier) >= MiB // 4:
                self._moved_at = moment
            self._affordable = moment + pause
            # A test that has filled nothing for long is not interrupted so often for this alone.
            self.due = moment + min(max(pause, (moment - self._moved_at) / 4), 4 * pause)
        return self._reused
