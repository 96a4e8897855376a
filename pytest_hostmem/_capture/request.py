"""What pytest's hooks tell the meter about a window."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from .._devices.backend import DeviceNeeds
from .._model.stack import Stack


class Listener(Protocol):
    """Called on the watcher's thread while a window is open, and once more on the test's as it closes."""

    def hear(self, host: int, height: int, stack: Stack) -> None:
        """Called when host memory has risen, to `height` above the window's start, and while there are children."""

    def hear_of_a_child(self, host: int, taken: int) -> None:
        """Called once a child's record shows that it has held `taken`, while this process had at least `host`."""

    def next_level(self, floor: int) -> int:
        """The level of host memory at which `hear` must be called at once."""

    def seconds_to_wait(self) -> float | None:
        """How soon to be asked again even if memory does not move; `None` for no deadline."""


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """What is known of a window before it opens."""

    group: str | None = None  # the cases that are judged together; None outside tests
    name: str = ""  # the test's
    is_careful: bool = False  # a verdict depends on the figures, so no step is skipped to save time
    # This and the next two are its budgets on what stays, as far as they are known by now.
    growth: float | None = None
    retained: float | None = None
    step_growth: float | None = None
    fixture: str | None = None  # the wide fixture that it sets up
    ignored_below: int = 0  # less than this is not worth a search
    device: DeviceNeeds = DeviceNeeds()  # noqa: RUF009 (a named tuple)
    rival: str | None = None  # why the tracker must stand aside
    memray_obstacle: Callable[[], str | None] = lambda: None
    listener: Listener | None = None

    @property
    def row(self) -> str | None:
        """The name of the row in which the window is judged.

        All windows of `setUpClass` share one, whatever their class.
        """
        return self.group or (self.fixture and f"fixture {self.fixture.rpartition('.')[2]}")

    @property
    def sweep(self) -> str:
        return self.group or self.name.partition("[")[0]

    @property
    def finest_budget(self) -> float | None:
        """The smallest budget on what stays."""
        if self.growth is None and self.retained is None:
            return self.step_growth
        return min(each for each in (self.growth, self.retained, self.step_growth) if each is not None)


@dataclass(slots=True, eq=False, repr=False)
class Leftovers:
    """What is known of a window as it closes, such as pytest's own share of what stayed."""

    drop_frames: Callable[[], None] | None = None  # for a test that raised
    output: int = 0
    retained_budget: float | None = None  # the smallest, whichever memory it is for
    was_stopped: bool = False  # by the limit or by Ctrl-C
    is_last_case: Callable[[], bool] = bool  # of its sweep or its file
    ending: str = ""  # the wide fixture whose teardown is next, if the user wrote it
