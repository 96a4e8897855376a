"""What the earlier cases of a sweep have shown, which spares the later ones the costly steps."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._model.accuracy import SLOWEST_CREEP
from .._model.records import Holder
from .._model.sizes import KiB, MiB

FIRST_FULL_SEARCH = 3  # the keeper at which a sweep can first be called growth
_HALFWAY_TO_A_FINDING = 384 * KiB
_MOST_FRUITLESS = 2
_FIRST_RETRY = MiB  # before the sweep has kept enough for a finding


@dataclass(slots=True, eq=False, repr=False)
class Attempts:
    """Of one costly step. Once it has explained nothing twice, it waits until far more has stayed."""

    fruitless: int = 0  # in a row
    largest: int = 0  # that a fruitless one had to explain
    passed_over: int = 0  # the bytes of the cases since the last attempt

    def is_due(self, stayed: int) -> bool:
        enough = max(_FIRST_RETRY, self.largest * 4) * 4 ** max(self.fruitless - _MOST_FRUITLESS, 0)
        return self.fruitless < _MOST_FRUITLESS or stayed > 2 * self.largest or self.passed_over >= enough

    def note(self, stayed: int, *, is_fruitful: bool) -> None:
        self.fruitless = 0 if is_fruitful else self.fruitless + 1
        self.largest, self.passed_over = 0 if is_fruitful else max(self.largest, stayed), 0

    def keep_pace(self) -> None:
        """The next wait is no longer than the last."""
        self.fruitless = min(self.fruitless, _MOST_FRUITLESS)


@dataclass(slots=True, eq=False, repr=False)
class SweepHistory:
    cases: int = 0  # since the first that kept something
    keepers: int = 0  # cases with something that no holder near the tests explains
    unexplained: int = 0
    next_full_search: int = FIRST_FULL_SEARCH
    next_collection_for_a_search: int = 0  # in keepers too, once one has left nothing to search for
    collections: Attempts = field(default_factory=Attempts)  # full ones
    near_searches: Attempts = field(default_factory=Attempts)
    has_cycles: bool = False
    cycle_types: tuple[str, ...] = ()
    cases_to_sample: int = 0  # Python's objects, since a case has kept some
    holder: Holder | None = None  # the latest
    hints: list[str] = field(default_factory=list)  # the roots that held something before

    @property
    def may_creep(self) -> bool:
        """Now and then any case keeps something, when one of pytest's own tables grows."""
        return self.unexplained >= self.cases * SLOWEST_CREEP

    def is_suspect(self, is_budgeted: bool) -> bool:
        """Whether what is unexplained could soon make a finding."""
        return self.may_creep and (is_budgeted or self.unexplained >= _HALFWAY_TO_A_FINDING)

    @property
    def is_worth_keeping(self) -> bool:
        return bool(self.may_creep or self.holder or self.cases_to_sample or self.has_cycles)
