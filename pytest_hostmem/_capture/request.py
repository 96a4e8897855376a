"""What pytest's hooks tell the meter about a window."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Protocol

from .._devices.backend import DeviceNeeds
from .._model.stack import Stack


class Listener(Protocol):
    """Called on the watcher's thread while a window is open, and once more on the test's as it closes."""

    def hear(self, host: int, height: int, stack: Stack) -> None:
        """The process's host memory has risen, to `height` above the window's start, or it has children."""

    def next_level(self, floor: int) -> int:
        """The host memory at which it must hear at once."""

    def seconds_to_wait(self) -> float | None:
        """If it has to be asked again soon, whatever memory does."""


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """Known before the window opens."""

    group: str | None = None  # the cases that are judged together; None outside tests
    name: str = ""  # the test's
    budgets: Set[str] = frozenset()  # the keys that are known by now
    is_careful: bool = False  # a verdict depends on the figures, so no step is skipped to save time
    growth: float | None = None  # its budgets on what stays, as far as they are known by now
    retained: float | None = None
    step_growth: float | None = None
    fixture: str | None = None  # the wide one that it sets up
    ignored_below: int = 0  # less than this is not worth a search
    device: DeviceNeeds = DeviceNeeds()  # noqa: RUF009 (a named tuple)
    rival: str | None = None  # why the tracker must stand aside
    memray_obstacle: Callable[[], str | None] = lambda: None
    listener: Listener | None = None

    @property
    def row(self) -> str | None:
        """The windows with which it is judged. Those of `setUpClass` are one row, whatever their class."""
        return self.group or (self.fixture and f"fixture {self.fixture.rpartition('.')[2]}")

    @property
    def sweep(self) -> str:
        return self.group or self.name.partition("[")[0]

    @property
    def finest_budget(self) -> float | None:
        """On what stays."""
        if self.growth is None and self.retained is None:
            return self.step_growth
        return min(each for each in (self.growth, self.retained, self.step_growth) if each is not None)


@dataclass(slots=True, eq=False, repr=False)
class Leftovers:
    """Known as it closes: pytest's own share of what stayed."""

    drop_frames: Callable[[], None] | None = None  # for a test that raised
    output: int = 0
    retained_budget: float | None = None  # the smallest, of any memory
    was_stopped: bool = False  # by the limit or by Ctrl-C
    is_last_case: Callable[[], bool] = bool  # of its sweep or its file
    ending: str = ""  # the wide fixture whose teardown is next, if the user wrote it
