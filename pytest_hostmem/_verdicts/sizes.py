"""Which small numbers among a sweep's parameters are sizes. A norm's order or a mode can move a peak too."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from .._model.records import TestRecord
from . import thresholds
from .fitting import SweepFit, fit_sweep
from .products import miss, parameter_of
from .verdict import NoModel


def fit_to_sizes(cases: Sequence[TestRecord]) -> SweepFit | NoModel:
    """Fits the sweep, and fits again without any parameter that the fit used and that turned out not to be a size."""
    while isinstance(found := fit_sweep(cases), SweepFit):
        plain = {term.factor for term in found.fit.terms if not term.is_label and "(" not in term.factor}
        if not (others := {name for name in plain if not _is_a_size(name, found, cases)}):
            break
        cases = [
            replace(case, factors={name: value for name, value in case.factors.items() if name not in others})
            for case in cases
        ]
    return found


def _is_a_size(name: str, found: SweepFit, cases: Sequence[TestRecord]) -> bool:
    """Whether the peak follows this parameter at every step, between cases that differ in nothing else."""
    values = [case.factors.get(name, 0) for case in cases]
    if "[" in name or set(values) <= {0, 1} or max(values) > thresholds.FIT_LARGEST_COUNT:
        return True
    alike: dict[str, list[TestRecord]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.factors.get(name, 0)):
        rest = {key: value for key, value in case.params.items() if key != parameter_of(name)}
        if found.predict(case) >= found.accuracy:
            alike[repr(rest)].append(case)
    steps = [
        miss(found.peak(b), found.peak(a) * found.predict(b) / found.predict(a), found.accuracy)
        for own in alike.values()
        for a, b in itertools.pairwise(own)
        if (found.is_ceiling or (found.agrees_with(a) or found.agrees_with(b)))
    ]
    if not steps:
        return not found.is_ceiling
    following = sum(step <= thresholds.FIT_TOLERANCE for step in steps)
    # One outlier spoils the two steps beside it, so a fit that is good needs only most of them.
    return following >= (thresholds.FIT_AGREEMENT if found.is_ceiling else 0.5) * len(steps)
