"""The threads that sample the open window: one for this process, and one for its children once there are any."""

from __future__ import annotations

import os
from _thread import RLock
from collections.abc import Callable

from .. import _regions
from .._host import lookout, system
from .._host.children import Children
from .._host.process import ProcessProbe, Reading
from .._host.threads import Ticker
from .._model.sizes import MiB
from .window import Window

_BETWEEN_WINDOWS = 0.002
_LONG_WAIT = 0.002
_LONGEST_SILENCE = 0.5
_STAYS_ALERT = 0.25
_SKIMMING_STEP = 3 * MiB
_CHILDREN_PERIOD = 0.005
_UNTIL_WOKEN = 3600.0


class Sampler:
    def __init__(self, process: ProcessProbe, on_fault: Callable[[Exception], None]) -> None:
        self.lock = RLock()  # held while the window is read or changed
        self.children = Children()
        self._window: Window | None = None
        self._process = process
        self._on_fault = on_fault
        self._lookout = lookout.for_host()
        self._own = Ticker(self._tick, on_fault, self._lookout)
        self._family = Ticker(self._tick_children, on_fault, lookout.Timer())
        self._set_family_idle(True)
        self._alert_until = 0.0
        self._children_state: object = None

    def start(self) -> None:
        self._own.start()
        _regions.on_edge = self.sample_at_edge

    def stop(self) -> None:
        _regions.on_edge = None
        self._own.stop()
        self._family.stop()

    def attach(self, window: Window | None) -> None:
        with self.lock:
            self._window = window
            if window is not None:
                self._expect(window.last, window.due)

    def detach(self, window: Window) -> None:
        """Takes a last sample."""
        with self.lock:
            self._window = None
            self._sample(window, at_edge=True)

    def sample_at_edge(self) -> None:
        try:
            with self.lock:
                if window := self._window:
                    self._sample(window, at_edge=True)
                    self._expect(window.last, window.due)
        except Exception as fault:  # this runs inside the user's test
            self._on_fault(fault)

    def _sample(self, window: Window, *, sudden: bool = False, at_edge: bool = False) -> float:
        if calm := self._lookout.calm_since(window.sampled_at):
            window.catch_up(calm)
        return window.sample(sudden=sudden, at_edge=at_edge)

    def _expect(self, seen: Reading, due: float | None = None, headroom: int = 0, step: int = 0) -> None:
        high = 0 if self._process.sampled_because else seen.high
        moment = system.now()
        deadline = moment if moment < self._alert_until and not headroom else due or moment + _LONGEST_SILENCE
        self._lookout.expect(deadline, seen.host, seen.file, seen.locked, high, seen.host + headroom, step)

    def _tick(self) -> float:
        period = _BETWEEN_WINDOWS
        with self.lock:
            if window := self._window:
                before, sudden = window.last.host, self._lookout.gil_wait() > _LONG_WAIT
                period = self._sample(window, sudden=sudden)
                if sudden and window.last.host - before >= MiB and not window.is_skimming:
                    # Python that takes memory and runs on is seen sooner by a thread already queueing for the GIL.
                    self._alert_until = system.now() + _STAYS_ALERT
                self._expect(window.last, window.due, window.headroom, _SKIMMING_STEP * window.is_skimming)
            else:
                self._expect(self._process.read())
        if self._family_is_idle and self._own.running and self.children.exist():
            self._set_family_idle(False)
            self._family.wake()
        return period

    def _set_family_idle(self, is_idle: bool) -> None:
        self._family_is_idle = is_idle
        self._lookout.want_children(is_idle and not self.children.unavailable)

    def _tick_children(self) -> float:
        """Reading who shares which page takes 5 to 25 ms a process, so it is done only when a child has changed."""
        window, began = self._window, system.now()
        if not self.children.exist():
            self._children_state = None
            self._set_family_idle(True)
            return _UNTIL_WOKEN
        if window is None:
            self._children_state = None
            return _CHILDREN_PERIOD
        state = self.children.fingerprint()
        if state == self._children_state:
            return max(_CHILDREN_PERIOD, 20 * (system.now() - began))
        held = self.children.held()
        if held is not None:
            self._children_state = state
            window.note_children(held)
            lookout.BELL.value = 1  # for the timeline
        return max(_CHILDREN_PERIOD / 2, (system.now() - began) / 2)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_regions, "on_edge", None))
