"""The records of a run. Sizes are bytes; `None` means not measured, and `unmeasured` says why.

Field names are the keys of JSON format 1: add fields with a default, and never rename one.
"""

from __future__ import annotations

import re
from dataclasses import field
from typing import Any

from .accumulation import Accumulation, Steps
from .balance import Balance
from .baseline import Comparison
from .children import Child
from .device import DeviceUsage
from .frozen import frozen
from .full_card import FullCard
from .holder import Blame, Cycle, Holder
from .kinds import FATAL, Cause
from .lifetimes import Lifetimes
from .machine import Admission, MachinePeak, WorkerRecord
from .place import NativeFunction, Place, Site
from .saving import Saving

FORMAT = 1
CAUSES = tuple(cause.value for cause in Cause)
NOT_ENDED = "the run was killed, or is still going: only its journal under .hostmem/ has its tests"
NO_ROOM = "the test made more allocations than the tracker has room for"

# Seconds since the test began, then absolute host, pinned, GPU and children's bytes.
Sample = tuple[float, int, int | None, int | None, int | None]


@frozen
class Kept:
    """What stayed after a test, by cause."""

    live: int = 0
    native: int = 0
    unknown: int = 0  # no holder was found, but no search finished either
    cycle: int = 0  # garbage
    pytest: int = 0
    allocator: int = 0  # the growth of the free heap, had it not been trimmed; negative where it shrank
    pool: str | None = None  # the library's own allocator that has most of that
    freed: int = 0  # older memory that went during the test, and that its own line did not replace
    trimmed: int = 0  # free heap that we gave back to the system
    output: int = 0  # the part of `pytest` that is captured output
    frames: int = 0  # and the part that went with the frames of a test or a subtest that raised
    unknown_because: str | None = None
    garbage: Cycle | None = None
    blame: Blame | None = None  # for the largest part of `native`
    tmpfs: int = 0  # the change in files on a tmpfs, which are memory outside the process
    tmpfs_file: str | None = None  # the largest new one
    tmpfs_written_at: Place | None = None
    tmpfs_holder: Holder | None = None  # who maps `tmpfs_file`, where that ends with its users
    children: int = 0  # the change in what child processes that are still running hold
    unfollowed: int = 0  # what those of them gained that are not followed
    children_started_at: Place | None = None
    child_count: int | None = None  # the descendants that were running at the end, where `children` rose


def ends_with_its_users(tmpfs_file: str | None) -> bool:
    """Whether the file lives only while it is mapped or open: it is unlinked, or torch counts its users."""
    name = tmpfs_file or ""
    return name.endswith(" (deleted)") or re.fullmatch(r"/dev/shm/torch(_\d+){2,3}", name) is not None


@frozen
class Regrowth:
    """One place that replaced its buffer by a larger one, again and again."""

    site: Place | None
    count: int
    total: int
    largest: int
    local: bool = False  # the buffer was only ever a local variable
    approximate: bool = False  # seen by the sampler, not by a tracer


@frozen
class Segment:
    """Shared memory that outlived its test."""

    path: str
    bytes: int
    inode: int | None = None  # its name may be private


@frozen
class Resident:
    """The parts of RSS."""

    anonymous: int
    shared: int
    file: int
    swapped: int


@frozen
class BlockGroup:
    """Blocks of one size from one stack, in a process that was killed."""

    count: int
    size: int  # of each, as requested
    stack: tuple[Place, ...] = ()  # the user's frames, the innermost first; without any, the innermost frame


