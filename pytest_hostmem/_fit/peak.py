"""The most that a run's processes held at once, on each machine."""

from __future__ import annotations

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from .._model.machine import MachinePeak
from .._model.records import Run, ScopeRecord, TestRecord
from .curves import Point, curve_of

_STRETCHES = 300  # of the stored timeline: a few pixels each, in the widest chart
_INSTANT = 1e-4  # seconds, as fine as the samples' times: a quicker change is a jump


class ControllerSample(NamedTuple):
    time: float  # seconds since the epoch
    own: int
    counted_twice: int  # shared pages that several of its machine's workers map
    duration: float = 0  # the seconds from `time` in which it was read, one worker after the other


def _is_xdist_worker(worker: str | None) -> bool:
    return worker is not None and re.search(r"(^|/)gw\d+$", worker) is not None


def with_peak(run: Run, samples: Sequence[ControllerSample] = (), host: str | None = None) -> Run:
    """The run with its peak. `samples` are from xdist's controller, on `host`; without them, its size is estimated."""
    tests: dict[str | None, list[TestRecord]] = defaultdict(list)
    scopes: dict[str | None, list[ScopeRecord]] = defaultdict(list)
    for test in run.tests:
        tests[test.worker].append(test)
    for scope in run.scopes:
        scopes[scope.worker].append(scope)
    workers = {worker.worker: worker for worker in run.workers}
    machines: dict[str | None, list[str | None]] = defaultdict(list)
    for name in dict.fromkeys([*workers, *tests]):
        machines[workers[name].host if name in workers else host].append(name)

    peaks = []
    for machine, names in machines.items():
        known = [workers[name] for name in names if name in workers]
        own_samples = samples if machine == host else ()
        if not samples and known and _is_xdist_worker(known[0].worker):
            own_samples = [ControllerSample(known[0].started, known[0].startup, 0)]
        curves = [curve_of(workers.get(name), tests[name], scopes[name]) for name in names]
        if not any(curves):
            continue
        total = _summed([*curves, _of_controller(own_samples)])
        at, most = max(total, key=lambda point: point[1])
        alive = [name for name, curve in zip(names, curves, strict=True) if _is_alive(curve, at)]
        peaks.append(
            MachinePeak(
                machine,
                most,
                at,
                workers=tuple(alive),
                running=tuple(_running(tests[name], at) for name in alive),
                controller=next((sample.own for sample in reversed(own_samples) if sample.time <= at), 0),
                cap=known[0].cap if known else None,
                timeline=_thinned(total),
            )
        )
    peaks.sort(key=lambda peak: -peak.bytes)
    return replace(run, peak=peaks[0].bytes if peaks else None, peaks=tuple(peaks))


def _is_alive(curve: Sequence[Point], at: float) -> bool:
    """Whether the worker ran then. One that crashed ends at zero, and the one that took its place begins later."""
    return bool(curve) and curve[0][0] <= at and (curve[-1][1] > 0 or at <= curve[-1][0])


def _of_controller(samples: Sequence[ControllerSample]) -> list[Point]:
    """Pages came to be shared at some time between two samples, so each stretch takes the larger of its two.

    A sample that was read while a worker mapped or unmapped them is too low, so both its neighbours count meanwhile.
    """
    points = []
    for index, sample in enumerate(samples):
        previous, following = samples[max(index - 1, 0)], samples[min(index + 1, len(samples) - 1)]
        after = sample.own - max(sample.counted_twice, following.counted_twice)
        during = min(after, sample.own - previous.counted_twice)
        read = sample.time + sample.duration
        points += [(sample.time, during), (read, during)] if sample.duration else []
        points += [(read, after), (max(following.time, read), after)]
    return points


def _summed(curves: Iterable[Sequence[Point]]) -> list[Point]:
    """The sum of the curves. It bends only where one of them does, so one pass over the bends finds it all."""
    bends: list[tuple[float, float, float]] = []  # when, the jump, and the change of slope
    for curve in filter(None, curves):
        since, level = curve[0]
        bends.append((since, level, 0))
        for time, value in curve:
            if value != level and time - since < _INSTANT:
                bends.append((time, value - level, 0))
            elif value != level:
                slope = (value - level) / (time - since)
                bends += [(since, 0, slope), (time, 0, -slope)]
            since, level = time, value
        bends.append((since, 0, 0))
    bends.sort(key=lambda bend: bend[0])
    points, total, rate, last = [], 0.0, 0.0, bends[0][0]
    for time, jump, change in bends:
        total += rate * (time - last) + jump
        rate, last = rate + change, time
        points.append((time, round(total)))
    return points


def _running(tests: Sequence[TestRecord], at: float) -> str | None:
    index = bisect.bisect_right(tests, at, key=lambda test: test.started) - 1
    if index < 0:
        return None
    test = tests[index]
    return test.nodeid if at <= test.started + test.duration + _INSTANT else None


def _thinned(points: list[Point]) -> tuple[Point, ...]:
    """The points thinned, so that each stretch of time keeps its lowest and its highest."""
    width = (points[-1][0] - points[0][0]) / _STRETCHES or 1.0
    kept: list[Point] = []
    for _, group in itertools.groupby(points, key=lambda point: int((point[0] - points[0][0]) / width)):
        stretch = list(group)
        levels = [level for _, level in stretch]
        kept += [stretch[i] for i in sorted({levels.index(min(levels)), levels.index(max(levels))})]
    return tuple((round(time, 4), level) for time, level in kept)
