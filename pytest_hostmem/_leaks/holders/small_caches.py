"""Tells an `lru_cache` that cannot get large from a leak while it still fills, which lifetimes alone cannot."""

from __future__ import annotations

from typing import Any

from ..thresholds import FEWEST_EPOCHS, MOST_OF_IT, NOTICEABLE
from .classes import is_named
from .walker import Reached
from .ways import bytes_of, epochs_of, grouped


def stays_small(way: Reached, every: list[Reached]) -> bool:
    """Whether the way's first cache is still filling, and will hold little once it is full of such entries."""
    cache: Any = next((each for each in way.objects if is_named(each, "functools._lru_cache_wrapper")), None)
    if cache is None:
        return False
    *_, most, count = type(cache).cache_info(cache)
    if most is None or not FEWEST_EPOCHS <= count < most:
        return False
    own = [each for each in every if id(cache) in map(id, each.objects[:-1])]
    entries = grouped(own, lambda each: id(each.objects[list(map(id, each.objects)).index(id(cache)) + 1]))
    # An entry that later epochs add to has no bound.
    made_at_once = sum(bytes_of(entry) for entry in entries.values() if epochs_of(entry) == 1)
    size = max([bytes_of(own) / count, *(each.block.size for each in own)])
    return made_at_once >= MOST_OF_IT * bytes_of(own) and most * size < NOTICEABLE
