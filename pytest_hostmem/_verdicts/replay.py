"""A run's memory as it would be without the plugin, and its peak once some of that memory is taken out."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .._leaks.growth import Window
from .._leaks.history import Process
from .._model.accuracy import PEAK_ACCURACY
from .._model.allocations import ALWAYS_MAPPED, MMAP_THRESHOLD
from .._model.lifetimes import Cohort, Death, Release
from .._model.place import Site, small_holes_in
from .._model.records import ScopeRecord, TestRecord


@dataclass(slots=True)
class Stage:
    """A window of one process, in one memory."""

    record: Window
    start: int  # what the process and its children held as it began
    rise: int  # how much higher they got
    need: int  # its own peak, which is more than the rise where older memory made room for it
    sites: Sequence[Site] = ()  # the sites that held `need`
    children: int = 0  # the part of `start` that is in child processes which earlier tests left running
    from_heap: int = 0  # the part of `need` that free heap could serve
    trimmed: int = 0  # the free heap that we gave back after it
    heap_fall: int = 0  # how far the free heap shrank
    kept_in_heap: int = 0  # what it retained or warmed up, which would have filled free heap
    untrimmed: int = 0  # the part of `start` that is free heap which our trimming did not give back
    # The part of `need` in small blocks and their holes, which malloc keeps at any threshold.
    in_small: int = 0
    returnable: int = 0  # the part of `untrimmed` that large blocks left


@dataclass
class Relief:
    """What a change takes out of one process, by the positions of its stages."""

    steps: Counter[int] = field(default_factory=Counter)  # from that stage's start onwards
    own: Counter[int] = field(default_factory=Counter)  # out of that stage's own peak
    trims: bool = False  # large blocks leave no free heap to later stages

    def add(self, first: int, stop: int, size: int) -> None:
        if first < stop:
            self.steps[first] += size
            self.steps[stop] -= size

    def before(self, position: int) -> int:
        return sum(size for first, size in self.steps.items() if first <= position)

    def before_each(self, count: int) -> list[int]:
        return list(itertools.accumulate(self.steps.get(position, 0) for position in range(count)))


class Ledger:
    """One memory of one process, stage by stage."""

    def __init__(
        self, memory: str, tests: Sequence[TestRecord], scopes: Sequence[ScopeRecord], process: Process
    ) -> None:
        self.memory, self.process, self.tests = memory, process, tests
        self.cohorts = [c for c in process.lifetimes.cohorts if process.sites[c.site].memory == memory]
        windows = list(_without_idle_rows(_in_order(tests, scopes), process))
        self._positions = {window.epoch: position for position, window in enumerate(windows)}
        self._epochs = sorted(self._positions)
        self._count = len(windows)
        # By the kind of garbage: the epochs in which Python freed some, and the last in which there was any.
        self._collections: dict[Hashable, list[int]] = defaultdict(list)
        self._last_seen = Counter[Hashable]()
        self._note_garbage()
        if memory == "gpu":
            self.stages = list(_on_gpu(windows, self.holding(self.cohorts).before_each(self._count)))
        else:
            self.stages = list(_on_host(windows))
            self._note_free_heap()
            self._put_back_garbage()

    def position(self, epoch: int) -> int:
        """The position of the stage that this epoch is or follows, or -1 before the first."""
        index = bisect.bisect_right(self._epochs, epoch) - 1
        return self._positions[self._epochs[index]] if index >= 0 else -1

    def holding(self, cohorts: Iterable[Cohort]) -> Relief:
        """The bytes of these cohorts that are alive as each stage begins."""
        relief = Relief()
        for cohort in cohorts:
            first, left = self.position(cohort.born_in) + 1, cohort.bytes
            for death in self.process.deaths_of.get((cohort.site, cohort.born_in), ()):
                stop = self.position(death.died_in) + 1
                if death.by == Release.COLLECTION:
                    stop = self._end_of_garbage(death)
                relief.add(first, stop, min(death.bytes, left))
                left -= min(death.bytes, left)
            relief.add(first, self._count, left)
        return relief

    def _kind_of_garbage(self, site: int) -> Hashable:
        return self.process.sites[site].cycle or site

    def _note_garbage(self) -> None:
        seen = [(cohort.site, cohort.born_in) for cohort in self.cohorts]
        for death in sorted(self.process.lifetimes.deaths, key=lambda death: death.died_in):
            if death.by == Release.PROGRAM and death.died_in != death.born_in:
                self._collections[self._kind_of_garbage(death.site)].append(death.died_in)
            elif death.by == Release.COLLECTION:
                seen.append((death.site, death.died_in))
        for site, epoch in seen:
            kind = self._kind_of_garbage(site)
            self._last_seen[kind] = max(self._last_seen[kind], epoch)

    def _end_of_garbage(self, death: Death) -> int:
        """The stage up to which the run shows that garbage would have lasted, had we not collected it.

        Python's collections are seen only where they free garbage of the same kind. So once there is no more of that,
        it counts only in the next stage, unless the collector is off.
        """
        kind, cycle = self._kind_of_garbage(death.site), self.process.sites[death.site].cycle
        epochs = self._collections.get(kind, ())
        if (index := bisect.bisect_right(epochs, death.died_in)) < len(epochs):
            return self.position(epochs[index]) + 1
        if cycle and cycle.is_collector_off:
            return self._count
        return min(self.position(self._last_seen[kind]) + 2, self._count)

    def _put_back_garbage(self) -> None:
        """Adds what we collected to the later stages.

        Its pages may still be resident, as free heap, and then they do not count twice. But those that a stage could
        have filled are left in: where it does not fill them, it would have left such holes without us too.
        """
        collected = Relief()
        for death in self.process.lifetimes.deaths:
            if death.by == Release.COLLECTION and self.process.sites[death.site].memory == self.memory:
                collected.add(self.position(death.died_in) + 1, self._end_of_garbage(death), death.bytes)
        sizes = collected.before_each(self._count)
        for stage, size in zip(self.stages, sizes, strict=True):
            stage.start += size
        self._note_untrimmed(collected)
        for stage, size in zip(self.stages, sizes, strict=True):
            twice = max(min(stage.untrimmed, size) - stage.from_heap, 0)
            stage.start, stage.untrimmed = stage.start - twice, stage.untrimmed - twice
            stage.returnable = max(stage.returnable - twice, 0)

    def _note_untrimmed(self, collected: Relief) -> None:
        """Follows the free heap that stayed resident: a rise without cohorts, after a stage that left holes."""
        kept = self.holding(self.cohorts).before_each(self._count)
        for at, (last, stage) in enumerate(itertools.pairwise(self.stages), 1):
            change = (stage.start - kept[at]) - (last.start - kept[at - 1])
            if isinstance(last.record, TestRecord) and last.record.kept:
                change -= last.record.kept.children + last.record.kept.pytest
            most = last.from_heap if last.trimmed or collected.steps[at] > 0 else 0
            change = min(change, most)
            stage.untrimmed = max(last.untrimmed + change, 0)
            of_small = min(max(change, 0), last.in_small)
            stage.returnable = max(last.returnable + change - of_small, 0)

    def _note_free_heap(self) -> None:
        for stage in self.stages:
            stage.from_heap = stage.need - _in_blocks_from(ALWAYS_MAPPED, stage.sites)
            placed = [site for site in stage.sites if site.place]
            in_large = _in_blocks_from(MMAP_THRESHOLD, placed)
            stage.in_small = sum(site.bytes for site in placed) - in_large + small_holes_in(stage.sites)
            if isinstance(stage.record, TestRecord) and (kept := stage.record.kept):
                stage.trimmed, stage.heap_fall = kept.trimmed, max(-kept.allocator, 0)
                stage.from_heap = max(stage.from_heap, min(kept.trimmed, stage.need))  # that was in the heap
                stayed = (stage.record.retained or 0) + (stage.record.warmup or 0)
                stage.kept_in_heap = min(stayed, stage.from_heap)


def in_the_heap(sites: Iterable[Site]) -> int:
    """The part of these sites whose blocks are too small for malloc to map each by itself."""
    return sum(max(site.bytes - _in_blocks_from(ALWAYS_MAPPED, [site]), 0) for site in sites)


def _in_blocks_from(least: int, sites: Iterable[Site]) -> int:
    parts = (part for site in sites for part in site.beneath)
    return sum(
        min(sum(each.count * each.size for each in part.blocks if each.size >= least), part.bytes)
        for part in parts
    )


def _in_order(tests: Sequence[TestRecord], scopes: Sequence[ScopeRecord]) -> Iterator[Window]:
    """The windows in order.

    A wide fixture is set up inside its first test's window, but before that test's own work.
    """
    waiting = deque(sorted(scopes, key=lambda scope: scope.started))
    for test in tests:
        while waiting and waiting[0].started <= test.started + test.duration:
            yield waiting.popleft()
        yield test


def _without_idle_rows(windows: Iterable[Window], process: Process) -> Iterator[Window]:
    """Of a row of like tests in which nothing happened, the first and the last stand for all. Most tests are such."""

    def likeness(test: Window) -> Hashable:
        if isinstance(test, ScopeRecord) or test.epoch in process.born_in or test.epoch in process.died_in:
            return None
        is_idle = test.live_peak == 0 and (test.peak or 0) < PEAK_ACCURACY and not test.warmup
        if not is_idle or test.children_peak or test.gpu_peak or not (kept := test.kept):
            return None
        if kept.trimmed or kept.output or kept.children:
            return None
        return test.sweep if test.params else test.nodeid.partition("::")[0], test.fixtures

    for alike, group in itertools.groupby(windows, likeness):
        row = list(group)
        yield from (row[0], row[-1]) if alike and len(row) > 2 else row


def _on_host(windows: Sequence[Window]) -> Iterator[Stage]:
    level, children, after_fixture = 0, 0, False
    for window, most in zip(windows, _most_in_children(windows), strict=True):
        children = int(min(children, most))
        peak, stays = window.peak or 0, (window.retained or 0) + (window.warmup or 0)
        if window.host_start is not None and not (after_fixture and isinstance(window, TestRecord)):
            level = window.host_start
        if isinstance(window, ScopeRecord):
            need = max(peak + (window.warmup or 0), stays)
            yield Stage(window, level + children, need, need, window.sites, children)
        else:
            need, rise = peak + window.peak_warmup, _rise_of(window, level, children)
            yield Stage(window, level + children, rise, max(need, rise), window.sites, children)
            children = max(children + (window.kept.children if window.kept else 0), 0)
        level += stays
        after_fixture = isinstance(window, ScopeRecord) and window.scope != "collection"


def _most_in_children(windows: Sequence[Window]) -> list[float]:
    """The most that the children held in each test, and so as its fixtures were set up.

    Only these samples show that a wide fixture's teardown has ended them.
    """
    found, most = [], math.inf
    for window in reversed(windows):
        if isinstance(window, TestRecord):
            most = max((theirs for *_, theirs in window.timeline if theirs is not None), default=math.inf)
        found.append(most)
    return found[::-1]


def _rise_of(test: TestRecord, level: int, children: int) -> int:
    """How far the test raised its process and children.

    The samples can miss a rise between two of them, and a live peak may be no rise at all.
    """
    own = (test.peak or 0) + test.peak_warmup
    if not test.timeline:
        return own + (test.children_peak or 0)
    sampled = max(host + (children if theirs is None else theirs) for _, host, _, _, theirs in test.timeline)
    return max(sampled - level - children, own if (test.peak or 0) > (test.live_peak or 0) else 0)


def _on_gpu(windows: Iterable[Window], in_blocks: Iterable[int]) -> Iterator[Stage]:
    """The stages on the GPU. Some frameworks report no blocks, and then only the tests' figures show what stayed."""
    warmup = retained = 0
    for window, alive in zip(windows, in_blocks, strict=True):
        usage, sites = (window.device, window.gpu_sites) if isinstance(window, TestRecord) else (None, ())
        warmup += usage.gpu_warmup if usage else 0
        peak = window.gpu_peak or 0
        yield Stage(window, warmup + max(alive, retained), peak, peak, sites or ())
        if usage:
            retained = max(retained + (usage.gpu_retained or 0) - usage.gpu_released, 0)


