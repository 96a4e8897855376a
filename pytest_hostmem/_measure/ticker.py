"""A background thread that the tests do not notice.

It is a bare `_thread`, so `threading.enumerate()` and coverage tools never see it.
"""

from __future__ import annotations

import contextlib
from _thread import allocate_lock, get_ident, get_native_id, start_new_thread
from collections.abc import Callable

from .. import _system

_PATIENCE = 2.0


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