@frozen
class TestRecord:
    __test__ = False  # not for pytest to collect

    nodeid: str
    sweep: str
    outcome: str
    worker: str | None = None  # an xdist worker ("gw0") or a rank ("rank1")
    peak: int | None = None
    retained: int | None = None
    warmup: int | None = None
    expected: int | None = None
    rss_start: int | None = None
    rss_end: int | None = None
    pinned_peak: int | None = None
    gpu_peak: int | None = None
    children_peak: int | None = None
    unmeasured: dict[str, str] = field(default_factory=dict)
    sites: tuple[Site, ...] = ()

    started: float = 0.0  # seconds since the epoch
    duration: float = 0.0
    host_start: int | None = None
    rss_parts: Resident | None = None  # at the end
    params: dict[str, Any] = field(default_factory=dict)
    factors: dict[str, float] = field(default_factory=dict)  # an expression of the parameters, and its value
    budgets: dict[str, float] = field(default_factory=dict)  # the marker's keys, resolved
    allowed: int | None = None  # expected, with tolerance and slack
    over_budget: bool = False  # the plugin, not the test, made the outcome a failure
    lower_bound: str | None = None  # why the true peak may be higher
    attribution: str | None = None  # "tracker", "memray" or "sampler"
    category_peaks: dict[str, int] = field(default_factory=dict)  # the most that each held at once
    category_sites: tuple[Site, ...] = ()  # who held that, for the categories with a budget
    timeline: tuple[Sample, ...] = ()  # empty for a test too short to sample
    kept: Kept | None = None
    kept_sites: tuple[Site, ...] = ()  # who allocated what stayed
    holders: tuple[Holder, ...] = ()
    regrowths: tuple[Regrowth, ...] | None = None
    segments: tuple[Segment, ...] = ()
    device: DeviceUsage | None = None
    stack: tuple[Place, ...] = ()  # where a killed or stopped test was, the innermost frame first
    reached: int | None = None  # the process's host memory when it was killed, or its most over the limit
    oom_kills: int | None = None  # how far the cgroup's count rose during the run of a killed test
    live_peak: int | None = None  # the most that the test's own blocks held resident at once
    # The figures that may be higher than measured, and why. One that is None is in `unmeasured`; the rest are exact.
    lower_bounds: dict[str, str] = field(default_factory=dict)
    warmup_parts: dict[str, int] = field(default_factory=dict)  # `warmup`, by what it was the first use of
    peak_warmup: int = 0  # how much warm-up was left out of the peak
    dropped: int = 0  # blocks and events for which the tracker had no room
    gpu_sites: tuple[Site, ...] | None = None  # who held the GPU's peak
    pinned_sites: tuple[Site, ...] | None = None  # who held the pinned peak
    child_sites: tuple[Site, ...] | None = None  # who held the descendants' peak; null where there were none
    child_holders: tuple[Holder, ...] = ()  # the holders of what children that outlive the test have kept
    child_processes: tuple[Child, ...] = ()  # the largest of the descendants that recorded themselves
    collecting: bool = False  # no test, but the file in whose collection the process was killed
    last_request: BlockGroup | None = None  # the allocation under way when a killed test was last recorded
    live_blocks: tuple[BlockGroup, ...] = ()  # the largest that were live then, earlier tests' too
    memray_file: str | None = None  # memray's capture, under --hostmem-captures
    waived: tuple[str, ...] = ()  # the marker's keys that were stated as None
    accepts: tuple[str, ...] = ()  # the kinds of finding that its marker accepts
    indirect: tuple[str, ...] = ()  # the parameters that pass through a fixture of the same name
    epoch: int = 0  # the epoch of its cohorts in its process's lifetimes
    warmup_sites: tuple[Site, ...] = ()  # the lines whose first use `warmup` was
    fixtures: tuple[str, ...] = ()  # the wide ones that it uses, under a `growth` budget or once one is large
    ran_out_of: str | None = None  # host or gpu, if it failed for want of that memory
    full_card: FullCard | None = None  # what was on the GPU then
    accumulations: tuple[Accumulation, ...] = ()  # what piled up in its loops, where that is a fault
    steps: Steps | None = None  # where it marks them


@frozen
class ScopeRecord:
    """The collection of one file, or the setup of a fixture that is wider than a function."""

    name: str
    scope: str  # "collection", or the fixture's scope
    worker: str | None = None
    peak: int | None = None
    retained: int | None = None
    warmup: int | None = None
    pinned_peak: int | None = None
    gpu_peak: int | None = None
    sites: tuple[Site, ...] = ()
    holder: str | None = None
    requested_by: tuple[str, ...] = ()  # the fixtures that led to it, the nearest first, then the test
    autouse: str | None = None  # the autouse fixture among them
    started: float = 0.0
    outlived: tuple[Holder, ...] = ()  # what still had its memory at the end of the run, after its teardown
    epoch: int = 0
    host_start: int | None = None
    duration: float = 0.0
    children: int = 0  # what the child processes that it left running hold
    accumulations: tuple[Accumulation, ...] = ()  # what piled up in its loops

    def lasts_through(self, test: TestRecord) -> bool:
        """Whether a later test lies within its scope, so that pytest has not torn it down."""
        file, *names = "".join(self.requested_by[-1:]).partition("[")[0].split("::")
        within = {
            "package": file[: file.rfind("/") + 1],
            "module": f"{file}::",
            "class": "::".join([file, *names[:-1], ""]),
        }
        return test.nodeid.startswith(within.get(self.scope, ""))


