"""A test's descendants: the evidence about them, and what is saved of each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .allocations import AllocationLog
from .frozen import frozen
from .place import Place, Site
from .stack import Stack


class Share(NamedTuple):
    """One process's memory, as the kernel counts it."""

    proportional: int  # a shared page is divided among its users
    anonymous: int
    private: int
    locked: int


class Unfilled(NamedTuple):
    """A block that was not yet all resident when its process last wrote its record."""

    stack: Stack
    rest: int


class ChildLog(NamedTuple):
    """What one descendant recorded of itself during one stretch of a window."""

    pid: int
    role: str
    host: AllocationLog
    device: AllocationLog  # of torch's pools
    unfilled: tuple[Unfilled, ...]
    latest: Stack  # of the last request that it noted
    anonymous_at_start: int
    started: float
    ended: float
    is_forked: bool
    is_cut_short: bool  # it is gone, and did not finish its record


class ChildEvidence(NamedTuple):
    logs: tuple[ChildLog, ...]
    at_peak: Mapping[int, Share]  # by pid, at the highest poll
    most_anonymous: Mapping[int, int]  # by pid, at any poll
    locked: int  # the most that their locked memory rose
    on_a_card: frozenset[int]
    running: frozenset[int]  # at the end
    largest_dropped: int  # the most that a child asked for whose record there was no room for
    oom_kills: int


@frozen
class Child:
    """A descendant that recorded itself."""

    role: str  # such as "rank 1", "worker 0" or "child 2"
    peak: int  # the most that its own blocks held at once, without its imports
    sites: tuple[Site, ...] = ()
    kept_sites: tuple[Site, ...] = ()  # what it took during the test and still had, if it outlived the test
    gpu_peak: int = 0  # of torch's tensors
    cut_short_at: Place | None = None  # its last line that took memory, if a signal or os._exit ended it
    oom_killed: bool = False  # it was cut short, and was the largest when the cgroup counted an OOM kill
