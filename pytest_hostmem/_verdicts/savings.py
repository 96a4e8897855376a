"""What to change first: each candidate is taken out of the run, and the run is replayed without it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from .._leaks.growth import Evidence, Window, owner_of, still_rising
from .._leaks.rule import Shape
from .._leaks.thresholds import NOTICEABLE
from .._leaks.warmup import IMPORTS
from .._model.lifetimes import Cohort, first_use_of
from .._model.place import (
    large_holes_in,
)
from .._model.records import Run, ScopeRecord, TestRecord
from .._model.retained import Share
from .candidates import LESS_DATA, Candidate, Named, Source, cure_of, is_collection, uses
from .child_savings import add_children, add_children_left, add_childrens_leftovers, add_fixtures_children
from .peak_savings import add_accumulations, add_temporaries, shrink_what_stays
from .replay import Ledger, Relief, Replay, Stage
from .sweeps import group_of, grouped
from .thresholds import MOST_SAVINGS, SMALLEST_SAVING


def best_savings(run: Run, evidence: Evidence) -> list[Candidate]:
    """The most useful changes, the largest first."""
    memories = ["host", "gpu"] if any(test.gpu_peak for test in run.tests) else ["host"]
    found = [each for memory in memories for each in _worthwhile(_replay_of(run, evidence, memory), memory)]
    best = sorted(found, key=lambda each: (-each.fall, each.source.value))[:MOST_SAVINGS]
    return [replace(each, is_bounded=_is_bounded(each, run, evidence)) for each in best]


def _is_bounded(candidate: Candidate, run: Run, evidence: Evidence) -> bool:
    """Asks the rule that decides leaks, so that a container with a bound is not told to get one."""
    owners = {owner_of(share.site) for share in candidate.shares}
    groups = {group_of(window) for _, window in candidate.windows if isinstance(window, TestRecord)}
    if not (owners and groups):
        return False
    rows = grouped(test for test in run.tests if group_of(test) in groups).values()
    rising = (trend for cases in rows for trend in still_rising(evidence.of_cases(cases)))
    return not any(trend.shape is Shape.PILING_UP and owner_of(trend.site) in owners for trend in rising)


def _replay_of(run: Run, evidence: Evidence, memory: str) -> Replay:
    """The replay of the fullest machine."""
    tests: dict[str | None, list[TestRecord]] = defaultdict(list)
    for test in run.tests:
        if test.host_start is not None:
            tests[test.worker].append(test)
    fullest = run.peaks[0] if run.peaks else None
    ledgers = [
        Ledger(memory, own, [each for each in run.scopes if each.worker == name], evidence.process(name))
        for name, own in tests.items()
        if fullest is None or name in fullest.workers
    ]
    return Replay(ledgers, fullest.controller if fullest and memory == "host" else 0)


def _worthwhile(replay: Replay, memory: str) -> Iterator[Candidate]:
    candidates: dict[Hashable, Candidate] = {}

    def named(source: Source, name: Hashable) -> Candidate:
        if (source, name) not in candidates:
            candidates[source, name] = Candidate(source, memory, peak=replay.peak)
        return candidates[source, name]

    least = max(SMALLEST_SAVING * replay.peak, NOTICEABLE)
    for ledger in replay.ledgers:
        _add_cohorts(ledger, named, least / len(replay.ledgers))
        for position, stage in enumerate(ledger.stages):
            piled = add_accumulations(ledger, position, stage, named)
            add_temporaries(ledger, position, stage, named, piled)
            add_children(ledger, position, stage, named)
            add_fixtures_children(ledger, position, stage.record, named)
        if memory == "host":
            _add_free_heap(ledger, named(Source.FREE_HEAP, None))
            add_children_left(ledger, named(Source.CHILDREN_LEFT, None))
            add_childrens_leftovers(ledger, named)
            _add_output(ledger, named(Source.OUTPUT, None))
    for candidate in candidates.values():
        # Any test needs less with less data, so that is worth saying only of data that is large by itself.
        is_small = candidate.source in LESS_DATA and max(site.bytes for site in candidate.sites) < least
        candidate.fall = replay.fall(candidate.reliefs, least) if candidate.windows and not is_small else 0
        if candidate.fall and candidate.source is Source.INPUT:
            shrink_what_stays(candidate)
            candidate.fall = replay.fall(candidate.reliefs, least)
    found = [each for each in candidates.values() if each.fall]
    # Two tests can reach the same peak by different lines beneath one call, and then no line lowers it.
    is_last_resort = all(each.source is Source.OUTER_CALL for each in found)
    return _without_repeats(each for each in found if is_last_resort or each.source is not Source.OUTER_CALL)


def _without_repeats(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """Leaves out a call whose test is already told to use less data. An input is the better line to point to."""
    told = set[int]()
    for each in sorted(candidates, key=lambda each: (each.source.value, -each.fall)):
        if each.source is not Source.CALL or id(each.largest) not in told:
            yield each
        if each.source in LESS_DATA:
            told.add(id(each.largest))


# What outlives its window


def _add_cohorts(ledger: Ledger, named: Named, least: float) -> None:
    groups: dict[tuple[Source, Hashable], list[Cohort]] = defaultdict(list)
    users = _users_by_library(ledger)
    for cohort in ledger.cohorts:
        site, position = ledger.process.sites[cohort.site], ledger.position(cohort.born_in)
        is_warmup = site.library != IMPORTS and ledger.process.warmup.covers(site, cohort)
        if position >= 0 and not (is_warmup or site.is_in_flight):
            groups[cure_of(site, ledger.stages[position].record)].append(cohort)
    for (source, name), cohorts in groups.items():
        if sum(cohort.bytes for cohort in cohorts) < least:
            continue
        births = Counter[int]()
        for cohort in cohorts:
            births[ledger.position(cohort.born_in)] += cohort.bytes
        shares = [Share(ledger.process.sites[cohort.site], cohort.bytes) for cohort in cohorts]
        first = ledger.stages[min(births)].record
        module = module_of(shares)
        needing = users.get(first_use_of(module), set()) if module else set()
        if source is Source.IMPORT and is_collection(first) and (needing or not module):
            continue  # the file needs that module, or may
        candidate = named(source, name)
        candidate.reliefs[ledger] = relief = ledger.holding(cohorts)
        candidate.shares += shares
        candidate.windows += [(size, ledger.stages[position].record) for position, size in births.items()]
        if source in (Source.IMPORT, Source.COLLECTION):
            relief.own = Counter({at: _at_its_peak(ledger.stages[at], size) for at, size in births.items()})
        if source in (Source.FIXTURE, Source.COLLECTION):
            _leave_what_is_used(ledger, relief, first, cohorts)
        elif source is Source.IMPORT:
            held = relief.before_each(len(ledger.stages))
            for position in needing:  # it would import the module for itself
                relief.add(position, position + 1, -held[position])
                relief.own[position] = 0
        elif source is Source.LEFTOVERS:
            for position, size in births.items():
                relief.add(position + 1, _end_of_use(ledger.stages, position), -size)


def module_of(shares: Sequence[Share]) -> str | None:
    """The module whose import took the most."""
    sizes = Counter[str]()
    for site, size in shares:
        if site.origin and site.origin.function:
            sizes[site.origin.function] += size
    return max(sizes, key=sizes.__getitem__, default=None)


def _users_by_library(ledger: Ledger) -> dict[str, set[int]]:
    """The positions of the stages that allocate in each library, also on a GPU or in a child. They need it.

    A peak's site names only the library that the test called. A cohort's label names the one whose native code
    allocated, so the keys are such labels.
    """
    users: dict[str, set[int]] = defaultdict(set)
    for position, stage in enumerate(ledger.stages):
        record, sites = stage.record, [*stage.sites]
        if is_collection(record):
            continue
        if isinstance(record, TestRecord):
            sites += (*(record.gpu_sites or ()), *(record.child_sites or ()))
        called = (first_use_of(site.function) for site in sites if site.function)
        cohorts = ledger.process.born_in.get(record.epoch, ())
        for label in (*called, *filter(None, (ledger.process.sites[each.site].library for each in cohorts))):
            users[label].add(position)
    return users


def _at_its_peak(stage: Stage, size: int) -> int:
    """How much of an import was in the stage's peak. A test may have had its peak before the import."""
    return min(size, stage.record.peak_warmup) if isinstance(stage.record, TestRecord) else size


