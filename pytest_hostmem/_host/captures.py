"""What pytest keeps of a test's log records and warnings. It is found without pytest, which may not be running."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from .._inspection import module_of


def recorded_warnings() -> list[warnings.WarningMessage] | None:
    """The list that pytest records this test's warnings in. It lives until after the teardown's report."""
    recorded = getattr(getattr(warnings, "_showwarnmsg_impl", None), "__self__", None)
    return recorded if type(recorded) is list else None


def _log_handlers() -> list[Any]:
    """pytest's handlers that keep each record, for the report and for `caplog`."""
    handlers = sys.modules["logging"].root.handlers if "_pytest.logging" in sys.modules else ()
    pytests = (each for each in handlers if module_of(type(each)) == "_pytest.logging")
    return [each for each in pytests if hasattr(each, "records")]


class Repeats:
    """The log records and warnings that pytest keeps from now on, beyond the first from each line."""

    def __init__(self) -> None:
        self._lines: set[object] = set()
        self._warnings = recorded_warnings()
        self._handlers = _log_handlers()
        self._mark()

    def _mark(self) -> None:
        self._warned = len(self._warnings or ())
        self._logged = [(len(each.records), each.stream.tell()) for each in self._handlers]

    def drop(self) -> None:
        if self._warnings:
            new = self._warnings[self._warned :]
            self._warnings[self._warned :] = [
                w for w in new if self._is_first(w.category, w.filename, w.lineno)
            ]
        for handler, (count, position) in zip(self._handlers, self._logged, strict=True):
            with handler.lock:
                self._drop_records(handler, count, position)
        self._mark()

    def _drop_records(self, handler: Any, count: int, position: int) -> None:
        if new := handler.records[count:]:
            del handler.records[count:]
            handler.stream.seek(min(position, handler.stream.tell()))  # `caplog.clear` may have shortened it
            handler.stream.truncate()
        for record in new:
            if self._is_first(handler, record.pathname, record.lineno):
                handler.emit(record)

    def _is_first(self, *line: object) -> bool:
        is_first = line not in self._lines
        self._lines.add(line)
        return is_first
