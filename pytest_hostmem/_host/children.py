"""The memory that this process's descendants add to the machine."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import mmap
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Set
from functools import partial
from typing import NamedTuple

from .._model.children import ProcessMemory
from .._model.frozen import EMPTY
from .._native import core
from . import descriptors, procfs, system

_ROLLUP = re.compile(rb"^(\w+):\s*(\d+) kB", re.MULTILINE)
_PYTHON = re.compile(rb"/(lib)?python[^/\n]*\n")
_CARD = re.compile(rb"^(\w+-\w+) .*/(?:nvidia-uvm|kfd|dxg)$", re.MULTILINE)  # CUDA, ROCm and WSL
_STATUS = re.compile(rb"\nRssAnon:\s*(\d+).*?\nRssShmem:\s*(\d+).*?\nVmSwap:\s*(\d+)", re.DOTALL)
_MACHINE = re.compile(rb"\nAnonPages:\s*(\d+)")
_HELPERS = (b".resource_tracker import main", b".forkserver import main", b"torch_shm_manager")
_FORKED_ONLY = 0x40  # PF_FORKNOEXEC
_RECALLED_FOR = 0.25  # seconds; a new process has its pid a moment before its parent lists it
_PATIENCE = 2.0  # seconds for a killed process to go, or for a job to end
_STILL_FOR = 0.1  # seconds; on a busy machine a process can wait for a core nearly that long

_NEWEST_PID = "/proc/sys/kernel/ns_last_pid"

_kill, _sleep = partial(os.kill), partial(time.sleep)  # out of the reach of a test's mocks
_read_clock = partial(getattr(time, "clock_gettime_ns", int))  # Windows has none, and no children here


class Pages(NamedTuple):
    """A process's own counts, which no other process can move."""

    anonymous: int = 0
    shared: int = 0
    swapped: int = 0
    faulted: int = 0  # a page for each fault so far
    is_forked: bool = False  # it has not run exec since


Activity = Mapping[int, Pages]  # by pid
Pulse = tuple[bytes, Mapping[int, int]]  # the newest pid, and each process's CPU time


class Counts(NamedTuple):
    """What can be read in microseconds, all of it at nearly the same moment."""

    activity: Activity = EMPTY  # it changes when a descendant comes, goes, takes a page or frees one
    ours: Pages = Pages()
    machine: int | None = None  # the anonymous memory of all processes, in which a shared page counts once


