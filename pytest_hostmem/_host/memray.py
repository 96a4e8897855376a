"""memray, which sees every allocation, small ones too. It runs only under --hostmem-trace=all."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from .._model.allocations import BlockEvent, EventKind
from .._model.stack import Frame, Stack
from . import forks, system, threads

_MOST_RECORDS = 2_000_000  # replaying more would take longer than a few seconds
_DEEPEST = 160
_LONGEST_STEM = 120  # of a capture's name: memray's reporters add to it, and file systems allow 255


class MemrayFailed(Exception):
    """The message says why."""

    def __init__(self, reason: str, *, for_good: bool = False) -> None:
        super().__init__(reason)
        self.for_good = for_good  # a tracker that has failed can break later ones


def _obstacle() -> str | None:
    if system.is_patched():
        return "a test has patched `open`, `os` or `time`, which memray uses"
    monitoring = getattr(sys, "monitoring", None)
    profiling = sys.getprofile() is not None or (monitoring and monitoring.get_tool(monitoring.PROFILER_ID))
    return "a profiler is running, and memray needs its hook" if profiling else None


class MemrayTrace:
    def __init__(self, folder: str | None, name: str, stay_on_top: Callable[[bool], None]) -> None:
        if reason := _obstacle():
            raise MemrayFailed(reason)
        if importlib.util.find_spec("memray") is None:
            raise MemrayFailed("memray is not installed (pip install memray)", for_good=True)
        self._stay_on_top = stay_on_top
        self._is_cut_short = False
        self.path = ""
        self.is_kept = False
        try:
            self._start(folder, name)
        except Exception as error:
            self.discard()
            raise MemrayFailed(f"memray failed to start: {error}", for_good=True) from error
        stay_on_top(True)
        _running[system.thread_ident()] = self

    def _start(self, folder: str | None, name: str) -> None:
        import memray

        # Its warnings would land in the middle of pytest's output.
        importlib.import_module("memray._memray").set_log_level(logging.ERROR)
        # The full format keeps nothing in this process. On tmpfs its file would count as host memory.
        stem = re.sub(r"[^A-Za-z0-9_=.]+", "-", name)[-_LONGEST_STEM:].strip("-.")
        descriptor, self.path = tempfile.mkstemp(".bin", f"{stem or 'trace'}-", folder)
        os.close(descriptor)
        destination = memray.FileDestination(self.path, overwrite=True, compress_on_exit=False)
        self._tracker = memray.Tracker(destination=destination, memory_interval_ms=1000)
        with threads.all_signals_blocked():  # for memray's own thread
            self._tracker.__enter__()

    def stop(self) -> None:
        if _running.get(system.thread_ident()) is self:
            del _running[system.thread_ident()]
            with contextlib.suppress(TypeError):  # raised last, when the test has left a profiler running
                self._tracker.__exit__(None, None, None)
            self._stay_on_top(False)

    def stop_for_fork(self) -> None:
        """Ends the trace, since memray has a thread, and Python 3.12 warns about a fork in a process with threads."""
        with contextlib.suppress(OSError):
            count, deadline = len(system.listdir("/proc/self/task")), system.now() + 0.05
            self._is_cut_short = True
            self.stop()
            while len(system.listdir("/proc/self/task")) >= count and system.now() < deadline:
                pass

    def discard(self) -> None:
        self.stop()
        if not self.is_kept:
            with contextlib.suppress(OSError):
                system.unlink(self.path)

    def events(self) -> Iterator[BlockEvent]:
        """The events of malloc's blocks. memray's mappings include files and devices, so they are left out."""
        import memray

        if self._is_cut_short:
            raise MemrayFailed("the test forked, which ends memray's trace on Python 3.12 and later")
        try:
            with contextlib.closing(memray.FileReader(self.path)) as reader:
                if not reader.metadata.total_allocations:
                    raise MemrayFailed("memray's capture is empty: is the disk full?", for_good=True)
                if reader.metadata.total_allocations > _MOST_RECORDS:
                    raise MemrayFailed("the test made too many allocations to replay")
                yield from _events(reader)
        except (OSError, RuntimeError, ValueError) as error:
            raise MemrayFailed(f"memray's capture cannot be read: {error}", for_good=True) from error


def _events(reader: Any) -> Iterator[BlockEvent]:
    from memray import AllocatorType

    stacks: dict[int, Stack] = {}
    for record in reader.get_allocation_records():
        allocator = record.allocator
        if allocator == AllocatorType.FREE:
            yield BlockEvent(EventKind.FREED, record.address, 0, Stack())
        elif allocator not in (AllocatorType.MMAP, AllocatorType.MUNMAP):
            if record.stack_id not in stacks:
                stacks[record.stack_id] = _stack(record.stack_trace(_DEEPEST))
            kind = EventKind.RESIZED if allocator == AllocatorType.REALLOC else EventKind.ALLOCATED
            yield BlockEvent(kind, record.address, record.size, stacks[record.stack_id])


def _stack(lines: list[tuple[str, str, int]]) -> Stack:
    frames = []
    for function, file, line in lines:
        if function == "_multicall":
            break
        frames.append(Frame(file, function, line))
    return Stack(tuple(frames))


_running: dict[int, MemrayTrace] = {}  # by the thread that started it, which alone can stop it


def _before_fork() -> None:
    if system.thread_ident() in _running:
        _running[system.thread_ident()].stop_for_fork()


forks.stop_threads.append(_before_fork)
