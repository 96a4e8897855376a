"""What the hooks ask of a window, and its state while it is open."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._devices.meter import DeviceNeeds
from .._model.sizes import MiB
from .settling import Level
from .window import Watcher, Window

if TYPE_CHECKING:
    from .tracing import Tracing


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """What the hooks know about a window before it opens."""

    group: str | None = None  # the cases that are judged together; None outside tests
    careful: bool = False  # a verdict depends on the figures, so no step is skipped to save time
    ignored_below: int = 4 * MiB  # outside tests: less than this is not worth a search
    skims_imports: bool = False
    judges_peak: bool = False
    needs_events: bool = False  # a budget needs the allocations traced
    device: DeviceNeeds = DeviceNeeds()  # noqa: RUF009 (a named tuple)
    rival: Callable[[], str | None] = lambda: None  # why this test must not be traced
    timeout: Callable[[], float | None] = lambda: None
    watcher: Watcher | None = None
    limit: int | None = None


@dataclass(slots=True, eq=False, repr=False)
class Measuring:
    """An open window."""

    request: Request
    window: Window
    tracing: Tracing | None
    modules: int
    faults: int
    children: int
    paused_at: Level | None = None
    trimmed: int = 0
    unmeasured: dict[str, str] = field(default_factory=dict)