class Replay:
    """The processes that share a machine, side by side. `others` is what xdist's controller holds."""

    def __init__(self, ledgers: Sequence[Ledger], others: int = 0) -> None:
        self.ledgers, self._others = ledgers, others
        # Each has its time, its process, its stage, and the share of that stage's rise that is reached.
        self._moments = sorted(
            (
                (time if len(ledgers) > 1 else 0, number, position, share)
                for number, ledger in enumerate(ledgers)
                for position, stage in enumerate(ledger.stages)
                for time, share in (_shape(stage, ledger.memory) if len(ledgers) > 1 else [(0, 1)])
            ),
            key=lambda moment: moment[0],
        )
        self.peak, self._at_peak = self._highest({})

    def fall(self, reliefs: Mapping[Ledger, Relief], least: float) -> int:
        """How far the peak falls, or 0 if that is less than `least`."""
        at_peak = (
            relief.before(position)
            + relief.own[position]
            + _most_of_free_heap(ledger.stages, position, relief)
            for ledger, position in zip(self.ledgers, self._at_peak, strict=True)
            if (relief := reliefs.get(ledger))
        )
        fall = self.peak - self._highest(reliefs)[0] if sum(at_peak) >= least else 0
        return fall if fall >= least else 0

    def _highest(self, reliefs: Mapping[Ledger, Relief]) -> tuple[int, list[int]]:
        """The highest total with these reliefs, and the stage that each process is in then."""
        bounds = [list(_relieved(each.stages, reliefs.get(each) or Relief())) for each in self.ledgers]
        levels, positions = [float(own[0][0]) for own in bounds], [0] * len(bounds)
        most, at_most = 0.0, positions.copy()
        for _, number, position, share in self._moments:
            start, top = bounds[number][position]
            levels[number], positions[number] = start + share * (top - start), position
            if (total := sum(levels)) > most:
                most, at_most = total, positions.copy()
        return round(most) + self._others, at_most


