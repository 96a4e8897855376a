"""The clock that a test's time limit runs on. It stands still while we work."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Protocol

from .._capture.faults import OptionalStep
from .._host import system
from .._host.signals import LONGEST_HOLD, Hold

if sys.platform != "win32":
    _get_alarm = partial(signal.getitimer, signal.ITIMER_REAL)
    _set_alarm = partial(signal.setitimer, signal.ITIMER_REAL)


class Timer(Protocol):
    def put_off(self) -> None:
        """Delays the timer by `LONGEST_HOLD`.

        It must still fire, since our collections can run a finalizer that hangs.
        """

    def resume(self) -> None:
        """Restarts the timer with the time that it had left."""


class _Alarm:
    """The process's one alarm, whether pytest-timeout or the user's `signal.alarm` has set it."""

    _left = _interval = 0.0

    def put_off(self) -> None:
        self._left, self._interval = _get_alarm()
        if self._left:
            _set_alarm(self._left + LONGEST_HOLD, self._interval)

    def resume(self) -> None:
        if self._left and _get_alarm()[0]:  # unless it has rung or been cancelled meanwhile
            _set_alarm(self._left, self._interval)


class Clock:
    """Between `stop` and `start` no timer runs, and signal handlers wait. The pairs nest."""

    def __init__(self) -> None:
        self.timers: list[Timer] = [] if sys.platform == "win32" else [_Alarm()]
        # Is offered any exception from a delayed signal handler, and returns whether it will raise it later.
        self.keep_exception: Callable[[BaseException], bool] = lambda error: False
        self._depth = 0
        self._hold = Hold()
        # The seconds spent stopped, and when the current stop began. One tuple, so other threads read both at once.
        self._stops: tuple[float, float | None] = (0.0, None)

    def now(self) -> float:
        (lost, since), now = self._stops, system.now()
        return now - lost - (0 if since is None else min(now - since, LONGEST_HOLD))

    def stop(self) -> None:
        if self._depth:
            self._depth += 1
            return
        self._hold = Hold()
        self._hold.__enter__()
        self._depth, self._stops = 1, (self._stops[0], system.now())
        for timer in self.timers:
            timer.put_off()

    def start(self) -> None:
        __tracebackhide__ = True
        self._depth -= 1
        if self._depth:
            return
        self._stops = (system.now() - self.now(), None)
        for timer in self.timers:
            timer.resume()
        try:
            self._hold.release()
        except BaseException as error:
            if not self.keep_exception(error):
                raise


class GuardedStep:
    """An optional step, for which the clock is stopped."""

    def __init__(self, clock: Clock, optional: OptionalStep) -> None:
        self._clock = clock
        self._optional = optional

    def __enter__(self) -> None:
        self._clock.stop()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        __tracebackhide__ = True
        try:
            return self._optional.__exit__(kind, error, trace)
        finally:
            self._clock.start()
