"""Reads the kernel's counters every 2 ms, and keeps the readings that differ."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from typing import Protocol

from .._model.readings import Poll, Reading
from .._model.sizes import KiB, MiB
from .._model.stack import Stack
from .._native import core
from . import descriptors, stacks, system, threads
from .process import LinuxProcess, ProcessProbe

STEP = 256 * KiB  # smaller moves wait until they add up
NEVER = sys.maxsize
_PERIOD = 0.002
_PERIOD_IN_A_CLIMB = 0.00025  # below the kernel's mark, where only polls can find the top
_SAMPLE = struct.Struct("2d2Q12q")


class Poller(Protocol):
    def begin(self, reading: Reading, floor: int) -> None:
        """`floor` is the host memory that is not the window's."""

    def end(self) -> Reading: ...

    def poll_now(self) -> None: ...

    def take(self) -> list[Poll]: ...

    def sleep(self, seconds: float) -> bool:
        """Puts the watcher to sleep, and returns whether it slept to the end.

        It wakes early for what `wake_at` asked for, and when polls pile up.
        """

    def wake(self) -> None: ...

    def wake_at(self, host: int, *, for_children: bool, for_spikes: bool) -> None: ...

    def stop(self) -> None: ...


class NativePoller:
    """A thread in C, so that a test which takes no memory never loses the GIL to it."""

    def __init__(self, process: LinuxProcess, pagemap: int, last_words: int) -> None:
        self._files = process.status, process.statm, pagemap, last_words
        self.start()

    def start(self) -> None:
        core.start_poller(*self._files)
        threads.running[self] = None

    def stop(self) -> None:
        if threads.forget(self):
            core.stop_poller()

    def begin(self, reading: Reading, floor: int) -> None:
        core.begin_sampling(reading, floor)

    def end(self) -> Reading:
        fields = core.end_sampling()
        if fields is None:  # the test has closed our descriptors; the thread has its own, and lost no poll
            descriptors.restore()
            fields = core.end_sampling()
        if fields is None:
            raise OSError("/proc/self/status does not give the parts of RSS")
        return tuple.__new__(Reading, fields)

    def poll_now(self) -> None:
        core.sample_now()

    def take(self) -> list[Poll]:
        if not (samples := core.take_samples()):
            return []
        return [
            Poll(
                time,
                still,
                Reading._make(reading),
                touched,
                _running_line(stack) if stack else None,
                spike,
                faulted,
            )
            for time, still, touched, stack, spike, faulted, *reading in _SAMPLE.iter_unpack(samples)
        ]

    def sleep(self, seconds: float) -> bool:
        return not core.sleep_until_woken(seconds)

    def wake(self) -> None:
        core.wake()

    def wake_at(self, host: int, *, for_children: bool, for_spikes: bool) -> None:
        core.wake_at(host, for_children, for_spikes)


def _running_line(key: int) -> Stack:
    return stacks.as_running_line(stacks.stack_with(key))


class PythonPoller:
    """Without the extension or /proc, the watcher's own thread polls, and takes the GIL each time."""

    def __init__(self, process: ProcessProbe, running_line: Callable[[], Stack]) -> None:
        self._process = process
        self._running_line = running_line
        self._sleeper = threads.Sleeper()
        self._lock = system.new_lock()
        self._polls: list[Poll] = []
        self._kept: Reading | None = None  # while a window is open
        self._polled = process.read()
        self._mark = self._faulted = 0
        self._polled_at = self._climbed_at = 0.0

    def begin(self, reading: Reading, floor: int) -> None:
        with self._lock:
            self._kept = None
            self._poll()  # the caller's reading can be older than a spike that is not this window's
            self._kept, self._polls = reading, []

    def end(self) -> Reading:
        with self._lock:
            reading = self._poll()
            self._kept = None
        return reading

    def poll_now(self) -> None:
        with self._lock:
            if self._kept is not None:
                self._poll()

    def _poll(self) -> Reading:
        kept, poll = self._kept, self._read()
        reading = poll.reading
        if kept is None:
            return reading
        if reading.host - kept.host >= STEP and reading.high - reading.rss >= STEP:
            self._climbed_at = poll.time
        has_risen = reading.host + poll.spike * (poll.spike >= STEP) - kept.host >= STEP
        moved = max(kept.host - reading.host, abs(reading.file - kept.file))
        if has_risen or moved >= STEP or reading.locked != kept.locked or poll.faulted >= MiB:
            self._polls.append(poll._replace(stack=self._running_line()) if has_risen else poll)
            self._kept = reading
        return reading

    def _read(self) -> Poll:
        reading, faulted, spike = self._process.read(), self._process.faulted(), 0
        if reading.high > self._mark:
            # The mark includes file pages. Assume that they were at their highest since the previous poll.
            spike = max(reading.high - reading.rss - max(self._polled.file - reading.file, 0), 0)
            self._mark = reading.high
        poll = Poll(system.now(), self._polled_at, reading, spike=spike, faulted=faulted - self._faulted)
        self._polled, self._polled_at, self._faulted = reading, poll.time, faulted
        return poll

    def take(self) -> list[Poll]:
        with self._lock:
            polls, self._polls = self._polls, []
        return polls

    def sleep(self, seconds: float) -> bool:
        period = _PERIOD_IN_A_CLIMB if system.now() - self._climbed_at < _PERIOD else _PERIOD
        if not self._sleeper.sleep(min(seconds, period)):
            self.poll_now()
        return False

    def wake(self) -> None:
        self._sleeper.wake()

    def wake_at(self, host: int, *, for_children: bool, for_spikes: bool) -> None:
        """Does nothing, since the watcher looks after every poll."""

    def stop(self) -> None:
        """Does nothing, since it has no thread of its own."""
