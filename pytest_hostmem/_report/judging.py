"""The entry points to the verdicts. Each judges records, and words what it finds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from .._leaks.growth import Evidence
from .._model.baseline import Comparison
from .._model.kinds import Kind
from .._model.records import Finding, Policy, Run, TestRecord, urgency
from .._verdicts import judge as verdicts
from .._verdicts.acceptance import Acceptance, AcceptLine, accepted
from .._verdicts.baseline import Baseline
from .._verdicts.sweeps import WHOLE_RUN, Group
from .._verdicts.verdict import Fault, Verdict, isolated
from .wording.acceptance import unused_line
from .wording.baseline import comparison_warnings
from .wording.budgets import budget_warnings, is_budget_warning
from .wording.children import oom_warnings
from .wording.findings import fault_warnings, worded
from .wording.savings import worded_saving
from .wording.sweeps import NO_MODEL


def judge(run: Run, baseline: Baseline | None = None, *, is_whole: Callable[[], bool] = bool) -> Run:
    """The run with its findings, savings, warnings, models and balances. What an earlier baseline decided stays.

    `is_whole` says whether every test of the suite ran: only then is a line of `hostmem_accept` known to be unused.
    """
    judged = verdicts.judge_run(run, baseline, is_whole)
    findings, savings = _findings(run, judged), []
    with isolated(judged.faults, "savings", WHOLE_RUN):
        savings = list(map(worded_saving, judged.savings))
    warnings = [warning for warning in run.warnings if not is_budget_warning(warning)]
    warnings += [*budget_warnings(judged.checks, judged.group_checks), *fault_warnings(judged.faults)]
    warnings += oom_warnings(run.tests)
    unused = [text for text in run.policy.accept if text not in judged.used_accept_lines]
    if unused and run.finished and is_whole():
        warnings += [unused_line(AcceptLine(text)) for text in unused]
    return replace(
        run,
        findings=tuple(findings),
        models=tuple(judged.models.values()),
        gpu_models=tuple(judged.gpu_models.values()),
        unmodelled={sweep: NO_MODEL[why] for sweep, why in judged.unmodelled.items()},
        warnings=tuple(dict.fromkeys(warnings)),
        balances=tuple(judged.balances),
        savings=tuple(savings),
        baseline=compare(baseline, run) if baseline else run.baseline,
    )


def _findings(run: Run, judged: verdicts.Judgement) -> list[Finding]:
    """All the run's findings, the most urgent first."""
    known = {_topic(f, subject) for f in run.findings if f.accepted for subject in (f.subject, *f.also)}
    findings = [finding for finding in run.findings if finding.kind == Kind.REGRESSION]
    for verdict in itertools.chain(judged.verdicts, *judged.groups.values()):
        was_accepted = not verdict.budget and _topic(verdict, verdict.subject) in known
        findings.append(worded(accepted(verdict) if was_accepted else verdict, run.policy, judged.faults))
    return sorted(findings, key=urgency)


def _topic(finding: Finding | Verdict, subject: str) -> tuple[object, ...]:
    return finding.kind, subject, finding.memory, finding.cause, finding.site


def judge_test(
    test: TestRecord,
    policy: Policy,
    unmeasured: Mapping[str, str],
    *,
    earlier: Sequence[TestRecord] = (),
    baseline: Baseline | None = None,
) -> list[Finding]:
    """What one test broke: the limit, its budgets, the baseline. The warnings come when the run is judged.

    `unmeasured` is the run's. `earlier`: this process's tests, or at least those that `weighs_on_later_tests`.
    """
    judged = verdicts.judge_test(test, policy, unmeasured, earlier)
    findings = [worded(verdict, policy, judged.faults) for verdict in judged.verdicts]
    return findings + (_regressions(baseline, [test], policy, judged.faults) if baseline else [])


def failed_sweeps(
    run: Run, baseline: Baseline | None = None, *, is_whole: Callable[[], bool] = bool
) -> dict[Group, list[Finding]]:
    """The sweeps that fail, each with the findings that fail it."""
    judged = verdicts.judge_groups(run, Evidence(run), baseline, is_whole)
    failures = {group: [each for each in found if each.failed] for group, found in judged.groups.items()}
    return {
        group: [worded(each, run.policy, judged.faults) for each in found]
        for group, found in failures.items()
        if found
    }


def compare(baseline: Baseline, run: Run) -> Comparison:
    comparison = baseline.compare(run)
    faults: list[Fault] = []
    # Run this only for its faults, which judging each test passed over.
    _regressions(baseline, run.tests, run.policy, faults)
    warnings = (*comparison_warnings(baseline.saved, run, comparison), *fault_warnings(faults))
    return replace(comparison, warnings=warnings)


def against(baseline: Baseline, run: Run) -> Run:
    """A finished run as if it had been given this baseline, in place of any that it had."""
    others = [finding for finding in run.findings if finding.kind != Kind.REGRESSION]
    policy = replace(run.policy, report_only=False)
    of_groups = [
        f
        for found in failed_sweeps(replace(run, policy=policy), baseline).values()
        for f in found
        if f.kind == Kind.REGRESSION
    ]
    of_tests = _regressions(baseline, run.tests, policy, [])
    return replace(run, findings=(*of_tests, *of_groups, *others), baseline=compare(baseline, run))


def _regressions(
    baseline: Baseline, tests: Sequence[TestRecord], policy: Policy, faults: list[Fault]
) -> list[Finding]:
    findings = []
    for test in tests:
        with isolated(faults, Kind.REGRESSION, test.nodeid):
            if verdict := baseline.regression(test):
                findings.append(worded(Acceptance(policy.accept).applied(verdict, [test]), policy, faults))
    return findings
