"""Background threads that the tests do not notice.

They are bare `_thread`s, so `threading.enumerate()` and coverage tools never see them. They block every signal, and
stop around a fork.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from _thread import LockType, get_native_id
from collections.abc import Callable, Iterator
from typing import Protocol

from . import forks, system

_PATIENCE = 2.0  # seconds for a thread to end


class Restartable(Protocol):
    def start(self) -> None: ...
    def stop(self) -> None: ...


running: dict[Restartable, None] = {}  # in the order of their starts
_paused_for_fork: list[Restartable] = []
_idents: set[int] = set()


def is_ours() -> bool:
    return system.thread_ident() in _idents


class Sleeper:
    def __init__(self) -> None:
        self._asleep = system.new_lock()
        self._asleep.acquire()

    def sleep(self, seconds: float) -> bool:
        """Returns whether it was woken."""
        return self._asleep.acquire(timeout=seconds)

    def wake(self) -> None:
        """Ends the present sleep, or else the next."""
        with contextlib.suppress(RuntimeError):  # already done
            self._asleep.release()


@contextlib.contextmanager
def all_signals_blocked() -> Iterator[None]:
    """Blocks signals while a thread starts.

    It inherits the mask, and would otherwise take those that a test blocked.
    """
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # it runs handlers, which can raise
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class BackgroundThread:
    def __init__(
        self, step: Callable[[], None], wake: Callable[[], None], on_fault: Callable[[Exception], None]
    ) -> None:
        """`step` is called again and again, and sleeps by itself. `wake` ends that sleep."""
        self._step = step
        self._wake = wake
        self._on_fault = on_fault
        self._native_id = 0

    def start(self) -> None:
        if self in running:
            return
        self._stopped = system.new_lock()
        self._stopped.acquire()
        running[self] = None
        try:
            with all_signals_blocked():
                system.start_thread(self._run, (self._stopped,))
        except RuntimeError as fault:  # no more threads are allowed
            del running[self]
            self._on_fault(fault)

    def _run(self, stopped: LockType) -> None:
        self._native_id = get_native_id()
        _idents.add(system.thread_ident())
        try:
            while self in running and stopped is self._stopped:
                self._step()
        except Exception as fault:
            self._on_fault(fault)
        finally:
            _idents.discard(system.thread_ident())
            stopped.release()

    def stop(self) -> None:
        """Returns once the kernel no longer counts the thread."""
        if not forget(self) or is_ours():
            return
        self._wake()
        deadline = system.now() + _PATIENCE
        self._stopped.acquire(timeout=_PATIENCE)
        with contextlib.suppress(OSError):
            while system.now() < deadline:
                system.stat(f"/proc/self/task/{self._native_id}")


def forget(thread: Restartable) -> bool:
    """Returns whether it was running."""
    if thread in _paused_for_fork:
        _paused_for_fork.remove(thread)
    return running.pop(thread, False) is None


def _stop_for_fork() -> None:
    for thread in reversed(list(running)):
        thread.stop()
        _paused_for_fork.append(thread)


def _restart_after_fork() -> None:
    while _paused_for_fork:
        # If no more threads are allowed, the edges of each window are still read.
        with contextlib.suppress(OSError):
            _paused_for_fork.pop().start()


forks.stop_threads.append(_stop_for_fork)
forks.restart_threads.append(_restart_after_fork)
if hasattr(os, "register_at_fork"):
    for _of_the_parent in (running, _paused_for_fork, _idents):
        os.register_at_fork(after_in_child=_of_the_parent.clear)
