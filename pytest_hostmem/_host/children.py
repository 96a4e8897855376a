"""The memory that this process's descendants add to the machine."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from .._native import core
from . import procfs, system

_ROLLUP = re.compile(rb"^(Pss_Anon|Pss_Shmem|SwapPss):\s*(\d+)", re.MULTILINE)
_STATUS = re.compile(rb"^(RssAnon|RssShmem|VmSwap):\s*(\d+)", re.MULTILINE)


class Pages(NamedTuple):
    """A process's own counts, which no other process can move."""

    resident: int
    faults: int


Activity = Mapping[int, Pages]  # by pid


class Children:
    def __init__(self) -> None:
        self.unavailable: str | None = None
        if sys.platform != "linux":
            self.unavailable = f"{sys.platform} does not say how pages are shared between processes"
            return
        # PyDLL keeps the GIL: giving it up would make our thread wait for it a second time.
        options = os.WEXITED | os.WNOHANG | os.WNOWAIT
        self._peek = partial(
            ctypes.PyDLL(None).waitid, os.P_ALL, 0, ctypes.create_string_buffer(128), options
        )
        self._lists_children = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
        if not os.path.exists("/proc/self/smaps_rollup"):
            self.unavailable = "this kernel has no /proc/PID/smaps_rollup"
        elif b"Pss_Anon" not in procfs.read_bytes("/proc/self/smaps_rollup"):
            self.unavailable = "kernels before Linux 5.3 do not tell a child's memory from its files' pages"

    def exist(self) -> bool:
        """Takes a microsecond, and reaps nobody."""
        return not self.unavailable and (core.has_children() if core else self._peek() == 0)

    def descendants(self) -> list[int]:
        by_parent = None if self._lists_children else _all_by_parent()
        found, parents = [], [system.getpid()]
        while parents:
            parent = parents.pop()
            children = _children_of(parent) if by_parent is None else by_parent.get(parent, [])
            found += children
            parents += children
        return sorted(found)

    def activity(self) -> Activity | None:
        """Changes when a descendant comes, goes, takes a page or frees one. Far cheaper than `held`."""
        try:
            stats = [(pid, procfs.read_bytes(f"/proc/{pid}/stat")) for pid in self.descendants()]
        except OSError:
            return None
        fields = {pid: stat.rpartition(b")")[2].split() for pid, stat in stats}
        return {pid: Pages(resident=int(own[21]), faults=int(own[7])) for pid, own in fields.items()}

    def held(self) -> int | None:
        """The family's proportional share less what we hold ourselves, so that a shared page counts once.

        `None` when a process came or went meanwhile, which shifts everybody's shares.
        """
        try:
            family = self._with_own_memory()
            if not family:
                return 0
            ours = _total("/proc/self/status", _STATUS)
            added = _total("/proc/self/smaps_rollup", _ROLLUP)
            added -= max(ours, _total("/proc/self/status", _STATUS))
            added += sum(_total(f"/proc/{pid}/smaps_rollup", _ROLLUP) for pid in family)
            return max(added, 0) if family == self._with_own_memory() else None
        except OSError:
            return None

    def _with_own_memory(self) -> list[int]:
        """Leaves out zombies, and vfork children, which borrow our memory until they exec."""
        sizes = {pid: procfs.read_bytes(f"/proc/{pid}/statm") for pid in self.descendants()}
        ours = procfs.read_bytes("/proc/self/statm")
        return [pid for pid, size in sizes.items() if size != ours and not size.startswith(b"0 ")]


def _children_of(pid: int) -> list[int]:
    try:
        tasks = procfs.listdir(f"/proc/{pid}/task")
        lists = [procfs.read_bytes(f"/proc/{pid}/task/{task}/children") for task in tasks]
    except OSError:
        return []
    return [int(child) for children in lists for child in children.split()]


def _all_by_parent() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, procfs.listdir("/proc")):
        with contextlib.suppress(OSError):
            parent = procfs.read_bytes(f"/proc/{pid}/stat").rpartition(b")")[2].split()[1]
            found.setdefault(int(parent), []).append(int(pid))
    return found


def _total(path: str, fields: re.Pattern[bytes]) -> int:
    return sum(int(size) for _, size in fields.findall(procfs.read_bytes(path))) << 10
