"""Enforces the limit, on the watcher's thread, as the memory of a test and its children rises."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Iterable
from types import FrameType

import pytest

from .._capture.meter import Meter
from .._host import system, threads
from .._host.ownership import Owner, Ownership
from .._model.place import Place
from .._model.sizes import MiB
from .._model.stack import Stack
from .._native import core
from .._recording.publisher import Publisher
from .._recording.rises import RiseNotes
from .runaways import Doorbell, Runaways

OWN_LIMIT = pytest.StashKey[int]()  # of a case that --hostmem-fit tries out
_OWN_SHARE = MiB  # a test that has taken less than this is not the one to stop
# A test that catches the exception is stopped again after this much more. Sooner would cut its `finally` blocks
# short.
_STOPPED_AGAIN_AFTER = 64 * MiB
_RETRY = 0.002  # seconds

# Look these up by index, since an attribute is shared with any library that sets its `argtypes`.
_set_async_exception = ctypes.pythonapi["PyThreadState_SetAsyncExc"]
_add_pending_call = ctypes.pythonapi["Py_AddPendingCall"]
_is_true = ctypes.pythonapi["PyObject_IsTrue"]


class LimitExceeded(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """Not an `Exception`, so that the test's own handlers let it through."""

    __module__ = "builtins"  # so that pytest shows the bare name

    def __init__(self, msg: str = "stopped by --hostmem-limit", pytrace: bool = True) -> None:
        super().__init__(msg, pytrace)


class _PendingStop:
    """Raises the stop from `__bool__`, which the main thread runs as a pending call between two instructions.

    Under a trace function, Python 3.11 spins for ever if another call is queued meanwhile. So the watcher queues none
    until this one is over, and tracing is suspended where the tracker could queue its own.
    """

    watch: Watch | None = None

    @staticmethod
    def _stop() -> bool:
        __tracebackhide__ = True
        try:
            if _pending.watch is not None and _pending.watch.may_stop_at(sys._getframe(1)):
                raise LimitExceeded
            return False
        finally:
            _pending.watch = None

    __bool__ = staticmethod(functools.partial(core.unseen, _stop) if core else _stop)


_pending = _PendingStop()


