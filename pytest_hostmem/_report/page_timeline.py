"""The tests' samples as one lane for each worker, thinned for the page."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from .._fit.curves import stays
from .._model.records import TestRecord
from .._model.sizes import KiB
from .memories import HOST, MEMORIES, Memory
from .thinning import thin, thin_over_time

TICKS_A_SECOND = 10_000  # as fine as the samples' own times

# Shared among all the tests, so that the size of a report has a bound however long they ran.
_STRETCHES_IN_ALL = 60_000
_MOST_STRETCHES = 400
_OUTLINE_STRETCHES = 600  # about two pixels each, in the widest chart


@dataclass
class Curve:
    """One memory in one lane."""

    ticks: list[int] = field(default_factory=list)
    kib: list[int] = field(default_factory=list)
    tests: list[int] = field(default_factory=list)  # each point's test, by its place in the run

    def outline(self) -> Curve:
        """Enough to draw the whole run."""
        kept = thin_over_time(self.ticks, self.kib, _OUTLINE_STRETCHES)
        return Curve(*([column[index] for index in kept] for column in (self.ticks, self.kib, self.tests)))

    def packed(self) -> dict[str, list[int]]:
        return {"tickSteps": _steps(self.ticks), "kib": self.kib, "testSteps": _steps(self.tests)}


def _steps(values: list[int]) -> list[int]:
    """Differences are small, and so compress well."""
    return list(map(operator.sub, values, itertools.chain([0], values)))


class Timeline:
    def __init__(self, tests: Sequence[TestRecord], detailed: Container[str]) -> None:
        """The tests that are named in `detailed` keep more of their samples."""
        self.lanes: dict[str | None, list[Curve]] = {}  # a curve for each of MEMORIES
        self.spans = [(0, 0)] * len(tests)  # each test's first tick in its lane, and how many it lasted
        self._ends: dict[str | None, int] = {}
        lines = sum(1 for test in tests if test.timeline for value in test.timeline[-1][1:] if value)
        stretches = max(1, min(_MOST_STRETCHES, _STRETCHES_IN_ALL // max(1, lines)))
        origins: dict[str | None, float] = {}
        for order, test in sorted(enumerate(tests), key=lambda pair: pair[1].started):
            since = test.started - origins.setdefault(test.worker, test.started)
            self._add(order, test, since, _MOST_STRETCHES if test.nodeid in detailed else stretches)

    def _add(self, order: int, test: TestRecord, since: float, stretches: int) -> None:
        start = max(self._ends.get(test.worker, 0), _ticks(since))  # the wall clock can be set back
        length = _ticks(test.duration)
        self.spans[order] = start, length
        self._ends[test.worker] = start + length
        if test.worker not in self.lanes:
            self.lanes[test.worker] = [Curve() for _ in MEMORIES]
        times, *columns = list(zip(*test.timeline, strict=True)) or [()] * (1 + len(MEMORIES))
        for memory, curve, values in zip(MEMORIES, self.lanes[test.worker], columns, strict=True):
            level = curve.kib[-1] * KiB if curve.kib else 0  # where the lane's last test left it
            level = values[0] if values and values[0] is not None else level
            points = _reaching_the_peak(_thinned(times, values, stretches), test, memory, level)
            for time, value in points:
                tick = round(time * TICKS_A_SECOND)
                curve.ticks.append(start + (tick if tick < length else length))
                curve.kib.append(value // KiB)
            curve.tests += [order] * len(points)


def _ticks(seconds: float) -> int:
    return round(seconds * TICKS_A_SECOND)


_Points = list[tuple[float, int]]


def _thinned(times: Sequence[float], values: Sequence[int], stretches: int) -> _Points:
    if None in values:
        times = [time for time, value in zip(times, values, strict=True) if value is not None]
        values = [value for value in values if value is not None]
    return [(times[index], values[index]) for index in thin(values, stretches)]


def _reaching_the_peak(points: _Points, test: TestRecord, memory: Memory, level: int) -> _Points:
    """A peak can fall between two samples. It is drawn at the highest, or half-way through a test with none."""
    peak = memory.peak(test) or 0
    if memory is HOST and test.host_start is not None:
        start = test.host_start
    elif points or peak:
        start = level
    else:
        return []
    if not points and test.outcome == "killed":
        return [(0, start), (test.duration, start + peak)]
    if not points:
        return [(0, start), (test.duration / 2, start + peak), (test.duration, start + _stayed(test, memory))]
    top = max(points, key=operator.itemgetter(1))
    if start + peak > top[1]:
        points.insert(points.index(top), (top[0], start + peak))
    return points if points[0] == (0, start) else [(0, start), *points]


def _stayed(test: TestRecord, memory: Memory) -> int:
    if memory is HOST:
        return stays(test)
    if memory.key == "children":
        return max(test.kept.children, 0) if test.kept else 0
    return getattr(test.device, f"{memory.key}_retained", None) or 0
