"""A background thread that the tests do not notice.

It is a bare `_thread`, so `threading.enumerate()` and coverage tools never see it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import sys
import threading
from _thread import LockType, get_native_id
from collections.abc import Callable

from . import system
from .lookout import Lookout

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
    def __init__(
        self, tick: Callable[[], float], on_fault: Callable[[Exception], None], lookout: Lookout
    ) -> None:
        """`tick` returns the least seconds until its next call."""
        self._tick = tick
        self._on_fault = on_fault
        self.lookout = lookout  # `tick` may replace it
        self._ident: int | None = None
        self._native_id = 0

    @property
    def running(self) -> bool:
        return self in _running

    def start(self) -> None:
        if self.running:
            return
        self._stopped = system.new_lock()
        self._stopped.acquire()
        _running.add(self)
        try:
            self._ident = system.start_thread(self._run, (self._stopped,))
        except RuntimeError as fault:  # no more threads are allowed
            _running.discard(self)
            self._on_fault(fault)

    def wake(self) -> None:
        if self.running:
            self.lookout.interrupt()
        else:
            self.start()

    def _run(self, stopped: LockType) -> None:
        self._native_id = get_native_id()
        _ask_for_short_slices()
        try:
            while self.running and stopped is self._stopped:
                period = self._tick()
                if self.running:
                    self.lookout.wait(period)
        except Exception as fault:
            self._on_fault(fault)
        finally:
            stopped.release()

    def stop(self) -> None:
        """Returns once the kernel no longer counts the thread."""
        _paused_for_fork.discard(self)
        if not self.running or self._ident == system.thread_ident():
            return
        _running.discard(self)
        self.lookout.interrupt()
        deadline = system.now() + _PATIENCE
        self._stopped.acquire(timeout=_PATIENCE)
        with contextlib.suppress(OSError):
            while system.now() < deadline:
                system.stat(f"/proc/self/task/{self._native_id}")


_running: set[Ticker] = set()
_paused_for_fork: set[Ticker] = set()


def _before_fork() -> None:
    if threading.active_count() == 1:  # with other threads about, Python warns with or without us
        for _ in range(2):  # one ticker may have been starting another
            for ticker in list(_running):
                ticker.stop()
                _paused_for_fork.add(ticker)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _after_fork(argument: object) -> int:
    while _paused_for_fork:
        _paused_for_fork.pop().start()
    return 0


def _in_child() -> None:
    _running.clear()
    _paused_for_fork.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
    # Python 3.12 warns about a fork in a process with threads, and ours must not cause that. 3.13 counts them
    # after these hooks have run, so the restart is left as a pending call for when `fork` has returned.
    if sys.version_info >= (3, 12):
        _later = functools.partial(ctypes.pythonapi.Py_AddPendingCall, _after_fork, None)
        os.register_at_fork(before=_before_fork, after_in_parent=_later)
