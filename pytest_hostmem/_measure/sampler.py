"""The threads that sample the open window: one for this process, and one for its children once there are any."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import weakref
from _thread import RLock
from collections.abc import Callable

from .. import _regions, _system
from .._probes.children import Children
from .threads import faults_and_waits
from .ticker import Ticker
from .window import Window

_BETWEEN_WINDOWS = 0.002
_LONG_WAIT = 0.002
_CHILDREN_PERIOD = 0.005

_samplers: weakref.WeakSet[Sampler] = weakref.WeakSet()


class Sampler:
    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self.window: Window | None = None
        self.lock = RLock()  # held while the window is read or changed
        self.children = Children()
        self._on_fault = on_fault
        self._own = Ticker(self._tick, on_fault)
        self._family = Ticker(self._tick_children, on_fault)
        self._due = 0.0
        self._waits = 0
        self._children_state: object = None
        self._paused_for_fork = False
        _samplers.add(self)

    def start(self) -> None:
        self._own.start()
        _regions.on_edge = self.sample_at_edge

    def stop(self) -> None:
        _regions.on_edge = None
        self._paused_for_fork = False
        self._own.stop()
        self._family.stop()

    def sample_at_edge(self) -> None:
        try:
            with self.lock:
                if self.window is not None:
                    self.window.sample(at_edge=True)
        except Exception as fault:  # this runs inside the user's test
            self._on_fault(fault)

    def _tick(self) -> float:
        # A second sleep since the last tick was a wait for the GIL, not a wait for a free core.
        sudden = _system.now() - self._due > _LONG_WAIT and faults_and_waits()[1] - self._waits >= 2
        period = _BETWEEN_WINDOWS
        with self.lock:
            if self.window is not None:
                period = self.window.sample(sudden=sudden)
        self._waits = faults_and_waits()[1]
        self._due = _system.now() + period
        if not self._family.running and self._own.running and self.children.exist():
            self._family.start()
        return period

    def _tick_children(self) -> float:
        """Reading who shares which page takes 5 to 25 ms a process, so it is done only when a child has changed."""
        window, began = self.window, _system.now()
        if window is None or not self.children.exist():
            self._children_state = None
            return _CHILDREN_PERIOD
        state = self.children.fingerprint()
        if state == self._children_state:
            return max(_CHILDREN_PERIOD, 20 * (_system.now() - began))
        held = self.children.held()
        if held is not None:
            self._children_state = state
            window.note_children(held)
        return max(_CHILDREN_PERIOD / 2, (_system.now() - began) / 2)

    def before_fork(self) -> None:
        self._paused_for_fork |= self._own.running
        self._own.stop()
        self._family.stop()

    def after_fork(self) -> None:
        if self._paused_for_fork:
            self._paused_for_fork = False
            self._own.start()


def _before_fork() -> None:
    if threading.active_count() == 1:  # with other threads about, Python warns with or without us
        for sampler in _samplers:
            sampler.before_fork()


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _after_fork(argument: object) -> int:
    for sampler in _samplers:
        sampler.after_fork()
    return 0


def _in_child() -> None:
    _regions.on_edge = None
    _samplers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
    # Python 3.12 warns about a fork in a process with threads, and ours must not cause that. 3.13 counts them
    # after these hooks have run, so the restart is left as a pending call for when `fork` has returned.
    if sys.version_info >= (3, 12):
        _later = functools.partial(ctypes.pythonapi.Py_AddPendingCall, _after_fork, None)
        os.register_at_fork(before=_before_fork, after_in_parent=_later)
