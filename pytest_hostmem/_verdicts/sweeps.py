"""Verdicts on the cases of one sweep together."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._leaks.growth import Evidence, Trend
from .._model.accuracy import PEAK_ACCURACY
from .._model.kinds import Cause, Kind
from .._model.records import LearnedModel, Policy, TestRecord
from .accumulation import accumulation_verdicts
from .budgets import not_measured
from .checks import failing_gaps
from .churn import churn_verdicts
from .device_patterns import costly_patterns
from .fragmentation import fragmentation_verdicts, pool_verdicts
from .growth import Cases, against_budget, fails_a_strict_run, growth_verdicts, is_leak, over_model
from .learned import learn, learn_for_gpu
from .verdict import Check, Fault, Gap, NoModel, Verdict, described, isolated

WHOLE_RUN = "the run"  # the subject of what no single sweep explains


class Group(NamedTuple):
    """A parametrized test's cases, or a file's unparametrized tests."""

    subject: str
    lane: str | None  # a rank or a shard; xdist's workers share one

    @property
    def is_file(self) -> bool:
        return "::" not in self.subject


@dataclass
class JudgedGroup:
    verdicts: list[Verdict] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)  # of the budgets that belong to the whole group
    model: LearnedModel | NoModel | None = None
    gpu_model: LearnedModel | None = None


def subject_of(nodeid: str, sweep: str) -> str:
    return sweep if nodeid != sweep else nodeid.partition("::")[0] or "."


def group_of(test: TestRecord) -> Group:
    return Group(subject_of(test.nodeid, test.sweep), lane_of(test.worker))


def lane_of(worker: str | None) -> str | None:
    return worker and (re.sub(r"/?gw\d+$", "", worker) or None)


def grouped(tests: Iterable[TestRecord]) -> dict[Group, list[TestRecord]]:
    groups: dict[Group, list[TestRecord]] = {}
    for test in tests:
        groups.setdefault(group_of(test), []).append(test)
    return groups


def judge_group(
    group: Group, cases: Cases, evidence: Evidence, policy: Policy, faults: list[Fault]
) -> JudgedGroup:
    subject, judged = group.subject, JudgedGroup()
    processes: dict[str | None, list[TestRecord]] = {}
    for case in cases:
        processes.setdefault(case.worker, []).append(case)

    trends: list[Trend] = []
    with isolated(faults, Kind.GROWTH, subject):
        trends = evidence.of_cases(cases)
    growth = _growth(group, cases, evidence, policy, judged.checks, faults)
    leak = next((verdict for verdict in growth if is_leak(verdict) and verdict.memory == "host"), None)
    others: list[Verdict] = []
    for own in processes.values():
        with isolated(faults, "driver", subject):
            others += costly_patterns(subject, own)
        with isolated(faults, Kind.CHURN, subject), _for_budget("reallocations", subject, own, judged.checks):
            others += _churn(group, own, [each for each in trends if each.row[0].worker == own[0].worker])
        if not group.is_file:
            with isolated(faults, Kind.BUDGET, subject), _for_budget("expected", subject, own, judged.checks):
                others += over_model(subject, own, leak)
    others = _once(others)
    with isolated(faults, Kind.FRAGMENTATION, subject):
        if fragmentation := list(fragmentation_verdicts(subject, cases)):
            others += fragmentation
            growth = [verdict for verdict in growth if verdict.cause is not Cause.ALLOCATOR]  # the same holes
        elif not any(verdict.cause is Cause.ALLOCATOR for verdict in growth):
            others += pool_verdicts(cases)
    if not group.is_file:
        with isolated(faults, Kind.OUTLIER, subject):
            judged.model, learned = (
                (NoModel.REGROWN_BUFFER, []) if _has_regrown(cases, trends) else learn(subject, cases)
            )
            others += learned
        with isolated(faults, Kind.OUTLIER, subject):
            judged.gpu_model, learned = learn_for_gpu(subject, cases)
            others += learned
    if policy.strict:
        others = [replace(v, failed=v.failed or v.kind in (Kind.OUTLIER, Kind.CHURN)) for v in others]
    others += map(not_measured, failing_gaps(judged.checks, policy))

    with isolated(faults, Kind.ACCUMULATION, subject):
        if piles := list(accumulation_verdicts(cases, growth, strict=policy.strict)):
            others += piles
            # The free heap is only the holes that these accumulations leave.
            growth = [verdict for verdict in growth if verdict.cause is not Cause.ALLOCATOR]

    worker = cases[0].worker if len(processes) == 1 else group.lane
    judged.verdicts = [
        replace(verdict, failed=verdict.failed and not policy.report_only, worker=verdict.worker or worker)
        for verdict in (*growth, *others)
    ]
    return judged


@contextlib.contextmanager
def _for_budget(key: str, subject: str, cases: Cases, checks: list[Check]) -> Iterator[None]:
    """Guards a step that judges this budget, so that an error of ours leaves the budget not measured."""
    try:
        yield
    except Exception as error:
        limits = [case.budgets[key] for case in cases if key in case.budgets]
        if not limits:
            raise
        checks.append(Check(subject, key, max(limits), gap=Gap.FAULT, reason=described(error)))


def _growth(
    group: Group, cases: Cases, evidence: Evidence, policy: Policy, checks: list[Check], faults: list[Fault]
) -> list[Verdict]:
    subject = group.subject
    counted = [case for case in cases if "growth" not in case.waived]
    ran = [case for case in counted if case.outcome != "skipped"]
    limits = [case.budgets["growth"] for case in ran if "growth" in case.budgets]
    # A file's tests are unrelated, so one test's budget does not speak for the others.
    budgeted = bool(limits) and (not group.is_file or len(limits) == len(ran))

    over: list[Verdict] = []
    if limits:
        bound = counted if budgeted else [case for case in ran if "growth" in case.budgets]
        with _for_budget("growth", subject, ran, checks):
            over, check = against_budget(subject, bound, evidence.of_cases(bound), max(limits))
            checks.append(check)

    found: list[Verdict] = []
    with isolated(faults, Kind.GROWTH, subject):
        broken = {verdict.memory for verdict in over}
        found = growth_verdicts(subject, evidence.of_cases(cases))
        found = [verdict for verdict in found if not (is_leak(verdict) and verdict.memory in broken)]
        if "pinned" in broken:  # which is host memory too
            found = [verdict for verdict in found if not (is_leak(verdict) and verdict.memory == "host")]
        if policy.strict and not budgeted:
            unwaived = (
                found if len(counted) == len(cases) else growth_verdicts(subject, evidence.of_cases(counted))
            )
            failing = {(v.memory, v.cause) for v in unwaived if fails_a_strict_run(v)}
            found = [replace(verdict, failed=(verdict.memory, verdict.cause) in failing) for verdict in found]
    return over + found


def _has_regrown(cases: Cases, trends: Iterable[Trend]) -> bool:
    """Whether a library regrew a buffer.

    It is in the peak only of the cases that replace it, so no model would fit.
    """
    sizes = (max(trend.regrown_sizes()[1:], default=0) for trend in trends if not trend.site.holders)
    return max(sizes, default=0) >= 2 * PEAK_ACCURACY and all(case.expected is None for case in cases)


def _churn(group: Group, cases: Cases, trends: list[Trend]) -> Iterator[Verdict]:
    if not group.is_file:
        yield from churn_verdicts(group.subject, cases, trends)
        return
    for case in cases:
        if case.regrowths:
            yield from churn_verdicts(case.nodeid, [case])


def _once(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """The worst of each set of equal verdicts, since workers that share a sweep find the same things."""
    worst: dict[tuple[object, ...], Verdict] = {}
    for verdict in sorted(verdicts, key=lambda verdict: (not verdict.failed, -(verdict.bytes or 0))):
        place = None if verdict.kind is Kind.BUDGET else verdict.site
        worst.setdefault((verdict.kind, verdict.subject, verdict.memory, place), verdict)
    return list(worst.values())
