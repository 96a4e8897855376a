"""Collects garbage, and names the types in the cycle that held the most."""

from __future__ import annotations

import collections
import gc
import sys
import types

from .._inspection import is_a
from .buffers import contents, reader_for
from .classes import module_of, name_of
from .owners import function_in

_MOST_OBJECTS = 200_000
_MOST_TYPES = 4
_PLUMBING = {"dict", "list", "tuple", "cell", "set"}


def collect_and_name(at_least: int = 0) -> tuple[str, ...]:
    """Costs two collections: the first one keeps the garbage so that it can be looked at.

    Garbage in which nothing weighs `at_least` is somebody else's, and has no names.
    """
    flags, already_there = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        gc.collect()
    finally:
        gc.set_debug(flags)
    try:
        return _cycle_types(gc.garbage[already_there : already_there + _MOST_OBJECTS], at_least)
    finally:
        del gc.garbage[already_there:]
        gc.collect()


def _cycle_types(garbage: list[object], at_least: int) -> tuple[str, ...]:
    by_id = {id(value): value for value in garbage}
    referrers: dict[int, list[int]] = collections.defaultdict(list)
    heaviest, weight = None, 0
    for value in garbage:
        for child in _children(value):
            if id(child) in by_id:
                referrers[id(child)].append(id(value))
            if (size := _weight(child)) > weight:
                heaviest, weight = id(value), size
    if heaviest is None or weight < at_least:
        return ()
    above = _ancestors(heaviest, referrers)
    # The nearest of them that is its own ancestor lies on the cycle.
    member = next((key for key in [heaviest, *above][:50] if key in _ancestors(key, referrers)), heaviest)
    circle = [member, *(key for key in _ancestors(member, referrers))]
    names = dict.fromkeys(_name(by_id[key]) for key in circle)
    return tuple(sorted(names, key=lambda name: name in _PLUMBING)[:_MOST_TYPES])


def _children(value: object) -> list[object]:
    """The collector does not list a tuple or dict of arrays, so what is in one counts as its holder's."""
    children = gc.get_referents(value)
    unlisted = (
        each for each in children if (type(each) is tuple or type(each) is dict) and not gc.is_tracked(each)
    )
    return children + gc.get_referents(*unlisted)


def _ancestors(key: int, referrers: dict[int, list[int]]) -> dict[int, None]:
    """The nearest first."""
    found: dict[int, None] = {}
    queue = collections.deque([key])
    while queue and len(found) < 10_000:
        for parent in referrers.get(queue.popleft(), ()):
            if parent not in found:
                found[parent] = None
                queue.append(parent)
    return found


def _weight(value: object) -> int:
    if any(type(value) is kind for kind in (bytes, bytearray, str, list, dict)):
        return sys.getsizeof(value)
    reader = None if module_of(type(value)) == "builtins" else reader_for(type(value))
    buffer = contents(value, reader)[0] if reader else None
    return buffer.size if buffer else 0


def _name(value: object) -> str:
    if is_a(value, types.MethodType):
        return f"bound method {getattr(function_in(value), '__qualname__', '')}"
    if is_a(value, types.FrameType):
        return f"frame of {value.f_code.co_name}"
    if is_a(value, types.FunctionType):
        return f"function {value.__name__}"
    return name_of(type(value))
