"""One stretch of measurement while it is open: a test, a wide fixture's setup, or the collection of a file."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._devices.backend import DeviceWindow
from .._host.memray import MemrayTrace
from .._model.readings import Reading
from .blind_spots import Reuse
from .curve import Curve
from .levels import Level
from .request import Request
from .timeline import Timeline


@dataclass(slots=True, eq=False, repr=False)
class Window:
    request: Request
    number: int  # the tracker's
    first: Reading
    start: Level  # moves with whatever happens while the window is paused
    counted_ago: int  # how many windows before this one Python's objects were counted for `start`
    began: float
    curve: Curve
    timeline: Timeline
    device: DeviceWindow
    modules: int
    promotions: int  # the garbage collector's, at the start
    children: int = 0  # what they held at the start
    most_children: int = 0
    pytests_since_last: int = 0  # what pytest kept between the last window and this one
    children_at_pause: int = 0
    tmpfs: int = 0
    tmpfs_file: str | None = None
    samples_objects: bool = False
    paused_at: Level | None = None
    reuse: Reuse | None = None
    memray: MemrayTrace | None = None
    lower_bounds: dict[str, str] = field(default_factory=dict)
    unmeasured: dict[str, str] = field(default_factory=dict)
