"""What a test takes outside this process: its children's memory, and shared-memory segments that it leaves."""

from __future__ import annotations

import sys

from .._host import system
from .._host.children import Children
from .._host.segments import Segments, mappers
from .._model.records import Segment
from .._model.sizes import KiB
from .window import Window

_SMALLEST_SEGMENT = 64 * KiB


class FamilyWatch:
    def __init__(self, children: Children) -> None:
        self._children = children
        self._segments = Segments()
        self._held = 0
        self._state: object = None

    def held_now(self) -> int:
        """What older children already hold. Read again only if one of them has changed."""
        if not self._children.exist():
            return 0
        state = self._children.fingerprint()
        if state != self._state:
            held = self._children.held()
            self._held, self._state = (self._held, None) if held is None else (held, state)
        return self._held

    def peak(self, window: Window, at_start: int) -> int | None:
        if self._children.unavailable:
            return None
        return max(window.children_most - at_start, self.held_now() - at_start, 0)

    def segments_left(self, window: Window) -> tuple[Segment, ...]:
        """Other processes make segments too, so one counts only on evidence that it is this test's."""
        left = []
        for path, size in self._segments.new().items():
            if size < _SMALLEST_SEGMENT:
                continue
            users = mappers(path)
            family = {system.getpid(), *(self._children.descendants() if self._children.exist() else ())}
            filled_here = max(window.shared_peak, window.children_most) >= size / 2
            # Too quick for the sampler, but not for the high-water mark.
            filled_here |= window.peak >= size / 2 and "multiprocessing.shared_memory" in sys.modules
            if users <= family and (users or filled_here):
                left.append(Segment(path, size))
        return tuple(left)
