"""The tracer of last resort: reads the heap's total after each of the user's lines.

It finds what no hook sees, such as `malloc` called through ctypes, or torch where memray cannot run.
"""

from __future__ import annotations

import collections
import sys
from types import FrameType
from typing import Any

from .._attribution.attributor import Line
from .._attribution.ownership import Ownership
from .._host import system
from .._host.allocators import open_heap
from .tracers import Trace, TracerFailed

_MOST_SECONDS = 0.3  # of its own work in one test


class LineTracer:
    def __init__(self, ownership: Ownership) -> None:
        self._heap = open_heap()
        if sys.gettrace() is not None or self._heap.use() is None:
            raise TracerFailed(
                "a debugger or a coverage tool has the trace hook, or the heap cannot be counted"
            )
        self._ownership = ownership
        self._net: collections.Counter[Line | None] = collections.Counter()
        self._running: list[Line | None] = [None]
        self._used = 0
        self._spent = 0.0
        self._charge()
        self._hook = self._on_call
        sys.settrace(self._hook)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._spent > _MOST_SECONDS:
            self.stop()
        elif self._ownership.is_users(frame.f_code.co_filename):
            self._charge()
            self._running.append(None)
            return self._on_line
        return None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._spent > _MOST_SECONDS:
            frame.f_trace_lines = False
            return None
        self._charge()
        if event == "return":
            self._running.pop()
        elif event == "line":
            self._running[-1] = (frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno)
        return self._on_line

    def _charge(self) -> None:
        began, use = system.now(), self._heap.use()
        if use is not None:
            self._net[self._running[-1]] += use.used - self._used
            self._used = use.used
        self._spent += system.now() - began + 2e-6

    def stop(self) -> None:
        if sys.gettrace() is self._hook:
            sys.settrace(None)

    def read(self, *, events: bool, stayed: int) -> Trace:
        """Other lines make what is freed later, so only one that took about what stayed is named."""
        fitting = [
            (line, size) for line, size in self._net.items() if line and 0.7 * stayed <= size <= 1.3 * stayed
        ]
        return Trace([((line,), size) for line, size in fitting] if len(fitting) == 1 else [])
