"""What each step keeps, where a test marks them."""

from __future__ import annotations

import collections

from ..._model.accumulation import StepLevel, Steps
from ..piles import top_of
from ..thresholds import FEWEST_EPOCHS, WARMUP_STEPS
from .slices import Pile, Slices

_MEASURED_A_DOUBLING = 16


class MarkedSteps:
    def __init__(self, slices: Slices) -> None:
        self.count = 0  # the steps that are over
        self.levels: list[StepLevel] = []
        self._slices = slices
        self._first: list[int] = []  # the slice that follows each step of the warm-up
        self._last = 0  # the slice that follows the latest step
        self._latest: dict[Pile, int] = {}
        self._fell_at: dict[Pile, int] = {}

    def take(self, steps: int) -> bool:
        """Counts steps, and returns whether to measure now. An hour of steps takes only a few hundred measurements."""
        self.count += steps
        measured = self.levels[-1].step if self.levels else 0
        return self.count - measured > steps * measured // _MEASURED_A_DOUBLING

    def note(self, level: StepLevel) -> None:
        """Notes the piles' sizes, just after a slice was cut."""
        piles = self._slices.piles.values()
        self._fell_at |= {pile: self.count for pile, size in self._latest.items() if pile.bytes < size}
        self._latest = {pile: pile.bytes for pile in piles if pile.bytes}
        self._last = self._slices.now
        self.levels.append(level)
        if self.count <= WARMUP_STEPS:
            self._first.append(self._slices.now)

    @property
    def _warmup(self) -> int:
        return min(WARMUP_STEPS, self.levels[-1].step // 2, len(self._first) - 1)

    def growth(self) -> dict[Pile, float]:
        """Each pile's growth in bytes a step. A value that is replaced has none, nor has a bounded cache."""
        steps, first, growth = self.levels[-1].step - self._warmup, self._first[self._warmup], {}
        # Stacks can be set apart after the last step too, so sizes that were noted then may be another pile's.
        for pile in self._slices.piles.values():
            last = pile.before(self._last)
            gain = last.bytes and last.bytes - pile.before(first).bytes
            if steps and gain > 0 and self._grows(pile, is_piling=len(last.alive) >= FEWEST_EPOCHS):
                growth[pile] = gain / steps
        return growth

    def _grows(self, pile: Pile, *, is_piling: bool) -> bool:
        if is_piling:
            return not ((top := top_of(pile.history)) and top.is_bounded)
        return not pile.is_sampled and self._fell_at.get(pile, 0) <= self._warmup

    def as_record(self) -> Steps | None:
        if not self.levels or self.levels[-1].step < 1:
            return None
        growth: dict[str, float] = collections.defaultdict(float, host=0)
        for pile, size in self.growth().items():
            growth[pile.memory] += size
        first, last = self.levels[self._warmup], self.levels[-1]
        with_blocks = {pile.memory for pile in self._slices.piles.values()}
        for memory in sorted({"pinned", "gpu"} - with_blocks):
            rise = (getattr(last, memory) or 0) - (getattr(first, memory) or 0)
            if rise > 0:
                growth[memory] = rise // (last.step - first.step)
        by_memory = {memory: round(size) for memory, size in growth.items()}
        return Steps(self.count, first.step, by_memory, tuple(self.levels))
