"""All the evidence about one window. `_capture` gathers it, and `_recording` turns it into a record."""

from __future__ import annotations

from dataclasses import field
from typing import Literal, NamedTuple

from .allocations import AllocationLog, Block
from .children import ChildEvidence
from .device import DeviceUsage
from .frozen import frozen
from .holder import Holder
from .place import Place
from .readings import Reading
from .records import Sample, Segment
from .retained import RetainedMemory
from .stack import Frames, Stack


class Link(NamedTuple):
    """One reference on a cycle that the user's code may have made."""

    kind: Literal["function", "local", "attribute", "call"]
    name: str  # qualified, for the first two
    line: int | None = None  # of a lambda, which has no name to tell it from the others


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
    evidence: ChildEvidence | None = None  # where there were children


NOTHING_OUTSIDE = Outside()


@frozen
class DeviceEvidence:
    """Who took GPU and pinned memory."""

    # This log and the next cover only blocks in use, without the pools' cache.
    gpu: AllocationLog | None = None
    pinned: AllocationLog | None = None
    left: tuple[Block, ...] = ()  # the blocks that outlived the window
    warmup: frozenset[Stack] = frozenset()
    cache: int = 0  # the part of the GPU's peak that was the pools' free cache
    remainder: int = 0  # the part of it that the driver took beyond its blocks

    def left_for_good(self) -> list[Block]:
        return [block for block in self.left if block.stack not in self.warmup]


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
    """The capture of a quiet window: no block, no rise that a poll would keep, and nothing on a device."""

    started: float
    duration: float
    host_start: int
    rss_start: int
    last: Reading
    rise: int  # what pytest's reports took
    gpu_peak: int | None
    epoch: int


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
    # The total that the window's blocks made resident, and so the most that can be free heap. It is `None` if a
    # library's own allocator was at work, since short-lived blocks beside it would seem to explain its pages.
    reusable: int | None = 0
    is_residency_exact: bool = True
    dropped: int = 0  # blocks that the table had no room for
    epoch: int = 0
    retained: RetainedMemory | None = None  # None if an error of ours lost it
    outside: Outside = NOTHING_OUTSIDE
    device: DeviceFigures = field(default_factory=DeviceFigures)
    possible_rise: int = 0  # without the tracker: what page faults could have reached between two polls
    lower_bounds: dict[str, str] = field(default_factory=dict)
    unmeasured: dict[str, str] = field(default_factory=dict)
