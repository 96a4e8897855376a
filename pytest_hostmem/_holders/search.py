"""Finds the Python objects that hold what a test left behind."""

from __future__ import annotations

import contextvars
import io
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from .._attribution.names import file_of
from .._attribution.ownership import Ownership
from .._inspection import is_a
from .._model.records import Holder
from .._model.sizes import KiB
from .buffers import Buffer
from .census import Tally, Trail, Walk
from .paths import describe

PYTEST = "pytest"  # the group of pytest's own reports and text
_REQUEST = "request."  # begins the places that are reached through pytest's objects
Roots = Callable[[], Iterable[tuple[str, object]]]

_SMALLEST_HOLDER = 16 * KiB
_MOST_HOLDERS = 5
_USER_SECONDS = 0.25
_DEEP_SECONDS = 1.0


class _Count(NamedTuple):
    bytes: dict[str, float]
    buffers: frozenset[tuple[int, int]]


class Census(NamedTuple):
    """Holds none of the user's objects."""

    places: dict[str, _Count]
    modules: frozenset[str]
    complete: bool


_NOTHING = _Count({}, frozenset())


class HolderSearch:
    def __init__(self, ownership: Ownership, test_roots: Roots, pytest_roots: dict[str, object]) -> None:
        self._ownership = ownership
        self._test_roots = test_roots
        self._pytest_roots = pytest_roots
        self._suspects: set[str] = set()  # library modules that were found to hold something

    def suspect(self, holders: Iterable[Holder]) -> None:
        """From now on the quick search covers these holders' modules as well."""
        for holder in holders:
            owners = [name for name in list(sys.modules) if holder.group.startswith(f"{name}.")]
            self._suspects.update(sorted(owners, key=len)[-1:])

    def search(self, earlier: Census | None, *, everywhere: bool = False) -> tuple[Census, list[Holder]]:
        """A new census, and the places that grew since the earlier one."""
        modules = {name: module for name, module in list(sys.modules.items()) if _is_module(module)}
        near = {name for name, module in modules.items() if self._is_near(name, module)}
        walk = Walk(
            is_followed=lambda value: everywhere or _defined_in(value) in near,
            fences=(id(_globals(module)) for module in modules.values()),
            seconds=_DEEP_SECONDS if everywhere else _USER_SECONDS,
        )
        context = [
            (f"the ContextVar {variable.name}", value)
            for variable, value in contextvars.copy_context().items()
        ]
        walk.visit([*self._test_roots(), *_variables(modules, sorted(near)), *context])
        if everywhere:
            far = [
                name for name in modules if name not in near and not name.startswith(("_pytest", "pytest"))
            ]
            walk.visit(_variables(modules, far[::-1]))
            walk.visit(self._pytest_roots.items(), through_pytest=True)
        places = {
            name: _Count(tally.bytes, frozenset(tally.buffers))
            for name, tally in walk.tallies.items()
            if sum(tally.bytes.values()) >= KiB
        }
        census = Census(places, frozenset(modules), walk.complete)
        return census, [] if earlier is None else _grown(earlier, census, walk.tallies)

    def size_of(self, value: object) -> int:
        fences = (id(_globals(module)) for module in list(sys.modules.values()) if _is_module(module))
        walk = Walk(is_followed=lambda code: False, fences=fences, seconds=_USER_SECONDS)
        walk.visit([("", value)])
        return round(sum(tally.bytes.get("host", 0) for tally in walk.tallies.values()))

    def _is_near(self, name: str, module: object) -> bool:
        file = file_of(module)
        return name in self._suspects or (file is not None and self._ownership.is_users(file))


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


def _globals(module: object) -> dict[str, object]:
    namespace: dict[str, object] = object.__getattribute__(module, "__dict__")
    return namespace


def _variables(modules: dict[str, types.ModuleType], names: list[str]) -> Iterator[tuple[str, object]]:
    for name in names:
        for variable, value in list(_globals(modules[name]).items()):
            if not str(variable).startswith(("__", "@")):
                yield f"{name}.{variable}", value


def _defined_in(code: object) -> object:
    return vars(code).get("__module__") if issubclass(type(code), type) else code.__module__


def _grown(earlier: Census, census: Census, tallies: dict[str, Tally]) -> list[Holder]:
    imported = tuple(f"{name}." for name in census.modules - earlier.modules)
    old_buffers = {key for count in earlier.places.values() for key in count.buffers}
    holders = []
    for name, count in census.places.items():
        before = earlier.places.get(name, _NOTHING)
        for memory, size in count.bytes.items():
            grown = size - before.bytes.get(memory, 0)
            if grown < _SMALLEST_HOLDER:
                continue
            arrived = {
                key: entry
                for key, entry in tallies[name].buffers.items()
                if entry[0].memory == memory and key not in before.buffers
            }
            new = [entry for key, entry in arrived.items() if key not in old_buffers]
            moved_here = arrived.keys() & old_buffers
            grown -= sum(arrived[key][0].resident() for key in moved_here)
            if name.startswith(imported):  # a new module's code and constants are warm-up
                grown = sum(buffer.resident() for buffer, _ in new)
            if grown >= _SMALLEST_HOLDER:
                holders.append(_holder(tallies[name], before, memory, round(grown), new))
    return sorted(holders, key=lambda holder: -holder.bytes)[:_MOST_HOLDERS]


def _holder(tally: Tally, before: _Count, memory: str, grown: int, new: list[tuple[Buffer, Trail]]) -> Holder:
    if tally.name.startswith(_REQUEST):
        new = [entry for entry in new if type(entry[1][0]) is not str]  # an array there is the user's doing
        if not new:
            return Holder(PYTEST, PYTEST, grown, memory)
        grown = min(grown, sum(buffer.size for buffer, _ in new))
    if sum(buffer.size for buffer, _ in new) < grown / 2:
        path = describe(tally.name, _chain(tally.newest))[0] if tally.newest else tally.name
        return Holder(path, tally.name, grown, memory)
    buffer, trail = max(new, key=lambda entry: entry[0].size)
    path, note = describe(tally.name, _chain(trail))
    # Text and streams that grow are being added to. So is a bytearray that grows in place.
    added_to = is_a(trail[0], str | bytes | io.IOBase) or (
        is_a(trail[0], bytearray) and any(address == buffer.address for address, _ in before.buffers)
    )
    replaced = len(before.buffers) == len(tally.buffers) and not added_to
    return Holder(path, tally.name, grown, memory, note or buffer.note, buffer.size if replaced else None)


def _chain(trail: Trail | None) -> list[object]:
    chain = []
    while trail is not None:
        value, trail = trail
        chain.append(value)
    return chain[::-1]
