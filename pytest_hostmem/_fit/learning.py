"""Predicts a case from those of its sweep that have run already, on any worker of this machine."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from .._model.records import TestRecord
from .._verdicts.fitting import SweepFit, fit_sweep
from .history import need_of

# Refit once there are this many times as many cases, since fitting is far slower than a test.
_REFIT_AFTER = 1.25


def lesson(test: TestRecord) -> TestRecord | None:
    """As much of a record as a model learns from."""
    need = need_of(test)
    if need is None or test.nodeid == test.sweep or not (test.outcome == "passed" or test.over_budget):
        return None
    need -= test.peak_warmup  # its siblings will not pay that again
    return TestRecord(test.nodeid, test.sweep, "passed", peak=need, params=test.params, factors=test.factors)


@dataclasses.dataclass(slots=True)
class _Sweep:
    cases: list[TestRecord] = dataclasses.field(default_factory=list)
    model: SweepFit | None = None
    fitted_on: int = 0
    is_doubtful: bool = True  # there is no model, or it has missed a case since


class Learner:
    def __init__(self) -> None:
        self._sweeps: dict[str, _Sweep] = defaultdict(_Sweep)

    def add(self, case: TestRecord) -> None:
        sweep = self._sweeps[case.sweep]
        sweep.cases.append(case)
        sweep.is_doubtful |= not (
            sweep.model and _covers(sweep.model, case) and sweep.model.agrees_with(case)
        )

    def knows(self, sweep: str) -> bool:
        return sweep in self._sweeps

    def predict(self, case: TestRecord) -> int | None:
        """The need of a case that has no figures yet."""
        sweep = self._sweeps[case.sweep]
        if sweep.is_doubtful and len(sweep.cases) >= max(_REFIT_AFTER * sweep.fitted_on, 1):
            found = fit_sweep(sweep.cases, closely=True)
            sweep.model, sweep.fitted_on = found if isinstance(found, SweepFit) else None, len(sweep.cases)
            sweep.is_doubtful = sweep.model is None
        return round(sweep.model.predict(case)) if sweep.model and _covers(sweep.model, case) else None


def _covers(model: SweepFit, case: TestRecord) -> bool:
    return all(term.factor in case.factors or term.is_label for term in model.fit.terms)
