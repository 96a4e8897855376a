"""Verdicts on the cases of one sweep together."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._model.records import Finding, LearnedModel, Policy, TestRecord
from .._model.sizes import format_size
from .churn import churn_findings
from .device import device_findings
from .growth import FAILING_CAUSES, growth_findings, too_few
from .learned import learn
from .wording import CAUSE_REMEDIES


class Group(NamedTuple):
    """A parametrized test's cases, or a file's unparametrized tests."""

    subject: str
    lane: str | None  # a rank or a shard; xdist's workers share one

    @property
    def is_file(self) -> bool:
        return "::" not in self.subject


class Verdict(NamedTuple):
    findings: list[Finding]
    model: LearnedModel | None = None
    unchecked_growth: bool = False


def subject_of(nodeid: str, sweep: str) -> str:
    return sweep if nodeid != sweep else nodeid.partition("::")[0] or "."


def group_of(test: TestRecord) -> Group:
    lane = test.worker and (re.sub(r"/?gw\d+$", "", test.worker) or None)
    return Group(subject_of(test.nodeid, test.sweep), lane)


def grouped(tests: Iterable[TestRecord]) -> dict[Group, list[TestRecord]]:
    groups: dict[Group, list[TestRecord]] = {}
    for test in tests:
        groups.setdefault(group_of(test), []).append(test)
    return groups


def judge_group(group: Group, cases: Sequence[TestRecord], policy: Policy) -> Verdict:
    by_worker: dict[str | None, list[TestRecord]] = {}
    for case in cases:
        by_worker.setdefault(case.worker, []).append(case)
    processes = list(by_worker.values())
    budgets = [
        case.budgets["growth"] for case in cases if "growth" in case.budgets and case.outcome != "skipped"
    ]
    # A file's tests are unrelated, so one test's budget does not speak for the others.
    shared = not group.is_file or all("growth" in case.budgets for case in cases if case.outcome != "skipped")
    budget = max(budgets) if budgets and shared else None

    findings = list(growth_findings(group.subject, processes, budgeted=budget is not None))
    for own in processes:
        findings += device_findings(group.subject, own)
        findings += _churn(group, own)
    findings = _without_pinned_twins(_once(findings))
    if budget is not None:
        findings = _against_budget(findings, budget)
    model = None
    if not group.is_file:
        findings += _once(
            finding for own in processes for finding in _over_model(group.subject, own, findings)
        )
        model, learned = learn(group.subject, cases)
        findings += learned

    unchecked = bool(budgets) and (budget is None or too_few(processes))
    if unchecked and policy.strict:
        message = "the `growth` budget cannot be measured with so few cases, and --hostmem-strict is on"
        findings.append(Finding("budget", group.subject, None, message, failed=True, budget="growth"))
    worker = cases[0].worker if len(processes) == 1 else group.lane
    findings = [
        dataclasses.replace(
            finding,
            failed=not policy.report_only
            and (finding.failed or (policy.strict and _fails_strictly(finding))),
            worker=finding.worker or worker,
        )
        for finding in findings
    ]
    return Verdict(findings, model, unchecked)


def _churn(group: Group, cases: Sequence[TestRecord]) -> Iterator[Finding]:
    if not group.is_file:
        yield from churn_findings(group.subject, cases)
        return
    for case in cases:
        if case.regrowths:
            yield from churn_findings(case.nodeid, [case])


def _once(findings: Iterable[Finding]) -> list[Finding]:
    """Workers that share a sweep find the same things: the worst of each stands for all."""
    worst: dict[tuple[object, ...], Finding] = {}
    for finding in sorted(findings, key=lambda finding: (not finding.failed, -(finding.bytes or 0))):
        place = None if finding.kind in ("growth", "budget") else finding.site
        worst.setdefault((finding.kind, finding.subject, finding.cause, finding.memory, place), finding)
    return list(worst.values())


def _without_pinned_twins(findings: list[Finding]) -> list[Finding]:
    """Pinned memory is host memory too, so its leak would be told twice."""
    pinned = sum(f.bytes or 0 for f in findings if _is_retained(f) and f.memory == "pinned")
    return [
        finding
        for finding in findings
        if not (
            _is_retained(finding)
            and finding.memory == "host"
            and 0.8 * pinned < (finding.bytes or 0) < 1.2 * pinned
        )
    ]


def _is_retained(finding: Finding) -> bool:
    return finding.kind == "growth" and finding.cause in FAILING_CAUSES


def _fails_strictly(finding: Finding) -> bool:
    return _is_retained(finding) or finding.kind in ("outlier", "churn")


def _against_budget(findings: list[Finding], budget: float) -> list[Finding]:
    judged = []
    for finding in findings:
        growth = sum(f.bytes or 0 for f in findings if _is_retained(f) and f.memory == finding.memory)
        if _is_retained(finding) and growth > budget:
            headline, _, evidence = finding.message.partition("\n")
            together = "" if growth == finding.bytes else f"with the other causes {format_size(growth)}, "
            message = f"{headline}; {together}over the `growth` budget of {format_size(budget)}\n{evidence}"
            finding = dataclasses.replace(finding, message=message.rstrip(), failed=True, budget="growth")
        judged.append(finding)
    return judged


def _over_model(sweep: str, cases: Sequence[TestRecord], findings: Sequence[Finding]) -> Iterator[Finding]:
    """Cases that each fit the model, but keep their tensors."""
    allowed = max(
        (case.allowed for case in cases if case.allowed and case.outcome != "skipped"), default=None
    )
    if allowed is None:
        return
    earlier, worst = 0, None
    for case in cases:
        peak = case.peak or 0
        if (
            case.allowed
            and peak <= allowed < peak + earlier
            and (worst is None or peak + earlier > sum(worst[1:]))
        ):
            worst = (case, peak, earlier)
        if case.kept:
            earlier = max(earlier + (case.retained or 0) - case.kept.freed, 0)
    if worst is None:
        return
    case, peak, earlier = worst
    lines = [
        f"the sweep needed {format_size(peak + earlier)} at once, but its largest case may use {format_size(allowed)}",
        f"  {case.nodeid.rpartition('::')[2]} peaked at {format_size(peak)}, "
        f"on top of {format_size(earlier)} that earlier cases retained",
    ]
    growth = next(
        (finding for finding in findings if _is_retained(finding) and finding.memory == "host"), None
    )
    holder = growth.holder if growth else next((h.path for c in cases for h in c.holders), None)
    lines += growth.message.splitlines()[1:] if growth else [f"  held by {holder}"] * bool(holder)
    yield Finding(
        "budget", sweep, peak + earlier, "\n".join(lines), growth.remedy if growth else CAUSE_REMEDIES["live"],
        failed=True, holder=holder, site=growth.site if growth else None, budget="expected",
    )  # fmt: skip
