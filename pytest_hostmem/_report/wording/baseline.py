"""A test, a sweep or a run that needs more than in the baseline, and doubts about the comparison."""

from __future__ import annotations

from collections.abc import Iterator

from ..._model.baseline import Change, Comparison, SavedSuite
from ..._model.place import Site
from ..._model.records import Run
from ..._model.sizes import format_size
from ..._verdicts.verdict import Growth, MoreGrowth, MoreKept, Regression, Verdict
from ..text import plural
from . import devices, kept
from .sites import advice
from .words import Words, at

FIGURES = {"peak": "host peak", "retained": "retained", "pinned_peak": "pinned peak", "gpu_peak": "GPU peak"}
_REMEDY = "If the rise is intended, save a new baseline with `hostmem baseline` or --hostmem-json."
_MOST_TESTS = 3


def figure_name(change: Change) -> str:
    return "live " * change.live + FIGURES.get(change.figure, change.figure)


def regression(verdict: Verdict, evidence: Regression) -> Words:
    lines = [
        f"{figure_name(change)} {format_size(change.after)}, up from {format_size(change.before)} "
        f"in the baseline (allowed: {format_size(allowed)})"
        for change, allowed in evidence.changes
    ]
    if grown := evidence.grown:
        cure = advice(grown[0].category, grown, evidence.test.attribution)
        return Words([*lines, *map(_grown_site, grown)], f"{cure.rstrip('.')}. {_REMEDY}")
    if verdict.holder:
        lines.append(f"  held by {verdict.holder}")
    if verdict.site:
        lines.append(f"  allocated at {at(verdict.site)}")
    return Words(lines, _REMEDY)


def more_growth(verdict: Verdict, evidence: MoreGrowth) -> Words:
    growth, cases = evidence.growth, evidence.cases
    assert isinstance(growth.evidence, Growth)
    then = f"up from {format_size(evidence.before / cases)}" if evidence.before else "and did not grow"
    headline = (
        f"{_memory(verdict)} grows by {format_size(evidence.after / cases)} a case, {then} in the baseline: "
        f"{format_size(evidence.after)} over {plural(cases, 'case')}"
    )
    lines, cure = kept.explanation(growth, growth.evidence)
    return Words([headline, *lines], f"{cure} {_REMEDY}")


def more_kept(verdict: Verdict, evidence: MoreKept) -> Words:
    risen = evidence.risen
    lines = [
        f"the tests that both runs have keep {format_size(evidence.after)} of {_memory(verdict)}, "
        f"up from {format_size(evidence.before)} in the baseline: {len(risen)} of them keep more",
        *(f"  {'+' + format_size(rise):>10}  {test.nodeid}" for test, rise in risen[:_MOST_TESTS]),
        *kept.holder_lines(evidence.diagnosis, verdict.total or 0, 1),
    ]
    if verdict.site:
        lines.append(f"  allocated at {at(verdict.site)}")
    return Words(lines, f"Look for a fixture or a helper that these tests share. {_REMEDY}")


def _memory(verdict: Verdict) -> str:
    others = {"tmpfs": "memory on a tmpfs", "children": "children's memory"}
    return {**devices.NAMES, **others}.get(verdict.memory, "host memory")


def _grown_site(site: Site) -> str:
    parts = [f"{site.category:<12}{'+' + format_size(site.bytes):>10}", site.place, site.code]
    return "  " + "  ".join(str(part) for part in parts if part)


def comparison_warnings(saved: SavedSuite, run: Run, comparison: Comparison) -> Iterator[str]:
    for what, then, now in (
        ("on a different machine", saved.machine, run.machine),
        ("with different libraries", saved.libraries, run.libraries),
    ):
        # Only what both runs recorded: which libraries are imported depends on which tests were chosen.
        changed = [
            f"{key} was {then[key]}, is {now[key]}" for key in now if then.get(key, now[key]) != now[key]
        ]
        if changed:
            yield f"the baseline was measured {what}: {'; '.join(changed)}"
    if not saved.finished:
        yield "the baseline's run did not finish"
    ran = len({test.nodeid for test in run.tests})
    if ran and len(comparison.new) == ran:
        yield "no test of this run is in the baseline: was it saved from another root folder?"
    if comparison.uncompared:
        yield (
            f"{len(comparison.uncompared)} of {ran} tests could not be compared with the baseline, such as "
            f"{comparison.uncompared[0]}: in one of the runs it stopped early or had no exact peak"
        )
