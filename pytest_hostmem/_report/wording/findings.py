"""From a verdict to the finding that is stored and printed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._model.records import Finding, Policy
from ..._model.sizes import format_size
from ..._verdicts import verdict as evidence
from ..._verdicts.verdict import Fault, Verdict, isolated
from . import acceptance, accumulation, baseline, budgets, devices, kept, processes, sweeps
from .words import Words, some_of

_WORDINGS: dict[type, Callable[[Verdict, Any], Words]] = {
    evidence.OverBudget: budgets.over_budget,
    evidence.Check: budgets.not_measured,
    evidence.OverRetained: kept.over_retained,
    evidence.OverModel: kept.over_model,
    evidence.Growth: kept.growth,
    evidence.PiledUp: accumulation.accumulation,
    evidence.OverSteps: accumulation.over_step_budget,
    evidence.Churn: sweeps.churn,
    evidence.Fragmentation: sweeps.fragmentation,
    evidence.Outlier: sweeps.outlier,
    evidence.RankOutlier: sweeps.rank_outlier,
    evidence.Scaling: sweeps.scaling,
    evidence.DriverHabit: devices.habit,
    evidence.RepeatedHabit: devices.repeated_habit,
    evidence.OverLimit: processes.over_limit,
    evidence.Killed: processes.killed,
    evidence.OutOfMemory: processes.out_of_memory,
    evidence.LargeScope: processes.resident,
    evidence.LeftSegments: processes.left_segments,
    evidence.Regression: baseline.regression,
    evidence.RisenTogether: baseline.risen_together,
    evidence.CostsMore: baseline.costs_more,
    evidence.NoMatch: baseline.no_match,
    evidence.MoreGrowth: baseline.more_growth,
    evidence.PiledHigher: baseline.piled_higher,
    evidence.MoreKept: baseline.more_kept,
}


def worded(verdict: Verdict, policy: Policy, faults: list[Fault]) -> Finding:
    """The verdict as a finding. An error in the wording leaves it its figures, so that what must fail still fails."""
    words, holder = None, verdict.holder
    with isolated(faults, verdict.kind, verdict.subject):
        words = _WORDINGS[type(verdict.evidence)](verdict, verdict.evidence)
        holder = holder or kept.holder_without_a_path(verdict)
    lines, remedy = words or _bare(verdict)
    sweeps = (verdict, *verdict.also)
    pile = verdict.evidence.pile if isinstance(verdict.evidence, evidence.PiledUp) else None
    return Finding(
        kind=verdict.kind.value,
        subject=verdict.subject,
        bytes=verdict.bytes,
        message="\n".join(lines),
        remedy="\n".join(filter(None, (remedy, *acceptance.how_to_accept(verdict, policy)))) or None,
        failed=verdict.failed,
        cause=verdict.cause.value if verdict.cause else None,
        holder=holder,
        site=verdict.site,
        worker=verdict.worker,
        budget=verdict.budget,
        total=verdict.total and sum(each.total or 0 for each in sweeps),
        count=verdict.count and sum(each.count or 0 for each in sweeps),
        memory=verdict.memory,
        stored_at=verdict.stored_at,
        native=verdict.native,
        accepted=verdict.accepted,
        holders=verdict.holders,
        frees=verdict.frees if pile else verdict.frees and sum(each.frees or 0 for each in sweeps),
        stays=pile.stays if pile else None,
        step_bytes=pile.step_bytes if pile else None,
        also=tuple(other.subject for other in verdict.also),
    )


def _bare(verdict: Verdict) -> Words:
    what = f"the `{verdict.budget}` budget does not hold" if verdict.budget else verdict.kind.value
    size = "" if verdict.bytes is None else f": {format_size(verdict.bytes)}"
    return Words([f"{what}{size}; an error in pytest-hostmem prevents the details"])


def fault_warnings(faults: Iterable[Fault]) -> Iterator[str]:
    by_topic: dict[str, list[Fault]] = {}
    for fault in faults:
        by_topic.setdefault(fault.topic, []).append(fault)
    for topic, alike in by_topic.items():
        subjects = some_of(list(dict.fromkeys(fault.subject for fault in alike)))
        yield f"an error in pytest-hostmem cost the `{topic}` report on {subjects}: {alike[0].error}"
