"""The record of a window's allocations, whichever source made it."""

from __future__ import annotations

from enum import IntEnum, auto
from typing import NamedTuple

from .sizes import KiB, MiB
from .stack import Stack

LARGE = 64 * KiB  # the tracker knows each block from this size on, and samples the smaller ones
MMAP_THRESHOLD = 128 * KiB  # the setting that we advise; malloc then gives such blocks back at once
ALWAYS_MAPPED = 32 * MiB  # glibc never grows the heap for a block of this size, and few holes hold one
MEMORIES = ("host", "gpu", "pinned")
KINDS_A_MEMORY = 8  # the tracker's `kind` is a BlockKind plus this times the index in MEMORIES


class BlockKind(IntEnum):
    HEAP = 0  # a large block from malloc
    SAMPLE = auto()  # small blocks from malloc
    OBJECT = auto()  # small Python objects
    MAPPING = auto()
    SHARED = auto()
    ARENA = auto()  # Python's pools for small objects, which are counted through the OBJECT samples
    POOL = auto()  # a mapping from which a library's own allocator carves blocks
    # The last two do not come from the tracker. They are rises in resident memory, charged to the running line.
    EXPLAINED_RISE = auto()  # blocks account for it
    RISE = auto()


SAMPLED = (BlockKind.SAMPLE, BlockKind.OBJECT)  # each such block stands for many small ones


def inverted(address: int) -> int:
    """How an address is packed. In a plain list of them, a stale pointer could lead a search to every block."""
    return address ^ (2**64 - 1)


def memory_of(kind: int) -> str:
    return MEMORIES[kind // KINDS_A_MEMORY]


class Allocation(NamedTuple):
    """Blocks of one stack and size."""

    stack: Stack
    size: int  # of each, as requested; 0 where they are small or differ
    kind: BlockKind = BlockKind.HEAP


# The allocations that changed since the moment before: each one's index, its count of blocks and its resident bytes.
Moment = tuple[tuple[int, int, int], ...]


class EventKind(IntEnum):
    ALLOCATED = 0
    RESIZED = auto()  # allocated by realloc
    FREED = auto()
    OLDER_FREED = auto()  # a block from before this window
    MEASURED = auto()  # `size` is how much of it is resident


class BlockEvent(NamedTuple):
    kind: int
    address: int
    size: int
    stack: Stack


class AllocationLog(NamedTuple):
    allocations: tuple[Allocation, ...] = ()
    moments: tuple[Moment, ...] = ()  # one just before each fall; the last is the window's end
    events: tuple[BlockEvent, ...] = ()  # of the blocks that were their stack's largest so far
    dropped_moments: int = 0  # the highest moment is never dropped
    dropped_events: int = 0
    dropped_stacks: int = 0  # blocks that count without a stack


class Block(NamedTuple):
    """An allocation or mapping that is still live."""

    address: int
    size: int
    resident: int  # for a sample, all the bytes that it stands for
    kind: int
    thread: int
    epoch: int  # of its birth; for a device's peak, its pool's window
    stack: Stack

    @property
    def memory(self) -> str:
        return memory_of(self.kind)


class Change(NamedTuple):
    """What happened in the epoch `at` to the blocks that one stack made in the epoch `born_in`."""

    stack: int  # the stack's key in the tracker
    born_in: int
    at: int
    slice: int  # the slice in which they were born, known while that epoch lasts
    kind: int
    made: int  # how many were allocated or resized
    blocks: int  # that count, less the blocks that were freed
    bytes: int


class PileCounts(NamedTuple):
    """What the tracker has counted of one stack in one epoch, also between slices."""

    highest: int
    collected: int  # the bytes that the collector freed
    is_refilled: bool  # it was emptied and filled again
    only_grows: bool  # its large blocks have been resized, and none has been freed
