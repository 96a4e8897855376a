"""The candidates among what comes and goes inside a window: its loops, inputs and temporaries."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from .._leaks.growth import Window
from .._leaks.thresholds import FEWEST_SLICES, NOTICEABLE
from .._model.accuracy import PEAK_ACCURACY
from .._model.lifetimes import Cohort
from .._model.place import (
    Part,
    Site,
    activations_in,
    free_heap_in,
    is_inside_a_library,
)
from .._model.records import TestRecord
from .candidates import LESS_DATA, Candidate, Named, Source, cure_of, line_of, outermost_line
from .replay import Ledger, Stage, in_the_heap


def add_accumulations(ledger: Ledger, position: int, stage: Stage, named: Named) -> set[Hashable]:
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
        size = round(at_peak * pile.bytes)
        candidate = named(*cure_of(pile.sites[0], test))
        if pile.holder and pile.holder.mechanism == "graph":
            rest = [site for site in _rest_of_the_graph(sites, stage) if line_of(site) not in piled]
            sites, candidate.sites = sites + rest, candidate.sites + rest
            size, lines = max(size, sum(site.bytes for site in sites)), set(map(line_of, sites))
        floor = _floor(test if ledger.memory == "host" else None, sites)
        size = min(size + _holes_of(sites, stage), stage.need - floor)
        candidate.reliefs[ledger].own[position] += size
        candidate.windows.append((size, test))
        candidate.piles.append((test, pile))
        piled |= lines
    return piled


def _rest_of_the_graph(known: Sequence[Site], stage: Stage) -> list[Site]:
    """The peak's other piles of results beneath the same line of the test. A pile names few of a graph's many lines."""
    calls = {outermost_line(site) for site in known if site.callers}
    others = (site for site in stage.sites if calls and site not in known and site.category == "compute")
    return [
        site for site in others if (outermost_line(site) in calls or not site.file) and _has_many_blocks(site)
    ]


def _has_many_blocks(site: Site) -> bool:
    return FEWEST_SLICES * _block_size(site) <= site.bytes


def _holes_of(sites: Sequence[Site], stage: Stage) -> int:
    """The sites' share of the peak's free heap. The holes between blocks go with them, as in each thread's heap."""
    in_all = in_the_heap(site for site in stage.sites if site.category != "allocator")
    return free_heap_in(stage.sites) * in_the_heap(sites) // max(in_all, 1)


def add_temporaries(ledger: Ledger, position: int, stage: Stage, named: Named, piled: set[Hashable]) -> None:
    """Adds a candidate for each part of the peak. Curing a line helps every test that runs it, as with a helper."""
    record = stage.record
    test = record if isinstance(record, TestRecord) and ledger.memory == "host" else None
    if stage.need < NOTICEABLE:
        return
    placed = [site for site in stage.sites if site.place and line_of(site) not in piled]
    activations, whole = activations_in(placed), sum(site.bytes for site in stage.sites)
    cures: dict[tuple[Source, Hashable], list[Site]] = defaultdict(list)
    for site in placed:
        if site.callers:
            cures[Source.OUTER_CALL, site.callers[-1]].append(site)
        if site in activations and isinstance(record, TestRecord):
            cures[Source.ACTIVATIONS, record.sweep].append(site)
        else:  # a comparison's arguments stay
            cures[_source_of(site, placed, whole), (line_of(site), site.category)].append(site)
    staying = Counter[Hashable]()  # what stays is left to its holder's cure
    for line, cohort in _cohorts_of(ledger, record):
        staying[line] += cohort.bytes
    for (source, name), sites in cures.items():
        going = _what_goes(source, sites, [site for site in placed if site not in sites])
        size = sum(site.bytes for site in going) - sum(map(staying.__getitem__, set(map(line_of, going))))
        size += _holes_of(going, stage) if size > 0 else 0
        # With less data, the moments around a call shrink too.
        if going and source not in (Source.CALL, Source.OUTER_CALL):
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
    copies = _copies_of(sites[0], others) if source in LESS_DATA else []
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


def shrink_what_stays(candidate: Candidate) -> None:
    """Adds the part of an input that outlives its test. That alone is no reason to offer less data."""
    lines, windows = set(map(line_of, candidate.sites)), {id(each) for _, each in candidate.windows}
    for ledger, relief in candidate.reliefs.items():
        for position, stage in enumerate(ledger.stages):
            born = _cohorts_of(ledger, stage.record) if id(stage.record) in windows else ()
            own = [cohort for line, cohort in born if line in lines]
            relief.steps.update(ledger.holding(own).steps)
            relief.own[position] += sum(cohort.bytes for cohort in own)


def _cohorts_of(ledger: Ledger, window: Window) -> Iterator[tuple[Hashable, Cohort]]:
    """What the window left, each with its line."""
    for cohort in ledger.process.born_in.get(window.epoch, ()):
        if (site := ledger.process.sites[cohort.site]).origin and site.memory == ledger.memory:
            yield line_of(site.origin), cohort
