"""How many bytes hang from each named place in Python. The difference of two censuses names a leak's holder.

A place is a module's global, a fixture's value or a test's instance, followed through attributes as far as
the first container. Whatever was large before, or was only replaced, cancels out.
"""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._inspection import bases, is_a, module_of, namespace
from ..._model.sizes import KiB
from .buffers import Buffer, Contents, contents, reader_for
from .classes import attributes, newest_entry
from .roots import Root

LARGE = 32 * KiB
_DEEPEST_NAME = 5
_LONG_CONTAINER = 4000
_SAMPLE = 1000
_MOST_BUFFERS = 5000
_HEADER = 24  # the collector's header, and the allocator's rounding
_ATOMS = frozenset(map(id, (str, bytes, bytearray, int, float, complex)))
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_NEVER = (types.ModuleType, types.CodeType, type(None), bool, types.WrapperDescriptorType, types.MethodDescriptorType,
          types.GetSetDescriptorType, types.MemberDescriptorType)  # fmt: skip
_RUNNER_PACKAGES = frozenset({"_pytest", "pytest", "pluggy"})

# An object, and the trail that led to it. A trail ends at a root's value.
Trail = tuple[object, "Trail | None"]


@dataclass(slots=True, eq=False, repr=False)
class Tally:
    name: str
    trail: Trail  # to the object that has the name
    bytes: dict[str, float] = field(default_factory=dict)  # by kind of memory
    buffers: dict[tuple[int, int], tuple[Buffer, Trail]] = field(default_factory=dict)
    newest: Trail | None = None  # the container's last entry


class _Kind(NamedTuple):
    skipped: bool
    pytests: bool
    container: type | None
    reader: Callable[[Any], Contents] | None
    size: Callable[[Any], int]


class Walk:
    """One breadth-first pass, so that each object is reached by its shortest path."""

    def __init__(self, *, is_followed: Callable[[object], bool], fences: Iterable[int], work: int) -> None:
        """Prepares a census.

        `is_followed` says which classes and functions to enter. `fences` are the ids of what it must not pass,
        such as modules' dicts. `work` is the most objects to enter.
        """
        self.tallies: dict[str, Tally] = {}
        self.roots: dict[int, Root] = {}  # by the id of the value
        self.complete = True
        self._is_followed = is_followed
        self._work_left = work
        self._seen = set(fences)
        self._storages: set[int] = set()
        # Objects made on demand are kept alive here, so that their ids are not reused.
        self._wrappers: list[object] = []
        self._kinds: dict[int, _Kind] = {}  # by id: a class need not be hashable
        self._queue: collections.deque[tuple[Trail, Tally | str, float, int]] = collections.deque()

    def visit(self, roots: Iterable[Root], *, through_pytest: bool = False) -> None:
        depth = _DEEPEST_NAME if through_pytest else 0
        for root in roots:
            if id(root.value) not in self._seen:
                self._seen.add(id(root.value))
                self.roots[id(root.value)] = root
                self._queue.append(((root.value, None), root.name, 1.0, depth))
        while self._queue:
            self._work_left -= 1
            if self._work_left < 0:
                self.complete = False
                self._queue.clear()
                return
            trail, place, weight, depth = self._queue.popleft()
            kind = self._kinds.get(id(type(trail[0]))) or self._learn(type(trail[0]))
            if not kind.skipped and (through_pytest or not kind.pytests):
                self._enter(trail, kind, place, weight, depth)

    def _learn(self, cls: type) -> _Kind:
        package = module_of(cls).partition(".")[0]
        sizer = next(space["__sizeof__"] for space in map(namespace, bases(cls)) if "__sizeof__" in space)
        container = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
        reader = reader_for(cls)
        in_c = type(sizer) is types.MethodDescriptorType and reader is None
        self._kinds[id(cls)] = _Kind(
            skipped=issubclass(cls, _NEVER) or package == "pytest_hostmem",
            pytests=package in _RUNNER_PACKAGES,
            container=container,
            reader=reader,
            size=sizer if in_c else object.__sizeof__,  # one written in Python could do anything
        )
        return self._kinds[id(cls)]

    def _enter(self, trail: Trail, kind: _Kind, place: Tally | str, weight: float, depth: int) -> None:
        value = trail[0]
        cls = type(value)
        is_code = cls is types.FunctionType or issubclass(cls, type)
        if is_code and not self._is_followed(value):
            return
        is_named_here = isinstance(place, str)
        if isinstance(place, str):
            if depth < _DEEPEST_NAME and not (kind.container or kind.reader or id(cls) in _ATOMS):
                self._enter_attributes(trail, place, depth)
            if issubclass(cls, type) or (cls is types.FunctionType and not _can_hold(value)):
                return
            place = self.tallies.get(place) or self.tallies.setdefault(place, Tally(place, trail))
        elif issubclass(cls, type):
            return
        size = kind.size(value)
        children = [] if id(cls) in _ATOMS else gc.get_referents(value)
        if kind.reader:
            buffer, kept = contents(value, kind.reader)
            beside = list(kept)
            children += beside
            self._wrappers += beside
            if buffer and buffer.address not in self._storages:
                self._storages.add(buffer.address)
                self._count(place, buffer, trail, weight)
        if size >= LARGE and not kind.container:
            self._count(place, Buffer(id(value), size), trail, weight)
        else:
            place.bytes["host"] = (
                place.bytes.get("host", 0) + (size + _HEADER * (id(cls) not in _ATOMS)) * weight
            )
        if is_named_here and kind.container and (newest := newest_entry(value)) is not value:
            place.newest = (newest, trail)
        if len(children) > _LONG_CONTAINER:
            # An odd stride takes keys and values in turn. A container that did not change gives the same sample.
            stride = len(children) // _SAMPLE | 1
            children, weight = children[::stride], weight * stride
        seen, queue = self._seen, self._queue
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                queue.append(((child, trail), place, weight, depth))

    def _enter_attributes(self, trail: Trail, name: str, depth: int) -> None:
        value = trail[0]
        space = namespace(value) if is_a(value, type) else attributes(value)
        if not space:
            return
        if type(space) is dict:
            self._seen.add(id(space))
        for attribute, child in list(space.items()):
            if id(child) not in self._seen and type(attribute) is str:
                self._seen.add(id(child))
                self._queue.append(((child, trail), f"{name}.{attribute}", 1.0, depth + 1))

    def _count(self, place: Tally, buffer: Buffer, trail: Trail, weight: float) -> None:
        place.bytes[buffer.memory] = place.bytes.get(buffer.memory, 0) + buffer.resident() * weight
        if buffer.size >= LARGE and len(place.buffers) < _MOST_BUFFERS:
            place.buffers[buffer.address, buffer.size] = (buffer, trail)


def _can_hold(function: Any) -> bool:
    return bool(function.__closure__ or function.__defaults__ or function.__kwdefaults__)
