"""What to change first: each candidate is taken out of the run, and the run is replayed without it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from .._leaks.growth import Evidence, Window, owner_of, still_rising
from .._leaks.rule import Shape
from .._leaks.thresholds import NOTICEABLE
from .._leaks.warmup import IMPORTS
from .._model.accuracy import PEAK_ACCURACY
from .._model.lifetimes import AllocationSite, Cohort, first_use_of
from .._model.place import Part, Site, activations_in, free_heap_in, is_inside_a_library, large_holes_in
from .._model.records import Run, ScopeRecord, TestRecord
from .._model.retained import Share
from .candidates import Candidate, Named, Source, is_collection, line_of, uses
from .child_savings import add_children, add_children_left, add_childrens_leftovers, add_fixtures_children
from .replay import Ledger, Relief, Replay, Stage, in_the_heap
from .sweeps import group_of, grouped
from .thresholds import MOST_SAVINGS, SMALLEST_SAVING

_LESS_DATA = (Source.INPUT, Source.CALL)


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
            piled = _add_accumulations(ledger, position, stage, named)
            _add_temporaries(ledger, position, stage, named, piled)
            add_children(ledger, position, stage, named)
            add_fixtures_children(ledger, position, stage.record, named)
        if memory == "host":
            _add_free_heap(ledger, named(Source.FREE_HEAP, None))
            add_children_left(ledger, named(Source.CHILDREN_LEFT, None))
            add_childrens_leftovers(ledger, named)
            _add_output(ledger, named(Source.OUTPUT, None))
    for candidate in candidates.values():
        # Any test needs less with less data, so that is worth saying only of data that is large by itself.
        is_small = candidate.source in _LESS_DATA and max(site.bytes for site in candidate.sites) < least
        candidate.fall = replay.fall(candidate.reliefs, least) if candidate.windows and not is_small else 0
    return _without_repeats(each for each in candidates.values() if each.fall)


def _without_repeats(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """Leaves out a call whose test is already told to use less data. An input is the better line to point to."""
    told = set[int]()
    for each in sorted(candidates, key=lambda each: (each.source.value, -each.fall)):
        if each.source is not Source.CALL or id(each.largest) not in told:
            yield each
        if each.source in _LESS_DATA:
            told.add(id(each.largest))


# What outlives its window


def _add_cohorts(ledger: Ledger, named: Named, least: float) -> None:
    groups: dict[tuple[Source, Hashable], list[Cohort]] = defaultdict(list)
    users = _users_by_library(ledger)
    for cohort in ledger.cohorts:
        site, position = ledger.process.sites[cohort.site], ledger.position(cohort.born_in)
        is_warmup = site.library != IMPORTS and ledger.process.warmup.covers(site, cohort)
        if position >= 0 and not (is_warmup or site.is_in_flight):
            groups[_cure_of(site, ledger.stages[position].record)].append(cohort)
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


def _cure_of(site: AllocationSite, window: Window) -> tuple[Source, Hashable]:
    """A key that is the same for the cohorts that one change would end."""
    line = site.origin and (site.origin.file, site.origin.line)
    if site.library == IMPORTS:
        return Source.IMPORT, line
    if isinstance(window, ScopeRecord) and not window.outlived:
        return Source.COLLECTION if is_collection(window) else Source.FIXTURE, window.name
    return Source.LEFTOVERS, (owner_of(site), site.cycle or (None if site.holders else line))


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


# What comes and goes inside a window


def _add_accumulations(ledger: Ledger, position: int, stage: Stage, named: Named) -> set[Hashable]:
    """Adds the stage's accumulations to the cures of their holders, which end them too. Returns their lines."""
    piled, test = set[Hashable](), stage.record
    if not isinstance(test, TestRecord):
        return piled
    for pile in (*test.accumulations, *(test.steps.kept if test.steps else ())):
        origins = [site.origin for site in pile.sites if site.origin and line_of(site.origin) not in piled]
        lines = set(map(line_of, origins))
        sites = [site for site in stage.sites if line_of(site) in lines]
        # Without sites, the pile was gone by the test's peak.
        if pile.children or pile.memory != ledger.memory or not sites:
            continue
        at_peak = min(sum(site.bytes for site in sites) / max(sum(each.bytes for each in origins), 1), 1)
        floor = _floor(test if ledger.memory == "host" else None, sites)
        size = min(round(at_peak * pile.bytes) + _holes_of(sites, stage), stage.need - floor)
        candidate = named(*_cure_of(pile.sites[0], test))
        candidate.reliefs[ledger].own[position] += size
        candidate.windows.append((size, test))
        candidate.piles.append((test, pile))
        piled |= lines
    return piled


def _holes_of(sites: Sequence[Site], stage: Stage) -> int:
    """The sites' share of the peak's free heap. The holes between blocks go with them, as in each thread's heap."""
    in_all = in_the_heap(site for site in stage.sites if site.category != "allocator")
    return free_heap_in(stage.sites) * in_the_heap(sites) // max(in_all, 1)


