"""Reacts, on the sampler's thread, to a test's memory rising: writes the journal, and enforces the limit."""

from __future__ import annotations

import ctypes

import pytest

from .._attribution.bytecode import line_of
from .._attribution.lateness import true_stack
from .._attribution.ownership import Owner, Ownership
from .._capture.threads import Threads
from .._capture.window import notable_rise
from .._host import system
from .._model.place import Place
from .._model.records import Policy
from .._model.sizes import MiB
from .._model.stack import Origin, Stack
from .._storage.entries import Rise
from .publisher import Publisher

_DEEPEST = 8
_set_async_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc


class LimitExceeded(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """Not an `Exception`, so that the test's own handlers let it through."""

    __module__ = "builtins"  # so that pytest shows the bare name

    def __init__(self, msg: str = "stopped by --hostmem-limit", pytrace: bool = True) -> None:
        super().__init__(msg, pytrace)


class Watch:
    """One test's."""

    def __init__(self, publisher: Publisher, ownership: Ownership, threads: Threads, policy: Policy) -> None:
        self.reached: int | None = None  # the most host memory over the limit
        self.stack: tuple[Place, ...] = ()
        self.interrupted = False
        self._armed = False
        self._publisher = publisher
        self._ownership = ownership
        self._threads = threads
        self._policy = policy
        self._noted = 0
        self._interrupted_at = 0

    def __enter__(self) -> None:
        """The test can be interrupted inside the block. Its teardown must run to the end."""
        self._armed = True

    def __exit__(self, *exception: object) -> None:
        self._armed = False

    def __call__(self, host: int, height: int, origin: Origin) -> None:
        if height - self._noted >= notable_rise(self._noted):
            self._noted = height
            self._publisher.note(Rise(host, height, system.wall_time(system.now()), self._places(origin)))
        limit = self._policy.limit
        if limit is None or host <= limit or height < MiB:
            return
        self.reached = max(self.reached or 0, host)
        # Once is enough, unless the test catches it and goes on. More would cut its `finally` blocks short.
        if not self._policy.report_only and host >= self._interrupted_at + 64 * MiB * self.interrupted:
            self._interrupt(host, origin)

    def _interrupt(self, host: int, origin: Origin) -> None:
        stacks = {self._threads.allocating: origin.stack, self._threads.main: self._threads.main_stack()}
        for thread, stack in stacks.items():
            if self._is_in_users_call(stack):
                self.stack = self.stack or self._places(origin)
                self.interrupted, self._interrupted_at = True, host
                # It arrives at the thread's next call. Withdrawing one would hang a traced Python 3.11.
                _set_async_exception(ctypes.c_ulong(thread), ctypes.py_object(LimitExceeded))

    def _is_in_users_call(self, stack: Stack) -> bool:
        """An exception inside pytest's own code would end the run."""
        for code, _ in stack:
            owner = self._ownership.of(code.co_filename)
            if owner in (Owner.USER, Owner.RUNNER):
                return owner is Owner.USER and self._armed
        return False

    def _places(self, origin: Origin) -> tuple[Place, ...]:
        stack = true_stack(origin, self._ownership.is_users) or origin.stack
        frames = [(code, offset) for code, offset in stack if self._ownership.is_users(code.co_filename)]
        return tuple(
            Place(self._ownership.display(c.co_filename), line_of(c, offset))
            for c, offset in frames[:_DEEPEST]
        )
