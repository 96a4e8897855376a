"""Two things that RSS and its high-water mark get wrong. These run only without the tracker."""

from __future__ import annotations

from .._host import system
from .._host.allocators import Heap, SmallObjects
from .._host.process import ProcessProbe
from .._model.accuracy import PEAK_ACCURACY
from .._model.readings import Poll
from .._model.sizes import GiB
from .levels import Level

_FASTEST_ZEROING = 40 * GiB  # bytes a second, on one core
_STALE = 0.1  # seconds, after which the machine's count of freed pages says little about us
# The pause is this many times as long as counting the heap took, so counting costs under 2%.
_PAUSE_FACTOR = 60


class SpikeCheck:
    """Tells a spike of host memory from a file that was mapped, read and closed between two polls.

    Both raise the kernel's mark. Only the first needs the time to fill its pages with zeros, and hands them back to
    the machine afterwards.
    """

    def __init__(self, process: ProcessProbe) -> None:
        self._process = process
        self._freed: int | None = None
        self._read_at = float("-inf")
        self._cpu = system.cpu_time()

    def refresh(self, *, if_stale: bool = False) -> None:
        if not if_stale or system.now() - self._read_at > _STALE:
            self._freed, self._read_at, self._cpu = (
                self._process.pages_freed(),
                system.now(),
                system.cpu_time(),
            )

    def __call__(self, size: int, poll: Poll) -> bool:
        if size < PEAK_ACCURACY:
            return True
        before, cpu = self._freed, self._cpu
        self.refresh()
        # A running thread's CPU time can lag by a tick of the scheduler, so allow one core all along.
        if size > max(self._cpu - cpu, poll.time - poll.still_until) * _FASTEST_ZEROING:
            return False
        return before is None or self._freed is None or self._freed - before >= size / 2


class Reuse:
    """Counts how much a test has reused of the free memory that trimming cannot release. RSS does not show this.

    That memory is Python's pools for small objects, and the top of other threads' arenas.
    """

    def __init__(self, start: Level, stuck: int, heap: Heap) -> None:
        self.in_arenas = False
        self.bytes = 0
        self.pause = 0.001  # seconds until the next count
        self._pools = start.objects.free if start.objects.free >= PEAK_ACCURACY else 0
        self._stuck = stuck if stuck >= PEAK_ACCURACY else 0
        self._start = start.heap
        self._heap = heap
        self._objects = SmallObjects()
        self._due = 0.0

    @property
    def is_possible(self) -> bool:
        return bool(self._pools or self._stuck)

    def count(self, risen: int) -> int:
        """Returns the change since the last count."""
        began, earlier = system.now(), self.bytes
        if began < self._due:
            return 0
        self.bytes = max(self._pools - self._objects.use().free, 0) if self._pools else 0
        before, use = self._start, self._heap.use() if self._stuck else None
        if before and use:
            filled = max(min(self._stuck, before.free - use.free, use.used - before.used - risen), 0)
            self.bytes += filled
            self.in_arenas |= filled >= PEAK_ACCURACY
        self.pause = _PAUSE_FACTOR * (system.now() - began)
        self._due = began + self.pause
        return self.bytes - earlier
