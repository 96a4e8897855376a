"""What pytest's hooks tell the meter about a window."""

from __future__ import annotations

import gc
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Protocol

from .._devices.backend import DeviceNeeds
from .._model.accuracy import SMALLEST_STEP
from .._model.stack import Stack


class Listener(Protocol):
    """Called on the watcher's thread while a window is open, and once more on the test's as it closes."""

    def hear(self, host: int, height: int, stack: Stack) -> None:
        """The process's host memory has risen, to `height` above the window's start."""

    def next_level(self, floor: int) -> int:
        """The host memory at which it must hear at once."""

    def seconds_to_wait(self) -> float | None:
        """If it has to be asked again soon, whatever memory does."""


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """Known before the window opens."""

    group: str | None = None  # the cases that are judged together; None outside tests
    name: str = ""  # the test's, for a capture of memray's that is kept
    budgets: Set[str] = frozenset()  # the keys that are known by now
    is_careful: bool = False  # a verdict depends on the figures, so no step is skipped to save time
    judges_retained: bool = False  # and on what stays, so Python's objects are counted at both ends
    ignored_below: int = 0  # less than this is not worth a search
    device: DeviceNeeds = DeviceNeeds()  # noqa: RUF009 (a named tuple)
    rival: str | None = None  # why the tracker must stand aside
    memray_obstacle: Callable[[], str | None] = lambda: None
    listener: Listener | None = None

    @property
    def least_to_explain(self) -> int:
        return max(SMALLEST_STEP, self.ignored_below)


@dataclass(slots=True, eq=False, repr=False)
class Leftovers:
    """Known as it closes: pytest's own share of what stayed."""

    drop_frames: Callable[[], None] | None = None  # for a test that raised
    is_skipped: bool = False
    holds_traceback: bool = False  # the teardown raised, and pytest is not done with that yet
    output: int = 0
    warnings: object = None  # pytest's log of this test's warnings, with all that they refer to
    roots_changed: bool = False  # a wide fixture ended, so a census would not compare
    retained_budget: float | None = None
    has_collector: bool = field(default_factory=gc.isenabled)  # as the test left it
