"""What the earlier cases of a sweep have shown, which spares the later ones the costly steps."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._model.accuracy import SLOWEST_CREEP
from .._model.records import Holder

FIRST_FULL_SEARCH = 3  # the keeper at which a sweep can first be called growth


@dataclass(slots=True, eq=False, repr=False)
class SweepHistory:
    cases: int = 0  # since the first that kept something
    keepers: int = 0  # cases with something that no holder near the tests explains
    unexplained: int = 0
    next_full_search: int = FIRST_FULL_SEARCH
    fruitless_collections: int = 0
    largest_fruitless: int = 0
    has_cycles: bool = False
    cycle_types: tuple[str, ...] = ()
    cases_to_sample: int = 0  # Python's objects, since a case has kept some
    holder: Holder | None = None  # the latest
    hints: list[str] = field(default_factory=list)  # the roots that held something before

    @property
    def may_creep(self) -> bool:
        """Now and then any case keeps something, when one of pytest's own tables grows."""
        return self.unexplained >= self.cases * SLOWEST_CREEP

    @property
    def is_worth_keeping(self) -> bool:
        return bool(self.may_creep or self.holder or self.cases_to_sample or self.has_cycles)
