"""A run set beside an earlier one."""

from __future__ import annotations

from .frozen import frozen


@frozen
class Change:
    """One figure of one test, in the baseline and now."""

    nodeid: str
    worker: str | None  # in this run
    figure: str  # peak, retained, pinned_peak or gpu_peak
    before: int
    after: int
    verdict: str  # regressed, grew, shrank or same


@frozen
class Comparison:
    new: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()  # every compared peak; the other figures only where they moved
    uncompared: tuple[str, ...] = ()  # in both runs, but without two peaks that can be set side by side
