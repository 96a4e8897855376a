"""Finds the Python objects that hold the blocks which stayed. It is bounded by work, never by the clock."""

from __future__ import annotations

import array
import atexit
import collections
import gc
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._host import system
from .._inspection import file_of
from .._model.allocations import Block
from .._model.capture import Share
from .._model.records import Holder
from .._native import core
from .classes import newest_entry
from .describe import Chain, Describer, outermost_container
from .owners import LIBRARY, PYTEST
from .referrers import from_the_top
from .roots import ATEXIT, Root, Roots, registries

# References followed. The first takes a few milliseconds, and the second is enough for any heap.
_NEAR_WORK = 200_000
_FULL_WORK = 200_000_000

# Native pointers followed from an extension's object. A tensor's data is three away, and a graph's any number. What a
# library's object leads to by a long way is mostly the library's shared state, and says nothing about that object.
_USERS_HOPS = 64
_LIBRARIES_HOPS = 4

_MOST_BLOCKS = 20_000
_MOST_HOLDERS = 16
_MOST_CLIMBS = 3  # each looks at every object several times
_ANONYMOUS = re.compile(rb" rw-p \w+ 00:00 0 *(?:\[heap\]|\[anon:.*\])?\n")


class Found(NamedTuple):
    holders: dict[int, Holder]  # by the block's address; with no bytes
    roots: list[str]  # the modules and registries in which they were found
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
    hops: int  # through native memory, from the last object


class BlockSearch:
    def __init__(self, roots: Roots, *, is_glibc: bool) -> None:
        self._roots = roots
        self._is_glibc = is_glibc
        self._describer = Describer(roots.ownership)
        self._at_exit = [atexit._ncallbacks()] * 2  # at the last two cases that kept something
        self._registered: dict[str, int] = {}  # the id of each registry's newest entry, at the last case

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
            _Tier(list(self._registries_in_use(hints)), _LIBRARIES_HOPS),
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
        found = self._search(blocks, tiers, _FULL_WORK, also_unrooted=is_collected)
        if not is_collected and len(found.holders) < len(blocks):
            return found._replace(obstacle="settling is switched off, so it may be garbage")
        if not core.can_peek():
            return found._replace(obstacle="this system does not let the search follow native pointers")
        return found

    def _of_user(self, modules: Iterable[str]) -> list[Root]:
        return [*self._roots.of_tests(), *self._roots.of_modules(modules)]

    def _registries_in_use(self, hints: Sequence[str]) -> Iterator[Root]:
        """What libraries registered long ago leads to most of their objects, and waits for a full search."""
        for root in registries():
            newest = id(newest_entry(root.value))
            if root.name in hints or self._registered.get(root.name) != newest:
                yield root
            self._registered[root.name] = newest

    def _search(
        self, blocks: list[Block], tiers: list[_Tier], work: int, *, also_unrooted: bool = False
    ) -> Found:
        reached, is_finished = self._walk(blocks, tiers, work, also_unrooted=also_unrooted)
        held: dict[int, list[_Reached]] = collections.defaultdict(list)
        for each in reached:
            held[outermost_container(each.root, each.objects)].append(each)
        largest = sorted(held.values(), key=lambda group: -sum(each.block.resident for each in group))
        rooted = [group for group in largest if group[0].root]
        unrooted = [group for group in largest if not group[0].root]
        ours = {id(each.objects) for each in reached}
        holders: dict[int, Holder] = {}
        for groups, most in ((rooted, _MOST_HOLDERS), (unrooted, _MOST_CLIMBS)):
            for rank, group in enumerate(groups):
                # Past the first few they are scattered small things, and the last that was described stands for them.
                if rank < most:
                    holder = self._describer.describe(self._chain_of(group, ours))
                holders |= dict.fromkeys((each.block.address for each in group), holder)
        found_in = (group[0].root for group in rooted[:_MOST_HOLDERS])
        return Found(
            holders,
            [root.name for root in found_in if root and (root.is_module or root.name in self._registered)],
            None if is_finished else "there are too many objects to search them all",
            frozenset(each.block.address for each in reached if each.hops > _LIBRARIES_HOPS),
        )

    def _walk(
        self, blocks: list[Block], tiers: list[_Tier], work: int, *, also_unrooted: bool = False
    ) -> tuple[list[_Reached], bool]:
        """Also whether it finished. `also_unrooted`: last from all objects, for what only C code refers to."""
        paths, is_finished = core.find_holders(
            array.array("Q", (number for block in blocks for number in block[:2])).tobytes(),
            _heaps(),
            self._is_glibc,
            [([root.value for root in tier.roots], *tier[1:]) for tier in tiers],
            self._roots.stops,
            gc.get_objects if also_unrooted else None,
            _LIBRARIES_HOPS,
            work,
        )
        roots = {id(root.value): root for tier in reversed(tiers) for root in reversed(tier.roots)}
        found = zip(blocks, paths, strict=True)
        return [
            _Reached(block, roots.get(id(path[0][0])), *path) for block, path in found if path
        ], is_finished

    def _chain_of(self, group: list[_Reached], ours: set[int]) -> Chain:
        """The one to the largest block. `ours`: the ids of the search's own lists."""
        largest = max(group, key=lambda each: each.block.size)
        block, root, objects, hops = largest
        behind = sum(each.block.resident for each in group if each.objects[-1] is objects[-1])
        if root is None:
            objects = from_the_top(objects, ours=ours)
            # atexit shows only how many functions it has.
            is_at_exit = self._at_exit[1] > self._at_exit[0] and (
                callable(objects[0]) or any(type(objects[0]) is kind for kind in (tuple, dict, list))
            )
            root = Root(ATEXIT if is_at_exit else "", objects[0], LIBRARY)
        elif hops:
            objects = self._through_the_newest_entry(largest) or objects
        return Chain(root, objects, block.size, behind)

    def _through_the_newest_entry(self, found: _Reached) -> list[object] | None:
        """An older entry's stale pointer can be the shorter way to a new block."""
        assert found.root is not None
        container = outermost_container(found.root, found.objects)
        for index, (value, entry) in enumerate(itertools.pairwise(found.objects)):
            if id(value) == container and id(newest := newest_entry(value)) not in (id(entry), container):
                reached, _ = self._walk([found.block], [_Tier([Root("", newest, LIBRARY)])], _NEAR_WORK)
                return [*found.objects[: index + 1], *reached[0].objects] if reached else None
        return None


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
        start, end = maps[maps.rfind(b"\n", 0, match.start()) + 1 : match.start()].split(b"-")
        ranges.extend((int(start, 16), int(end, 16) - int(start, 16)))
    return ranges.tobytes()
