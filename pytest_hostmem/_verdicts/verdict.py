"""What the verdicts hand to the wording: a finding's figures, and the evidence for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from enum import Enum, auto

from .._leaks.rule import Shape
from .._model.accumulation import Accumulation
from .._model.baseline import Change
from .._model.device import DriverCalls
from .._model.frozen import frozen
from .._model.holder import Blame, Cycle, Holder
from .._model.kinds import Cause, Kind
from .._model.place import NativeFunction, Place, Site
from .._model.records import Regrowth, ScopeRecord, TestRecord


@frozen
class Verdict:
    """A `Finding` with evidence in place of its words. The other fields mean what they mean there."""

    kind: Kind
    subject: str
    bytes: int | None
    evidence: object  # one of the classes below, which decides the wording
    failed: bool = False
    cause: Cause | None = None
    holder: str | None = None
    site: Place | None = None
    worker: str | None = None
    budget: str | None = None
    total: int | None = None
    count: int | None = None
    memory: str = "host"
    stored_at: Place | None = None
    native: NativeFunction | None = None
    accepted: bool = False
    accept_with: tuple[str, ...] = ()  # the lines of `hostmem_accept` with which it would not fail
    also: tuple[Verdict, ...] = ()  # other sweeps' verdicts with the same cause
    holders: tuple[str, ...] = ()
    frees: int | None = None


@frozen
class Fault:
    """An error of ours, which cost one verdict."""

    topic: str  # a kind of finding
    subject: str
    error: str


@contextlib.contextmanager
def isolated(faults: list[Fault], topic: str, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        faults.append(Fault(str(topic), subject, described(error)))


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


# Budgets


class Gap(Enum):
    """Why a budget is neither held nor broken."""

    MISSING = auto()
    LOWER_BOUND = auto()
    UNATTRIBUTED = auto()
    GUESSED = auto()  # the categories come from samples
    MAYBE_WARMUP = auto()  # without blocks, a library's first use cannot be told from what the test kept
    NOT_FOLLOWED = auto()  # what such children gained may be only their start
    ONE_CASE = auto()
    NO_DEVICE = auto()
    FAULT = auto()


@frozen
class Check:
    """One budget beside its figure. It is held unless it is broken or has a gap."""

    subject: str
    key: str
    limit: float
    figure: int | None = None
    broken: bool = False
    gap: Gap | None = None
    reason: str | None = None  # for the gap, as the record or the error gives it
    set_aside: int = 0  # the warm-up without which it would not have held
    warmup_parts: tuple[str, ...] = ()  # what that was the first use of, the largest first


@frozen
class Diagnosis:
    """What is known of memory that stayed for one cause."""

    cases: tuple[TestRecord, ...]  # those that kept some
    holders: tuple[Holder, ...] = ()  # one for each container, the largest first
    site: Place | None = None
    approximate: bool = False
    native: NativeFunction | None = None
    cycle: Cycle | None = None
    stored_at: Place | None = None  # the line that closed a cycle, or left a file or a child
    unknown_because: str | None = None
    blame: Blame | None = None


@frozen
class Rounding:
    pinned: int
    asked: int | None = None


@frozen
class OverBudget:
    test: TestRecord
    check: Check
    calls: tuple[DriverCalls, ...] = ()  # behind a device's figure
    rounding: Rounding | None = None


@frozen
class OverRetained:
    test: TestRecord
    check: Check
    cause: Cause
    diagnosis: Diagnosis


@frozen
class OverSteps:
    test: TestRecord
    check: Check


@frozen
class OverModel:
    """Cases that each fit the model, but keep their tensors."""

    test: TestRecord
    earlier: int
    allowed: int
    growth: Verdict | None  # which says who holds them
    holder: Holder | None  # used if there is no such verdict


# Sweeps


@frozen
class Growth:
    keepers: int
    cases: int
    diagnosis: Diagnosis
    limit: float | None = None  # of the budget that it broke
    together: int = 0  # the bytes a case, with the other causes included
    shape: Shape = Shape.PILING_UP
    may_be_bounded: bool = False
    fixture: str | None = None  # each case is then a setup of this wide fixture


@frozen
class PiledUp:
    test: TestRecord
    pile: Accumulation
    diagnosis: Diagnosis


@frozen
class Churn:
    regrowth: Regrowth
    limit: float | None = None


@frozen
class Fragmentation:
    test: TestRecord  # the worst
    is_in_a_pool: bool = False  # and not in malloc's heap


class NoModel(Enum):
    """Why no model was learned for a sweep."""

    FEW_CASES = auto()
    SMALL_PEAKS = auto()
    REGROWN_BUFFER = auto()
    NO_SIZES = auto()
    NO_FIT = auto()


@frozen
class Outlier:
    test: TestRecord
    predicted: float
    siblings: int
    marker: str | None = None  # without a model, `predicted` is the most that a sibling needs


@frozen
class Scaling:
    test: TestRecord  # the largest
    smallest: TestRecord
    power: int
    parameter: str
    of_its_size: bool  # the parameter is a shape


@frozen
class DriverHabit:
    test: TestRecord
    calls: tuple[DriverCalls, ...] = ()


@frozen
class RepeatedHabit:
    worst: DriverHabit
    cases: int


# Whole processes


@frozen
class Keeper:
    """A test or a scope whose memory was still there later."""

    bytes: int
    name: str
    scope: str | None = None
    holder: Holder | None = None


@frozen
class Earlier:
    """What filled a process before the test that found it full."""

    held: int
    keepers: tuple[Keeper, ...]  # the largest first
    holder: Holder | None
    outweighs: bool  # it is more than that test took


@frozen
class OverLimit:
    test: TestRecord
    limit: int
    in_fixture: bool
    earlier: Earlier


@frozen
class Killed:
    test: TestRecord
    earlier: Earlier


@frozen
class OutOfMemory:
    test: TestRecord
    earlier: Earlier


@frozen
class RankOutlier:
    test: TestRecord
    rank: str
    usual: float


@frozen
class LargeScope:
    scope: ScopeRecord


@frozen
class LeftSegments:
    largest: str


# Baselines


@frozen
class Regression:
    test: TestRecord
    changes: tuple[tuple[Change, float], ...]  # each with what was allowed
    grown: tuple[Site, ...]  # with their rise as `bytes`


@frozen
class RisenTogether:
    """The sizes are the averages of the tests that rose."""

    before: int
    after: int
    risen: int
    cases: int | None  # how many the sweep has, if they are all of one sweep
    test: TestRecord  # the one that rose most
    grown: tuple[Site, ...]


@frozen
class CostsMore:
    """Something that the run pays for, and no single test."""

    kind: str
    figure: str
    before: int
    after: int
    allowed: int
    grown: tuple[Site, ...] = ()
    running: tuple[str | None, ...] = ()  # the tests at the run's peak


@frozen
class NoMatch:
    """No test of the run is in the baseline. It has an example id from each."""

    now: str
    saved: str | None


@frozen
class MoreGrowth:
    """A sweep keeps more than it did. The sizes are sums over the cases that both runs have."""

    before: int
    after: int
    cases: int
    growth: Verdict  # which says who holds it


@frozen
class PiledHigher:
    """A loop piles up what it did not in the baseline. The verdict's bytes are the rise."""

    stays: bool  # the rise is in what the test keeps, and not only in its peak
    accumulation: Verdict


@frozen
class MoreKept:
    """The tests that both runs have keep more between them, although no sweep stands out."""

    before: int
    after: int
    risen: tuple[tuple[TestRecord, int], ...]  # each with its rise, the largest first
    diagnosis: Diagnosis
