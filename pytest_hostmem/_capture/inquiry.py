"""What earlier cases of a sweep showed, so that dear steps are taken only where they can still explain something."""

from __future__ import annotations

from dataclasses import dataclass

from .._holders.search import Census
from .._model.accuracy import SLOWEST_CREEP

_MOST_TRACED = 7  # enough to catch a leak in every third case twice


@dataclass(slots=True, eq=False, repr=False)
class Inquiry:
    cases: int = 0  # since the first that gave a reason to look
    keepers: int = 0  # cases that retained something
    retained: int = 0
    unexplained: int = 0  # of those, the ones with no holder near the user's code
    fruitless_collections: int = 0
    largest_fruitless: int = 0
    had_cycles: bool = False
    cycle_types: tuple[str, ...] = ()
    deep_census: Census | None = None
    searched_everywhere: bool = False
    small_objects: bool = False
    traced: int = 0
    located: bool = False
    escaped_tracer: bool = False  # a traced case kept memory that the tracer did not see
    may_churn: bool = False
    churn_checked: bool = False
    longest: float = 0.0  # seconds

    @property
    def may_creep(self) -> bool:
        """Now and then any case keeps something, when one of pytest's own tables grows."""
        return self.retained >= self.cases * SLOWEST_CREEP > 0

    @property
    def wants_leak_trace(self) -> bool:
        return self.keepers >= 2 and self.may_creep and not self.located and self.traced < _MOST_TRACED

    @property
    def wants_churn_trace(self) -> bool:
        return self.may_churn and not self.churn_checked

    def expects_no_garbage(self, stayed: int) -> bool:
        return self.fruitless_collections >= 2 and stayed <= 2 * self.largest_fruitless
