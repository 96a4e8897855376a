"""A background thread that the tests do not notice.

It is a bare `_thread`, so `threading.enumerate()` and coverage tools never see it.
"""

from __future__ import annotations

import contextlib
import ctypes
import platform
import sys
from _thread import allocate_lock, get_ident, get_native_id, start_new_thread
from collections.abc import Callable

from .. import _system

_PATIENCE = 2.0
_SLICE_NS = 100_000
_IS_LINUX_64 = sys.platform == "linux" and sys.maxsize > 2**32
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}.get(platform.machine()) if _IS_LINUX_64 else None


class _SchedulingAttributes(ctypes.Structure):
    _fields_ = (
        *(("size", ctypes.c_uint32), ("policy", ctypes.c_uint32), ("flags", ctypes.c_uint64)),
        *(("nice", ctypes.c_int32), ("priority", ctypes.c_uint32)),
        *(("runtime", ctypes.c_uint64), ("deadline", ctypes.c_uint64), ("period", ctypes.c_uint64)),
    )


def _ask_for_short_slices() -> None:
    """Since Linux 6.12 such a thread runs as soon as it wakes, also when every core is busy. It gets no more time."""
    if _SCHED_SETATTR is not None:
        libc = ctypes.PyDLL(None)
        policy, nice = libc.sched_getscheduler(0), libc.getpriority(0, 0)
        attributes = _SchedulingAttributes(
            ctypes.sizeof(_SchedulingAttributes), policy, 0, nice, 0, _SLICE_NS
        )
        if policy == 0:  # the ordinary one
            libc.syscall(
                ctypes.c_long(_SCHED_SETATTR), ctypes.c_long(0), ctypes.byref(attributes), ctypes.c_long(0)
            )


class Ticker:
    def __init__(self, tick: Callable[[], float], on_fault: Callable[[Exception], None]) -> None:
        """`tick` returns the seconds until its next call."""
        self._tick = tick
        self._on_fault = on_fault
        self.running = False
        self.ident: int | None = None
        self._native_id = 0

    def start(self) -> None:
        if self.running:
            return
        self._stop, self._stopped = allocate_lock(), allocate_lock()
        self._stop.acquire()
        self._stopped.acquire()
        self.ident = start_new_thread(self._run, ())
        self.running = True

    def _run(self) -> None:
        stop, stopped = self._stop, self._stopped
        self._native_id = get_native_id()
        _ask_for_short_slices()
        try:
            while not stop.acquire(timeout=self._tick()):
                pass
        except Exception as fault:
            self._on_fault(fault)
        finally:
            stopped.release()

    def stop(self) -> None:
        """Returns once the kernel no longer counts the thread."""
        if not self.running or self.ident == get_ident():
            return
        self.running = False
        self._stop.release()
        deadline = _system.now() + _PATIENCE
        self._stopped.acquire(timeout=_PATIENCE)
        with contextlib.suppress(OSError):
            while _system.now() < deadline:
                _system.stat(f"/proc/self/task/{self._native_id}")
