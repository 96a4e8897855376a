"""The end of the run: what each process still held, and how that adds up to its rise."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from .._leaks.growth import Evidence
from .._leaks.history import Process
from .._leaks.retained import holders_of, origins_of
from .._model.balance import Balance, Holding
from .._model.edges import Via
from .._model.kinds import Cause
from .._model.lifetimes import AllocationSite, Cohort, Death
from .._model.place import NativeFunction, native_function
from .._model.records import Run, ScopeRecord, TestRecord
from .._model.retained import Share
from .thresholds import MOST_HOLDINGS, SMALLEST_HOLDING

Window = TestRecord | ScopeRecord

_MOST_SITES = 12  # the most that are saved for one holding
_PINNED_CACHE = "the pinned pools' free cache"


class _Owner(NamedTuple):
    cause: str
    holder: str | None = None
    native: NativeFunction | None = None
    name: str | None = (
        None  # of the sweep or the fixture, which tells apart what has no holder and no function
    )


@dataclass
class _Held:
    """What one owner has."""

    shares: list[Share] = field(default_factory=list)
    brought: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # by a window's name and scope

    def as_holding(self, owner: _Owner) -> Holding:
        ((name, scope), _), *_ = self.brought.most_common(1)
        tests = sum(scope is None for _, scope in self.brought)
        sites = tuple(origins_of(self.shares)[:_MOST_SITES])
        return Holding(
            self.brought.total(), owner.cause, name, scope, tests, owner.holder, owner.native, sites
        )


def balances(run: Run, evidence: Evidence) -> Iterator[Balance]:
    processes: dict[str | None, list[TestRecord]] = {}
    for test in run.tests:
        if test.kept and test.host_start is not None:
            processes.setdefault(test.worker, []).append(test)
    for worker, tests in processes.items():
        setups = [scope for scope in run.scopes if scope.worker == worker and scope.scope != "collection"]
        cut_off = {test.epoch for test in run.tests if test.worker == worker and not test.kept}
        yield _balance(tests, setups, evidence.process(worker), cut_off)


def _balance(
    tests: Sequence[TestRecord], setups: Sequence[ScopeRecord], process: Process, cut_off: Set[int]
) -> Balance:
    """`cut_off` has the epochs of the tests that were never torn down."""
    first, last = tests[0], tests[-1]
    windows: dict[int, Window] = {each.epoch: each for records in (setups, tests) for each in records}
    replaced = {each.epoch for each in setups} - set({each.name: each.epoch for each in setups}.values())

    def is_before_the_end(death: Death) -> bool:
        """Whether the death counts. The last test's teardown ends every wide fixture, so theirs do not count then.

        That test's setup may have ended an earlier value of a fixture, which does count.
        """
        if death.died_in <= last.epoch or death.died_in == death.born_in or death.born_in in replaced:
            return True
        return not _is_a_fixtures(process.sites[death.site], windows.get(death.born_in & ~1))

    def counts(each: Cohort | Death) -> bool:
        return process.sites[each.site].memory == "host" and each.born_in not in cut_off

    deaths = [each for each in process.lifetimes.deaths if counts(each) and is_before_the_end(each)]
    gone = Counter[tuple[int, int]]()
    for death in deaths:
        gone[death.site, death.born_in] += death.bytes
    cohorts = [each for each in process.lifetimes.cohorts if counts(each) and each.born_in >= first.epoch]
    owners: dict[_Owner, _Held] = defaultdict(_Held)
    warmup = 0
    for cohort in cohorts:
        size = max(cohort.bytes - gone[cohort.site, cohort.born_in], 0)
        if process.warmup.covers(process.sites[cohort.site], cohort):
            warmup += size
        elif size:
            _add(owners, process, cohort, size, windows.get(cohort.born_in & ~1, last))

    # The kernel's last figure is from the start of the last test, so that test's cohorts supply the rest.
    rise = (last.host_start or 0) - (first.host_start or 0) + (last.kept.output if last.kept else 0)
    rise += sum(cohort.bytes for cohort in cohorts if cohort.born_in >= last.epoch)
    rise -= sum(death.bytes for death in deaths if death.died_in >= last.epoch)
    freed = sum(death.bytes for death in deaths if death.born_in < first.epoch <= death.died_in)
    holdings = sorted(
        (held.as_holding(owner) for owner, held in owners.items()), key=lambda each: -each.bytes
    )
    holdings = _with_the_small_as_one(holdings, tests) + _of_the_process(tests, process)
    rest = rise + freed - warmup - sum(each.bytes for each in holdings)
    pinned = max(min(rest, sum(test.device.pinned_cached for test in tests if test.device)), 0)
    holdings.append(Holding(pinned, Cause.ALLOCATOR.value, last.nodeid, None, len(tests), _PINNED_CACHE))
    rest -= pinned
    # New blocks that fill the free heap of earlier times raise nothing.
    freed += max(min(-rest, -process.lifetimes.free_heap), 0)
    free_heap = min(rest, process.lifetimes.free_heap)
    holdings.append(Holding(free_heap, Cause.ALLOCATOR.value, last.nodeid, tests=len(tests)))
    holdings = sorted(
        (each for each in holdings if each.bytes >= SMALLEST_HOLDING), key=lambda each: -each.bytes
    )
    remainder = rise + freed - warmup - sum(each.bytes for each in holdings)
    return Balance(first.worker, rise, tuple(holdings), warmup, freed, remainder)


def _is_a_fixtures(site: AllocationSite, born_in: Window | None) -> bool:
    """Whether a wide fixture's setup made the memory, or a fixture's value holds it."""
    return isinstance(born_in, ScopeRecord) or any(holder.root.via == Via.FIXTURE for holder in site.holders)


def _add(owners: dict[_Owner, _Held], process: Process, cohort: Cohort, size: int, window: Window) -> None:
    site = process.sites[cohort.site]
    is_test = isinstance(window, TestRecord)
    name, bringer = (
        (window.sweep, (window.nodeid, None))
        if isinstance(window, TestRecord)
        else (window.name, (window.name, window.scope))
    )
    parts = {_Owner(site.cause, each.group): each.bytes for each in holders_of([Share(site, size)])}
    native = native_function(filter(None, [site.origin])) if is_test and site.cause != Cause.CYCLE else None
    unheld = _Owner(site.cause, None, native, None if native or site.cause == Cause.PYTEST else name)
    for owner, part in (parts or {unheld: size}).items():
        owners[owner].shares.append(Share(site, part))
        owners[owner].brought[bringer] += part


def _with_the_small_as_one(holdings: list[Holding], tests: Sequence[TestRecord]) -> list[Holding]:
    named = [each for each in holdings[:MOST_HOLDINGS] if each.bytes >= SMALLEST_HOLDING]
    rest = holdings[len(named) :]
    size, count = sum(each.bytes for each in rest), min(sum(each.tests for each in rest), len(tests))
    largest = rest[0].brought_by if rest else tests[-1].nodeid
    return [
        *named,
        Holding(size, Cause.UNKNOWN.value, largest, tests=count, holder=f"{len(rest):,} small holders"),
    ]


def _of_the_process(tests: Sequence[TestRecord], process: Process) -> list[Holding]:
    noisiest = max(tests, key=lambda test: test.kept.output if test.kept else 0)
    return [Holding(process.lifetimes.pytests, Cause.PYTEST.value, noisiest.nodeid, tests=len(tests))]
