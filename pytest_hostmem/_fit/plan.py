"""From a saved run: how many workers fit into some memory, and what stands in the way of one more."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from .._model.machine import Admission
from .._model.records import Kept, Run, ScopeRecord, TestRecord
from .curves import stays
from .history import need_of
from .policy import HEADROOM, workers_that_fit
from .replay import Case, replay

_NOTHING = Kept()


class Option(NamedTuple):
    """One way to run the suite."""

    most: int  # the workers that fit; 0 where not even a single process does
    workers: int  # those worth starting on the cores there are; 1 is a single process, without xdist
    peak: int
    worst: int  # should the largest cases all meet
    seconds: float


class Shrinking(NamedTuple):
    """One more worker would fit if these cases needed no more than `to`."""

    cases: list[Case]  # the largest first
    to: int


class Plan(NamedTuple):
    memory: int
    cores: int
    tests: int
    controller: int
    idle: int  # the least that a worker holds between cases
    held: int  # the most that a worker holds between cases
    kept: int  # what the cases leave behind, over all workers
    plain: Option  # pytest alone, which does not trim between tests
    measured: Option  # --hostmem
    fitted: Option  # --hostmem-fit
    too_large: list[Case]  # even for a single process
    for_measured: Shrinking | None
    for_fitted: Shrinking | None


class _Suite:
    def __init__(self, cases: Sequence[Case], controller: int) -> None:
        self.cases = cases
        self.controller = controller
        self.held = max((case.level for case in cases), default=0)
        self.kept = sum(case.kept for case in cases)
        self.tops = sorted((case.level + case.need - case.kept for case in cases), reverse=True)

    def most_unmanaged(self, memory: int) -> int:
        if not self.tops or self.kept + self.tops[0] > memory:
            return 0
        totals = itertools.accumulate(self.tops)
        return max(sum(self.controller + self.kept + total <= memory for total in totals), 1)

    def most_fitted(self, memory: int) -> int:
        if not self.tops:
            return 0
        most = workers_that_fit(memory - self.kept, self.controller, self.held, self.tops[0] - self.held)
        return min(max(most, 1), len(self.cases))

    def option(self, most: int, cores: int, startup_seconds: float, cap: int | None = None) -> Option:
        workers = max(min(most, cores), 1)
        controller = self.controller if workers > 1 else 0
        played = replay(self.cases, workers, controller, cap)
        worst = max(controller + self.kept + sum(self.tops[:workers]), played.peak)
        return Option(most, workers, played.peak, min(worst, cap or worst), startup_seconds + played.seconds)


def make_plan(run: Run, memory: int, cores: int) -> Plan | None:
    """The plan, or `None` for a run in which no test was measured."""
    trimmed, untrimmed = _cases(run)
    if not trimmed:
        return None
    # The first release did not record the controller's size. A worker before its first test is the nearest to it.
    controller = max((each.startup for each in run.workers), default=min(case.level for case in trimmed))
    first_test = min(test.started for test in run.tests)
    startup = max(first_test - run.started, 0) if run.started else 0

    too_large = [case for case in trimmed if case.level + case.need + HEADROOM > memory]
    plain, whole = _Suite(untrimmed, controller), _Suite(trimmed, controller)
    fitting = _Suite([case for case in trimmed if case.level + case.need + HEADROOM <= memory], controller)
    measured = whole.option(whole.most_unmanaged(memory), cores, startup)
    fitted = fitting.option(fitting.most_fitted(memory), cores, startup, memory)
    return Plan(
        memory,
        cores,
        len(trimmed),
        controller,
        min(case.level for case in trimmed),
        whole.held,
        whole.kept,
        plain.option(plain.most_unmanaged(memory), cores, startup),
        measured,
        fitted,
        sorted(too_large, key=lambda case: -case.need),
        _one_more_unmanaged(whole, measured.most + 1, memory) if measured.most else None,
        _one_more_fitted(fitting, fitted.most + 1, memory) if fitted.most else None,
    )


def held_and_kept(run: Run, nodeids: Container[str]) -> tuple[int, int]:
    """The most that a worker held when it came to one of these cases, and all that they left behind."""
    suite = _Suite([case for case in _cases(run)[0] if case.nodeid in nodeids], controller=0)
    return suite.held, suite.kept


def _one_more_unmanaged(suite: _Suite, workers: int, memory: int) -> Shrinking | None:
    """Cuts the largest cases down to one height, until that many of them fit side by side."""
    room, tops = memory - suite.controller - suite.kept, suite.tops[:workers]
    for cut in range(1, len(tops) + 1):
        height = (room - sum(tops[cut:])) // cut
        if cut == len(tops) or height >= tops[cut]:
            return _shrinking(suite, workers, height)
    return None


def _one_more_fitted(suite: _Suite, workers: int, memory: int) -> Shrinking | None:
    others = suite.controller + suite.kept + (workers - 1) * suite.held + (workers + 1) * HEADROOM
    return _shrinking(suite, workers, memory - others)


def _shrinking(suite: _Suite, workers: int, height: int) -> Shrinking | None:
    """The cases that must shrink to this height.

    It is `None` if smaller cases would not help: there are too few, or the workers themselves fill the memory.
    """
    above = [case for case in suite.cases if case.level + case.need - case.kept > height]
    to = min((height - case.level for case in above), default=0)
    if workers > len(suite.cases) or to <= HEADROOM:
        return None
    return Shrinking(sorted(above, key=lambda case: -case.need), to)


class _Seen(NamedTuple):
    order: tuple[float, float]  # about that of collection
    trimmed: Case
    untrimmed: Case


def _cases(run: Run) -> tuple[list[Case], list[Case]]:
    """The cases as they ran here, and as they would in plain pytest. Of a test that ran twice, the larger counts."""
    lanes: dict[str | None, list[TestRecord]] = defaultdict(list)
    sweeps: dict[str, float] = {}
    for test in sorted(run.tests, key=lambda test: test.started):
        lanes[test.worker].append(test)
        sweeps.setdefault(test.sweep, test.started)
    fixtures: dict[tuple[str | None, str], list[ScopeRecord]] = defaultdict(list)
    for scope in run.scopes:
        if scope.requested_by:
            fixtures[scope.worker, scope.requested_by[-1]].append(scope)
    admissions = {(each.worker, each.nodeid): each for each in run.admissions if each.memory == "host"}

    seen: dict[str, _Seen] = {}
    for tests in lanes.values():
        kept = spare = 0
        for test, following in itertools.zip_longest(tests, tests[1:]):
            admission = admissions.get((test.worker, test.nodeid))
            was_refused = admission and admission.room is not None and not run.policy.report_only
            need = admission.predicted if admission and was_refused else need_of(test)
            if need is None or test.host_start is None:
                continue
            set_up, left = fixtures.get((test.worker, test.nodeid), ()), test.kept or _NOTHING
            own = min(max((test.retained or 0) - left.cycle, 0), need)
            case = Case(
                test.nodeid,
                need=max([need, *((each.peak or 0) - (each.retained or 0) for each in set_up)]),
                seconds=_seconds(test, following, admissions),
                level=max(test.host_start - kept, 0) + sum(map(stays, set_up)),
                kept=min(own + max(left.children, 0), need),
            )
            kept += own
            # Plain pytest keeps the free heap and the garbage that we release. A case reuses as much as it frees.
            released = left.trimmed + left.cycle
            untrimmed = case._replace(level=case.level + max(spare - released, 0))
            spare = max(spare, released)
            if test.nodeid not in seen or case.need > seen[test.nodeid].trimmed.need:
                seen[test.nodeid] = _Seen((sweeps[test.sweep], test.started), case, untrimmed)
    ordered = sorted(seen.values(), key=lambda each: each.order)
    return [each.trimmed for each in ordered], [each.untrimmed for each in ordered]


def _seconds(
    test: TestRecord, following: TestRecord | None, admissions: Mapping[tuple[str | None, str], Admission]
) -> float:
    """The time up to the next test, so that pytest's own counts too, but without that test's wait for memory."""
    if following is None:
        return test.duration
    admission = admissions.get((following.worker, following.nodeid))
    return max(test.duration, following.started - test.started - (admission.waited if admission else 0))
