"""For memory that no Python object holds: which library is to blame, and whether it keeps it or has lost it."""

from __future__ import annotations

import array
import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..._host.releases import release_of
from ..._host.symbols import Library, Symbols
from ..._model.allocations import Block
from ..._model.holder import Blame
from ..._model.stack import Stack
from ..._native import core
from ..._peaks.beneath import beyond_the_allocator, entry_point, is_a_bystander
from .walker import Walker, by_address, has_most_cohorts

Key = TypeVar("Key")


class Whereabouts(NamedTuple):
    kept_by: Library | None = None  # whose globals lead to most of it
    is_lost: bool = False


def blame_for(stack: Stack, symbols: Symbols, where: Whereabouts) -> Blame:
    entry, library = entry_point(stack.native, symbols) or (None, None)
    return Blame(
        entry,
        release_of(library.path) if library else None,
        where.kept_by.name if where.kept_by else None,
        where.is_lost,
    )


def whereabouts(
    sites: Mapping[Key, Sequence[Block]], walker: Walker, symbols: Symbols
) -> dict[Key, Whereabouts]:
    blocks = by_address(sites.values())
    stacks = {block.stack.native for block in blocks}
    allocating = {library for native in stacks for _, library in beyond_the_allocator(native, symbols)}
    # Whoever comes first gets the block, and one library's globals often lead into another's.
    roots = sorted(_globals(symbols), key=lambda root: root[0] not in allocating)
    owners, is_finished = walker.from_globals(blocks, [(start, size) for _, start, size in roots])
    keepers = {
        block.address: None if owner is None else roots[owner][0]
        for block, owner in zip(blocks, owners, strict=True)
    }
    return {key: _of_site(own, keepers, is_finished) for key, own in sites.items()}


def _of_site(
    blocks: Sequence[Block], keepers: Mapping[int, Library | None], is_finished: bool
) -> Whereabouts:
    blocks = [block for block in blocks if block.address in keepers]
    groups: dict[Library | None, list[Block]] = collections.defaultdict(list)
    for block in blocks:
        groups[keepers[block.address]].append(block)
    for library, own in groups.items():
        if 2 * _size(own) > _size(blocks) and has_most_cohorts(own, blocks):
            # The stacks and the thread-local data of other threads are not searched.
            is_certain = is_finished and not any(block.stack.running for block in own)
            return Whereabouts(library, is_lost=library is None and is_certain)
    return Whereabouts()


def _size(blocks: Sequence[Block]) -> int:
    return sum(block.resident for block in blocks)


def _globals(symbols: Symbols) -> Iterator[tuple[Library, int, int]]:
    """Those of the interpreter lead to every object, and those of malloc to every free block."""
    numbers = array.array("Q", core.globals_of_libraries())
    for inside, start, size in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True):
        if (library := symbols.library(inside)) and not is_a_bystander(library):
            yield library, start, size
