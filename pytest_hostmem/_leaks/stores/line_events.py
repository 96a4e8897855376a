"""Follows the calls of one thread, and the lines of the functions that the listener chooses."""

from __future__ import annotations

import contextlib
import sys
from types import CodeType, FrameType
from typing import Any, Protocol

from ..._host import system, threads


class Listener(Protocol):
    def on_event(self, frame: FrameType, *, is_return: bool) -> bool:
        """Called for a call, a line or a return. Returns whether the function's lines are wanted."""

    def may_go_on(self, frame: FrameType) -> bool:
        """Whether to keep following. It is asked before every event, also before those of other threads."""


if sys.version_info >= (3, 12):
    _monitoring, _events = sys.monitoring, sys.monitoring.events
    _TOOL = 4  # Python has promised 0, 1, 2 and 5 to others, and Hypothesis takes 3
    _EVERYWHERE = _events.PY_START | _events.PY_RESUME | _events.PY_THROW | _events.PY_UNWIND
    _IF_WANTED = _events.LINE | _events.PY_RETURN | _events.PY_YIELD
    _ONWARD = (_events.PY_START, _events.PY_RESUME, _events.PY_THROW, _events.LINE)
    _BACK = (_events.PY_RETURN, _events.PY_YIELD, _events.PY_UNWIND)

    class LineEvents:
        """Gets the events from `sys.monitoring`, which leaves `sys.gettrace()` as it is."""

        def __init__(self, listener: Listener) -> None:
            self._listener = listener
            self._thread: int | None = None  # until it stops
            self._wanted: dict[int, CodeType] = {}  # by id, since equal code can come from two files

        @staticmethod
        def is_free() -> bool:
            return _monitoring.get_tool(_TOOL) is None

        def start(self) -> None:
            _monitoring.use_tool_id(_TOOL, "pytest-hostmem")
            self._thread = system.thread_ident()
            for event in (*_ONWARD, *_BACK):
                _monitoring.register_callback(_TOOL, event, self._back if event in _BACK else self._onward)
            _monitoring.set_events(_TOOL, _EVERYWHERE)

        def stop(self) -> None:
            if self._thread is None:
                return
            self._silence()
            self._thread = None
            self._wanted.clear()
            for event in (*_ONWARD, *_BACK):
                _monitoring.register_callback(_TOOL, event, None)
            _monitoring.free_tool_id(_TOOL)

        def _silence(self) -> None:
            with contextlib.suppress(ValueError):  # another thread has just freed the tool
                _monitoring.set_events(_TOOL, 0)
                for code in list(self._wanted.values()):
                    _monitoring.set_local_events(_TOOL, code, 0)

        def _onward(self, *details: object) -> None:
            self._tell(sys._getframe(1), is_return=False)

        def _back(self, *details: object) -> None:
            self._tell(sys._getframe(1), is_return=True)

        def _tell(self, frame: FrameType, *, is_return: bool) -> None:
            if self._thread is None or threads.is_ours():
                return
            is_followed, code = system.thread_ident() == self._thread, frame.f_code
            if not self._listener.may_go_on(frame):
                # Only the followed thread frees the tool, since it may be about to use it.
                (self.stop if is_followed else self._silence)()
            elif is_followed and self._listener.on_event(frame, is_return=is_return):  # noqa: SIM102
                if id(code) not in self._wanted:
                    self._wanted[id(code)] = code
                    _monitoring.set_local_events(_TOOL, code, _IF_WANTED)

else:

    class LineEvents:
        """Gets the events from a trace function, since this Python has no other way."""

        def __init__(self, listener: Listener) -> None:
            self._listener = listener

        @staticmethod
        def is_free() -> bool:
            return sys.gettrace() is None

        def start(self) -> None:
            sys.settrace(self._trace)

        def stop(self) -> None:
            if sys.gettrace() == self._trace:
                sys.settrace(None)

        def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
            # While it traces, Python binds each method that it calls. NumPy's resize refuses that second reference.
            if "resize" in frame.f_code.co_names or not self._listener.may_go_on(frame):
                self.stop()
            elif self._listener.on_event(frame, is_return=event == "return"):
                return self._trace
            return None
