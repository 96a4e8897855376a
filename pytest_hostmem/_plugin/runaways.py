"""Under the limit: ends the processes that a stopped test has started, and wakes a test that waits for them."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from .._capture.outside import OutsideWatch
from .._host import forks, system
from .._host.signals import handler_of

_GRACE = 0.5  # seconds in which the stopped test can end them in its own way
_LARGE_SHARE = 4  # a process counts as large down to a quarter of the largest


class Runaways:
    """The processes of a stopped test.

    Killing is the last resort: a pool whose idle worker was killed hangs at exit.
    """

    def __init__(self, outside: OutsideWatch) -> None:
        self._outside = outside
        self._started: dict[int, int] = {}  # by pid, what each held
        self._deadline: float | None = None

    def note(self) -> None:
        self._started |= self._outside.started_children()
        self._deadline = self._deadline or system.now() + _GRACE

    def end_all_if_due(self, *, at_once: bool) -> bool:
        """Kills them all once the grace is over, during the test's call. Returns whether it is still waiting."""
        if self._deadline and (at_once or system.now() >= self._deadline):
            self.note()
            self._deadline = None
            self._outside.end_children(self._started.keys())
        return self._deadline is not None

    def end_the_large(self) -> None:
        """Kills the large ones after the teardown, so that they do not burden the next test."""
        if self._started:
            self.note()
            least = max(self._started.values()) // _LARGE_SHARE
            self._outside.end_children({pid for pid, held in self._started.items() if held >= least})


class Doorbell:
    """Wakes a main thread that waits for a child. That runs no Python, so only a signal's handler can get it out.

    The signal is one that is ignored by default, so a late one does nothing.
    """

    def __init__(self, answer: Callable[[FrameType | None], None]) -> None:
        self._answer = answer
        self._thread: int | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        self._answer(frame)

    def install(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if sys.platform == "linux" and is_main and signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # in a subinterpreter
                signal.signal(signal.SIGURG, self)
                self._thread = system.thread_ident()

    def remove(self) -> None:
        if self._thread:
            self._thread = None
            _remove_any()

    def ring(self) -> None:
        if (thread := self._thread) and signal.getsignal(signal.SIGURG) is self:
            signal.pthread_kill(thread, signal.SIGURG)


def _remove_any() -> None:
    if isinstance(handler_of(signal.SIGURG), Doorbell):
        signal.signal(signal.SIGURG, signal.SIG_DFL)


if sys.platform == "linux":
    forks.in_child.append(_remove_any)
