"""One run of the extension's walk, from roots to blocks."""

from __future__ import annotations

import array
import gc
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..._devices.frameworks import jax_arrays
from ..._host import system
from ..._model.allocations import Block, inverted
from ..._native import core
from .roots import FROM_C, Root

# The most references that a walk follows. The first takes a few milliseconds, and the second is enough for any
# heap.
NEAR_WORK = 200_000
FULL_WORK = 200_000_000

# The most native pointers followed from an extension's object. Only work bounds the user's, since an arena is a
# long list. A long path from a library's object mostly ends in the library's shared state, which it does not own.
USERS_HOPS = FULL_WORK
LIBRARIES_HOPS = 4

MOST_BLOCKS = 20_000
MOST_SHARERS = 8  # of one holder's values; each takes a walk of its own

# Private anonymous memory. Any other pointer leads to code, a file or a library's globals.
_HEAP = re.compile(rb" rw-p \w+ 00:00 0 *(?:\[heap\]|\[anon:.*\])?\n")
_LIBRARY = re.compile(rb" r..p .*\.so")


class Tier(NamedTuple):
    roots: list[Root]
    most_hops: int = USERS_HOPS
    # The extension reads this field by its position.
    heeds_stops: bool = True


class Reached(NamedTuple):
    block: Block
    root: Root | None  # None if no root leads to it
    objects: list[object]
    hops: int  # through native memory, from the last object
    sole: int = 0  # how many of the last objects have no other reference


class Walker(NamedTuple):
    stops: tuple[type, ...]
    is_glibc: bool
    impossible: Callable[[list[Reached]], list[Reached]] = lambda ways: []  # those that must be stale

    def walk(
        self,
        blocks: Sequence[Block],
        tiers: Sequence[Tier],
        work: int = NEAR_WORK,
        *,
        also_unrooted: bool = False,
        blocked: Sequence[object] = (),
    ) -> tuple[list[Reached], bool]:
        """Returns the paths found, and whether the walk finished.

        `also_unrooted` adds a last walk from every object.
        """
        found: list[Reached] = []
        for _ in range(MOST_SHARERS):
            ways, is_finished = self._walk_once(blocks, tiers, work, also_unrooted, blocked)
            stale = {each.block: each.objects[-1] for each in self.impossible(ways)}
            found += (each for each in ways if each.block not in stale)
            if not stale:
                break
            blocks, blocked = list(stale), [*blocked, *stale.values()]
        return found, is_finished

    def _walk_once(
        self,
        blocks: Sequence[Block],
        tiers: Sequence[Tier],
        work: int,
        also_unrooted: bool,
        blocked: Sequence[object],
    ) -> tuple[list[Reached], bool]:
        if not blocks:
            return [], True
        # A JAX array is more pointers away from its own block than from all of its client's, so aim at the array
        # itself.
        arrays = jax_arrays() if any(block.memory == "gpu" for block in blocks) else {}
        targets = sorted((arrays.get(block.address, block[:2]), index) for index, block in enumerate(blocks))
        maps = _read_maps()
        paths, is_finished = core.find_holders(
            _hidden(target for target, _ in targets),
            _ranges(maps, _HEAP),
            _ranges(maps, _LIBRARY) if "torch" in sys.modules else b"",
            self.is_glibc,
            [([root.value for root in tier.roots], *tier[1:]) for tier in tiers],
            list(blocked),
            self.stops,
            gc.get_objects if also_unrooted else None,
            LIBRARIES_HOPS,
            work,
        )
        roots = {id(root.value): root for tier in reversed(tiers) for root in reversed(tier.roots)}
        found = zip((blocks[index] for _, index in targets), paths, strict=True)
        return [
            Reached(block, roots.get(id(path[0][0])), *path) for block, path in found if path
        ], is_finished

    def from_objects(
        self, blocks: Sequence[Block], objects: Sequence[object], work: int = NEAR_WORK
    ) -> list[Reached]:
        tier = Tier([Root(FROM_C, each, "") for each in objects])
        return [each._replace(root=None) for each in self.walk(blocks, [tier], work)[0]]

    def through(
        self, blocks: Sequence[Block], objects: Sequence[object], tiers: Sequence[Tier]
    ) -> list[Reached]:
        """Follows only these objects' native pointers. Then it finds their roots, by Python's references."""
        behind = self.from_objects(blocks, objects)
        tops = sorted({id(each.objects[0]) for each in behind})
        as_blocks = [blocks[0]._replace(address=top, size=1) for top in tops]
        above = self.walk(as_blocks, [tier._replace(most_hops=0) for tier in tiers], FULL_WORK)[0]
        ways = {each.block.address: each for each in above if not each.hops}
        return [
            each._replace(root=way.root, objects=way.objects + each.objects[1:])
            if (way := ways.get(id(each.objects[0])))
            else each
            for each in behind
        ]

    def from_globals(
        self, blocks: Sequence[Block], roots: Sequence[tuple[int, int]]
    ) -> tuple[list[int | None], bool]:
        """For each block the index of the range that leads to it, and whether the walk finished."""
        if not blocks:
            return [], True
        claims, is_finished = core.find_in_globals(
            _hidden(block[:2] for block in blocks),
            _ranges(_read_maps(), _HEAP),
            self.is_glibc,
            _packed(roots),
            FULL_WORK,
        )
        owners = [number - 1 if number else None for number in array.array("I", claims)[::2]]
        return owners, is_finished and self.is_glibc  # with another malloc most blocks have no known end


def by_address(sites: Iterable[Sequence[Block]]) -> list[Block]:
    """The sites' blocks in the order that a walk needs.

    If there are too many, the largest and then the newest are kept.
    """
    blocks = sorted(
        (block for own in sites for block in own), key=lambda block: (-block.resident, -block.epoch)
    )
    return sorted(blocks[:MOST_BLOCKS], key=lambda block: block.address)


def is_most_of(some: Sequence[Block], blocks: Sequence[Block]) -> bool:
    """Whether `some` have most of the bytes and of the epochs, as an owner does.

    A stale pointer hits only a few blocks.
    """
    has_most_epochs = 2 * len({block.epoch for block in some}) > len({block.epoch for block in blocks})
    return has_most_epochs and 2 * size_of(some) > size_of(blocks)


def size_of(blocks: Iterable[Block]) -> int:
    return sum(block.resident for block in blocks)


def _packed(ranges: Iterable[tuple[int, int]]) -> bytes:
    return array.array("Q", (number for each in ranges for number in each)).tobytes()


def _hidden(targets: Iterable[tuple[int, int]]) -> bytes:
    return _packed((inverted(address), size) for address, size in targets)


def _read_maps() -> bytes:
    try:
        return system.read_bytes("/proc/self/maps")
    except OSError:
        return b""


def _ranges(maps: bytes, pattern: re.Pattern[bytes]) -> bytes:
    ranges = array.array("Q")
    for match in pattern.finditer(maps):
        start, end = maps[maps.rfind(b"\n", 0, match.start()) + 1 : match.start()].split(b"-")
        first = int(start, 16) - 1  # or it would be a pointer to the mapping
        ranges.extend((first, int(end, 16) - first))
    return ranges.tobytes()
