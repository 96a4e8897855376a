"""What pytest itself refers to after a test, and the test's own objects that it keeps for the user."""

from __future__ import annotations

import collections
import contextlib
import gc
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, TracebackType
from typing import Any

import pytest

from .._host.captures import recorded_warnings
from .._model.edges import Edge, Via
from .compat import (
    added_attributes,
    earlier_warnings,
    fixture_name,
    fixture_result,
    fixture_values,
    instance_of,
    requested_fixtures,
)

_MOST_KEEPERS = 2048  # the most tests that left something whose instances and nodes are kept as roots
_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def drop_frames(tracebacks: list[TracebackType], spared: TracebackType | None = None) -> None:
    """Lets go of a failed test's locals now. pytest would do so in the middle of the next test, hiding its peak.

    The frames sit in reference cycles, and emptying them is far cheaper than a full collection.
    """
    if hasattr(sys, "ps1") or sys.flags.interactive:
        tracebacks.clear()
        return  # someone may want pdb.pm()
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    needed = {id(frame) for frame, _ in traceback.walk_tb(spared)}
    while tracebacks:
        entry: TracebackType | None = tracebacks.pop()
        while entry is not None:
            frame, entry = entry.tb_frame, entry.tb_next
            # Clearing a generator's frame would close it.
            if not (frame.f_code.co_flags & _SUSPENDABLE or id(frame) in needed):
                with contextlib.suppress(RuntimeError):  # still running
                    frame.clear()
                    len(frame.f_locals)  # before Python 3.13 this is a copy, which reading refreshes
                    _drop_closure(frame)


def _drop_closure(frame: FrameType) -> None:
    """An emptied frame keeps its function. If nothing else does, the variables that only that has can go too."""
    parts = gc.get_referents(frame)
    # Each count includes one reference from the sequence, and one from `map`.
    for part, count in zip(parts, list(map(sys.getrefcount, parts)), strict=True):
        cells = part.__closure__ or () if type(part) is FunctionType and count == 3 else ()
        for cell, own in zip(cells, list(map(sys.getrefcount, cells)), strict=True):
            if own == 2:
                cell.cell_contents = None


class TestRoots:
    """The places, besides modules, where a holder search starts."""

    __test__ = False

    def __init__(self, config: pytest.Config) -> None:
        self.teardown_error: object = None  # pytest is not done with it yet
        self._config = config
        self.current: pytest.Item | None = None
        self.extra: Callable[[], list[tuple[Edge, object]]] = list
        self._fixtures: dict[pytest.FixtureDef[Any], None] = {}
        self._wide_names = {"request"}
        self._ever_wide: set[str] = set()
        self._keepers: collections.deque[pytest.Item] = collections.deque(maxlen=_MOST_KEEPERS)

    def add_fixture(self, fixture: pytest.FixtureDef[Any]) -> None:
        self._fixtures[fixture] = None
        self._wide_names.add(fixture.argname)
        self._ever_wide.add(fixture.argname)

    def forget_finished_fixtures(self) -> None:
        self._fixtures = {fixture: None for fixture in self._fixtures if fixture_result(fixture)}
        self._wide_names = {"request", *(fixture.argname for fixture in self._fixtures)}

    def drop_own_values(self, item: pytest.Item) -> None:
        """Drops the test's fixture values, a moment before pytest would.

        Those of wide fixtures are not its own, and stay.
        """
        values = fixture_values(item)
        for name in values:
            if name not in self._wide_names:
                values[name] = None

    def wide_fixtures_of(self, item: pytest.Item) -> tuple[str, ...]:
        names = (name for name in requested_fixtures(item) if name in self._ever_wide)
        return tuple(map(fixture_name, names))

    def add_keeper(self, item: pytest.Item) -> None:
        self._keepers.append(item)

    def of_reports(self) -> list[object]:
        return [recorded_warnings(), earlier_warnings(self._config), self.teardown_error]

    def __call__(self) -> Iterator[tuple[Edge, object]]:
        yield from self.extra()
        for fixture in self._fixtures:
            if result := fixture_result(fixture):
                yield Edge(Via.FIXTURE, fixture.argname), result.value
            elif fixture.argname in (values := getattr(self.current, "funcargs", None) or {}):
                yield Edge(Via.FIXTURE, fixture.argname), values[fixture.argname]  # it ended with this test
        for item in (*self._keepers, *filter(None, [self.current])):
            if (instance := instance_of(item)) is not None:
                yield Edge(Via.INSTANCE, type(instance).__name__), instance
            if item.user_properties:
                yield Edge(Via.REPORTS, "record_property"), item.user_properties
            yield from (
                (Edge(Via.REQUEST, name, "request.node"), value) for name, value in added_attributes(item)
            )
