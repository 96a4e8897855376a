"""Every verdict on a run, from its records alone."""

from __future__ import annotations

import collections
import dataclasses

from .._model.records import Finding, LearnedModel, Run, TestRecord
from .budgets import breaches, unchecked
from .processes import killed_findings, rank_findings, weighs_on_later_tests, with_earlier_holders
from .residents import resident_findings, segment_findings
from .series import FEWEST_CASES
from .sweeps import Group, Verdict, grouped, judge_group
from .wording import plural

_UNCHECKED = "budget was not checked"


def judge(run: Run) -> Run:
    return judge_with_groups(run)[0]


def judge_with_groups(run: Run) -> tuple[Run, dict[Group, Verdict]]:
    findings = [finding for finding in run.findings if finding.kind == "regression"]
    findings += killed_findings(run)
    missing: collections.Counter[tuple[str, str]] = collections.Counter()
    keepers: dict[str | None, list[TestRecord]] = collections.defaultdict(list)
    for test in run.tests:
        if test.outcome != "rerun":
            for breach in breaches(test, run.policy, run.unmeasured):
                findings.append(_as_it_ended(with_earlier_holders(breach, test, keepers[test.worker]), test))
            missing.update(unchecked(test, run.unmeasured).items())
        if run.policy.limit is not None and weighs_on_later_tests(test):
            keepers[test.worker].append(test)

    verdicts = {group: judge_group(group, cases, run.policy) for group, cases in grouped(run.tests).items()}
    models: dict[str, LearnedModel] = {}
    for verdict in verdicts.values():
        findings += verdict.findings
        if verdict.model:
            models.setdefault(verdict.model.sweep, verdict.model)
    findings += [*rank_findings(run.tests), *resident_findings(run.scopes), *segment_findings(run.tests)]
    findings.sort(key=lambda f: (f.kind != "killed", not f.failed, -(f.total or f.bytes or 0)))

    warnings = [warning for warning in run.warnings if _UNCHECKED not in warning]
    warnings += [
        f"the `{key}` {_UNCHECKED} in {plural(n, 'test')}: {why}" for (key, why), n in missing.items()
    ]
    if short := [group.subject for group, verdict in verdicts.items() if verdict.unchecked_growth]:
        others = f" and {len(short) - 1} more" if len(short) > 1 else ""
        warnings.append(
            f"the `growth` {_UNCHECKED} in {short[0]}{others}: too few cases ran, it takes {FEWEST_CASES}"
        )
    judged = dataclasses.replace(
        run, findings=tuple(findings), models=tuple(models.values()), warnings=tuple(warnings)
    )
    return judged, verdicts


def _as_it_ended(breach: Finding, test: TestRecord) -> Finding:
    """A breach fails nothing where the test failed by itself, was expected to fail, or was only reported."""
    failed = test.over_budget and test.outcome in ("failed", "error")
    return dataclasses.replace(breach, failed=failed, worker=test.worker)
