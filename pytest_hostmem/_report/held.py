"""What was still held at the end of the run, as stacks: each holding over the lines that filled it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from .._model.balance import Balance, Holding
from .._model.kinds import Cause
from .._model.place import Site
from .._model.records import Holder, TestRecord
from .._verdicts.containers import sightings
from .._verdicts.diagnosis import native_function, site_of
from .._verdicts.sweeps import grouped
from .stacks import CallPath, Frame, scaled, stacks_of, without_blocks
from .wording.balance import who_brought, who_holds

_MOST_STACKS = 50  # beneath one holding; the others would be too narrow to see


def held_stacks(balances: Sequence[Balance], tests: Sequence[TestRecord]) -> Iterator[CallPath]:
    for balance in balances:
        process = _Process([test for test in tests if test.worker == balance.worker])
        above = (Frame("other", balance.worker or "main"),) if len(balances) > 1 else ()
        for holding in balance.holdings:
            # Not every test has its lines recorded, so those that have speak for the rest.
            stacks = _merged(process.sites_of(holding)) or [
                CallPath((Frame("other", who_brought(holding)),), 1)
            ]
            sizes = scaled([stack.bytes for stack in stacks], holding.bytes)
            for stack, size in zip(stacks, sizes, strict=True):
                yield CallPath((*above, Frame("holder", who_holds(holding)), *stack.frames), size)


def _merged(sites: Iterable[Site]) -> list[CallPath]:
    totals: Counter[tuple[Frame, ...]] = Counter()
    for stack in stacks_of(site for site in sites if site.place or site.beneath):
        totals[without_blocks(stack.frames)] += stack.bytes
    stacks = [CallPath(*entry) for entry in totals.most_common(_MOST_STACKS)]
    rest = totals.total() - sum(stack.bytes for stack in stacks)
    return [*stacks, CallPath((Frame("other", "smaller stacks"),), rest)] if rest else stacks


class _Process:
    """One process's tests, found by what they added to."""

    def __init__(self, tests: Sequence[TestRecord]) -> None:
        self._sweeps: dict[str, list[TestRecord]] = defaultdict(list)
        self._sweep_of = {test.nodeid: test.sweep for test in tests}
        self._containers: dict[str, list[tuple[TestRecord, Holder]]] = defaultdict(list)
        for cases in grouped(tests).values():
            for case, holder, name in sightings(cases):
                if case.kept_sites and holder.memory != "gpu":
                    self._containers[name].append((case, holder))
        for test in tests:
            if test.kept_sites:
                self._sweeps[test.sweep].append(test)

    def sites_of(self, holding: Holding) -> list[Site]:
        cause = Cause(holding.cause)
        if holding.scope or cause is Cause.PYTEST:
            return []
        if holding.holder in self._containers:
            return [_filler(case, holder) for case, holder in self._containers[holding.holder]]
        if holding.native:
            sites = (site_of(case, cause) for cases in self._sweeps.values() for case in cases)
            return [site for site in sites if native_function([site]) == holding.native]
        return [site_of(case, cause) for case in self._sweeps[self._sweep_of.get(holding.brought_by, "")]]


def _filler(case: TestRecord, holder: Holder) -> Site:
    """The site whose blocks the holder has."""
    named = (site for site in case.kept_sites if holder.allocated_at and site.place == holder.allocated_at)
    return next(named, None) or site_of(case, Cause.LIVE)
