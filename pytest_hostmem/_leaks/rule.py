"""The one rule that tells a leak from what only looks like one. It needs nothing but births and deaths."""

from __future__ import annotations

import bisect
import itertools
from enum import Enum, auto
from typing import NamedTuple

from .history import History
from .thresholds import FEWEST_EPOCHS, MOST_OF_IT, WORTH_SAYING_UNHELD


class Shape(Enum):
    PILING_UP = auto()  # the blocks of more and more epochs are alive
    BOUNDED = auto()  # old blocks die as new ones come
    GROWING_VALUE = auto()  # only the latest is alive, and it is larger each time
    FILLING = auto()  # the pages of an older block are written one after the other


class Alive(NamedTuple):
    bytes: int
    epochs: float  # how many epochs' worth is alive: each counts by the share of it that is left


def levels(history: History, *, to_the_end: bool = True) -> list[Alive]:
    """What was alive after each epoch that left something. With `to_the_end`, the last includes all later deaths."""
    births = sorted(history.born)
    deaths = sorted(history.deaths, reverse=True)
    size, worth, found = 0, 0.0, []
    for epoch in births:
        size, worth = size + history.born[epoch], worth + 1
        while deaths and (deaths[-1][0] <= epoch or (to_the_end and epoch == births[-1])):
            _, born, died = deaths.pop()
            size, worth = size - died, worth - died / history.born[born]
        found.append(Alive(size, round(worth, 6)))
    return found


def lets_go(history: History) -> bool:
    """Whether its oldest blocks have died, or a good part of all."""
    alive, born = history.alive(), history.born
    return min(born, default=None) not in alive or sum(alive.values()) < MOST_OF_IT * sum(born.values())


def _outgrows_its_deaths(history: History, heights: list[Alive]) -> bool:
    """Whether it ends at a new high, or at the latest of several since blocks began to die, as a slow leak may."""
    first_death = min((when for when, _, _ in history.deaths), default=0)
    top, highs = Alive(0, 0), []
    for epoch, level in zip(sorted(history.born), heights, strict=True):
        if level.bytes > top.bytes and level.epochs > top.epochs:
            highs.append(epoch)
        top = Alive(max(top.bytes, level.bytes), max(top.epochs, level.epochs))
    has_gone_on = sum(epoch >= first_death for epoch in highs) >= FEWEST_EPOCHS
    return heights[-1] == top and (has_gone_on or max(history.born) in highs)


def shape_of(history: History) -> Shape:
    alive, heights = history.alive(), levels(history)
    if not any(history.blocks.values()) and all(site.has_blocks for site in history.sites):
        return Shape.FILLING
    if not lets_go(history):
        return Shape.PILING_UP
    is_one_value = (
        all(site.has_blocks for site in history.sites)
        and sum(bool(history.blocks.get(e)) for e in alive) == 1
    )
    if any(site.is_in_flight for site in history.sites):
        return Shape.BOUNDED
    if _outgrows_its_deaths(history, heights) and not is_one_value:
        return Shape.PILING_UP
    steps = [after.bytes - before.bytes for before, after in itertools.pairwise(heights)]
    only_rises = min(steps, default=0) >= 0 and sum(map(bool, steps)) >= FEWEST_EPOCHS
    return Shape.GROWING_VALUE if is_one_value and only_rises else Shape.BOUNDED


def shape_of_garbage(history: History) -> Shape:
    """Python's collector frees all garbage now and then, so the shape depends on how high it gets in between."""
    # Without us, what we collected would have waited for Python's next collection.
    pythons = sorted(when for when, _, _ in history.deaths)
    ours = [
        (pythons[following], born, size)
        for when, born, size in history.collected
        if (following := bisect.bisect_right(pythons, when)) < len(pythons)
    ]
    piles = levels(History(history.sites, history.born, deaths=history.deaths + ours), to_the_end=False)
    is_high = any(size >= WORTH_SAYING_UNHELD and epochs > FEWEST_EPOCHS - 1 for size, epochs in piles)
    return Shape.PILING_UP if is_high or not history.deaths else Shape.BOUNDED
