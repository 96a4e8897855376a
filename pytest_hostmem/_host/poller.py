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
_SAMPLE = struct.Struct("2d2Q10q")


class Poller(Protocol):
    def begin(self, reading: Reading, floor: int) -> None:
        """Resets the kernel's high-water mark. `floor` is the host memory that is not the window's."""

    def end(self) -> Reading: ...

    def poll_now(self) -> None: ...

    def take(self) -> list[Poll]: ...

    def sleep(self, seconds: float) -> None:
        """For the watcher. It ends early for what `wake_at` asked for, and when polls pile up."""

    def wake(self) -> None: ...

    def wake_at(self, host: int, *, for_children: bool, for_spikes: bool) -> None: ...

    def stop(self) -> None: ...


class NativePoller:
    """A thread in C, so that a test which takes no memory never loses the GIL to it."""

    def __init__(self, process: LinuxProcess, pagemap: int, last_words: int) -> None:
        clear_refs = -1 if process.clear_refs is None else process.clear_refs
        self._files = process.status, clear_refs, pagemap, last_words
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
            Poll(time, still, Reading._make(reading), touched, _running_line(stack) if stack else None)
            for time, still, touched, stack, *reading in _SAMPLE.iter_unpack(samples)
        ]

    def sleep(self, seconds: float) -> None:
        core.sleep_until_woken(seconds)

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
        self._polled_at = 0.0

    def begin(self, reading: Reading, floor: int) -> None:
        with self._lock:
            self._process.reset_high()
            self._kept, self._polls, self._polled_at = reading.with_mark_reset(), [], system.now()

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
        kept, reading, still_until = self._kept, self._process.read(), self._polled_at
        self._polled_at = system.now()
        if kept is None:
            return reading
        has_risen = max(reading.host - kept.host, reading.high - max(kept.high, reading.rss)) >= STEP
        moved = max(kept.host - reading.host, abs(reading.file - kept.file))
        if has_risen or moved >= STEP or reading.locked != kept.locked:
            self._keep(
                Poll(self._polled_at, still_until, reading, 0, self._running_line() if has_risen else None)
            )
        if kept.file - reading.file >= MiB:  # they would stay in the mark, and hide later spikes
            self._process.reset_high()
            self._keep(Poll(self._polled_at, self._polled_at, reading.with_mark_reset()))
        return reading

    def _keep(self, poll: Poll) -> None:
        self._polls.append(poll)
        self._kept = poll.reading

    def take(self) -> list[Poll]:
        with self._lock:
            polls, self._polls = self._polls, []
        return polls

    def sleep(self, seconds: float) -> None:
        if not self._sleeper.sleep(min(seconds, _PERIOD)):
            self.poll_now()

    def wake(self) -> None:
        self._sleeper.wake()

    def wake_at(self, host: int, *, for_children: bool, for_spikes: bool) -> None:
        """The watcher looks after every poll."""

    def stop(self) -> None:
        """It has no thread of its own."""
