"""The memory and the activity of any process of the run, seen from outside."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable

from . import system

_HOST = re.compile(rb"\n(?:RssAnon|RssShmem|VmSwap):\s*(\d+)")
_SHARED = re.compile(rb"\n(?:RssShmem|Pss_Shmem):\s*(\d+)")


def host_memory(pid: int) -> int | None:
    """The process's host memory, or `None` once it has ended, reaped or not."""
    if sys.platform == "linux" and (size := _total(f"/proc/{pid}/status", _HOST)):
        return size
    import psutil

    try:
        return psutil.Process(pid).memory_info().rss or None
    except psutil.Error:
        return None


def own_memory() -> int:
    return host_memory(system.getpid()) or 0


def counted_twice(pids: Iterable[int], least: int) -> int:
    """How far the sum of their host memory overstates it, for shared pages that several of them map.

    The kernel walks a process's page tables to tell, so it is asked only about those that map `least` or more.
    """
    mapped = {pid: size for pid in pids if (size := _total(f"/proc/{pid}/status", _SHARED) or 0) >= least}
    if len(mapped) < 2:
        return 0
    import psutil

    excess = 0
    for pid, size in mapped.items():
        with contextlib.suppress(psutil.Error):
            # With children, the figure that a worker reports for its family is proportional already.
            if not psutil.Process(pid).children():
                share = _total(f"/proc/{pid}/smaps_rollup", _SHARED)
                excess += 0 if share is None else max(size - share, 0)
    return excess


def cpu_seconds(pids: Iterable[int]) -> float:
    """What these processes and their descendants have used so far."""
    import psutil

    seconds = 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            for each in (process, *process.children(recursive=True)):
                times = each.cpu_times()
                seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def _total(path: str, fields: re.Pattern[bytes]) -> int | None:
    try:
        sizes = fields.findall(system.read_bytes(path))
    except OSError:
        return None
    return sum(map(int, sizes)) << 10 if sizes else None
