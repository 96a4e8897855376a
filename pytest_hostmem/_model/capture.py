"""All the evidence about one window. `_capture` gathers it, and `_analysis` turns it into a record."""

from __future__ import annotations

from dataclasses import field
from typing import Literal, NamedTuple

from .allocations import AllocationLog, Block, BlockKind
from .device import DeviceUsage
from .frozen import frozen
from .kinds import Cause
from .place import Place
from .readings import Reading
from .records import Holder, Sample, Segment
from .stack import NOWHERE, Frames, Stack


class Share(NamedTuple):
    """Bytes that stayed, from one stack and for one cause."""

    bytes: int
    kind: BlockKind
    stack: Stack = NOWHERE
    blocks: tuple[Block, ...] = ()
    cause: Cause = Cause.UNKNOWN
    holder: Holder | None = None
    warmup: str | None = None  # what it was the first use of; the cause then does not matter

    @property
    def is_open(self) -> bool:
        """Nothing explains it yet."""
        return self.cause is Cause.UNKNOWN and self.warmup is None


class Link(NamedTuple):
    """One reference on a cycle that the user's code may have made."""

    kind: Literal["function", "local", "attribute", "call"]
    name: str  # qualified, for the first two
    line: int | None = None  # of a lambda, which has no name to tell it from the others


@frozen
class Remains:
    """What stayed after a window, and what settling showed about it."""

    shares: tuple[Share, ...] = ()
    device_holders: tuple[Holder, ...] = ()
    pytest: int = 0  # the part of its share that has no stack worth telling
    output: int = 0
    freed: int = 0
    allocator: int = 0
    refilled: int = 0
    trimmed: int = 0
    cycle_types: tuple[str, ...] = ()
    cycle_closed_at: Place | None = None
    small_garbage: int = 0
    counted_garbage: int | None = None
    freed_from: str | None = None
    gone: int = 0
    collects: bool = False
    is_young: bool = False
    raised: bool = False
    cycle_made_by: str | None = None
    searched: str | None = None
    unknown_because: str | None = None


@frozen
class Outside:
    """Memory that RSS does not show."""

    children_peak: int | None = 0
    children: int = 0
    tmpfs: int = 0
    tmpfs_file: str | None = None
    segments: tuple[Segment, ...] = ()
    started_at: Place | None = None
    written_at: Place | None = None
    tmpfs_holder: Holder | None = None
    child_count: int | None = None


NOTHING_OUTSIDE = Outside()


@frozen
class DeviceEvidence:
    """Who took GPU and pinned memory."""

    log: AllocationLog | None = None  # of the blocks that frameworks handed out of their pools
    left: tuple[Block, ...] = ()  # those that stayed
    workspaces: frozenset[int] = frozenset()  # the addresses of those that are warm-up
    cache: int = 0  # how far the pools grew
    outside: tuple[tuple[Stack, int], ...] = ()  # GPU memory that no pool reported, at its highest
    pinned: tuple[tuple[Stack, int], ...] = ()


@frozen
class DeviceFigures:
    pinned_peak: int | None = None
    gpu_peak: int | None = None
    usage: DeviceUsage | None = None  # None if the test touched neither pinned nor GPU memory
    unmeasured: dict[str, str] = field(default_factory=dict)
    readbacks: frozenset[Frames] = frozenset()  # where the driver really copied from the device to the host
    evidence: DeviceEvidence | None = None
    lower_bounds: dict[str, str] = field(default_factory=dict)


class QuietCapture(NamedTuple):
    """Of a window in which nothing happened: no block, no rise that a poll would keep, and nothing on a device."""

    started: float
    duration: float
    host_start: int
    rss_start: int
    last: Reading
    rise: int  # what pytest's reports took
    gpu_peak: int | None


@frozen
class Capture:
    first: Reading
    last: Reading
    started: float = 0.0  # seconds since the epoch
    duration: float = 0.0
    splits_rss: bool = True
    rise: int = 0  # the most that resident host memory rose
    rises: AllocationLog = AllocationLog()
    timeline: tuple[Sample, ...] = ()
    source: str = "tracker"  # of `log`: "tracker" or "memray", or "sampler" where there is none
    log: AllocationLog | None = None
    memray_file: str | None = None  # where its capture is kept
    reusable: int = 0  # what the window's blocks made resident in all, and so the most that can be free heap
    is_residency_exact: bool = True
    dropped: int = 0  # blocks that the table had no room for
    remains: Remains | None = None  # None where settling failed
    outside: Outside = NOTHING_OUTSIDE
    device: DeviceFigures = field(default_factory=DeviceFigures)
    possible_rise: int = 0  # without the tracker: what page faults could have reached between two polls
    lower_bounds: dict[str, str] = field(default_factory=dict)
    unmeasured: dict[str, str] = field(default_factory=dict)
