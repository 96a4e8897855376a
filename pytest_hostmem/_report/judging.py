"""The ways in to the verdicts: each judges records, and words what it finds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from .._model.baseline import Comparison
from .._model.kinds import Kind
from .._model.records import Finding, Policy, Run, TestRecord
from .._verdicts import judge as verdicts
from .._verdicts.baseline import Baseline
from .._verdicts.sweeps import Group
from .._verdicts.verdict import Fault, isolated
from .wording.baseline import comparison_warnings
from .wording.budgets import budget_warnings, is_budget_warning
from .wording.findings import fault_warnings, worded


def judge(run: Run) -> Run:
    """The run with its findings, warnings, models and balances. Its regressions stay as they are."""
    judged = verdicts.judge_run(run)
    of_groups = [verdict for group in judged.groups.values() for verdict in group]
    findings = [finding for finding in run.findings if finding.kind == Kind.REGRESSION]
    findings += [worded(verdict, judged.faults) for verdict in (*judged.verdicts, *of_groups)]
    findings.sort(key=lambda f: (f.kind != Kind.KILLED, not f.failed, -(f.total or f.bytes or 0)))
    warnings = [warning for warning in run.warnings if not is_budget_warning(warning)]
    warnings += [*budget_warnings(judged.checks, judged.group_checks), *fault_warnings(judged.faults)]
    return replace(
        run,
        findings=tuple(findings),
        models=tuple(judged.models.values()),
        warnings=tuple(dict.fromkeys(warnings)),
        balances=tuple(judged.balances),
    )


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
    findings = [worded(verdict, judged.faults) for verdict in judged.verdicts]
    return findings + (_regressions(baseline, [test], judged.faults) if baseline else [])


def failed_sweeps(tests: Sequence[TestRecord], policy: Policy) -> dict[Group, list[Finding]]:
    """The sweeps among these tests that fail, each with the findings that fail it."""
    judged = verdicts.judge_groups(tests, policy)
    failures = {group: [each for each in found if each.failed] for group, found in judged.groups.items()}
    return {
        group: [worded(each, judged.faults) for each in found] for group, found in failures.items() if found
    }


def compare(baseline: Baseline, run: Run) -> Comparison:
    comparison = baseline.compare(run)
    faults: list[Fault] = []
    _regressions(baseline, run.tests, faults)  # for the errors that judging each test passed over
    warnings = (*comparison_warnings(baseline.saved, run, comparison), *fault_warnings(faults))
    return replace(comparison, warnings=warnings)


def against(baseline: Baseline, run: Run) -> Run:
    """A finished run as if it had been given this baseline, in place of any that it had."""
    others = [finding for finding in run.findings if finding.kind != Kind.REGRESSION]
    return replace(
        run, findings=(*_regressions(baseline, run.tests, []), *others), baseline=compare(baseline, run)
    )


def _regressions(baseline: Baseline, tests: Sequence[TestRecord], faults: list[Fault]) -> list[Finding]:
    findings = []
    for test in tests:
        with isolated(faults, Kind.REGRESSION, test.nodeid):
            if verdict := baseline.regression(test):
                findings.append(worded(verdict, faults))
    return findings
