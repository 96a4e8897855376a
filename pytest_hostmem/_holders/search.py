"""Finds the Python objects that hold the blocks which stayed. It is bounded by work, never by the clock."""

from __future__ import annotations

import array
import atexit
import collections
import gc
import re
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._host import system
from .._inspection import file_of
from .._model.allocations import Block
from .._model.capture import Share
from .._model.records import Holder
from .._native import core
from .describe import Chain, Describer, outermost_container
from .owners import LIBRARY, PYTEST
from .referrers import from_the_top
from .roots import ATEXIT, Root, Roots, registries

# References followed. The first takes a few milliseconds, and the second several seconds.
_NEAR_WORK = 200_000
_FULL_WORK = 200_000_000

# Native pointers followed from an extension's object. A tensor's data is three away, and a graph's any number. What a
# library's object leads to by a long way is mostly the library's shared state, and says nothing about that object.
_USERS_HOPS = 64
_LIBRARIES_HOPS = 4

_MOST_BLOCKS = 20_000
_MOST_HOLDERS = 16
_MOST_CLIMBS = 3  # each looks at every object several times
_ANONYMOUS = re.compile(rb"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\]|\[anon:.*\])?$", re.MULTILINE)


class Found(NamedTuple):
    holders: dict[int, Holder]  # by the block's address; with no bytes
    roots: list[str]  # the modules in which they were found
    obstacle: str | None = None  # why the search did not finish
    doubtful: frozenset[int] = frozenset()  # reached by so many native pointers that one may be stale


class _Tier(NamedTuple):
    roots: list[Root]
    most_hops: int = _USERS_HOPS
    heeds_stops: bool = True


class _Reached(NamedTuple):
    block: Block
    root: Root | None  # None if no root leads to it
    objects: list[object]


class BlockSearch:
    def __init__(self, roots: Roots, *, is_glibc: bool) -> None:
        self._roots = roots
        self._is_glibc = is_glibc
        self._describer = Describer(roots.ownership)
        self._at_exit = [atexit._ncallbacks()] * 2  # at the last two cases that kept something

    def near(self, shares: Sequence[Share], hints: Sequence[str], warnings: object) -> Found:
        """From the user's own roots, and the modules that held something in earlier cases. Once for each case."""
        self._describer.begin_case()
        self._at_exit = [self._at_exit[1], atexit._ncallbacks()]
        roots, users = self._roots, self._roots.user_modules()
        files = {frame.file for share in shares for frame in share.stack.frames}
        likeliest = [name for name in users if name in hints or file_of(sys.modules.get(name)) in files]
        tiers = [
            _Tier(self._of_user(likeliest or users)),
            _Tier(self._of_user(users)),
            _Tier(list(registries()), _LIBRARIES_HOPS),
            _Tier(roots.of_threads()),
            _Tier(roots.of_modules(name for name in hints if name not in users), _LIBRARIES_HOPS),
            _Tier([Root("its recorded warnings", warnings, PYTEST)] if warnings else []),
        ]
        return self._search(_blocks_of(shares), tiers, _NEAR_WORK)

    def everywhere(self, shares: Sequence[Share], *, is_collected: bool) -> Found:
        roots, blocks = self._roots, _blocks_of(shares)
        tiers = [
            _Tier(self._of_user(roots.user_modules())),
            _Tier(list(registries()), _LIBRARIES_HOPS),
            _Tier(roots.of_threads()),
            _Tier(roots.of_modules(roots.library_modules()), _LIBRARIES_HOPS),
            _Tier(roots.of_pytest, _LIBRARIES_HOPS, heeds_stops=False),
        ]
        found = self._search(blocks, tiers, _FULL_WORK)
        if rest := [block for block in blocks if block.address not in found.holders]:
            if not is_collected:
                return found._replace(obstacle="settling is switched off, so it may be garbage")
            unrooted = self._search(rest, None, _FULL_WORK)
            found = Found(found.holders | unrooted.holders, found.roots, found.obstacle or unrooted.obstacle)
        if not core.can_peek():
            return found._replace(obstacle="this system does not let the search follow native pointers")
        return found

    def _of_user(self, modules: Iterable[str]) -> list[Root]:
        return [*self._roots.of_tests(), *self._roots.of_modules(modules)]

    def _search(self, blocks: list[Block], tiers: list[_Tier] | None, work: int) -> Found:
        """Without tiers it starts from every object that the collector knows, for what only C code refers to."""
        targets = array.array("Q", (number for block in blocks for number in block[:2])).tobytes()
        start = [([root.value for root in tier.roots], *tier[1:]) for tier in tiers or ()]
        paths, is_finished = core.find_holders(
            targets,
            _heaps(),
            self._is_glibc,
            start or gc.get_objects,
            self._roots.stops,
            _LIBRARIES_HOPS,
            work,
        )
        roots = {id(root.value): root for tier in reversed(tiers or ()) for root in reversed(tier.roots)}
        held: dict[int, list[_Reached]] = collections.defaultdict(list)
        for block, path in zip(blocks, paths, strict=True):
            if path is not None:
                objects = path[0]
                root = roots.get(id(objects[0]))
                held[outermost_container(root, objects)].append(_Reached(block, root, objects))
        holders: dict[int, Holder] = {}
        largest = sorted(held.values(), key=lambda group: -sum(each.block.resident for each in group))
        for rank, group in enumerate(largest):
            # Past the first few they are scattered small things, and the last that was described stands for them.
            if rank < (_MOST_HOLDERS if tiers else _MOST_CLIMBS):
                holder = self._describer.describe(self._chain_of(group, paths))
            holders |= dict.fromkeys((each.block.address for each in group), holder)
        found_in = (group[0].root for group in largest[:_MOST_HOLDERS])
        modules = [root.name for root in found_in if root and root.is_module]
        far = (block for block, path in zip(blocks, paths, strict=True) if path and path[1] > _LIBRARIES_HOPS)
        obstacle = None if is_finished else "there are too many objects to search them all"
        return Found(holders, modules, obstacle, frozenset(block.address for block in far))

    def _chain_of(self, group: list[_Reached], paths: list[tuple[list[object], int] | None]) -> Chain:
        """The one to the largest block."""
        block, root, objects = max(group, key=lambda each: each.block.size)
        behind = sum(each.block.resident for each in group if each.objects[-1] is objects[-1])
        if root is None:
            objects = from_the_top(objects, ours={id(path[0]) for path in paths if path})
            # atexit shows only how many functions it has.
            is_at_exit = self._at_exit[1] > self._at_exit[0] and (
                callable(objects[0]) or any(type(objects[0]) is kind for kind in (tuple, dict, list))
            )
            root = Root(ATEXIT if is_at_exit else "", objects[0], LIBRARY)
        return Chain(root, objects, block.size, behind)


def _blocks_of(shares: Sequence[Share]) -> list[Block]:
    blocks = sorted((block for share in shares for block in share.blocks), key=lambda block: -block.resident)
    return sorted(blocks[:_MOST_BLOCKS], key=lambda block: block.address)


def _heaps() -> bytes:
    """Private anonymous memory. A pointer to anything else leads to code, to a file or to a library's globals."""
    ranges = array.array("Q")
    try:
        maps = system.read_bytes("/proc/self/maps")
    except OSError:
        return b""
    for match in _ANONYMOUS.finditer(maps):
        ranges.extend((int(match[1], 16), int(match[2], 16) - int(match[1], 16)))
    return ranges.tobytes()
