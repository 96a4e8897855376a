"""Tells steady creep from warm-up, plateaus, single steps, sawtooth and noise."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from .._model.accuracy import SLOWEST_CREEP, SMALLEST_STEP
from .._model.frozen import frozen

FEWEST_CASES = 3


@frozen
class Creep:
    per_case: int
    total: int
    keepers: int  # how many cases kept something


def creep(steps: Sequence[int], *, cap_jumps: bool = True, may_level_off: bool = False) -> Creep | None:
    """Judges the signed change in memory across each case, in the order in which they ran."""
    keepers = [index for index, step in enumerate(steps) if step >= SMALLEST_STEP]
    if len(keepers) < FEWEST_CASES:
        return None
    steady = _without_one_offs(steps, keepers) if cap_jumps else list(steps)
    kept = sum(step for step in steady if step >= SMALLEST_STEP)
    net = sum(steady)
    if net < max(
        kept / 2, SLOWEST_CREEP * len(steady)
    ):  # most of it was given back, or it is next to nothing
        return None
    if not may_level_off and _has_levelled_off(steady):
        return None
    return Creep(round(net / len(steady)), net, len(keepers))


def _without_one_offs(steps: Sequence[int], keepers: list[int]) -> list[int]:
    """Caps up to two jumps that dwarf every other step: a cache filled once is not growth."""
    sizes = sorted((steps[index] for index in keepers), reverse=True)
    for jumps in (2, 1):
        if len(sizes) > jumps + 1 and sizes[jumps - 1] > 4 * sizes[jumps]:
            usual = round(statistics.median(sizes[jumps:]))
            return [usual if step > sizes[jumps] else step for step in steps]
    return list(steps)


def _has_levelled_off(steps: list[int]) -> bool:
    """A cache that filled up: early cases kept something, and then a longer run of cases kept nothing.

    A leak in one dtype looks the same when that dtype runs first: that is what `may_level_off` is for.
    """
    last = max(index for index, step in enumerate(steps) if step >= SMALLEST_STEP)
    quiet = len(steps) - 1 - last
    return quiet >= max(FEWEST_CASES, len(steps) / 2)
