"""One worker's absolute memory over time, with its children's, rebuilt from its records."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from .._model.machine import WorkerRecord
from .._model.records import ScopeRecord, TestRecord
from .._model.sizes import KiB

Point = tuple[float, int]  # seconds since the epoch, and bytes. A curve is straight between its points.

_FLAT = 256 * KiB  # a test that stays this near the last point adds none: most tests of a large suite


def curve_of(
    worker: WorkerRecord | None, tests: Sequence[TestRecord], scopes: Sequence[ScopeRecord]
) -> list[Point]:
    """It stays at its last point to the end of the run, since xdist keeps a finished worker's process."""
    points = _before_tests(worker, scopes) if worker else []
    children = 0
    for test in tests:
        if test.host_start is None:
            continue
        level, rise = points[-1][1] if points else 0, (test.peak or 0) + (test.children_peak or 0)
        if test.timeline or rise + abs(test.host_start + children - level) > _FLAT:
            points += [(test.started, level)] * bool(points) + _during(test, test.host_start, children)
        children = max(children + (test.kept.children if test.kept else 0), 0)
    if tests and tests[-1].outcome == "killed":
        points.append((tests[-1].started + tests[-1].duration, 0))
    points.sort(key=lambda point: point[0])
    for scope in scopes:
        if scope.scope != "collection":
            _add_fixture(points, scope)
    return points


def _before_tests(worker: WorkerRecord, scopes: Sequence[ScopeRecord]) -> list[Point]:
    points, level = [(worker.started, worker.startup)], worker.startup
    for scope in scopes:
        if scope.scope == "collection":
            points.append((scope.started, level + (scope.peak or 0)))
            level += (scope.retained or 0) + (scope.warmup or 0)
    return [*points, (points[-1][0], worker.idle)]


def _during(test: TestRecord, start: int, children: int) -> list[Point]:
    peak, end = test.peak or 0, test.started + test.duration
    if not test.timeline:
        top = start + children + peak + (test.children_peak or 0)
        if test.outcome == "killed":
            return [(test.started, start + children), (end, top)]
        stayed = (test.retained or 0) + (test.warmup or 0) + (test.kept.children if test.kept else 0)
        middle = test.started + test.duration / 2
        return [(test.started, start + children), (middle, top), (end, start + children + stayed)]

    times = [test.started + sample[0] for sample in test.timeline]
    own = [sample[1] for sample in test.timeline]
    theirs = [children if sample[4] is None else sample[4] for sample in test.timeline]
    # A rise can fall between two samples. A live peak may be no rise at all, where older memory made room for it.
    if peak > (test.live_peak or 0):
        own[own.index(max(own))] = max(*own, start + peak)
    return [(time, a + b) for time, a, b in zip(times, own, theirs, strict=True)]


def _add_fixture(points: list[Point], scope: ScopeRecord) -> None:
    """A wide fixture's setup is in no test's samples. Its peak is put half-way to the next point."""
    index = bisect.bisect_right(points, scope.started, key=lambda point: point[0])
    if 0 < index < len(points) and scope.peak:
        before, following = points[index - 1][1], points[index][0]
        after = max(
            level for time, level in points[index : index + 2] if time == following
        )  # it may be a step
        base = min(before, after - (scope.retained or 0) - (scope.warmup or 0))
        points.insert(index, ((scope.started + following) / 2, base + scope.peak))
