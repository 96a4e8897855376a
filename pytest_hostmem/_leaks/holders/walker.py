"""One run of the extension's walk, from roots to blocks."""

from __future__ import annotations

import array
import gc
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..._host import system
from ..._model.allocations import Block
from ..._native import core
from .roots import Root

# References followed. The first takes a few milliseconds, and the second is enough for any heap.
NEAR_WORK = 200_000
FULL_WORK = 200_000_000

# Native pointers followed from an extension's object. A tensor's data is three away, and a graph's any number. What a
# library's object leads to by a long way is mostly the library's shared state, and says nothing about that object.
USERS_HOPS = 64
LIBRARIES_HOPS = 4

_ANONYMOUS = re.compile(rb" rw-p \w+ 00:00 0 *(?:\[heap\]|\[anon:.*\])?\n")


class Tier(NamedTuple):
    roots: list[Root]
    most_hops: int = USERS_HOPS
    heeds_stops: bool = True


class Reached(NamedTuple):
    block: Block
    root: Root | None  # None if no root leads to it
    objects: list[object]
    hops: int  # through native memory, from the last object


class Walker(NamedTuple):
    stops: tuple[type, ...]
    is_glibc: bool

    def walk(
        self,
        blocks: Sequence[Block],
        tiers: Sequence[Tier],
        work: int = NEAR_WORK,
        *,
        also_unrooted: bool = False,
        blocked: Sequence[object] = (),
    ) -> tuple[list[Reached], bool]:
        """And whether it finished. The blocks are sorted. `also_unrooted`: last of all, from every object."""
        paths, is_finished = core.find_holders(
            array.array("Q", (number for block in blocks for number in block[:2])).tobytes(),
            _heaps(),
            self.is_glibc,
            [([root.value for root in tier.roots], *tier[1:]) for tier in tiers],
            list(blocked),
            self.stops,
            gc.get_objects if also_unrooted else None,
            LIBRARIES_HOPS,
            work,
        )
        roots = {id(root.value): root for tier in reversed(tiers) for root in reversed(tier.roots)}
        found = zip(blocks, paths, strict=True)
        return [
            Reached(block, roots.get(id(path[0][0])), *path) for block, path in found if path
        ], is_finished

    def from_objects(
        self, blocks: Sequence[Block], objects: Sequence[object], most_hops: int
    ) -> list[Reached]:
        tier = Tier([Root("", each, "") for each in objects], most_hops)
        return [each._replace(root=None) for each in self.walk(blocks, [tier])[0]]


def _heaps() -> bytes:
    """Private anonymous memory. A pointer to anything else leads to code, to a file or to a library's globals."""
    ranges = array.array("Q")
    try:
        maps = system.read_bytes("/proc/self/maps")
    except OSError:
        return b""
    for match in _ANONYMOUS.finditer(maps):
        start, end = maps[maps.rfind(b"\n", 0, match.start()) + 1 : match.start()].split(b"-")
        ranges.extend((int(start, 16), int(end, 16) - int(start, 16)))
    return ranges.tobytes()
