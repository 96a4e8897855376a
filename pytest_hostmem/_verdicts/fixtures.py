"""Wide fixtures whose value grows with the size of a sweep's cases."""

from __future__ import annotations

from collections.abc import Sequence

from .._model.records import ScopeRecord, TestRecord
from .thresholds import SCALING_INPUT_SHARE
from .verdict import Scaling, Verdict


def has_a_square_input(verdict: Verdict, scopes: Sequence[ScopeRecord]) -> bool:
    """Whether a wide fixture was set up anew for each size, with an input that is itself n by n."""
    if not isinstance(verdict.evidence, Scaling):
        return False
    large, small = verdict.evidence.test, verdict.evidence.smallest
    before = _latest_setups(small, scopes, verdict.memory)
    grown = (
        size - before.get(name, 0) for name, size in _latest_setups(large, scopes, verdict.memory).items()
    )
    return max(grown, default=0) >= SCALING_INPUT_SHARE * (large.peak or 0)


def _latest_setups(case: TestRecord, scopes: Sequence[ScopeRecord], memory: str) -> dict[str, int]:
    """The size of each fixture's latest setup before the case. Those that the case itself asked for count too."""
    sizes: dict[str, int] = {}
    for scope in scopes:
        is_set_up = scope.requested_by[-1:] == (case.nodeid,) or (scope.started or 0) < (case.started or 0)
        if is_set_up and scope.scope != "collection" and scope.worker == case.worker:
            sizes[scope.name] = (scope.gpu_peak if memory == "gpu" else scope.retained) or 0
    return sizes
