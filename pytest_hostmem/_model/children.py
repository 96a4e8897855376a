"""A test's descendants: the evidence about them, and what is saved of each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .allocations import AllocationLog
from .frozen import frozen
from .holder import Holder
from .place import NativeFunction, Place, Site
from .stack import Stack

NOT_FOLLOWED = "child processes that are not followed took enough to break it"
NO_SOURCE = "pickled functions whose source was not found took enough to break it"

CUT_SHORT = "a child process was ended before a poll saw how much of its last block it had filled"


class ProcessMemory(NamedTuple):
    """One process's memory, as the kernel counts it."""

    proportional: int  # a shared page is divided among its users
    anonymous: int
    private: int
    shared: int = 0  # its part of shared memory
    locked: int = 0
    huge: int = 0  # of the anonymous


class Unfilled(NamedTuple):
    """A block that was not yet all resident when its process last wrote its record."""

    stack: Stack
    rest: int


class ChildLog(NamedTuple):
    """What one descendant recorded of itself during one stretch of a window."""

    pid: int
    role: str
    host: AllocationLog
    gpu: AllocationLog
    pinned: AllocationLog
    unfilled: tuple[Unfilled, ...]
    latest: Stack  # the stack of the last allocation that it recorded
    anonymous_at_start: int
    started: float
    ended: float
    beside_imports: int  # what its imports took outside any block, plus a new interpreter's own memory
    is_cut_short: bool  # it is gone, and did not finish its record
    notes: bytes  # its `ChildNotes` as JSON, if it has any

    @property
    def is_running(self) -> bool:
        return self.ended == float("inf")


class CardLevels(NamedTuple):
    tensors: int = 0  # the blocks of the frameworks' pools
    others: int = 0  # on the card, outside those

    def plus(self, other: CardLevels, times: int = 1) -> CardLevels:
        return CardLevels(*(own + times * more for own, more in zip(self, other, strict=True)))


class CardUse(NamedTuple):
    """The GPU use of all descendants together."""

    users: frozenset[int] = frozenset()  # by pid, those that have started a GPU's driver
    watched: frozenset[int] = frozenset()  # those of them whose records are complete
    running: frozenset[int] = frozenset()  # at the end
    older: CardLevels = CardLevels()  # what they had before
    change: CardLevels = CardLevels()  # in those that are still running
    locked: int = 0  # the most that their locked memory rose


ChildBlocks = Mapping[tuple[int, Stack], tuple[int, int]]  # the live bytes and blocks, by pid and stack


class Height(NamedTuple):
    """The most anonymous memory that any poll saw in one process."""

    bytes: int = 0
    held_at: float = 0  # when a poll last found that it had stopped rising


class ChildEvidence(NamedTuple):
    logs: tuple[ChildLog, ...]
    at_peak: Mapping[int, ProcessMemory]  # by pid, at the highest poll
    heights: Mapping[int, Height]  # by pid
    copied: int  # of their parents' pages, at the highest poll
    card: CardUse
    largest_dropped: int  # the largest allocation by a child for whose record there was no room
    oom_kills: int
    unfollowed: int  # what those that are not followed gained, and still had at the end
    most_unfollowed: int  # the most that they had gained at any poll, if a budget had them told apart
    at_steps: Mapping[int, ChildBlocks]  # by step, of the processes whose warm-up can end with it


@frozen
class ChildPile:
    """What piled up at one of the user's lines, as the child last saw it."""

    file: str
    line: int
    bytes: int
    memory: str = "host"
    holder: Holder | None = None
    is_garbage: bool = False
    are_objects: bool = False
    is_refilled: bool = False
    is_collector_off: bool = False
    native: NativeFunction | None = None


@frozen
class ChildNotes:
    piles: tuple[ChildPile, ...] = ()  # in the current turn, which is a child's part of one window
    older: tuple[ChildPile, ...] = ()  # what it has kept from several earlier turns


@frozen
class Child:
    """A descendant that recorded itself."""

    role: str  # such as "rank 1", "worker 0" or "child 2"
    peak: int  # the most that its own blocks held at once, without its imports
    sites: tuple[Site, ...] = ()
    kept_sites: tuple[Site, ...] = ()  # what it took during the test and still had, if it outlived the test
    gpu_peak: int = 0  # without its context
    pinned_peak: int = 0
    cut_short_at: Place | None = None  # its last line that took memory, if a signal or os._exit ended it
    oom_killed: bool = False  # it was cut short, and was the largest when the cgroup counted an OOM kill
