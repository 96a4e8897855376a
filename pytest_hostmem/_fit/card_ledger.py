"""The shares of one card's processes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from .._devices.shared_card import SharedCard
from .._host import neighbours, system
from .ledger import Ledger, Row, living
from .policy import State, room_between_cases


class CardLedger(Ledger):
    """Until a worker has used the card, the context that it is likely to make is set aside for it."""

    fastest_growth = math.inf

    def __init__(self, path: Path, card: SharedCard) -> None:
        self._card, self.name = card, card.name
        self._is_used = False
        super().__init__(path)
        self.unseen = max(card.likely_context - self._own_memory(), 0)
        self.mark(State.IDLE)

    def _own_memory(self) -> int:
        return self._card.holdings().get(system.getpid(), 0)

    def _readings(self, rows: Sequence[Row]) -> list[int | None]:
        held = self._card.holdings()
        # A worker that has come back from another card has an older row too.
        sizes = [held.pop(row.pid, 0) if neighbours.host_memory(row.pid) else None for row in reversed(rows)]
        return sizes[::-1]

    def note_use(self, in_pools: int) -> None:
        """Notes that a case has used the card. If NVML does not list this process, it reports an estimate itself."""
        listed = self._own_memory()
        self.unseen = 0 if listed else self._card.likely_context + in_pools
        if not self._is_used:
            self._is_used = True
            with self.rows() as rows:
                self.own(rows).floor = max(listed + self.unseen - in_pools, 1)

    def in_use(self) -> int:
        """What the run's processes hold now, as far as NVML lists them."""
        with self.rows() as rows:
            return sum(filter(None, self._readings(living(rows))))

    def room_at_best(self, cap: int) -> int:
        """The room that there is if the other workers without a context never make one."""
        with self.rows() as rows:
            others = (row for row in living(rows) if row is not self.own(rows) and not row.floor)
            return room_between_cases(living(rows), cap) + sum(row.unseen for row in others)

    def leave(self) -> None:
        self.unseen *= self._is_used
        self.mark(State.FINISHED)
        super().leave()