class Watch:
    """Watches one test under the limit."""

    def __init__(
        self, publisher: Publisher, ownership: Ownership, meter: Meter, limit: int, *, may_interrupt: bool
    ) -> None:
        self.reached: int | None = (
            None  # the most host memory over the limit, with the children's less their imports
        )
        self.stack: tuple[Place, ...] = ()
        self.interrupted = False
        self._notes = RiseNotes(publisher, ownership)
        self._ownership = ownership
        self._meter = meter
        self._limit = limit
        self._may_interrupt = may_interrupt
        self._older_threads = (
            {thread.ident for thread in threading.enumerate()} if self._may_interrupt else set()
        )
        self._is_armed = False
        self._stop_from = 0  # the host memory from which the test may be stopped again
        self._over: tuple[int, Stack] | None = None  # while a stop is wanted and has not been made
        self._has_signalled = False
        meter.outside.begin_limit()
        self._runaways = Runaways(meter.outside)
        self._doorbell = Doorbell(self._stop_at)
        self._blames_children = False

    def __enter__(self) -> None:
        """The test can be interrupted inside the block. Its teardown must run to the end."""
        self._is_armed = True
        if self._may_interrupt:
            self._doorbell.install()

    def __exit__(self, *exception: object) -> None:
        self._is_armed, self._over = False, None
        self._doorbell.remove()

    def end_children(self) -> None:
        """Kills the large children of a stopped test, after its teardown."""
        self._runaways.end_the_large()
        if self.interrupted and self._blames_children:
            self._meter.outside.wait_for_children()  # or the next test is blamed for the rest of the job

    def next_level(self, floor: int) -> int:
        children = self._meter.outside.children_without_imports()
        over_limit = max(max(self._limit + 1, (self.reached or 0) + MiB) - children, floor + _OWN_SHARE)
        return min(self._notes.next_level(floor), over_limit)

    def hear(self, host: int, height: int, stack: Stack) -> None:
        self._notes.hear(host, height, stack)
        outside = self._meter.outside
        total, height = host + outside.children_without_imports(self._limit - host), max(height, 0)
        if total > self._limit and height + outside.children_rise >= _OWN_SHARE:
            self.reached = max(self.reached or 0, total)
            if self._may_interrupt and self._is_armed and total >= self._stop_from:
                self._blames_children = outside.children_rise > height
                self._over = self._over or (total, self._test_stack() if self._blames_children else stack)

    def hear_of_a_child(self, host: int, taken: int) -> None:
        """Its peak can have fallen between two polls. It is too late to stop the test, but not to fail it."""
        if host + taken > self._limit and taken >= _OWN_SHARE:
            self.reached = max(self.reached or 0, host + taken)

    def _test_stack(self) -> Stack:
        polling = self._meter.polling
        return Stack(running=polling.dump.stacks().get(polling.test_thread, ()))

    def seconds_to_wait(self) -> float | None:
        is_second_stop = bool(self._over and self.interrupted)
        if self._over and self._is_armed:
            if self._blames_children:
                self._runaways.note()
                self._doorbell.ring()
            self._interrupt()
        has_runaways = self._is_armed and self._runaways.end_all_if_due(at_once=is_second_stop)
        if self._has_signalled and sys.version_info < (3, 12):
            _withdraw_signal()
        return _RETRY if self._over or self._has_signalled or has_runaways else None

    def _interrupt(self) -> None:
        polling = self._meter.polling
        stacks = polling.dump.stacks()
        is_main = polling.test_thread == threading.main_thread().ident
        if is_main and _pending.watch is None:
            _pending.watch = self
            if _add_pending_call(_is_true, ctypes.py_object(_pending)) != 0:
                _pending.watch = None  # Python's queue is full, so try again
        others = set() if self._has_signalled else self._allocating_threads() - {polling.test_thread}
        for thread in others if is_main else {*others, polling.test_thread}:
            if self._is_users_call(frame.file for frame in stacks.get(thread, ())):
                self._has_signalled = True
                _set_async_exception(ctypes.c_ulong(thread), ctypes.py_object(LimitExceeded))
                if thread == polling.test_thread:
                    self._note_stop()

    def _allocating_threads(self) -> set[int]:
        """The thread whose blocks hold the most. Without the tracker, all those that this test has started."""
        idents = {thread.native_id: thread.ident or 0 for thread in threading.enumerate()}
        if not self._meter.tracker.is_on:
            return set(idents.values()) - self._older_threads
        held: collections.Counter[int] = collections.Counter()
        for block in self._meter.blocks_of_open_window():
            held[block.thread] += block.resident
        return {idents[thread] for thread, _ in held.most_common(1) if thread in idents}

    def _stop_at(self, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if self.may_stop_at(frame):
            raise LimitExceeded

    def may_stop_at(self, frame: FrameType | None) -> bool:
        files = []
        while frame is not None:
            files.append(frame.f_code.co_filename)
            frame = frame.f_back
        if not (self._over and self._is_users_call(files)):
            return False
        self._note_stop()
        return True

    def _note_stop(self) -> None:
        if over := self._over:
            self.stack = self.stack or self._notes.places(over[1])
            self.interrupted, self._stop_from, self._over = (
                True,
                (self.reached or 0) + _STOPPED_AGAIN_AFTER,
                None,
            )

    def _is_users_call(self, files: Iterable[str]) -> bool:
        """Whether the user's code is running, and not pytest's, in which an exception would end the run."""
        owners = (owner for owner in map(self._ownership.of, files) if owner in (Owner.USER, Owner.RUNNER))
        return self._is_armed and next(owners, None) is Owner.USER


class _Withdrawn(Exception):
    """Raised in the watcher's own thread."""


def _withdraw_signal() -> None:
    """Clears the flag for pending exceptions, of which Python 3.11 has one for all threads.

    While it is set for a blocked thread, any traced thread spins for ever. Taking an exception clears it, and it is
    set again when the other thread next runs.
    """
    if threads.is_ours():
        with contextlib.suppress(_Withdrawn):
            _set_async_exception(ctypes.c_ulong(system.thread_ident()), ctypes.py_object(_Withdrawn))
            system.now()
