"""The resident memory of this process."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
from typing import Protocol

from .._model.readings import Reading
from .._native import core
from . import descriptors, system

if sys.platform != "win32":
    from resource import RUSAGE_SELF, getrusage


class ProcessProbe(Protocol):
    sampled_because: str | None  # why peaks are not exact
    splits_rss: bool  # whether file-backed pages are told apart

    def read(self) -> Reading: ...

    def faulted(self) -> int:
        """The least that page faults have brought in so far: a fault can also bring a huge page."""

    def pages_freed(self) -> int | None:
        """Bytes that the whole machine has freed so far."""

    def close(self) -> None: ...


_FREED = re.compile(rb"\npgfree (\d+)")
_LONGEST_FILE = 16384
_STATUS = re.compile(
    rb"VmLck:\s*(\d+).*?VmHWM:\s*(\d+).*?RssAnon:\s*(\d+).*?RssFile:\s*(\d+).*?RssShmem:\s*(\d+)"
    rb".*?VmData:\s*(\d+).*?VmSwap:\s*(\d+).*?Threads:\s*(\d+)",
    re.DOTALL,
)


class LinuxProcess:
    sampled_because: str | None = None
    splits_rss = True

    def __init__(self) -> None:
        self.status = descriptors.keep_open("/proc/self/status", os.O_RDONLY)
        self.statm = descriptors.keep_open("/proc/self/statm", os.O_RDONLY)
        self._vmstat: int | None = None
        with contextlib.suppress(OSError):
            self._vmstat = descriptors.keep_open("/proc/vmstat", os.O_RDONLY)
        try:
            self.read()
        except OSError:
            self.close()
            raise

    def read(self) -> Reading:
        fields = self._read_fields()
        if fields is None:  # a test may have closed our descriptors
            descriptors.restore()
            fields = self._read_fields()
        if fields is None:
            raise OSError("/proc/self/status does not give the parts of RSS")
        return tuple.__new__(Reading, fields)

    def _read_fields(self) -> tuple[int, ...] | None:
        if core:
            return core.read_status(self.status)
        try:
            match = _STATUS.search(system.pread(self.status, _LONGEST_FILE, 0))
        except OSError:
            return None
        if match is None:
            return None
        locked, high, anonymous, file, shared, mapped, swapped, threads = map(int, match.groups())
        sizes = (size << 10 for size in (anonymous, shared, file, swapped, high, locked, mapped))
        return Reading.of(*(*sizes, threads))

    def faulted(self) -> int:
        return getrusage(RUSAGE_SELF).ru_minflt * mmap.PAGESIZE

    def pages_freed(self) -> int | None:
        if self._vmstat is None:
            return None
        match = _FREED.search(system.pread(self._vmstat, _LONGEST_FILE, 0))
        return int(match[1]) * mmap.PAGESIZE if match else None

    def close(self) -> None:
        for descriptor in (self.status, self.statm, self._vmstat):
            if descriptor is not None:
                descriptors.close(descriptor)


class PortableProcess:
    def __init__(self, reason: str) -> None:
        import psutil

        self.sampled_because: str | None = reason
        self._process = psutil.Process()
        try:
            self.splits_rss = getattr(self._process.memory_info(), "shared", 0) > 0
        except psutil.Error as error:
            raise OSError(f"{reason}, and psutil failed: {error}") from error

    def read(self) -> Reading:
        memory = self._process.memory_info()
        file = getattr(memory, "shared", 0)
        return Reading.of(memory.rss - file, 0, file, 0, memory.rss, 0, memory.vms, 0)

    def faulted(self) -> int:
        return 0

    def pages_freed(self) -> int | None:
        return None

    def close(self) -> None:
        """psutil keeps nothing open."""


def open_process() -> ProcessProbe:
    if sys.platform != "linux":
        return PortableProcess(f"{sys.platform} has no /proc")
    try:
        return LinuxProcess()
    except OSError as error:
        return PortableProcess(str(error))
