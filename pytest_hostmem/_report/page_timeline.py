"""The tests' samples as one lane for each worker, thinned for the page, and each machine's total."""

from __future__ import annotations

import itertools
import operator
from array import array
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .._fit.curves import during, with_fixtures
from .._model.records import Run, ScopeRecord, TestRecord
from .._model.sizes import KiB
from .memories import HOST, MEMORIES, Memory
from .text import printable
from .thinning import thin, thin_over_time
from .wording.fit import machine_name

TICKS_A_SECOND = 10_000  # as fine as the samples' own times
_MOST_CHARTS = 4  # the fullest machines, of a run that merges many shards

# Shared among all the tests, so that the size of a report has a bound however long they ran.
_STRETCHES_IN_ALL = 60_000
_MOST_STRETCHES = 400
_OUTLINE_STRETCHES = 600  # about two pixels each, in the widest chart

_Points = list[tuple[float, int]]  # seconds since a test began, and absolute bytes
_VALUE = operator.itemgetter(1)
_numbers = partial(array, "q")  # a fifth of a list's memory


@dataclass
class Curve:
    """One memory in one lane."""

    ticks: array[int] = field(default_factory=_numbers)
    kib: array[int] = field(default_factory=_numbers)
    tests: array[int] = field(default_factory=_numbers)  # each point's test, by its place in the run

    def outline(self) -> Curve:
        """The curve thinned to just enough points to draw the whole run."""
        kept = thin_over_time(self.ticks, self.kib, _OUTLINE_STRETCHES)
        return Curve(
            *(_numbers(column[index] for index in kept) for column in (self.ticks, self.kib, self.tests))
        )

    def packed(self) -> dict[str, list[int]]:
        return {"tickSteps": _steps(self.ticks), "kib": self.kib.tolist(), "testSteps": _steps(self.tests)}


def _steps(values: Sequence[int]) -> list[int]:
    """The values as differences, which are small, and so compress well."""
    return list(map(operator.sub, values, itertools.chain([0], values)))


