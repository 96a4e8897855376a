"""Every verdict on a run, or on one test, from the records alone. An error of ours costs only its own verdict."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._model.balance import Balance
from .._model.kinds import Kind
from .._model.records import LearnedModel, Policy, Run, TestRecord
from .balance import balances
from .budgets import budget_verdicts
from .processes import killed_verdicts, over_limit, rank_verdicts, weighs_on_later_tests
from .residents import resident_verdicts, segment_verdicts
from .same_cause import merge_same_causes
from .sweeps import Group, grouped, judge_group
from .verdict import Check, Fault, Verdict, isolated


@dataclass
class Judgement:
    verdicts: list[Verdict] = field(default_factory=list)  # on single tests, scopes and processes
    groups: dict[Group, list[Verdict]] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)  # of single tests
    group_checks: list[Check] = field(default_factory=list)
    models: dict[str, LearnedModel] = field(default_factory=dict)
    balances: list[Balance] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def judge_test(
    test: TestRecord, policy: Policy, unmeasured: Mapping[str, str], earlier: Sequence[TestRecord]
) -> Judgement:
    """Its budgets and the limit. `earlier`: its process's tests, or at least those that weigh on later ones."""
    judged = Judgement()
    with isolated(judged.faults, Kind.LIMIT, test.nodeid):
        judged.verdicts += over_limit(test, policy.limit, earlier)
    verdicts, judged.checks = budget_verdicts(test, policy, unmeasured, judged.faults)
    judged.verdicts += verdicts
    return judged


def judge_groups(tests: Sequence[TestRecord], policy: Policy) -> Judgement:
    judged = Judgement()
    for group, cases in grouped(tests).items():
        found = judge_group(group, cases, policy, judged.faults)
        judged.groups[group] = found.verdicts
        judged.group_checks += found.checks
        if found.model:
            judged.models.setdefault(found.model.sweep, found.model)
    with isolated(judged.faults, Kind.GROWTH, "the run"):
        judged.groups = merge_same_causes(judged.groups)
    return judged


def judge_run(run: Run) -> Judgement:
    judged = judge_groups(run.tests, run.policy)
    with isolated(judged.faults, Kind.KILLED, "the run"):
        judged.verdicts += killed_verdicts(run)
    keepers: dict[str | None, list[TestRecord]] = collections.defaultdict(list)
    for test in run.tests:
        if test.outcome != "rerun" and (test.budgets or test.reached is not None):
            own = judge_test(test, run.policy, run.unmeasured, keepers[test.worker])
            # A breach fails nothing where the test failed by itself, was expected to fail, or was only reported.
            failed = test.over_budget and test.outcome in ("failed", "error")
            judged.verdicts += [
                replace(verdict, failed=failed, worker=test.worker) for verdict in own.verdicts
            ]
            judged.checks += own.checks
            judged.faults += own.faults
        if run.policy.limit is not None and weighs_on_later_tests(test):
            keepers[test.worker].append(test)
    with isolated(judged.faults, Kind.OUTLIER, "the ranks"):
        judged.verdicts += rank_verdicts(run.tests)
    with isolated(judged.faults, Kind.RESIDENT, "the run"):
        judged.verdicts += resident_verdicts(run.scopes)
    with isolated(judged.faults, Kind.SHARED_MEMORY, "the run"):
        judged.verdicts += segment_verdicts(run.tests)
    with isolated(judged.faults, "still held", "the run"):
        judged.balances += balances(run)
    return judged
