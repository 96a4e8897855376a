"""Warm-up is what a library's site allocated at its first use, if it then stopped. It has no quota."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._model.kinds import Cause
from .._model.lifetimes import AllocationSite, Cohort
from .thresholds import FEWEST_EPOCHS

IMPORTS = "imports"
STARTING_CUDA = "starting CUDA"


@dataclass(slots=True)
class _Uses:
    """Of one way through a library."""

    first: int = 0  # the bytes from stacks that had kept nothing before
    again: int = 0
    epochs: set[int] = field(default_factory=set)  # the first few with `again`

    @property
    def goes_on(self) -> bool:
        """A few stray samples after a large first use do not make it a leak."""
        return len(self.epochs) >= FEWEST_EPOCHS - 1 and 2 * self.again >= self.first


class WarmUp:
    """While a run goes on it answers from what it has seen so far, and a later epoch can change that answer."""

    def __init__(self) -> None:
        self._uses: dict[int, _Uses] = {}

    def add(self, site: AllocationSite, cohort: Cohort) -> None:
        uses = self._uses.setdefault(site.path, _Uses())
        if cohort.is_first:
            uses.first += cohort.bytes
            return
        uses.again += cohort.bytes
        if len(uses.epochs) < FEWEST_EPOCHS:
            uses.epochs.add(cohort.born_in)

    def covers(self, site: AllocationSite, cohort: Cohort) -> bool:
        uses = self._uses.get(site.path)
        return cohort.is_first and may_warm_up(site) and not (uses and uses.goes_on)


def may_warm_up(site: AllocationSite) -> bool:
    """What the user's objects hold, or hand to a library to keep, never does. Nor does garbage."""
    if site.library is None or site.cause in (Cause.CYCLE, Cause.PYTEST):
        return False
    return not any(holder.owner == "user" or holder.mechanism for holder in site.holders[:1])
