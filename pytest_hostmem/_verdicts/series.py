"""Tells steady creep from warm-up, plateaus, single steps, sawtooth and noise."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from .._model.accuracy import SLOWEST_CREEP, SMALLEST_STEP
from .._model.frozen import frozen
from . import thresholds
from .thresholds import FEWEST_CASES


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
    if net < max(thresholds.STAYS * kept, SLOWEST_CREEP * len(steady)):
        return None
    if not may_level_off and _has_levelled_off(steady):
        return None
    return Creep(round(net / len(steady)), net, len(keepers))


def average(processes: Sequence[Sequence[int]]) -> Creep:
    """All that the cases kept, whichever they were. Freeing what is older than the sweep earns no credit."""
    total = 0
    for steps in processes:
        held = 0
        for step in steps:
            held = max(held + step, 0)
        total += held
    keepers = sum(step >= SMALLEST_STEP for steps in processes for step in steps)
    return Creep(round(total / max(sum(map(len, processes)), 1)), total, keepers)


def grows_like_a_pool(steps: Sequence[int]) -> bool:
    """A few large steps, of which a later one is larger than the first."""
    large = [step for step in steps if step >= thresholds.POOL_STEP]
    if not any(step >= thresholds.POOL_ASCENT * large[0] for step in large[1:]):
        return False
    least = thresholds.POOL_TOTAL if len(large) >= FEWEST_CASES else thresholds.POOL_TOTAL_IN_TWO_STEPS
    return sum(steps) >= max(least, thresholds.STAYS * sum(large))


def _without_one_offs(steps: Sequence[int], keepers: list[int]) -> list[int]:
    """Caps the few jumps that dwarf every other step: a cache filled once is not growth."""
    sizes = sorted((steps[index] for index in keepers), reverse=True)
    for jumps in range(thresholds.MOST_ONE_OFFS, 0, -1):
        if len(sizes) > jumps + 1 and sizes[jumps - 1] > thresholds.ONE_OFF * sizes[jumps]:
            usual = round(statistics.median(sizes[jumps:]))
            return [usual if step > sizes[jumps] else step for step in steps]
    return list(steps)


def _has_levelled_off(steps: list[int]) -> bool:
    """A cache that filled up: early cases kept something, and then a longer run of cases kept nothing.

    A leak in one dtype looks the same when that dtype runs first: that is what `may_level_off` is for.
    """
    last = max(index for index, step in enumerate(steps) if step >= SMALLEST_STEP)
    quiet = len(steps) - 1 - last
    return quiet >= max(FEWEST_CASES, thresholds.PLATEAU * len(steps))
