"""Every verdict on a run, or on one test, from the records alone. An error of ours costs only its own verdict."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._leaks.growth import Evidence
from .._model.balance import Balance
from .._model.kinds import Kind
from .._model.records import LearnedModel, Policy, Run, TestRecord
from .acceptance import Acceptance, with_lines_to_accept
from .accumulation import fixture_accumulations
from .balance import balances
from .baseline import Baseline
from .budgets import budget_verdicts
from .candidates import Candidate
from .learned import has_a_square_input
from .processes import (
    killed_verdicts,
    out_of_memory_verdicts,
    over_limit,
    rank_verdicts,
    weighs_on_later_tests,
)
from .ratchet import Ratchet
from .residents import resident_verdicts, segment_verdicts
from .same_cause import merge_same_causes
from .savings import best_savings
from .spread import fixture_growth, growth_of_the_run
from .sweeps import WHOLE_RUN, Group, grouped, judge_group
from .together import risen_together
from .verdict import Check, Fault, NoModel, PiledHigher, Verdict, isolated
from .whole_run import RunGate, unmatched


@dataclass
class Judgement:
    verdicts: list[Verdict] = field(default_factory=list)  # on single tests, scopes and processes
    groups: dict[Group, list[Verdict]] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)  # of single tests
    group_checks: list[Check] = field(default_factory=list)
    models: dict[str, LearnedModel] = field(default_factory=dict)
    gpu_models: dict[str, LearnedModel] = field(default_factory=dict)
    unmodelled: dict[str, NoModel] = field(default_factory=dict)
    used_accept_lines: set[str] = field(default_factory=set)
    balances: list[Balance] = field(default_factory=list)
    savings: list[Candidate] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def judge_test(
    test: TestRecord, policy: Policy, unmeasured: Mapping[str, str], earlier: Sequence[TestRecord]
) -> Judgement:
    """Judges a test's budgets and the limit. `earlier` are its process's tests, or those that weigh on later ones."""
    judged = Judgement()
    if test.reached is not None:
        with isolated(judged.faults, Kind.LIMIT, test.nodeid):
            judged.verdicts += over_limit(test, policy.limit, earlier)
    verdicts, judged.checks = budget_verdicts(test, policy, unmeasured, judged.faults)
    judged.verdicts += verdicts
    return judged


def judge_groups(
    run: Run, evidence: Evidence, baseline: Baseline | None = None, is_whole: Callable[[], bool] = bool
) -> Judgement:
    """`is_whole` says whether every test of the suite ran."""
    judged, groups, ratchet, policy = Judgement(), grouped(run.tests), None, run.policy
    for group, cases in groups.items():
        found = judge_group(group, cases, evidence, policy, judged.faults)
        judged.groups[group] = found.verdicts
        judged.group_checks += found.checks
        if isinstance(found.model, LearnedModel):
            judged.models.setdefault(group.subject, found.model)
        elif found.model:
            judged.unmodelled.setdefault(group.subject, found.model)
        if found.gpu_model:
            judged.gpu_models.setdefault(group.subject, found.gpu_model)
    judged.unmodelled = {name: why for name, why in judged.unmodelled.items() if name not in judged.models}
    for subject, spread in (
        ("the wide fixtures", fixture_growth(run.scopes, groups, evidence, strict=policy.strict)),
        (WHOLE_RUN, growth_of_the_run(groups, evidence, strict=policy.strict)),
    ):
        with isolated(judged.faults, Kind.GROWTH, subject):
            for group, verdict in spread:
                failed = verdict.failed and not policy.report_only
                judged.groups.setdefault(group, []).append(replace(verdict, failed=failed))
    if baseline:
        with isolated(judged.faults, Kind.REGRESSION, WHOLE_RUN):
            ratchet = Ratchet(baseline, groups, evidence)
            for group, more in ratchet.regressions(judged.groups).items():
                judged.groups.setdefault(group, []).extend(more)
        _add_other_regressions(judged, run, groups, evidence, baseline, is_whole)
    acceptance = Acceptance(
        policy.accept, ratchet if policy.strict else None, judged.used_accept_lines, evidence
    )
    for group, verdicts in judged.groups.items():
        with isolated(judged.faults, "accept", group.subject):
            verdicts[:] = [acceptance.applied(each, groups.get(group, ()), group) for each in verdicts]
    with isolated(judged.faults, Kind.GROWTH, WHOLE_RUN):
        merged = merge_same_causes(judged.groups)
        judged.groups = {group: list(map(with_lines_to_accept, own)) for group, own in merged.items()}
    return judged


def _add_other_regressions(
    judged: Judgement,
    run: Run,
    groups: Mapping[Group, Sequence[TestRecord]],
    evidence: Evidence,
    baseline: Baseline,
    is_whole: Callable[[], bool],
) -> None:
    with isolated(judged.faults, Kind.REGRESSION, "the sweeps"):
        for group, verdict in risen_together(baseline, groups):
            own = judged.groups.setdefault(group, [])
            # That verdict is the better one, since it names the holder too.
            if not any(isinstance(each.evidence, PiledHigher) for each in own):
                own.append(replace(verdict, worker=group.lane))
    with isolated(judged.faults, Kind.REGRESSION, WHOLE_RUN):
        own, gate = judged.groups.setdefault(Group(WHOLE_RUN, None), []), RunGate(baseline, run, evidence)
        own += [*unmatched(baseline, run, is_whole), *gate.regressions()]
        # Any other regression says more about the peak than the peak itself does.
        if not any(each.kind is Kind.REGRESSION for found in judged.groups.values() for each in found):
            own += filter(None, [gate.peak_regression()])
    for found in judged.groups.values() if run.policy.report_only else ():
        found[:] = [replace(verdict, failed=False) for verdict in found]


def judge_run(run: Run, baseline: Baseline | None = None, is_whole: Callable[[], bool] = bool) -> Judgement:
    """Judges the whole run, except the regressions of single tests, which are judged as each one ends."""
    evidence = Evidence(run)
    judged = judge_groups(run, evidence, baseline, is_whole)
    with isolated(judged.faults, Kind.KILLED, WHOLE_RUN):
        judged.verdicts += killed_verdicts(run)
    with isolated(judged.faults, Kind.OUT_OF_MEMORY, WHOLE_RUN):
        judged.verdicts += out_of_memory_verdicts(run)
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
    with isolated(judged.faults, Kind.ACCUMULATION, "the wide fixtures"):
        judged.verdicts += fixture_accumulations(run.scopes)
    with isolated(judged.faults, Kind.RESIDENT, WHOLE_RUN):
        judged.verdicts += resident_verdicts(run.scopes)
    with isolated(judged.faults, Kind.SCALING, "the wide fixtures"):
        for verdicts in judged.groups.values():
            verdicts[:] = [each for each in verdicts if not has_a_square_input(each, run.scopes)]
    with isolated(judged.faults, Kind.SHARED_MEMORY, WHOLE_RUN):
        judged.verdicts += segment_verdicts(run.tests)
    with isolated(judged.faults, "accept", WHOLE_RUN):
        judged.verdicts = _with_acceptance(judged.verdicts, run, baseline, judged.used_accept_lines)
    with isolated(judged.faults, "still held", WHOLE_RUN):
        judged.balances += balances(run, evidence)
    with isolated(judged.faults, "savings", WHOLE_RUN):
        judged.savings = best_savings(run, evidence)
    return judged


def _with_acceptance(
    verdicts: list[Verdict], run: Run, baseline: Baseline | None, used: set[str]
) -> list[Verdict]:
    acceptance = Acceptance(run.policy.accept, used=used)
    if baseline and run.policy.accept:  # only to learn which lines the tests' regressions used
        for test in run.tests:
            if regression := baseline.regression(test):
                acceptance.applied(regression, [test])
    marked: dict[str, list[TestRecord]] = collections.defaultdict(list)
    for test in run.tests:
        for subject in {test.nodeid, test.sweep} if test.accepts else ():
            marked[subject].append(test)
    return [acceptance.applied(verdict, marked[verdict.subject]) for verdict in verdicts]