class Timeline:
    def __init__(
        self, tests: Sequence[TestRecord], detailed: Container[str], scopes: Sequence[ScopeRecord] = ()
    ) -> None:
        """The tests that are named in `detailed` keep more of their samples."""
        self.lanes: dict[str | None, list[Curve]] = {}  # a curve for each of MEMORIES
        self.spans = [(0, 0)] * len(tests)  # each test's first tick in its lane, and how many it lasted
        # For each test and memory, the ticks from its first tick to its peak.
        self.crests: list[tuple[int, ...]] = [()] * len(tests)
        self.setups: list[dict[str, object]] = []  # of wide fixtures
        lines = sum(1 for test in tests if test.timeline for value in test.timeline[-1][1:] if value)
        stretches = max(1, min(_MOST_STRETCHES, _STRETCHES_IN_ALL // max(1, lines)))
        workers: dict[str | None, list[int]] = defaultdict(list)
        for order in sorted(range(len(tests)), key=lambda order: tests[order].started):
            workers[tests[order].worker].append(order)
        for worker, orders in workers.items():
            own, end = [tests[order] for order in orders], 0
            self.lanes[worker] = [Curve() for _ in MEMORIES]
            set_up = [each for _, each in with_fixtures(own, (s for s in scopes if s.worker == worker))]
            lines_of = [_lines(memory, own, set_up) for memory in MEMORIES]
            for order, test, fixtures, *points in zip(orders, own, set_up, *lines_of, strict=True):
                start = max(end, _ticks(test.started - own[0].started))  # the wall clock can be set back
                self.spans[order] = start, _ticks(test.duration)
                end = sum(self.spans[order])
                self._add(order, test, points, _MOST_STRETCHES if test.nodeid in detailed else stretches)
                self._mark(order, test, points, fixtures)

    def _add(self, order: int, test: TestRecord, lines: Sequence[_Points], stretches: int) -> None:
        start, length = self.spans[order]
        for curve, points in zip(self.lanes[test.worker], lines, strict=True):
            if len(points) > 3:
                points = [points[index] for index in thin([value for _, value in points], stretches)]
            for time, value in points:
                curve.ticks.append(start + min(_ticks(time), length))
                curve.kib.append(value // KiB)
            curve.tests.extend([order] * len(points))

    def _mark(
        self, order: int, test: TestRecord, lines: Sequence[_Points], fixtures: Sequence[ScopeRecord]
    ) -> None:
        since = 0.0
        for fixture in fixtures:
            began = fixture.started - test.started
            since = began + fixture.duration
            about = {"name": printable(fixture.name), "order": order, "peak": fixture.peak}
            self.setups.append(about | {"from": began, "to": since})
        own = ([point for point in points if point[0] >= since] if since else points for points in lines)
        self.crests[order] = tuple(_ticks(max(each, key=_VALUE)[0]) if each else 0 for each in own)


def _ticks(seconds: float) -> int:
    return round(seconds * TICKS_A_SECOND)


def _lines(
    memory: Memory, tests: Sequence[TestRecord], fixtures: Sequence[Sequence[ScopeRecord]]
) -> Iterator[_Points]:
    """The points of each of one worker's tests."""
    if memory is HOST:
        return map(_on_host, tests, fixtures)
    return _of_children(tests, memory) if memory.key == "children" else _in_a_pool(tests, memory)


def _on_host(test: TestRecord, fixtures: Sequence[ScopeRecord]) -> _Points:
    """The curve from which the run's peak is taken, without the children, who have a line of their own."""
    if (start := test.host_start) is None:
        return _samples(test, HOST)
    if test.children_peak or (test.kept and test.kept.children) or any(each[4] for each in test.timeline):
        timeline = tuple((*each[:4], None) for each in test.timeline)
        test = replace(test, children_peak=None, kept=None, timeline=timeline)
    return [(time - test.started, value) for time, value in during(test, start, 0, fixtures)]


def _samples(test: TestRecord, memory: Memory) -> _Points:
    column = 1 + MEMORIES.index(memory) if test.timeline else 0
    return [(each[0], int(value)) for each in test.timeline if (value := each[column]) is not None]


def _of_children(tests: Sequence[TestRecord], memory: Memory) -> Iterator[_Points]:
    level = 0
    for test in tests:
        samples, peak = _samples(test, memory), memory.peak(test) or 0
        if samples and test.timeline[0][4] is not None:
            level = samples[0][1]
        stays = max(test.kept.children, 0) if test.kept else 0
        points = _reaching(samples, test, level, level + peak, level + stays) if samples or peak else []
        level = points[-1][1] if points else level
        yield points


def _in_a_pool(tests: Sequence[TestRecord], memory: Memory) -> Iterator[_Points]:
    """The points for a device.

    Its pool keeps what tests free, so between two samples the line rises only to the next.
    """
    samples = [_samples(test, memory) for test in tests]
    following: deque[int | None] = deque()  # the next level that is known
    for own in reversed(samples):
        following.appendleft(own[0][1] if own else following[0] if following else None)
    level = live = 0
    for test, own, known in zip(tests, samples, following, strict=True):
        peak, usage = memory.peak(test) or 0, test.device
        live += usage.gpu_warmup if usage and memory.key == "gpu" else 0
        if own:  # what is there before any test has used the pool is in use
            level, live = own[0][1], live if level else own[0][1] + live
        top = max(live + peak, level + peak if known is None else min(level + peak, known), level)
        if usage:
            live += (getattr(usage, f"{memory.key}_retained") or 0) - getattr(usage, f"{memory.key}_released")
            live = max(live, 0)
        end = min(top, max(live, level if known is None else known))
        points = _reaching(own, test, level, top, end) if own or peak else []
        level = points[-1][1] if points else level
        yield points


def _reaching(samples: _Points, test: TestRecord, start: int, top: int, end: int) -> _Points:
    """The samples with the peak added, which can fall between two. It is drawn at the highest, or else half-way."""
    if not samples:
        return [(0, start), (test.duration / 2, top), (test.duration, end)]
    highest = max(samples, key=_VALUE)
    if top > highest[1]:
        samples.insert(samples.index(highest), (highest[0], top))
    return samples if samples[0] == (0, start) else [(0, start), *samples]


def machine_charts(run: Run) -> list[dict[str, Any]]:
    """A chart of the total of each machine's processes over time.

    A lone process with no cap or children that peaks in a test gets none, since its lane shows the same.
    """
    charts = []
    has_children = any(t.children_peak for t in run.tests) or any(scope.children for scope in run.scopes)
    for peak in run.peaks[:_MOST_CHARTS]:
        is_in_a_lane = len(peak.workers) == 1 and any(peak.running) and not (peak.controller or has_children)
        if peak.timeline and (peak.cap or not is_in_a_lane):
            began, machine = peak.timeline[0][0], machine_name(peak, run) or "this machine"
            charts.append(
                {
                    "title": f"Host memory of all processes on {printable(machine)}",
                    "times": [round(time - began, 4) for time, _ in peak.timeline],
                    "values": [level for _, level in peak.timeline],
                    "at": round(peak.at - began, 4),
                    "bytes": peak.bytes,
                    "cap": peak.cap,
                }
            )
    return charts
