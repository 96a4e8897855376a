"""A test that needs more than in the baseline, and doubts about the comparison."""

from __future__ import annotations

from collections.abc import Iterator

from ..._model.baseline import Comparison
from ..._model.place import Site
from ..._model.records import Run
from ..._model.sizes import format_size
from ..._verdicts.verdict import Regression, Verdict
from .sites import advice
from .words import Words

FIGURES = {"peak": "host peak", "retained": "retained", "pinned_peak": "pinned peak", "gpu_peak": "GPU peak"}
_REMEDY = "If the rise is intended, save a new baseline with --hostmem-json."


def regression(verdict: Verdict, evidence: Regression) -> Words:
    lines = [
        f"{FIGURES[change.figure]} {format_size(change.after)}, up from {format_size(change.before)} "
        f"in the baseline (allowed: {format_size(allowed)})"
        for change, allowed in evidence.changes
    ]
    grown = evidence.grown
    if not grown:
        return Words(lines, _REMEDY)
    cure = advice(grown[0].category, grown, evidence.test.attribution)
    return Words([*lines, *map(_grown_site, grown)], f"{cure.rstrip('.')}. {_REMEDY}")


def _grown_site(site: Site) -> str:
    parts = [f"{site.category:<12}{'+' + format_size(site.bytes):>10}", site.place, site.code]
    return "  " + "  ".join(str(part) for part in parts if part)


def comparison_warnings(saved: Run, run: Run, comparison: Comparison) -> Iterator[str]:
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