class Children:
    def __init__(self, followed: Callable[[Container[int]], list[int]]) -> None:
        """`followed` gives the processes that record themselves for us, except for those that it is given."""
        self._followed = followed
        self._daemons: list[int] = []  # those of them whose parents have ended
        self._newest_of_the_older: int | None = None
        self.unavailable: str | None = None
        self._newest_pid = -1  # a descriptor
        self._recalled: tuple[Pulse | None, float, list[int]] = (None, 0, [])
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
        with contextlib.suppress(OSError):
            self._newest_pid = descriptors.keep_open(_NEWEST_PID, os.O_RDONLY)

    def close(self) -> None:
        descriptors.close(self._newest_pid)

    def pulse(self, pids: Iterable[int]) -> Pulse | None:
        """A value that stays the same while none of them runs and no process starts. It takes a few microseconds."""
        if self._newest_pid < 0:  # as on Windows, which has no `pread` either
            return None
        try:
            return system.pread(self._newest_pid, 16, 0), {pid: _read_clock(_cpu_clock(pid)) for pid in pids}
        except OSError:
            return None

    def exist(self) -> bool:
        """Whether there is any child, or a daemon that has been found. It takes a microsecond, and reaps none."""
        return bool(self._daemons) or self._have_own()

    def _have_own(self) -> bool:
        return not self.unavailable and (core.has_children() if core else self._peek() == 0)

    def descendants(self) -> list[int]:
        found = self._below([system.getpid()]) if self._have_own() else set()
        self._daemons = daemons = [] if self.unavailable else self._followed(found)
        return sorted(found.union(daemons, self._below(daemons)))

    def _below(self, roots: list[int]) -> set[int]:
        by_parent = None if self._lists_children or not roots else _all_by_parent()
        found, parents = set(), list(roots)
        while parents:
            parent = parents.pop()
            children = _children_of(parent) if by_parent is None else by_parent.get(parent, [])
            found.update(children)
            parents += children
        return found

    def _newest(self) -> int | None:
        pulse = self.pulse(())
        # A test can have closed the descriptor, and opened a file of its own under that number.
        return int(pulse[0]) if pulse and pulse[0].strip().isdigit() else None

    def note_older(self) -> None:
        """Marks all present processes as older. A daemon has no parent to tell whose it is, so its pid must."""
        self._newest_of_the_older = self._newest()

    def counts(self, *, may_recall: bool = False) -> Counts:
        """It is far cheaper than `held`. `may_recall` saves the search for descendants, while no process starts."""
        if not self.exist():
            return Counts()
        pulse, (before, until, pids) = self.pulse(()), self._recalled
        if not (may_recall and pulse and pulse == before and system.now() < until):
            pids = self.descendants()
            self._recalled = pulse, system.now() + _RECALLED_FOR, pids
        # The flags come first, so that the sizes of one that has run exec are its own. Ours come before theirs,
        # so that a vfork child, for which we stand still, shows no more than we do.
        paths = [f"/proc/{pid}/{name}" for name in ("stat", "status") for pid in ("self", *pids)]
        *texts, meminfo = procfs.read_texts([*paths, "/proc/meminfo"])
        ours, *theirs = map(_pages, texts[: len(pids) + 1], texts[len(pids) + 1 :])
        activity = {pid: pages for pid, pages in zip(pids, theirs, strict=True) if pages}
        machine = _MACHINE.search(meminfo)
        return Counts(activity, ours or Pages(), int(machine[1]) << 10 if machine else None)

    def held(self, pids: Collection[int]) -> tuple[int, Mapping[int, ProcessMemory]] | None:
        """The family's proportional share less what we hold ourselves, so that a shared page counts once.

        With it comes each one's share, by pid. It reads all their page tables, and ours.
        `None` when a process came or went since `pids` were listed, which shifts everybody's shares.
        """
        try:
            family = _with_own_memory(pids)
            if not family:
                return 0, {}
            ours = _own_size()
            added = _share("self").proportional
            added -= max(ours, _own_size())
            shares = {pid: _share(pid) for pid in family}
            if family != _with_own_memory(self.descendants()):
                return None
        except OSError:
            return None
        return max(added + sum(share.proportional for share in shares.values()), 0), shares

    def started_since(self, older: Set[int]) -> list[int]:
        """The new descendants.

        It leaves out those of an older child, and multiprocessing's helpers, which serve the whole run.
        """
        by_parent = None if self._lists_children else _all_by_parent()
        found = [pid for pid in self._daemons if pid not in older and self._is_a_new_daemon(pid)]
        parents = [(pid, False) for pid in (system.getpid(), *found)]
        while parents:
            parent, is_server = parents.pop()
            for pid in _children_of(parent) if by_parent is None else by_parent.get(parent, []):
                is_helper = not is_server and _is_helper(pid, parent)
                if is_helper or pid not in older:
                    parents.append((pid, is_helper))
                    found += [] if is_helper else [pid]
        return found

    def helpers(self) -> set[int]:
        """The helpers that multiprocessing has started for this process."""
        own = system.getpid()
        return {pid for pid in _children_of(own) if _is_helper(pid, own)}

    def _is_a_new_daemon(self, pid: int) -> bool:
        """Whether it began since `note_older`, and is not the worker of an older process."""
        first, last = self._newest_of_the_older, self._newest()
        if not (first and last and first < pid <= last):
            return False
        adopters = {1, *_ancestors(system.getpid())}  # an orphan goes to one of these
        return next((each for each in _ancestors(pid) if not first < each <= last), None) in adopters

    def end(self, pids: Set[int]) -> None:
        """Kills those that are still our descendants, and waits for their memory to go. It reaps nobody."""
        doomed = pids & set(self.descendants())
        for pid in doomed:
            with contextlib.suppress(OSError):
                _kill(pid, signal.SIGKILL)
        deadline = system.now() + _PATIENCE
        while any(map(has_memory, doomed)) and system.now() < deadline:
            _sleep(0.002)

    def wait_until_still(self, pids: Container[int]) -> None:
        """Waits, though not for long, until none of these descendants takes or frees a page."""
        deadline, before = system.now() + _PATIENCE, None
        while system.now() < deadline:
            now = {pid: pages for pid, pages in self.counts().activity.items() if pid in pids}
            if now in ({}, before):
                return
            before = now
            _sleep(_STILL_FOR)


