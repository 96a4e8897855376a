"""What pytest itself refers to after a test, and the test's own objects that it keeps for the user."""

from __future__ import annotations

import collections
import contextlib
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import pytest

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NODE_ATTRIBUTES = frozenset(
    "name parent config session path fspath keywords own_markers extra_keyword_matches stash user_properties "  # noqa: SIM905
    "originalname callspec fixturenames funcargs".split()
)


def drop_frames(tracebacks: list[TracebackType]) -> None:
    """Lets go of a failed test's locals now. pytest would do so in the middle of the next test, hiding its peak.

    The frames sit in reference cycles, and emptying them is far cheaper than a full collection.
    """
    if hasattr(sys, "ps1") or sys.flags.interactive:
        tracebacks.clear()
        return  # someone may want pdb.pm()
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    while tracebacks:
        entry: TracebackType | None = tracebacks.pop()
        while entry is not None:
            frame, entry = entry.tb_frame, entry.tb_next
            if not frame.f_code.co_flags & _SUSPENDABLE:  # clearing one of these would close it
                with contextlib.suppress(RuntimeError):  # still running
                    frame.clear()
                    len(frame.f_locals)  # before Python 3.13 this is a copy, which reading refreshes


def recorded_warnings() -> object:
    """The list that pytest records this test's warnings in. It lives until after the teardown's report."""
    return getattr(getattr(warnings, "_showwarnmsg_impl", None), "__self__", None)


def fixture_name(name: str) -> str:
    """pytest wraps setUpClass and its kin in fixtures with made-up names."""
    return re.sub(r"^_(?:unittest|xunit)_(\w+?)_fixture_(.+)", r"\2.\1", name)


def captured_bytes(item: pytest.Item, first: int) -> int:
    return sum(sys.getsizeof(content) for _, _, content in item._report_sections[first:])


class TestRoots:
    """The places, besides modules, where a holder search starts."""

    __test__ = False

    def __init__(self) -> None:
        self.current: pytest.Item | None = None
        self.extra: list[tuple[str, object]] = []
        self._fixtures: dict[pytest.FixtureDef[Any], None] = {}
        self._keepers: collections.deque[pytest.Item] = collections.deque(maxlen=256)

    def add_fixture(self, fixture: pytest.FixtureDef[Any]) -> None:
        self._fixtures[fixture] = None

    def is_wide(self, name: str) -> bool:
        return any(fixture.argname == name for fixture in self._fixtures)

    def forget_finished_fixtures(self) -> None:
        self._fixtures = {fixture: None for fixture in self._fixtures if fixture.cached_result is not None}

    def add_keeper(self, item: pytest.Item) -> None:
        self._keepers.append(item)

    def __call__(self) -> Iterator[tuple[str, object]]:
        yield from self.extra
        for fixture in self._fixtures:
            if fixture.cached_result is not None:
                yield f"fixture {fixture.argname}", fixture.cached_result[0]
        for item in (*self._keepers, *filter(None, [self.current])):
            # Asking pytest for the instance would make a new one where it has dropped it.
            instance = getattr(vars(item).get("_obj"), "__self__", vars(item).get("_instance"))
            if instance is not None:
                yield f"{type(instance).__name__} instance ", instance
            if item.user_properties:
                yield "record_property", item.user_properties
        if self.current is not None:
            yield from ((f"request.node.{name}", value) for name, value in _added_to(self.current))


def _added_to(item: pytest.Item) -> Iterator[tuple[str, object]]:
    """The attributes that pytest did not set."""
    return (
        (name, value) for name, value in vars(item).items() if name[0] != "_" and name not in _NODE_ATTRIBUTES
    )