def _add_temporaries(ledger: Ledger, position: int, stage: Stage, named: Named, piled: set[Hashable]) -> None:
    """Adds a candidate for each part of the peak. Curing a line helps every test that runs it, as with a helper."""
    record = stage.record
    test = record if isinstance(record, TestRecord) and ledger.memory == "host" else None
    if stage.need < NOTICEABLE:
        return
    placed = [site for site in stage.sites if site.place and line_of(site) not in piled]
    activations, whole = activations_in(placed), sum(site.bytes for site in stage.sites)
    cures: dict[tuple[Source, Hashable], list[Site]] = defaultdict(list)
    for site in placed:
        if site in activations and isinstance(record, TestRecord):
            cures[Source.ACTIVATIONS, record.sweep].append(site)
        else:  # a comparison's arguments stay
            cures[_source_of(site, placed, whole), (line_of(site), site.category)].append(site)
    staying = Counter[Hashable]()  # what stays is left to its holder's cure
    for cohort in ledger.process.born_in.get(record.epoch, ()):
        if (kept := ledger.process.sites[cohort.site]).origin and kept.memory == ledger.memory:
            staying[line_of(kept.origin)] += cohort.bytes
    for (source, name), sites in cures.items():
        going = _what_goes(source, sites, [site for site in placed if site not in sites])
        size = sum(site.bytes for site in going) - sum(map(staying.__getitem__, set(map(line_of, going))))
        size += _holes_of(going, stage) if size > 0 else 0
        if going and source is not Source.CALL:  # with less data, the moments around a call shrink too
            next_peak = _next_peak(going if source is Source.ORIGINAL else sites)
            size = min(size, whole - next_peak, stage.need - _floor(test, [*sites, *going]))
        if size > 0:
            candidate = named(source, name)
            candidate.reliefs[ledger].own[position] = size
            candidate.windows.append((size, record))
            candidate.sites += sites


def _source_of(site: Site, placed: Sequence[Site], whole: int) -> Source:
    if site.category == "input":
        return Source.INPUT
    if site.category in ("comparison", "readback"):
        return Source.TEMPORARY
    originals = _original_of(site, placed) if site.category == "copy" else []
    temporaries = min(site.bytes, whole - site.next_peak)
    if any(original.bytes + PEAK_ACCURACY >= temporaries for original in originals):  # whichever saves more
        return Source.ORIGINAL
    return Source.CALL if is_inside_a_library(site) else Source.TEMPORARY


def _what_goes(source: Source, sites: list[Site], others: Sequence[Site]) -> list[Site]:
    """The parts of the peak that the cure of these sites takes away."""
    if source is Source.ORIGINAL:  # the data that is made in its final form is as large as the copy was
        return _original_of(sites[0], others)
    copies = _copies_of(sites[0], others) if source in _LESS_DATA else []
    inputs = (site for site in copies if site.category == "input" and source is Source.INPUT)
    if any(_precedence(site) < _precedence(sites[0]) for site in inputs):
        return []  # inputs of one size shrink together, and one speaks for them
    return [*sites, *copies]


def _original_of(copy: Site, sites: Iterable[Site]) -> list[Site]:
    """The largest input that the copy may have been made from, if there is one."""
    inputs = _copies_of(copy, (site for site in sites if site.category == "input"))
    return sorted(inputs, key=lambda site: -site.bytes)[:1]


def _block_size(site: Site) -> int:
    """The size of the blocks that have the largest share of the site, or 0 if it has only small ones."""
    return next((each.size for part in site.beneath for each in part.blocks), 0)


def _precedence(site: Site) -> tuple[int, str, int]:
    """An order of inputs that is the same in each case of a sweep."""
    return -_block_size(site), site.file or "", site.line or 0


def _copies_of(data: Site, sites: Iterable[Site]) -> list[Site]:
    """The sites, each cut to the blocks whose size is a multiple or a fraction of the data's, as in another dtype."""
    size = _block_size(data)

    def in_copies(part: Part) -> int:
        alike = (each for each in part.blocks if max(each.size, size) % min(each.size, size) == 0)
        return min(sum(each.count * each.size for each in alike), part.bytes)

    cut = (replace(site, bytes=sum(map(in_copies, site.beneath))) for site in sites if size)
    return [site for site in cut if site.bytes]


def _next_peak(sites: Sequence[Site]) -> int:
    """The least that is left of another moment's peak, if the other lines among these were part of it too."""
    by_line = Counter[Hashable]()
    for site in sites:
        by_line[line_of(site)] += site.bytes
    return max(site.next_peak - by_line.total() + by_line[line_of(site)] for site in sites)


def _floor(test: TestRecord | None, sites: Sequence[Site]) -> int:
    """The lowest that the peak can fall without these sites: it may move, but not below any other category's peak."""
    if test is None:
        return 0
    own = {site.category for site in sites}
    others = (size for category, size in test.category_peaks.items() if category not in own | {"allocator"})
    return max(test.children_peak or 0, max(others, default=0))
