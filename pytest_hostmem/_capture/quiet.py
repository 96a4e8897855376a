"""The fast path for a window in which nothing happens, as in most tests of a large suite.

Between two tests our code runs with cold caches, at microseconds a line. So such a window opens and closes in one
call into C each, and its start stays packed. At the first sign of activity it is unpacked, and measured in full.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass

from .._devices.meter import DeviceMeter
from .._host import system
from .._host.poller import NEVER
from .._host.process import LinuxProcess
from .._model.accuracy import SMALLEST_STEP
from .._model.capture import QuietCapture
from .._model.readings import Reading
from .._native import core
from .outside import OutsideWatch
from .request import Request
from .watcher import Watcher
from .window import Window

_FAR = 4 * SMALLEST_STEP  # more than pytest's reports can have moved between two tests


@dataclass(slots=True, eq=False, repr=False)
class FastPath:
    process: LinuxProcess
    watcher: Watcher
    outside: OutsideWatch
    device: DeviceMeter

    def open(self, request: Request, resting: Reading) -> Window | None:
        """Opens a quiet window, or returns `None` if it cannot. `resting` is where the last window ended."""
        watcher, process = self.watcher, self.process
        has_children = bool(watcher.has_children or self.outside.children_now)
        # When a verdict depends on the figures, even an idle child must be checked for GPU use.
        if watcher.death or (has_children and (request.is_careful or not self.outside.children_are_idle())):
            return None
        if (device := self.device.open_unused(resting.locked, request.device)) is None:
            return None
        wakes_at = request.listener.next_level(resting.host) if request.listener else NEVER
        with watcher.lock:
            # The watcher has yet to meet the children, and nothing else would wake it.
            if has_children and not watcher.has_children:
                return None
            opened = core.open_quietly(
                process.status, resting.host, resting.locked, _FAR, wakes_at, has_children
            )
            if opened is None:
                return None
            window = Window(request, opened[0], 2 * opened[0], device, len(sys.modules))
            if has_children:
                self.outside.begin_beside_idle_children(window)
            window.packed, watcher.window = opened[1], window
        return window

    def close(self, window: Window) -> QuietCapture | None:
        ended, watcher = system.now(), self.watcher
        if self.outside.files.have_changed() or (device := window.device.figures_if_unused()) is None:
            return None
        if (has_children := window.sightings is not None) and not self.outside.children_are_idle():
            return None
        with watcher.lock:  # the watcher can unpack it at any moment
            closed = window.packed and core.close_if_quiet(
                window.number, window.packed, SMALLEST_STEP, has_children
            )
            if not closed:
                return None
            watcher.window = None
        host, rss, fields = closed
        last, began = tuple.__new__(Reading, fields), window.began
        rise = max(last.host - host, 0)
        figures = system.wall_time(began), ended - began, host, rss, last, rise, device.gpu_peak, window.epoch
        return tuple.__new__(QuietCapture, figures)