def _with_own_memory(pids: Collection[int]) -> list[int]:
    """Leaves out zombies, and vfork children, which borrow our memory until they exec."""
    *theirs, ours = procfs.read_texts([f"/proc/{pid}/statm" for pid in (*pids, "self")])
    sizes = zip(pids, theirs, strict=True)
    return [pid for pid, size in sizes if size not in (ours, b"") and not size.startswith(b"0 ")]


def _cpu_clock(pid: int) -> int:
    """The process's CPU clock, as `clock_getcpuclockid` gives it, which Python lacks."""
    return ~pid << 3 | 2


def uses_a_card(pid: int) -> bool:
    """Whether it has mapped a GPU's driver, and not just inherited our mappings."""
    try:
        mapped = set(_CARD.findall(procfs.read_bytes(f"/proc/{pid}/maps")))
        return bool(mapped and mapped.difference(_CARD.findall(procfs.read_bytes("/proc/self/maps"))))
    except OSError:
        return False


def runs_another_program(pid: int) -> bool:
    """Whether the process is there, and is known not to be Python."""
    try:
        maps = procfs.read_bytes(f"/proc/{pid}/maps")
    except OSError:
        return False
    return bool(maps) and not _PYTHON.search(maps)


def maps_file(pid: int, name: str) -> bool:
    """Whether the process is there, and has mapped a file whose path ends in `name`."""
    try:
        _read_clock(_cpu_clock(pid))  # most have ended, and this tells it soonest
        return os.fsencode(f"{name}\n") in procfs.read_bytes(f"/proc/{pid}/maps")
    except OSError:
        return False


def _pages(stat: bytes, status: bytes) -> Pages | None:
    """`None` if the process has ended."""
    if not (stat and (sizes := _sizes(status))):
        return None
    fields = _fields(stat)
    return Pages(*sizes, int(fields[7]) * mmap.PAGESIZE, bool(int(fields[6]) & _FORKED_ONLY))


def _fields(stat: bytes) -> list[bytes]:
    """Those after the process's name, which can have spaces and brackets in it."""
    return stat.rpartition(b")")[2].split(maxsplit=8)


def _sizes(status: bytes) -> tuple[int, int, int] | None:
    found = _STATUS.search(status)
    return (int(found[1]) << 10, int(found[2]) << 10, int(found[3]) << 10) if found else None


def _own_size() -> int:
    return sum(_sizes(procfs.read_bytes("/proc/self/status")) or ())


def _share(pid: int | str) -> ProcessMemory:
    rollup = _ROLLUP.findall(procfs.read_bytes(f"/proc/{pid}/smaps_rollup"))
    sizes = collections.Counter({name: int(size) << 10 for name, size in rollup})
    return ProcessMemory(
        proportional=sizes[b"Pss_Anon"] + sizes[b"Pss_Shmem"] + sizes[b"SwapPss"],
        anonymous=sizes[b"Anonymous"],
        private=max(sizes[b"Private_Dirty"] - sizes[b"Pss_Shmem"], 0),
        shared=sizes[b"Pss_Shmem"],
        locked=sizes[b"Locked"],
        huge=sizes[b"AnonHugePages"],
    )


def has_memory(pid: int) -> bool:
    try:
        return not procfs.read_bytes(f"/proc/{pid}/statm").startswith(b"0 ")
    except OSError:
        return False


def _is_helper(pid: int, parent: int) -> bool:
    """Whether it is one of multiprocessing's helpers.

    A process that a helper forked has the same command line, but is not.
    """
    try:
        own, parents = (procfs.read_bytes(f"/proc/{each}/cmdline") for each in (pid, parent))
    except OSError:
        return False
    return own != parents and any(name in own for name in _HELPERS)


def _children_of(pid: int) -> list[int]:
    try:
        tasks = procfs.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    lists = procfs.read_texts([f"/proc/{pid}/task/{task}/children" for task in tasks])
    return [int(child) for children in lists for child in children.split()]


def _all_by_parent() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, procfs.listdir("/proc")):
        found.setdefault(_parent_of(int(pid)), []).append(int(pid))
    return found


def _ancestors(pid: int) -> Iterator[int]:
    while pid := _parent_of(pid):
        yield pid


def _parent_of(pid: int) -> int:
    """0 if it has none, or has ended."""
    try:
        return int(_fields(procfs.read_bytes(f"/proc/{pid}/stat"))[1])
    except (OSError, IndexError):
        return 0
