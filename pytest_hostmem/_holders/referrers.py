"""For an object that no root leads to: the one above it that only C code refers to."""

from __future__ import annotations

import gc
from collections.abc import Set

_MOST_LEVELS = 8
_WIDEST_LEVEL = 16


def from_the_top(objects: list[object], *, ours: Set[int]) -> list[object]:
    """The chain, lengthened at its start. `ours`: the ids of the search's own lists, which refer to it too."""
    level = [objects]
    seen = {id(objects), *ours, *map(id, objects)}
    for _ in range(_MOST_LEVELS):
        seen.update(map(id, level))
        heads = tuple(chain[0] for chain in level)
        referrers = [each for each in gc.get_referrers(*heads) if each is not heads]
        above = []
        for chain in level:
            parents = [each for each in referrers if id(chain[0]) in map(id, gc.get_referents(each))]
            if all(type(each) is list and id(each) in seen for each in parents):
                return chain
            above += [[each, *chain] for each in parents if id(each) not in seen]
            seen.update(map(id, parents))
        referrers.clear()
        parents.clear()
        if not (level := above[:_WIDEST_LEVEL]):
            break
        seen.add(id(above))
    return objects
