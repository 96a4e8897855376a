"""A test, a sweep or a run that needs more than in the baseline, and doubts about the comparison."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..._model.baseline import Change, Comparison, SavedSuite
from ..._model.place import Site
from ..._model.records import Run
from ..._model.sizes import format_size
from ..._verdicts.costs import Cost
from ..._verdicts.verdict import (
    CostsMore,
    Growth,
    MoreGrowth,
    MoreKept,
    NoMatch,
    PiledHigher,
    PiledUp,
    Regression,
    RisenTogether,
    Verdict,
)
from ..text import plural
from . import accumulation, devices, kept
from .sites import advice, first_beneath
from .words import Words, at, some_of

FIGURES = {
    "peak": "host peak",
    "retained": "retained",
    "pinned_peak": "pinned peak",
    "gpu_peak": "GPU peak",
    "children_peak": "children's peak",
}
_CURES: dict[str, str] = {
    Cost.STARTUP: "Look at what conftest.py and pytest's plugins import or build.",
    Cost.IMPORT: "Import less, or import it only where it is needed.",
    Cost.MODULE: "Build it in a fixture or a function, and not as the module is imported.",
    Cost.WARMUP: "The library kept this at its first use, as a cache or a leak: see what changed in it.",
    Cost.FIXTURE: "Make the fixture's value smaller, or free what its setup no longer needs.",
    Cost.RUN: "No single part failed, so several rose a little: `hostmem compare` lists the tests that did.",
}
_REMEDY = "If the rise is intended, update the baseline: `hostmem baseline --output FILE`."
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
        return Words([*lines, *_grown_lines(grown)], f"{cure.rstrip('.')}. {_REMEDY}")
    if verdict.holder:
        lines.append(f"  held by {verdict.holder}")
    if verdict.site:
        lines.append(f"  allocated at {at(verdict.site)}")
    return Words(lines, _REMEDY)


def risen_together(verdict: Verdict, evidence: RisenTogether) -> Words:
    which = f"of {evidence.cases} cases" if evidence.cases else f"tests, such as {evidence.test.nodeid},"
    headline = (
        f"the host peaks of {evidence.risen} {which} rose together: "
        f"{format_size(evidence.after)} on average, up from {format_size(evidence.before)} in the baseline"
    )
    grown = evidence.grown
    cure = f"{advice(grown[0].category, grown, evidence.test.attribution).rstrip('.')}. " if grown else ""
    return Words([headline, *_grown_lines(grown)], cure + _REMEDY)


def costs_more(verdict: Verdict, evidence: CostsMore) -> Words:
    then = f"up from {format_size(evidence.before)}" if evidence.before else "and next to nothing"
    if evidence.kind == Cost.RUN:
        then = f"and in any order at most {format_size(evidence.before)}"
    lines = [
        f"{FIGURES[evidence.figure]} {format_size(evidence.after)}, {then} in the baseline "
        f"(allowed: {format_size(evidence.allowed)})",
        *_grown_lines(evidence.grown),
    ]
    if running := [nodeid for nodeid in evidence.running if nodeid]:
        lines.append(f"  during {some_of(running)}")
    return Words(lines, f"{_CURES[evidence.kind]} {_REMEDY}")


def no_match(verdict: Verdict, evidence: NoMatch) -> Words:
    return Words(
        [
            "no test of this run is in the baseline, so nothing was compared",
            f"  this run has {evidence.now}",
            f"  the baseline has {evidence.saved or 'no tests'}",
        ],
        "Run pytest with the root folder that the baseline had. If the tests have moved, save a new baseline.",
    )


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


def piled_higher(verdict: Verdict, evidence: PiledHigher) -> Words:
    piled = replace(evidence.accumulation, count=verdict.count)
    assert isinstance(piled.evidence, PiledUp)
    (what, *lines), cure = accumulation.accumulation(piled, piled.evidence)
    verb = "keeps" if evidence.stays else "needs"
    headline = f"{verb} {format_size(verdict.bytes or 0)} more than in the baseline: {what}"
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


def _grown_lines(sites: Iterable[Site]) -> Iterator[str]:
    for site in sites:
        parts = [f"{site.category:<12}{'+' + format_size(site.bytes):>10}", site.place, site.code]
        yield "  " + "  ".join(str(part) for part in parts if part)
        if inside := first_beneath(site):
            yield f"{'in':>24}  {inside}"
        # A comprehension is called from its own line.
        callers = (each for each in site.callers if str(each) != str(site.place))
        yield from (f"{'called from':>24}  {at(caller)}" for caller in callers)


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
    if saved.costs is None and any(worker.selection for worker in run.workers):
        yield (
            "the baseline does not cover imports, collection, wide fixtures, warm-up"
            + ", children" * all("children_peak" not in case.figures for case in saved.cases)
            + " or the run's peak yet: save it again from a run of the whole suite"
        )
    if any(each.is_narrowed for each in saved.selections) and comparison.new:
        yield "the baseline's run left tests out, which now count as new and are not judged"
    if not saved.finished:
        yield "the baseline's run did not finish"
    if not run.finished:
        yield "this run did not finish, so tests may be missing"
    ran = len({test.nodeid for test in run.tests})
    if ran and len(comparison.new) == ran:
        yield "no test of this run is in the baseline: was it saved from another root folder?"
    if comparison.uncompared:
        yield (
            f"{len(comparison.uncompared)} of {ran} tests could not be compared with the baseline, such as "
            f"{comparison.uncompared[0]}: in one of the runs it stopped early or had no exact peak"
        )
