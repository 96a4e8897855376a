"""What each step keeps, where a test marks them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping

from ..._model.accumulation import StepLevel, Steps
from ..history import History
from ..piles import top_of
from ..rule import lets_go
from ..thresholds import FEWEST_EPOCHS, FEWEST_SLICES, MOST_OF_IT, WARMUP_STEPS
from .slices import Pile, Slices

_MEASURED_A_DOUBLING = 16


class MarkedSteps:
    def __init__(self, slices: Slices) -> None:
        self.count = 0  # the steps that are over
        self.levels: list[StepLevel] = []
        self.set_aside: list[object] = []  # objects from Python's free lists, kept out of use
        self._slices = slices
        self._first: list[int] = []  # the slice that follows each step of the warm-up
        self._last = 0  # the slice that follows the latest step
        self._latest: dict[Pile, int] = {}
        self._fell_at: dict[Pile, int] = {}
        self._since_a_death: dict[Pile, list[int]] = {}  # its size at each measurement
        # Those of shared memory, each with its first step and its size.
        self._files: dict[str, tuple[int, int]] = {}
        self._of_files = History([])
        slices.has_steps = True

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
        for pile, size in self._latest.items():
            if pile.history.deaths:
                self._since_a_death.setdefault(pile, []).append(size)
        self._last = self._slices.now
        self.levels.append(level)
        if self.count <= WARMUP_STEPS:
            self._first.append(self._slices.now)

    def note_files(self, sizes: Mapping[str, int]) -> None:
        """Notes the files of shared memory that the process keeps, such as a worker's batches. They have no blocks."""
        history, now = self._of_files, self.count
        history.deaths += [(now, *self._files.pop(path)) for path in self._files.keys() - sizes.keys()]
        for path in sizes.keys() - self._files.keys():
            self._files[path] = now, sizes[path]
            history.born[now] = history.born.get(now, 0) + sizes[path]

    def _gain_in_files(self) -> int:
        born = {step: size for step, size in self._of_files.born.items() if step > self._warmup}
        history = History([], born, [death for death in self._of_files.deaths if death[1] in born])
        is_piling = len(history.alive()) >= FEWEST_EPOCHS and not lets_go(history)
        return sum(history.alive().values()) * is_piling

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
            is_bounded = (top := top_of(pile.history)) and top.is_bounded
            return not is_bounded or _outruns_its_deaths(self._since_a_death.get(pile, []))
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
        if in_files := self._gain_in_files():
            growth["tmpfs"] = in_files // (last.step - first.step)
        by_memory = {memory: round(size) for memory, size in growth.items()}
        return Steps(self.count, first.step, by_memory, tuple(self.levels))


def _outruns_its_deaths(sizes: list[int]) -> bool:
    """Whether nearly each size is a new high, as those of a queue that is fed faster than it is drained."""
    return len(set(itertools.accumulate(sizes, max))) > max(MOST_OF_IT * len(sizes), FEWEST_SLICES)
