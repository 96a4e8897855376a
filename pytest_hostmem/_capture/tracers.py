"""Allocation tracers. They say who; the counters alone say how much, since a tracer counts requested bytes."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from .._attribution.attributor import Line
from .._host import system
from .._model.sizes import KiB

LARGE = 64 * KiB
_MOST_RECORDS = 2_000_000
_DEEPEST = 60

Lines = tuple[Line, ...]


class Event(NamedTuple):
    """A large allocation, or with no size the freeing of one."""

    address: int
    size: int = 0
    lines: Lines = ()
    mapped: bool = False  # by mmap, so perhaps a file or a device
    resized: bool = False  # by realloc


class Trace(NamedTuple):
    survivors: list[tuple[Lines, int]]
    events: list[Event] | None = None
    overhead: int = 0  # the tracer's own memory in this process


class TracerFailed(Exception):
    """The message says why."""


class Tracer(Protocol):
    def stop(self) -> None:
        """Leaves the process as it was. Takes no memory to speak of."""

    def read(self, *, events: bool, stayed: int) -> Trace: ...


class Tracers:
    """Picks a tracer, and steps aside for tests and plugins that trace or profile by themselves."""

    def __init__(self, folder: str | None, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._broken: str | None = None

    def memray(self, rival: str | None, *, objects: bool) -> Tracer:
        reason = self._broken or rival or _obstacle()
        if reason is None and importlib.util.find_spec("memray") is None:
            reason = self._broken = "memray is not installed"
        if reason:
            raise TracerFailed(reason)
        try:
            return Memray(self._folder, self.give_up, objects=objects)
        except Exception as error:
            raise self.give_up(f"memray failed to start: {error}") from error

    def give_up(self, reason: str) -> TracerFailed:
        """For the rest of the run, since a tracker that has failed can break later ones."""
        self._broken = reason
        self._warn(f"allocations are not traced: {reason}")
        return TracerFailed(reason)

    def tracemalloc(self, rival: str | None) -> Tracer:
        import tracemalloc

        if rival or tracemalloc.is_tracing():
            raise TracerFailed(rival or "tracemalloc is already in use")
        return Tracemalloc()


def _obstacle() -> str | None:
    if system.is_patched():
        return "a test has patched `open`, `os` or `time`, which memray uses"
    monitoring = getattr(sys, "monitoring", None)
    profiling = sys.getprofile() is not None or (monitoring and monitoring.get_tool(monitoring.PROFILER_ID))
    return "a profiler is running, and memray needs its hook" if profiling else None


class Memray:
    def __init__(self, folder: str | None, give_up: Callable[[str], TracerFailed], *, objects: bool) -> None:
        import memray

        self._give_up = give_up
        # Its warnings would land in the middle of pytest's output.
        importlib.import_module("memray._memray").set_log_level(logging.ERROR)
        # The full format keeps nothing in this process. On tmpfs its file would count as host memory.
        descriptor, self._path = tempfile.mkstemp(".bin", "trace-", folder)
        os.close(descriptor)
        try:
            destination = memray.FileDestination(self._path, overwrite=True, compress_on_exit=False)
            self._tracker = memray.Tracker(
                destination=destination, trace_python_allocators=objects, memory_interval_ms=1000
            )
            self._tracker.__enter__()
        except BaseException:
            os.unlink(self._path)
            raise
        self._cut_short = False
        _running[system.thread_ident()] = self

    def stop(self) -> None:
        if _running.pop(system.thread_ident(), None):
            with contextlib.suppress(TypeError):  # raised last, when the test has left a profiler running
                self._tracker.__exit__(None, None, None)

    def stop_for_fork(self) -> None:
        """memray has a thread of its own, and Python 3.12 warns about a fork in a process with threads."""
        with contextlib.suppress(OSError):
            threads, deadline = len(system.listdir("/proc/self/task")), system.now() + 0.05
            self._cut_short = True
            self.stop()
            while len(system.listdir("/proc/self/task")) >= threads and system.now() < deadline:
                pass

    def read(self, *, events: bool, stayed: int) -> Trace:
        import memray

        try:
            if self._cut_short:
                raise TracerFailed("the test forked, which ends the trace on Python 3.12 and later")
            with contextlib.closing(memray.FileReader(self._path)) as reader:
                count = reader.metadata.total_allocations
                if not count:
                    raise self._give_up("memray's capture is empty: is the disk full?")
                leaked = sorted(reader.get_leaked_allocation_records(), key=lambda record: -record.size)
                largest = [(_lines(record), record.size) for record in leaked[:50]]
                # A thread's stack is address space, and stays mapped for the next thread.
                survivors = [
                    entry for entry in largest if not (entry[0] and entry[0][0][1].endswith("threading.py"))
                ]
                return Trace(survivors, list(_events(reader)) if events and count <= _MOST_RECORDS else None)
        except (OSError, RuntimeError, ValueError) as error:
            raise self._give_up(f"memray's capture cannot be read: {error}") from error
        finally:
            with contextlib.suppress(OSError):
                os.unlink(self._path)


_running: dict[int, Memray] = {}  # by the thread that started it, which alone can stop it


def _before_fork() -> None:
    # With other threads about, Python warns with or without us.
    if system.thread_ident() in _running and threading.active_count() == 1:
        _running[system.thread_ident()].stop_for_fork()


if hasattr(os, "register_at_fork") and sys.version_info >= (3, 12):
    os.register_at_fork(before=_before_fork)


def _lines(record: Any) -> Lines:
    return tuple(record.stack_trace(_DEEPEST))


def _events(reader: Any) -> Iterator[Event]:
    from memray import AllocatorType

    frees = {AllocatorType.FREE, AllocatorType.MUNMAP, AllocatorType.PYMALLOC_FREE}
    live: set[int] = set()
    stacks: dict[int, Lines] = {}
    for record in reader.get_allocation_records():
        if record.allocator in frees:
            if record.address in live:
                live.remove(record.address)
                yield Event(record.address)
        elif record.size >= LARGE and record.address not in live:
            live.add(record.address)
            if record.stack_id not in stacks:
                stacks[record.stack_id] = _lines(record)
            mapped, resized = (
                record.allocator == AllocatorType.MMAP,
                record.allocator == AllocatorType.REALLOC,
            )
            yield Event(record.address, record.size, stacks[record.stack_id], mapped, resized)


class Tracemalloc:
    """Sees Python's objects and NumPy's storage, but not torch's."""

    def __init__(self) -> None:
        import tracemalloc

        self._trace = Trace([])
        tracemalloc.start(12)

    def stop(self) -> None:
        import tracemalloc

        if not tracemalloc.is_tracing():
            return
        overhead = tracemalloc.get_tracemalloc_memory()
        snapshot = tracemalloc.take_snapshot()
        tracemalloc.stop()
        survivors = [
            (
                tuple(("", frame.filename, frame.lineno) for frame in reversed(statistic.traceback)),
                statistic.size,
            )
            for statistic in itertools.islice(snapshot.statistics("traceback"), 20)
        ]
        self._trace = Trace(survivors, overhead=overhead)

    def read(self, *, events: bool, stayed: int) -> Trace:
        return self._trace