def _leave_what_is_used(ledger: Ledger, relief: Relief, scope: Window, cohorts: Sequence[Cohort]) -> None:
    """Cancels the relief in the tests that need the memory, since they would make it for themselves."""
    assert isinstance(scope, ScopeRecord)
    users = [at for at, stage in enumerate(ledger.stages) if uses(stage.record, scope)]
    if not (scope.autouse or any(isinstance(ledger.stages[at].record, TestRecord) for at in users)):
        relief.steps.clear()  # the records do not say who needs it
    held = relief.before_each(len(ledger.stages))
    cases = Counter(test.sweep for test in ledger.tests)
    block = max(cohort.bytes // max(cohort.blocks, 1) for cohort in cohorts)
    for at in users:
        record, needs = ledger.stages[at].record, held[at]
        if isinstance(record, TestRecord) and has_parameters(scope):
            needs = min(max(block, needs // cases[record.sweep]), needs) if record.params else 0
        relief.add(at, at + 1, -needs)


def _end_of_use(stages: Sequence[Stage], position: int) -> int:
    """The stage from which this one's memory is no longer needed.

    A wide fixture's value is needed up to the last test that uses it before its next setup.
    """
    scope, end = stages[position].record, position + 1
    if isinstance(scope, TestRecord):
        return end
    for at in range(end, len(stages)):
        record = stages[at].record
        if isinstance(record, ScopeRecord) and record.name == scope.name:
            break
        if isinstance(record, TestRecord) and scope.name in record.fixtures:
            end = at + 1
    return end


def has_parameters(scope: ScopeRecord) -> bool:
    return (scope.holder or "").startswith("the parametrize values")


def _add_output(ledger: Ledger, candidate: Candidate) -> None:
    for position, stage in enumerate(ledger.stages):
        if isinstance(stage.record, TestRecord) and (kept := stage.record.kept) and kept.output:
            candidate.reliefs[ledger].add(position + 1, len(ledger.stages), kept.output)
            candidate.windows.append((kept.output, stage.record))


def _add_free_heap(ledger: Ledger, candidate: Candidate) -> None:
    relief = candidate.reliefs[ledger]
    relief.trims = True
    for position, stage in enumerate(ledger.stages):
        holes = large_holes_in(stage.sites)
        if size := max(holes, stage.trimmed - stage.in_small):
            relief.own[position] = holes
            candidate.windows.append((size, stage.record))
