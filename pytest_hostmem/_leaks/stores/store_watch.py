"""Follows the user's lines through one case of a leaking sweep, to see which of them makes the container longer."""

from __future__ import annotations

import sys
from collections.abc import Set
from types import FrameType

from ..holders.classes import length_of
from .line_events import LineEvents
from .statements import Line

_MOST_EVENTS = 50_000  # calls and lines, which take some 20 ms

# Inside `torch.compile` our callbacks would be compiled too. Every way in leads through this class.
_COMPILER, _ITS_CONTEXT = "torch._dynamo.eval_frame", "_TorchDynamoContext"
_ENTERS_THE_COMPILER = (f"{_ITS_CONTEXT}.__call__", f"{_ITS_CONTEXT}.__enter__")


def may_watch() -> bool:
    """Whether lines can be followed without displacing a debugger or a coverage tool, or entering torch's compiler."""
    compiler = sys.modules.get(_COMPILER)
    return LineEvents.is_free() and (compiler is None or hasattr(compiler, _ITS_CONTEXT))


class StoreWatch:
    """Watches one container's length, line by line. It may end early, and then reports what it has seen so far."""

    def __init__(self, container: object, files: Set[str]) -> None:
        self._container = container
        self._files = files  # the user's
        self._length = length_of(container) or 0
        self._running: Line | None = None
        self._added: list[tuple[int, Line | None]] = []  # the length before each rise that has lasted
        self._events_left = _MOST_EVENTS
        self._events: LineEvents | None = None

    def start(self) -> None:
        self._events = LineEvents(self)
        self._events.start()

    def stop(self) -> Line | None:
        """Ends the watch, and returns the line that added to the container, if only one did."""
        events, self._events, self._container = self._events, None, None
        if events:
            events.stop()
        lines = {line for _, line in self._added}
        return lines.pop() if len(lines) == 1 else None

    def may_go_on(self, frame: FrameType) -> bool:
        self._events_left -= 1
        # Our reference must not keep the container alive once the user has dropped it.
        is_dropped = sys.getrefcount(self._container) <= 2
        if is_dropped or self._events_left < 0 or frame.f_code.co_qualname.startswith(_ENTERS_THE_COMPILER):
            self._container = None
        return self._container is not None

    def on_event(self, frame: FrameType, *, is_return: bool) -> bool:
        if frame.f_code.co_filename not in self._files:
            return False
        self._note_length()
        self._running = self._line_of(frame.f_back if is_return else frame)
        return True

    def _note_length(self) -> None:
        if (container := self._container) is None:  # another thread has just ended the watch
            return
        before, self._length = self._length, length_of(container) or 0
        if self._length > before:
            self._added.append((before, self._running))
        while self._added and self._added[-1][0] >= self._length:
            self._added.pop()

    def _line_of(self, frame: FrameType | None) -> Line | None:
        while frame and frame.f_code.co_filename not in self._files:
            frame = frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno) if frame else None
