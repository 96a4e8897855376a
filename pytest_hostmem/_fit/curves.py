"""One worker's absolute memory over time, with its children's, rebuilt from its records."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from .._model.machine import WorkerRecord
from .._model.records import ScopeRecord, TestRecord
from .._model.sizes import KiB

Point = tuple[float, int]  # seconds since the epoch, and bytes. A curve is straight between its points.

_FLAT = 256 * KiB  # a test that stays this near the last point adds none: most tests of a large suite


def curve_of(
    worker: WorkerRecord | None, tests: Sequence[TestRecord], scopes: Sequence[ScopeRecord]
) -> list[Point]:
    """A worker's curve.

    It keeps its last level to the end of the run, since xdist keeps a finished worker's process.
    """
    points = _before_tests(worker, scopes) if worker else []
    children = 0
    for test, set_up in with_fixtures(tests, scopes):
        if test.host_start is None:
            continue
        level, rise = points[-1][1] if points else 0, (test.peak or 0) + (test.children_peak or 0)
        if test.timeline or set_up or rise + abs(test.host_start + children - level) > _FLAT:
            points += [(test.started, level)] * bool(points) + during(test, test.host_start, children, set_up)
        children = max(children + (test.kept.children if test.kept else 0), 0)
    if tests and tests[-1].outcome == "killed":
        points.append((tests[-1].started + tests[-1].duration, 0))
    return sorted(points, key=lambda point: point[0])


def with_fixtures(
    tests: Iterable[TestRecord], scopes: Iterable[ScopeRecord]
) -> Iterator[tuple[TestRecord, list[ScopeRecord]]]:
    """Each of one worker's tests, with the wide fixtures that it set up."""
    fixtures = deque(
        sorted((each for each in scopes if each.scope != "collection"), key=lambda each: each.started)
    )
    for test in tests:
        set_up = []
        while fixtures and fixtures[0].started <= test.started + test.duration:
            set_up.append(fixtures.popleft())
        yield test, set_up


def stays(record: TestRecord | ScopeRecord) -> int:
    return (record.retained or 0) + (record.warmup or 0)


def _before_tests(worker: WorkerRecord, scopes: Sequence[ScopeRecord]) -> list[Point]:
    points, level = [(worker.started, worker.startup)], worker.startup
    for scope in scopes:
        if scope.scope == "collection":
            points.append((scope.started, level + (scope.peak or 0)))
            level += stays(scope)
    return [*points, (points[-1][0], worker.idle)]


def during(test: TestRecord, start: int, children: int, fixtures: Sequence[ScopeRecord]) -> list[Point]:
    """A test's points. The wide fixtures that it set up are in none of its samples, so each peaks in its middle."""
    points, level, since = [(test.started, start + children)], start, test.started
    for fixture in fixtures:
        level = fixture.host_start or level
        top = level + max((fixture.peak or 0) + (fixture.warmup or 0), stays(fixture))
        since = fixture.started + fixture.duration
        points += [(fixture.started, level + children), (peak_time(fixture), top + children)]
        level += stays(fixture)
        points.append((since, level + children))
    return points + _own(test, since, level, children)


def peak_time(fixture: ScopeRecord) -> float:
    return fixture.started + fixture.duration / 2


def _own(test: TestRecord, since: float, start: int, children: int) -> list[Point]:
    peak, end = test.peak or 0, test.started + test.duration
    samples = [sample for sample in test.timeline if test.started + sample[0] >= since]
    if not samples:
        top = start + children + peak + (test.children_peak or 0)
        if test.outcome == "killed":
            return [(end, top)]
        after = start + children + stays(test) + (test.kept.children if test.kept else 0)
        return [((since + end) / 2, top), (end, after)]

    times = [test.started + sample[0] for sample in samples]
    own = [sample[1] for sample in samples]
    theirs = [children if sample[4] is None else sample[4] for sample in samples]
    # A rise can fall between two samples. A live peak may be no rise at all, where older memory made room for it.
    if peak > (test.live_peak or 0):
        own[own.index(max(own))] = max(*own, start + peak)
    # The same holds for the children, whose own records tell of their peak.
    theirs[theirs.index(max(theirs))] = max(*theirs, min(children, *theirs) + (test.children_peak or 0))
    return [(time, a + b) for time, a, b in zip(times, own, theirs, strict=True)]
