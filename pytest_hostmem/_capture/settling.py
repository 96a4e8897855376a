"""Trims the heap after a window, and tells free heap from the memory that stayed without any block."""

from __future__ import annotations

from typing import NamedTuple

from .._host.allocators import HAS_MIMALLOC
from .._host.deferred import drop_deferred_references
from .._host.tracker import Tracker
from .._model.accuracy import PEAK_ACCURACY, SMALLEST_STEP
from .._model.allocations import BlockKind
from .levels import Level, Levels, change
from .window import Window

_MAPPED = (BlockKind.MAPPING, BlockKind.SHARED, BlockKind.POOL)


class Settled(NamedTuple):
    level: Level
    without_blocks: int  # the change in what no block explains
    free_heap: int = 0  # its growth, had it not been trimmed; negative where the window filled it
    trimmed: int = 0  # of the heap
    from_arrow: int = 0  # what its pool gave back


class Settler:
    def __init__(self, levels: Levels, tracker: Tracker) -> None:
        self.stuck = 0  # free heap that is still resident after trimming
        # Without the tracker: what tests have left resident beyond what the allocators count.
        self.uncounted = 0
        self._levels = levels
        self._tracker = tracker
        self._untrimmed = 0  # what windows have added to RSS since the last trim, beyond what they hold
        self._free = use.free if (use := levels.heap.use()) else 0  # the heap's free bytes at that time

    def trim(self) -> None:
        """Between windows, so that the next one's rise in RSS hides nothing."""
        if self._untrimmed >= SMALLEST_STEP:
            self._trim()

    def _trim(self) -> tuple[int, int]:
        """Returns how far the free heap has grown since the last time, and what Arrow's pool gave back."""
        from_arrow = self._levels.trim()
        use, before = self._levels.heap.use(), self._free
        self._untrimmed, self._free = 0, use.free if use else 0
        return self._free - before, from_arrow

    def settle(self, window: Window) -> Settled:
        if self._levels.may_trim:
            drop_deferred_references()
        level = self._levels.count()
        start = window.start
        if start.tracked and level.tracked:
            return self._with_tracker(window, level)
        held = change(start._replace(tracked=None), level).bytes
        if window.request.group:
            self.uncounted = max(self.uncounted + level.reading.host - start.reading.host - held, 0)
        holes = level.heap.free - start.heap.free if start.heap and level.heap else 0
        return Settled(level, held, *self._free_heap(window, level, held, holes))

    def _with_tracker(self, window: Window, level: Level) -> Settled:
        start = window.start
        held = change(start, level).bytes
        beyond = level.reading.host - start.reading.host - held
        self._untrimmed = max(self._untrimmed + beyond, 0)
        holes, from_arrow = None, 0
        if self._untrimmed >= (SMALLEST_STEP if window.request.is_careful else PEAK_ACCURACY):
            holes, from_arrow = self._trim()
        if max(beyond, held) >= SMALLEST_STEP:  # the window may have written pages of older blocks
            level = Level(self._levels.process.read(), self._tracker.totals(of_older_blocks=True))
            counted, held = held, change(start, level).bytes
            self._untrimmed = max(self._untrimmed - (held - counted), 0)
        rise = level.reading.host - start.reading.host
        # A mapped file on a tmpfs, or pinned memory.
        all_shared = level.reading.shared - start.reading.shared
        shared = min(all_shared, max(rise - held, 0))
        if all_shared - shared >= SMALLEST_STEP:
            # Either blocks account for that, or trimming lowered the rise.
            mapped = sum(
                each.resident for each in self._tracker.blocks(window.number) if each.kind in _MAPPED
            )
            shared = max(shared, all_shared - mapped)
        if holes is None:
            return Settled(level, shared)
        # Such as a library's globals, a thread's stack, or a pool that is older than the tracker.
        other = min(rise - held - shared - max(holes, 0), window.curve.unexplained - max(shared, 0))
        # Under mimalloc it is as likely to be objects that were freed.
        unplaced = shared + other * (other >= PEAK_ACCURACY and not HAS_MIMALLOC)
        free_heap, trimmed = self._free_heap(window, level, held + unplaced, holes, from_arrow)
        return Settled(level, unplaced, free_heap, trimmed, from_arrow)

    def _free_heap(
        self, window: Window, level: Level, held: int, holes: int, from_arrow: int = 0
    ) -> tuple[int, int]:
        start, host = window.start, level.reading.host
        trimmed = max(window.curve.last.host - from_arrow - max(host, start.reading.host), 0)
        unreleased = host - start.reading.host - held - (level.objects.free - start.objects.free)
        if abs(unreleased) >= PEAK_ACCURACY and level.heap:
            self.stuck = min(max(self.stuck + unreleased, 0), level.heap.free)
        # Holes that trimming emptied are still the heap's, and without us they would have stayed resident.
        grown = min(holes, max(unreleased, 0) + trimmed)
        return grown * (abs(grown) >= SMALLEST_STEP), trimmed
