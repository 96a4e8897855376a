"""What a sweep's cases show together, apart from growth."""

from __future__ import annotations

from ..._model.place import first_place
from ..._model.pools import pool_named
from ..._model.records import TestRecord
from ..._model.sizes import format_size
from ..._verdicts.peaks import inputs_of
from ..._verdicts.thresholds import FIT_FEWEST_CASES, OUTLIER_RATIO
from ..._verdicts.verdict import Churn, Fragmentation, NoModel, Outlier, RankOutlier, Scaling, Verdict
from ..text import plural
from .devices import gpu_remedy
from .remedies import for_pool
from .sites import FRAGMENTATION_REMEDY, advice, site_table
from .words import Words, at, case_name

_PEAKS = {"host": "host peak", "gpu": "GPU peak", "children": "with its child processes, host peak"}


def churn(verdict: Verdict, evidence: Churn) -> Words:
    regrowth = evidence.regrowth
    times = f"{'at least ' * regrowth.approximate}{plural(regrowth.count, 'time')}"
    over = "" if evidence.limit is None else f", over the `reallocations` budget of {evidence.limit:g}"
    lines = [
        f"a buffer was replaced by a larger one {times}{over}: {format_size(regrowth.total)} allocated in all"
    ]
    if regrowth.site:
        lines.append(f"  at {at(regrowth.site)}")
    if verdict.holder:
        lines.append(f"  held by {verdict.holder}")
    return Words(lines, f"Allocate {format_size(regrowth.largest)} once, up front, and reuse it.")


def fragmentation(verdict: Verdict, evidence: Fragmentation) -> Words:
    test, cases = evidence.test, verdict.count or 1
    if evidence.is_in_a_pool and test.kept and (pool := pool_named(test.kept.pool)):
        lines = [
            f"no leak: {format_size(verdict.bytes or 0)} of freed pages stay resident, kept by {pool.name}"
        ]
        return Words(lines + ([f"  filled at {at(verdict.site)}"] if verdict.site else []), for_pool(pool))
    lines = [
        f"host peak {format_size(test.peak or 0)}, with at most {format_size(test.live_peak or 0)} live: "
        f"{format_size(verdict.bytes or 0)} was free heap that stayed resident"
    ]
    if verdict.subject != test.nodeid:
        lines.append(f"  in {case_name(test.nodeid)}" + f", the worst of {cases} cases" * (cases > 1))
    if place := first_place(test.sites):
        lines.append(f"  most of what was live was allocated at {at(place)}")
    return Words(lines, FRAGMENTATION_REMEDY)


def outlier(verdict: Verdict, evidence: Outlier) -> Words:
    usual = f"{evidence.siblings} siblings {'predict' if evidence.marker else 'need at most'}"
    lines, remedy = _far_above(evidence.test, f"{usual} {format_size(evidence.predicted)}", verdict.memory)
    lines[1:1] = _blown_up_by(evidence.test)
    to_fail = evidence.marker and f"To fail on it: {evidence.marker}"
    return Words(lines, "\n".join(filter(None, (remedy, to_fail))))


def _blown_up_by(test: TestRecord) -> list[str]:
    """The function that made the largest site's blocks, and how they compare with the test's inputs."""
    site, inputs = next((each for each in test.sites if each.place), None), inputs_of(test)
    if site is None or site.bytes < OUTLIER_RATIO * inputs or not (inputs or site.function):
        return []
    times = "though the test itself makes no large input"
    if inputs:
        times = f"{site.bytes / inputs:,.0f} times the test's {format_size(inputs)} of inputs"
    return [f"  {site.function or site.place} makes {format_size(site.bytes)}, {times}"]


def rank_outlier(verdict: Verdict, evidence: RankOutlier) -> Words:
    (headline, *rest), remedy = _far_above(evidence.test, f"the others need {format_size(evidence.usual)}")
    return Words([f"{evidence.rank} is out of line: {headline}", *rest], remedy)


def _far_above(test: TestRecord, usual: str, memory: str = "host") -> Words:
    peak = test.peak or 0
    lines = [f"{_PEAKS[memory]} {format_size(peak)}, where {usual}", *site_table(test.sites[:3], peak)]
    if memory == "gpu":
        return Words(lines, gpu_remedy(test.sites))
    return Words(lines, advice(test.sites[0].category, test.sites, test.attribution) if test.sites else None)


def scaling(verdict: Verdict, evidence: Scaling) -> Words:
    peak = evidence.test.peak or 0
    figure = "GPU peak" if verdict.memory == "gpu" else "peak"
    power = "square" if evidence.power == 2 else "cube"
    headline = (
        f"the {figure} grows with the {power} of {'the size of ' * evidence.of_its_size}{evidence.parameter}: "
        f"{format_size(peak)} in the largest case, and {format_size(peak * 2**evidence.power)} at twice that size"
    )
    return Words(
        [headline, *site_table(evidence.test.sites[:2], peak)],
        "Look there for a broadcast, an outer product or a matrix of all pairs, and work in blocks.",
    )


NO_MODEL = {
    NoModel.FEW_CASES: f"fewer than {FIT_FEWEST_CASES} cases passed with an exact peak",
    NoModel.SMALL_PEAKS: "its peaks are so small that the default slack covers them",
    NoModel.REGROWN_BUFFER: "a buffer is regrown, so each peak depends on the case before",
    NoModel.NO_SIZES: "its peaks differ, but no parameter that differs is a number, a shape or a dtype",
    NoModel.NO_FIT: "its peaks follow no sum of products of its parameters",
}