@frozen
class Finding:
    kind: str
    subject: str
    bytes: int | None
    message: str  # the headline, then any evidence, one line each
    remedy: str | None = None
    failed: bool = False
    cause: str | None = None
    holder: str | None = None
    site: Place | None = None
    worker: str | None = None
    budget: str | None = None  # the marker key that was broken
    total: int | None = None  # growth: over the sweep; churn: allocated in all
    count: int | None = None
    memory: str = "host"  # host, pinned or gpu; for growth also tmpfs or children
    stored_at: Place | None = None  # the line that put it into its holder
    native: NativeFunction | None = None
    accepted: bool = False
    also: tuple[str, ...] = ()  # the other sweeps with the same cause, which `total` and `count` include
    holders: tuple[str, ...] = ()  # all that must let go; `holder` is the first
    frees: int | None = None  # what would be released in all if they did
    stays: int | None = None  # of an accumulation, the part that outlives the test
    step_bytes: int | None = None  # a step's share of it, where steps are marked


def urgency(finding: Finding) -> tuple[bool, bool, bool, int]:
    """The sort key of findings: fatal ones first, then failures, accepted ones last, and otherwise the largest."""
    size = finding.total or finding.bytes or 0
    return finding.kind not in FATAL, not finding.failed, finding.accepted, -size


@frozen
class LearnedModel:
    """peak = intercept + slope * size, for a sweep without `expected`."""

    sweep: str
    size: str  # an expression of the parameters
    slope: float
    intercept: float
    sizes: dict[str, float]  # by node id
    marker: str  # ready to paste


@frozen
class Policy:
    """The options that decide which findings fail."""

    strict: bool = False
    report_only: bool = False
    limit: int | None = None
    accept: tuple[str, ...] = ()  # the lines of `hostmem_accept`
    baseline: str | None = None  # its file
    # Whether a budget that is not measured fails; under `strict` it always does.
    fails_unmeasured: bool = False
    is_toml: bool = False  # whether pytest's settings are in such a file


@frozen
class Run:
    unmeasured: dict[str, str] = field(default_factory=dict)
    tests: tuple[TestRecord, ...] = ()  # each worker's in the order in which it ran them
    findings: tuple[Finding, ...] = ()
    scopes: tuple[ScopeRecord, ...] = ()
    models: tuple[LearnedModel, ...] = ()
    warnings: tuple[str, ...] = ()  # one line each, such as a budget that could not be checked
    policy: Policy = Policy()
    started: float = 0.0
    finished: bool = True
    root: str | None = None  # pytest's root directory
    arguments: tuple[str, ...] = ()  # pytest's options, without the tests to run
    machine: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)  # versions of those that the tests imported
    sources: dict[str, dict[str, str]] = field(default_factory=dict)  # file, line number, text: around sites
    baseline: Comparison | None = None
    balances: tuple[Balance, ...] = ()  # what each process still held at the end
    peak: int | None = None  # the most that all the run's processes held at once, on the fullest machine
    peaks: tuple[MachinePeak, ...] = ()  # machine by machine, the fullest first
    workers: tuple[WorkerRecord, ...] = ()
    admissions: tuple[Admission, ...] = ()  # under --hostmem-fit, for the cases that are not small
    unmodelled: dict[str, str] = field(default_factory=dict)  # by sweep: why no model was learned
    gpu_models: tuple[LearnedModel, ...] = ()
    redacted: bool = False  # placeholders stand for private text, which earlier releases saved as it was
    lifetimes: tuple[Lifetimes, ...] = ()  # one for each process
    savings: tuple[Saving, ...] = ()  # what to change first, the largest first
