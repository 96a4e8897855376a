"""The children's level from step to step, while some end and others take their place."""

from __future__ import annotations

from collections.abc import Mapping, Set

from .._leaks.thresholds import WARMUP_STEPS


class ChildSteps:
    """What a process gained after its warm-up stays in the level when it ends, so the next cannot hide its leak."""

    def __init__(self) -> None:
        self._step = 0
        self._sizes: Mapping[int, int] = {}  # by pid, at that step
        self._bases: Mapping[int, int] = {}  # the same, but only up to the end of each one's warm-up
        self._warm_at: Mapping[int, int] = {}
        self._has_lost_one = False
        self._first_bases = self._of_the_ended = 0

    @property
    def level(self) -> int:
        """It is good for changes only, since a shared page counts several times."""
        replaced = max(self._first_bases - sum(self._bases.values()), 0)
        return sum(self._sizes.values()) + replaced + self._of_the_ended

    def note(self, step: int, sizes: Mapping[int, int]) -> Set[int]:
        """Returns the processes whose warm-up ends with this step. A successor has one of its own."""
        ended = self._sizes.keys() - sizes.keys()
        self._of_the_ended += sum(max(self._sizes[pid] - self._bases[pid], 0) for pid in ended)
        self._has_lost_one |= bool(ended)
        of_new_ones = WARMUP_STEPS + (self._step if self._has_lost_one else 0)
        self._warm_at = {pid: self._warm_at.get(pid, of_new_ones) for pid in sizes}
        warming = {pid for pid in sizes if self._step < self._warm_at[pid]}
        self._bases = {
            pid: size if pid in warming else self._bases.get(pid, size) for pid, size in sizes.items()
        }
        if step <= WARMUP_STEPS:
            self._first_bases = sum(sizes.values())
        self._step, self._sizes = step, sizes
        return {pid for pid in warming if step >= self._warm_at[pid]}
