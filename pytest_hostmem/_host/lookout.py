"""What a sampling thread sleeps on.

Each time that such a thread takes the GIL, the test loses 50 to 500 µs. The C extension polls without it, and
wakes the thread only for news. Without the extension the thread wakes every period.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from functools import cache, partial
from typing import Protocol

from . import system

try:
    from . import _lookout as extension
except ImportError:
    extension = None  # type: ignore[assignment]

__all__ = ["BELL", "Calm", "Lookout", "Timer", "extension", "faults_and_sleeps", "for_cards", "for_host"]

# Set its value to 1, from any thread or from C, to have the host sampled although its memory has not moved.
BELL = ctypes.c_int.from_address(extension.BELL) if extension else ctypes.c_int()

if sys.platform == "linux":
    import resource

    _own_usage = partial(resource.getrusage, resource.RUSAGE_THREAD)

    def faults_and_sleeps() -> tuple[int, int]:
        """The calling thread's page faults, and how often it has gone to sleep."""
        usage = _own_usage()
        return usage.ru_minflt, usage.ru_nvcsw

else:

    def faults_and_sleeps() -> tuple[int, int]:
        return 0, 0


# The fields of a reading, the clock, the process's CPU time, and the rise since the poll before.
Calm = tuple[tuple[int, ...], float, float, int]


class Lookout(Protocol):
    def wait(self, period: float, /) -> None:
        """Sleeps for `period` seconds, and may sleep on until there is news or the deadline has passed."""

    def interrupt(self) -> None:
        """Ends the present wait, or else the next."""

    def expect(self, deadline: float, /, *levels: int) -> None:
        """`levels` are no news: host, file-backed and locked bytes, the high-water mark, and a ceiling.

        Nor is a rise up to the ceiling, as long as no Python has run: it must be the same call's.
        A sixth value is the least move that counts, if that is to be more than 64 KiB.
        """

    def want_children(self, wanted: bool, /) -> None:
        """Whether it is news that the process has a child."""

    def calm_since(self, moment: float, /) -> Calm | None:
        """The last poll that brought no news, if it is later."""

    def gil_wait(self) -> float:
        """The seconds that the last wait spent on getting the GIL back."""


class Timer:
    """A lookout that never polls."""

    def __init__(self) -> None:
        self._asleep = system.new_lock()
        self._asleep.acquire()
        self._gil_wait = 0.0

    def wait(self, period: float, /) -> None:
        due, sleeps = system.now() + period, faults_and_sleeps()[1]
        self._asleep.acquire(timeout=period)
        # A second sleep was a wait for the GIL, not a wait for a free core.
        self._gil_wait = system.now() - due if faults_and_sleeps()[1] - sleeps >= 2 else 0.0

    def interrupt(self) -> None:
        with contextlib.suppress(RuntimeError):  # already done
            self._asleep.release()

    def expect(self, deadline: float, /, *levels: int) -> None:
        """Every period counts as news."""

    def want_children(self, wanted: bool, /) -> None:
        """Every period counts as news."""

    def calm_since(self, moment: float, /) -> Calm | None:
        return None

    def gil_wait(self) -> float:
        return self._gil_wait


def for_host() -> Lookout:
    """News is host memory that moves, or the bell."""
    status = _status_of(system.getpid())
    return Timer() if status is None else extension.for_host(status)


def for_cards(list_processes: int, cards: tuple[int, ...]) -> Lookout:
    """Takes the addresses of NVML's function and handles. News is a change in its answers, or in shared pages."""
    status = _status_of(system.getpid())
    return Timer() if status is None else extension.for_cards(status, list_processes, cards)


@cache
def _status_of(pid: int) -> int | None:
    try:
        return system.open_aside("/proc/self/status", os.O_RDONLY) if extension else None
    except OSError:
        return None
