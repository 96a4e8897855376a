"""For memory that no Python object holds: which library is to blame, and whether it keeps it or has lost it."""

from __future__ import annotations

import array
import collections
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..._host.ownership import Ownership
from ..._host.releases import release_of
from ..._host.symbols import Library, Symbols
from ..._inspection import file_of, is_a, module_of
from ..._model.allocations import Block
from ..._model.holder import Blame
from ..._model.stack import Stack
from ..._native import core
from ..._peaks.beneath import beyond_the_allocator, entry_point, is_a_bystander
from .roots import globals_of, modules
from .walker import Walker, by_address, is_most_of

Key = TypeVar("Key")

# Nearly every file imports the first two, to make values for other libraries.
_NO_SUSPECTS = {"numpy", "torch", "pytest_hostmem"}


class Whereabouts(NamedTuple):
    kept_by: Library | None = None  # whose globals lead to most of it
    is_lost: bool = False
    is_referred_to: bool = False  # it belongs to a Python object whose reference count is too high


def blame_for(stack: Stack, symbols: Symbols, where: Whereabouts, ownership: Ownership) -> Blame:
    entry, library = entry_point(stack.native, symbols) or (None, None)
    release = release_of(library.path) if library else None
    if not entry and (where.is_referred_to or not stack.native) and where.is_lost:
        users = (frame.file for frame in stack.frames if ownership.is_users(frame.file))
        release = _only_extension_of({next(users, ""), *(frame.file for frame in stack.frames[:1])})
    return Blame(entry, release, where.kept_by.name if where.kept_by else None, where.is_lost)


def _only_extension_of(files: set[str]) -> str | None:
    """The release of the one extension that the files import, if there is just one.

    Python's own objects have no native stack, so any extension that was given one may have leaked it.
    """
    loaded = {name: (module, file_of(module) or "") for name, module in modules().items()}
    values = (
        each
        for module, own in loaded.values()
        if own and own in files
        for each in list(globals_of(module).values())
    )
    imported = (
        {_home_of(value).partition(".")[0] for value in values} - sys.stdlib_module_names - _NO_SUSPECTS
    )
    extensions = {
        package: own
        for name, (_, own) in loaded.items()
        if own.endswith(".so") and (package := name.partition(".")[0]) in imported
    }
    return release_of(*extensions.values()) if len(extensions) == 1 else None


def _home_of(value: object) -> str:
    if is_a(value, types.ModuleType):
        return str(globals_of(value).get("__name__"))
    if is_a(value, types.FunctionType | types.BuiltinFunctionType):
        return value.__module__ if type(value.__module__) is str else ""
    return module_of(value if is_a(value, type) else type(value))


def whereabouts(
    sites: Mapping[Key, Sequence[Block]], walker: Walker, symbols: Symbols
) -> dict[Key, Whereabouts]:
    if not (blocks := by_address(sites.values())):
        return dict.fromkeys(sites, Whereabouts())
    stacks = {block.stack.native for block in blocks}
    allocating = {library for native in stacks for _, library in beyond_the_allocator(native, symbols)}
    # The first root to reach a block gets it, and one library's globals often lead into another's. So the libraries
    # that allocated go first.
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
        if is_most_of(own, blocks):
            # The stacks and the thread-local data of other threads are not searched.
            is_certain = is_finished and not any(block.stack.running for block in own)
            return Whereabouts(library, is_lost=library is None and is_certain)
    return Whereabouts()


def _globals(symbols: Symbols) -> Iterator[tuple[Library, int, int]]:
    """The libraries' globals.

    The interpreter's are left out, since they lead to every object, and so are malloc's, which lead to every free
    block.
    """
    numbers = array.array("Q", core.globals_of_libraries())
    for inside, start, size in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True):
        if (library := symbols.library(inside)) and not is_a_bystander(library):
            yield library, start, size
