"""Finds the Python objects that hold the blocks which stayed. It is bounded by work, never by the clock."""

from __future__ import annotations

import array
import gc
import re
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._host import system
from .._model.allocations import Block
from .._model.capture import Share
from .._model.records import Holder
from .._native import core
from .describe import Path, Root, container_of, describe
from .roots import Named, Roots, namespaces

# References followed. The first takes a few milliseconds, and the second several seconds.
_NEAR_WORK = 200_000
_FULL_WORK = 200_000_000

# Native pointers followed from an extension's object. A tensor's data is three away, and a graph's any number. What a
# library's object leads to by a long way is mostly the library's shared state, and says nothing about that object.
_USERS_HOPS = 64
_LIBRARIES_HOPS = 4

_MOST_BLOCKS = 20_000
_MOST_HOLDERS = 16
_ANONYMOUS = re.compile(rb"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\]|\[anon:.*\])?$", re.MULTILINE)


class Found(NamedTuple):
    holders: dict[int, Holder]  # by the block's address; with no bytes
    roots: list[str]  # the modules in which they were found
    obstacle: str | None = None  # why the search did not finish


class _Tier(NamedTuple):
    roots: list[Root]
    most_hops: int = _USERS_HOPS
    heeds_stops: bool = True


class BlockSearch:
    def __init__(self, roots: Roots, *, is_glibc: bool) -> None:
        self._roots = roots
        self._is_glibc = is_glibc

    def near(self, shares: Sequence[Share], hints: Sequence[str], warnings: object) -> Found:
        """From the user's own roots, and the modules that held something in earlier cases."""
        users = self._roots.user_modules()
        tiers = [
            _Tier(self._of_user([name for name in hints if name in users] or users)),
            _Tier(self._of_user(users)),
            _Tier(_of_modules([name for name in hints if name not in users], "library"), _LIBRARIES_HOPS),
            _Tier(_of_threads()),
            _Tier([Root("its recorded warnings", warnings, "pytest")] if warnings else []),
        ]
        return self._search(_blocks_of(shares), tiers, _NEAR_WORK)

    def everywhere(self, shares: Sequence[Share]) -> Found:
        blocks = _blocks_of(shares)
        tiers = [
            _Tier(self._of_user(self._roots.user_modules())),
            _Tier(_of_threads()),
            _Tier(_of_modules(self._roots.library_modules(), "library"), _LIBRARIES_HOPS),
            _Tier(_named(self._roots.of_pytest, "pytest"), _LIBRARIES_HOPS, heeds_stops=False),
        ]
        found = self._search(blocks, tiers, _FULL_WORK)
        if rest := [block for block in blocks if block.address not in found.holders]:
            unrooted = self._search(rest, None, _FULL_WORK)
            found = Found(found.holders | unrooted.holders, found.roots, found.obstacle or unrooted.obstacle)
        if not core.can_peek():
            return found._replace(obstacle="this system does not let the search follow native pointers")
        return found

    def _of_user(self, modules: Iterable[str]) -> list[Root]:
        return [*_named(self._roots.of_tests(), "user"), *_of_modules(modules, "user")]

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
        containers: dict[int, list[tuple[Block, Path]]] = {}
        for block, reached in zip(blocks, paths, strict=True):
            if reached is not None:
                objects, hops = reached
                path = Path(roots.get(id(objects[0])) or Root("", objects[0], "library"), objects, hops)
                containers.setdefault(container_of(path), []).append((block, path))
        holders: dict[int, Holder] = {}
        largest = sorted(containers.values(), key=lambda held: -sum(block.resident for block, _ in held))
        for rank, held in enumerate(largest):
            block, path = max(held, key=lambda pair: pair[0].size)
            # Past the first few they are scattered small things, and the last that was described stands for them.
            if rank < _MOST_HOLDERS:
                holder = describe(path, block, self._roots.ownership)
            holders |= dict.fromkeys((block.address for block, _ in held), holder)
        modules = [held[0][1].root.name for held in largest[:_MOST_HOLDERS] if held[0][1].root.is_module]
        return Found(
            holders, modules, None if is_finished else "there are too many objects to search them all"
        )


def _blocks_of(shares: Sequence[Share]) -> list[Block]:
    blocks = sorted((block for share in shares for block in share.blocks), key=lambda block: -block.resident)
    return sorted(blocks[:_MOST_BLOCKS], key=lambda block: block.address)


def _named(roots: Iterable[Named], owner: str) -> list[Root]:
    return [Root(name, value, owner) for name, value in roots]


def _of_modules(names: Iterable[str], owner: str) -> list[Root]:
    return [Root(name, namespace, owner, is_module=True) for name, namespace in namespaces(names)]


def _of_threads() -> list[Root]:
    """Ours are not among `threading`'s."""
    if threading.active_count() == 1:
        return []
    theirs = {thread.ident for thread in threading.enumerate()}
    return [
        Root(f"a thread's local `{name}` in {function}", value, "user", thread=thread)
        for thread, function, name, value in reversed(core.locals_of_threads())
        if thread in theirs
    ]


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
