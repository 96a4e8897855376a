"""Puts the timers of pytest-timeout's thread method and of `faulthandler_timeout` on the test's clock."""

from __future__ import annotations

import faulthandler
import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import pytest

from .._host import system
from .._host.signals import LONGEST_HOLD
from .._recording.clock import Clock

_SHORTEST_WAIT = 0.01  # seconds


def follow_timeouts(config: pytest.Config, clock: Clock) -> None:
    if hasattr(config.hook, "pytest_timeout_set_timer"):
        config.pluginmanager.register(_TimerThreads(clock))
    if config.pluginmanager.has_plugin("faulthandler") and float(config.getini("faulthandler_timeout") or 0):
        watchdog, patches = _Watchdog(clock), pytest.MonkeyPatch()
        patches.setattr(faulthandler, "dump_traceback_later", watchdog.set)
        patches.setattr(faulthandler, "cancel_dump_traceback_later", watchdog.cancel)
        config.add_cleanup(patches.undo)
        clock.timers.append(watchdog)


class _TimerThreads:
    """When pytest-timeout's thread wakes, it first waits for as long as the clock has stood still."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer) and any(each is item for each in thread.args):
                deadline = self._clock.now() + thread.interval
                thread.function = partial(self._call_at, deadline, thread.finished, thread.function)
        return result

    def _call_at(
        self, deadline: float, cancelled: threading.Event, function: Callable[..., object], *arguments: object
    ) -> None:
        while (left := deadline - self._clock.now()) > 0:
            if cancelled.wait(max(left, _SHORTEST_WAIT)):
                return
        function(*arguments)


class _Watchdog:
    """faulthandler's timer can be neither read nor paused, so this stands in for the calls that set and cancel it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._set = faulthandler.dump_traceback_later
        self._cancel = faulthandler.cancel_dump_traceback_later
        self._set_again: Callable[[float], None] | None = None
        self._timeout = self._deadline = 0.0
        self._pid = system.getpid()

    def set(self, timeout: float, *arguments: Any, **options: Any) -> None:
        self._set(timeout, *arguments, **options)
        self._timeout, self._deadline = timeout, self._clock.now() + timeout
        # pytest gives a descriptor that stays open. A test's own file may be closed by the time that we need it.
        is_pytests = isinstance(options.get("file"), int) and not (arguments or options.get("repeat"))
        self._set_again = partial(self._set, **options) if is_pytests else None

    def cancel(self) -> None:
        self._set_again = None
        self._cancel()

    def put_off(self) -> None:
        self._move(self._deadline - self._clock.now(), LONGEST_HOLD)

    def resume(self) -> None:
        left = self._deadline - self._clock.now()
        # The dump's first line gives the timeout, so a test that has hardly begun gets the user's own figure.
        self._move(self._timeout if left > 0.9 * self._timeout else left, 0)

    def _move(self, left: float, extra: float) -> None:
        # A forked child would wait for ever for the timer's thread, which only its parent has.
        if self._set_again and left > 0 and self._pid == system.getpid():
            self._set_again(left + extra)
