"""What the page's charts of one sweep draw."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from .._leaks.growth import Evidence
from .._model.records import LearnedModel, TestRecord
from .._verdicts.peaks import steady_peak
from .._verdicts.sweeps import grouped
from .._verdicts.verdict import isolated
from .memories import HOST, MEMORIES, Memory
from .short_ids import short_ids, terse

_LONGEST_LABEL = 20  # that a chart has room for on a phone


def sweep_charts(
    cases: Sequence[TestRecord], evidence: Evidence, model: LearnedModel | None
) -> dict[str, Any]:
    """The data for one sweep's charts. Each list has an entry for each case."""
    shown = [memory for memory in MEMORIES if memory is HOST or any(map(memory.peak, cases))]
    return {
        "peaks": {memory.key: _peaks(cases, memory) for memory in shown},
        "buildUp": _build_up(cases, evidence),
        "model": model and _model(cases, model),
    }


def case_labels(cases: Sequence[TestRecord]) -> list[str]:
    labels = short_ids([case.nodeid for case in cases])
    return terse(labels) if max(map(len, labels)) > _LONGEST_LABEL else labels


def _peaks(cases: Sequence[TestRecord], memory: Memory) -> dict[str, Any]:
    return {
        "parts": [_by_category(case, memory) for case in cases],
        "budget": [case.budgets.get(memory.budget) for case in cases],
        "allowed": [case.allowed if memory is HOST else None for case in cases],
    }


def _by_category(case: TestRecord, memory: Memory) -> dict[str, int]:
    parts: Counter[str] = Counter()
    for site in memory.sites(case):
        parts[site.category] += site.bytes
    if (rest := (memory.peak(case) or 0) - parts.total()) > 0:
        parts["unattributed"] += rest
    return parts


def _build_up(cases: Sequence[TestRecord], evidence: Evidence) -> list[dict[str, Any]]:
    """Running totals of what the cases added for good: one for each cause in each process."""
    positions = {id(case): position for position, case in enumerate(cases)}
    rows: dict[tuple[str | None, str, str], tuple[list[int], Counter[int]]] = {}
    with isolated([], "build-up", cases[0].sweep):  # judging the run has warned of the same error
        for trend in (trend for group in grouped(cases).values() for trend in evidence.of_cases(group)):
            own = [positions[id(case)] for case in trend.row]
            key = trend.row[0].worker, trend.site.memory, trend.site.cause
            rows.setdefault(key, (own, Counter()))[1].update(
                {own[at]: size for at, size in trend.kept.items()}
            )
    return [
        {
            "memory": memory,
            "cause": cause or None,
            "cases": own,
            "totals": list(accumulate(steps[at] for at in own)),
        }
        for (_, memory, cause), (own, steps) in rows.items()
        if steps
    ]


def _model(cases: Sequence[TestRecord], model: LearnedModel) -> dict[str, Any] | None:
    if not math.isfinite(model.slope + model.intercept):
        return None
    sizes = [model.sizes.get(case.nodeid, math.nan) for case in cases]
    is_live = all(case.live_peak is not None for case in cases if case.nodeid in model.sizes)
    return {
        "isLive": is_live,
        "peaks": [steady_peak(case) if is_live else case.peak for case in cases],  # as the model was fitted
        "size": None if model.size == "1" else model.size,
        "sizes": [size if math.isfinite(size) else None for size in sizes],
        "slope": model.slope,
        "intercept": model.intercept,
        "marker": model.marker,
    }
