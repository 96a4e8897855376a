"""One stretch of measurement while it is open: a test, a wide fixture's setup, or the collection of a file."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .._host import system
from .._host.tracker import unpack_opening
from .._model.frozen import EMPTY
from .child_growth import ChildLevel
from .curve import Curve
from .levels import Level
from .timeline import Timeline

if TYPE_CHECKING:
    from .._devices.backend import DeviceWindow
    from .._host.memray import MemrayTrace
    from .._leaks.live.loop import Loop
    from .blind_spots import Reuse
    from .request import Request
    from .sightings import Sightings


class Window:
    """`start`, `first`, `curve` and `timeline` exist only after `start_at` or `unpack`."""

    packed: bytes | None = None  # its start, while it is quiet
    children = 0  # what the children held at the start
    most_children = 0
    child_level = ChildLevel()  # when the window last opened, paused or resumed
    children_kept = 0  # what they had kept by then
    sightings: Sightings | None = None
    children_due = 0.0  # when the children are next polled
    reading_due = 0.0  # when their page tables may next be read
    spoiled_readings = 0
    tmpfs = 0
    tmpfs_file: str | None = None
    kept_files: Mapping[str, int] = EMPTY  # the growth of each file that only this process keeps alive
    paused_at: Level | None = None
    reuse: Reuse | None = None
    memray: MemrayTrace | None = None
    loop: Loop | None = None  # once something has piled up in it, or a step was marked

    def __init__(self, request: Request, number: int, epoch: int, device: DeviceWindow, modules: int) -> None:
        self.request = request
        self.number = number  # the tracker's
        self.epoch = epoch
        self.device = device
        self.modules = modules
        self.lower_bounds: dict[str, str] = {}
        self.unmeasured: dict[str, str] = {}
        self.began = system.now()

    def start_at(self, start: Level) -> None:
        self.start = start  # moves with whatever happens while the window is paused
        self.first = start.reading
        self.curve = Curve(self.first, start.tracked and start.tracked.touched)
        self.timeline = Timeline(self.began, self.first.host)

    def has_imported(self) -> bool:
        """Whether it imported a module. `modules` counts those loaded before it opened or while it was paused."""
        return (0 if self.paused_at else len(sys.modules)) > self.modules

    def unpack(self) -> None:
        if self.packed:
            (reading, tracked), self.packed = unpack_opening(self.packed), None
            self.start_at(Level(reading, tracked))
