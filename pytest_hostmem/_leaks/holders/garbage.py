"""Looks at the garbage, for the cycle that holds the most."""

from __future__ import annotations

import collections
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..._host.ownership import Owner, Ownership, package_of
from ..._inspection import is_a, module_of, name_of, qualified_name_of
from ..._model.capture import Link
from ..._native import core
from .buffers import contents, reader_for
from .classes import is_named
from .methods import function_in
from .owners import USER, owner_of_attribute, owner_of_code, users_callback
from .paths import steps_along
from .walker import Reached

_MOST_OBJECTS = 200_000
_MOST_TYPES = 4
_PLUMBING = {"dict", "list", "tuple", "cell", "set"}
_CLOSED_BY = {"_ctypes._CData": "cast", "sqlite3.Connection": "connect"}  # the call that puts one on a cycle


class FoundCycle(NamedTuple):
    types: tuple[str, ...]
    links: tuple[Link, ...]
    library: str | None = None  # whose closure is on it, where no function or local is the user's
    is_young: bool = (
        False  # Python's next collection of young objects would have freed it, and all else that is large
    )


NO_CYCLE = FoundCycle((), ())


def find_cycle(
    collect: Callable[[], int],
    at_least: int,
    behind: Callable[[list[object]], list[Reached]],
    ownership: Ownership,
) -> FoundCycle:
    """Finds the cycle that holds the most garbage.

    It costs a collection that frees nothing. With the extension, a young one then frees all that it found. If no
    value weighs `at_least`, the bytes may be an extension's: `behind` gives the blocks that objects lead to.
    """
    flags, already_there = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        gc.collect(1)
        young = len(gc.garbage) - already_there
        collect()
    finally:
        gc.set_debug(flags)
    try:
        garbage = gc.garbage[already_there : already_there + _MOST_OBJECTS]
        heaviest = _heaviest(garbage, at_least) or _before_most_blocks(garbage, behind(garbage))
        if not heaviest:
            return NO_CYCLE
        is_young = heaviest in map(id, garbage[:young]) and not _heaviest(garbage[young:], at_least)
        return _cycle_above(heaviest, garbage, ownership)._replace(is_young=is_young)
    finally:
        if core:
            core.make_newest(gc.garbage[already_there:])
        del gc.garbage[already_there:]


def _heaviest(garbage: list[object], at_least: int) -> int | None:
    """The id of the object that refers to the largest value."""
    scales: dict[int, Callable[[object], int]] = {}  # by the type's id: a metaclass may define the hash
    heaviest, weight = None, 0
    for value in garbage:
        for child in _children(value):
            scale = scales.get(id(type(child))) or scales.setdefault(id(type(child)), _scale(type(child)))
            if (size := scale(child)) > weight:
                heaviest, weight = id(value), size
    return heaviest if weight >= at_least else None


def _before_most_blocks(garbage: list[object], reached: list[Reached]) -> int | None:
    ids = set(map(id, garbage))
    sizes: collections.Counter[int] = collections.Counter()
    for each in reached:
        # The last object may be an extension's, unknown to the collector. A path with more has left the garbage.
        if own := [id(value) for value in each.objects[-2:] if id(value) in ids]:
            sizes[own[-1]] += each.block.resident
    return max(sizes, key=sizes.__getitem__, default=None)


def _cycle_above(heaviest: int, garbage: list[object], ownership: Ownership) -> FoundCycle:
    by_id = {id(value): value for value in garbage}
    referrers: dict[int, list[int]] = collections.defaultdict(list)
    for value in garbage:
        for child in gc.get_referents(value):
            if id(child) in by_id:
                referrers[id(child)].append(id(value))
    above = _ancestors(heaviest, referrers)
    # The nearest of them that is its own ancestor lies on the cycle.
    member = next((key for key in [heaviest, *above][:50] if key in _ancestors(key, referrers)), heaviest)
    toward = _ancestors(member, referrers)
    names = dict.fromkeys(_name(by_id[key]) for key in (member, *toward))
    ring = [member]
    while ring[-1] in toward and member not in ring[1:]:
        ring.append(toward[ring[-1]])
    objects = [by_id[key] for key in ring]
    links = tuple(dict.fromkeys(_links(objects, ownership)))
    return FoundCycle(
        tuple(sorted(names, key=lambda name: name in _PLUMBING)[:_MOST_TYPES]),
        links,
        _library_of(objects, ownership) if all(link.kind == "attribute" for link in links) else None,
    )


def _library_of(ring: list[object], ownership: Ownership) -> str | None:
    """The library whose closure is on the cycle.

    Only a closure is proof, since the user may have linked its objects.
    """
    closures = (each for each in ring if is_a(each, types.FunctionType) and each.__closure__)
    files = [each.__code__.co_filename for each in closures]
    return (
        package_of(files[0]) if files and all(ownership.of(file) is Owner.LIBRARY for file in files) else None
    )


def _links(ring: list[Any], ownership: Ownership) -> Iterator[Link]:
    """The links on the cycle that the user's code may have made. `ring` ends where it begins."""
    for value, following in itertools.pairwise(ring):
        if name := users_callback(value, ownership):
            function = function_in(value) if name.endswith("<lambda>") else None
            yield Link("function", name, function.__code__.co_firstlineno if function else None)
        elif is_a(value, type) and owner_of_code(value, ownership) == USER:
            yield Link("local", qualified_name_of(value))
        elif call := next((call for kind, call in _CLOSED_BY.items() if is_named(value, kind)), None):
            yield Link("call", call)
        elif is_a(value, types.FrameType) and ownership.is_users(value.f_code.co_filename):
            names = (name for name, each in value.f_locals.items() if each is following)
            yield from (Link("local", f"{value.f_code.co_qualname}.<locals>.{name}") for name in names)
    # A dict is known as an instance's own only by the object before it.
    for step in steps_along(ring[-2:-1] + ring)[1:]:
        if not step.attribute or step.attribute.startswith(("__", "cell_contents")):
            continue  # the interpreter's own
        if owner_of_attribute(step, ownership) in (USER, None):
            yield Link("attribute", step.attribute)


def _children(value: object) -> list[object]:
    """The value's referents. The collector does not track a tuple or dict of arrays, so their items are added too."""
    children = gc.get_referents(value)
    unlisted = (
        each for each in children if (type(each) is tuple or type(each) is dict) and not gc.is_tracked(each)
    )
    return children + gc.get_referents(*unlisted)


def _ancestors(key: int, referrers: dict[int, list[int]]) -> dict[int, int]:
    """The objects that lead to `key`, the nearest first, each mapped to the next one on its path there."""
    found: dict[int, int] = {}
    queue = collections.deque([key])
    while queue and len(found) < 10_000:
        for parent in referrers.get(child := queue.popleft(), ()):
            if parent not in found:
                found[parent] = child
                queue.append(parent)
    return found


def _scale(kind: type) -> Callable[[object], int]:
    """A function that gives the size of objects of that type."""
    if any(kind is each for each in (bytes, bytearray, str, list, dict)):
        return sys.getsizeof
    reader = None if module_of(kind) == "builtins" else reader_for(kind)
    return lambda value: buffer.size if reader and (buffer := contents(value, reader)[0]) else 0


def _name(value: object) -> str:
    if is_a(value, types.MethodType):
        return f"bound method {getattr(function_in(value), '__qualname__', '')}"
    if is_a(value, types.FrameType):
        return f"frame of {value.f_code.co_name}"
    if is_a(value, types.FunctionType):
        return f"function {value.__name__}"
    return name_of(type(value))
