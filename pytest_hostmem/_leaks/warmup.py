"""Warm-up is what a library's site allocated at its first use, if it then stopped. It has no quota."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._model.kinds import Cause
from .._model.lifetimes import AllocationSite, Cohort
from .thresholds import FEWEST_EPOCHS

IMPORTS = "imports"
STARTING_CUDA = "starting CUDA"
FIRST_CALLS = "first calls"  # memory without blocks that stayed while a library's code was read in


@dataclass(slots=True)
class _Uses:
    """What one path through a library has kept, at its first use and later."""

    first: int = 0  # the bytes from stacks that had kept nothing before
    again: int = 0
    epochs: set[int] = field(default_factory=set)  # the first few epochs that added to `again`

    @property
    def goes_on(self) -> bool:
        """Whether it keeps allocating. A few stray samples after a large first use do not make it a leak."""
        return len(self.epochs) >= FEWEST_EPOCHS - 1 and 2 * self.again >= self.first


class WarmUp:
    """Decides which cohorts are warm-up from what it has seen so far. A later epoch can change the answer."""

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
    """Whether the site can be warm-up.

    Garbage cannot, nor can what the user's objects hold or gave a library to keep. Compiled code is the compiler's.
    """
    if site.library is None or site.cause in (Cause.CYCLE, Cause.PYTEST):
        return False
    holders = (holder for holder in site.holders[:1] if holder.mechanism != "compiled")
    return not any(holder.owner == "user" or holder.mechanism for holder in holders)
