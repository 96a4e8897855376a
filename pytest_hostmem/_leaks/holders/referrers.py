"""For an object that no root leads to: the one above it that only C code refers to, and the cycle that it is on."""

from __future__ import annotations

import collections
import gc
import sys
import types
from collections.abc import Set

from ..._inspection import is_a
from .buffers import contents, reader_for
from .classes import is_named

_MOST_LEVELS = 24  # each level of a torch module takes three
_WIDEST_LEVEL = 16
_MOST_ON_A_CYCLE = 5000  # objects entered in the search for one
_LEAD_EVERYWHERE = (type, types.ModuleType, types.FunctionType, types.FrameType)


def from_the_top(objects: list[object], *, ours: Set[int]) -> list[object]:
    """Extends the chain upwards through its referrers. `ours` are the ids of the search's own lists, to be ignored."""
    level = [objects]
    seen = {id(objects), *ours, *map(id, objects)}
    # On a cycle every object has a referrer, but the one that C holds has an extra reference.
    held_by_c = None
    for _ in range(_MOST_LEVELS):
        seen.update(map(id, level))
        heads = tuple(chain[0] for chain in level)
        counts = [sys.getrefcount(chain[0]) - 2 for chain in level]  # less the argument, and `heads`
        referrers = [each for each in gc.get_referrers(*heads) if each is not heads]
        above = []
        for chain, count in zip(level, counts, strict=True):
            parents = [each for each in referrers if id(chain[0]) in map(id, gc.get_referents(each))]
            if all(type(each) is list and id(each) in seen for each in parents):
                return chain
            if held_by_c is None and count > list(map(id, gc.get_referents(*parents))).count(id(chain[0])):
                held_by_c = chain
            above += [[each, *chain] for each in parents if id(each) not in seen]
            seen.update(map(id, parents))
        referrers.clear()
        parents.clear()
        if not (level := above[:_WIDEST_LEVEL]):
            break
        seen.add(id(above))
    return held_by_c or objects


def cycle_through_an_array(start: object) -> list[object]:
    """The path to an array of objects that refers back to `start`. The collector cannot see into such arrays."""
    seen, queue = {id(start)}, collections.deque([[start]])
    while queue and len(seen) < _MOST_ON_A_CYCLE:
        path = queue.popleft()
        children = gc.get_referents(path[-1])
        if is_named(path[-1], "numpy.ndarray") and (reader := reader_for(type(path[-1]))):
            children += contents(path[-1], reader)[1]
        if id(start) in map(id, children) and any(is_named(each, "numpy.ndarray") for each in path):
            return path
        for child in children[:_MOST_ON_A_CYCLE]:
            if id(child) not in seen and not is_a(child, _LEAD_EVERYWHERE):
                seen.add(id(child))
                queue.append([*path, child])
    return []