def _most_of_free_heap(stages: Sequence[Stage], position: int, relief: Relief) -> float:
    """The most that the relief can take off the free heap which that stage starts with."""
    earlier = ((stages[at], size) for at, size in relief.own.items() if at < position)
    return math.inf if relief.trims else sum(min(size, stage.trimmed) for stage, size in earlier)


def _relieved(stages: Sequence[Stage], relief: Relief) -> Iterator[tuple[int, int]]:
    """Each stage's start and top.

    What we trimmed would have stayed resident, and later stages would have used what they could of it. A stage
    that needs less also uses less of that, and leaves less.
    """
    free = 0
    for position, (stage, before) in enumerate(zip(stages, relief.before_each(len(stages)), strict=True)):
        need = max(stage.need - relief.own.get(position, 0), 0)
        share = need / stage.need if stage.need else 1
        idle = max(free - round(share * stage.from_heap), 0)
        start = max(stage.start - before - stage.returnable * relief.trims, 0)
        yield start + idle, min(stage.start + stage.rise, start + need) + idle
        filled = max(stage.heap_fall, stage.kept_in_heap - max(relief.steps.get(position + 1, 0), 0))
        left = min(stage.trimmed, stage.in_small) if relief.trims else round(share * stage.trimmed)
        free = max(free - filled, idle + left if stage.trimmed else 0)


def _shape(stage: Stage, memory: str) -> list[tuple[float, float]]:
    """The times at which the stage reaches each share of its rise. Without samples it is at its top throughout."""
    record = stage.record
    samples = record.timeline if isinstance(record, TestRecord) else ()
    levels = [(gpu or 0) if memory == "gpu" else host + (theirs or 0) for _, host, _, gpu, theirs in samples]
    end = (record.started + record.duration, 0.0)
    if not levels or not stage.rise:
        return [(record.started, 1), end]
    foot = max(levels) - stage.rise
    shares = (max(level - foot, 0) / stage.rise for level in levels)
    return [*((record.started + each[0], share) for each, share in zip(samples, shares, strict=True)), end]
