"""From a chain of references to a holder: its path, the container that grows, and how it holds."""

from __future__ import annotations

import collections
import types
from typing import NamedTuple

from .._host.ownership import Ownership
from .._inspection import is_a
from .._model.allocations import Block
from .._model.records import Holder
from .buffers import contents, reader_for
from .paths import attributes, steps_along

_CONTAINERS = (dict, list, set, collections.deque)


class Root(NamedTuple):
    name: str  # empty for an object that only C code refers to
    value: object
    owner: str
    is_module: bool = False  # `value` is its globals
    thread: int | None = None


class Path(NamedTuple):
    root: Root
    objects: list[object]  # from the root's value to the object that holds the block
    hops: int  # through native memory, from there


def _container_index(path: Path) -> int:
    """The first that is not an object's own attributes. Later cases show if it is one further in."""
    objects = path.objects
    for index in range(path.root.is_module, len(objects) - 1):
        is_attributes = (
            index > 0 and type(objects[index]) is dict and attributes(objects[index - 1]) is objects[index]
        )
        if is_a(objects[index], _CONTAINERS) and not is_attributes:
            return index
    return len(objects) - 1


def container_of(path: Path) -> int:
    return id(path.objects[_container_index(path)])


def describe(path: Path, block: Block, ownership: Ownership) -> Holder:
    root, objects = path.root, path.objects
    name = root.name or f"a {type(objects[0]).__name__} that only C code refers to"
    steps, note = steps_along(objects, starts_with_globals=root.is_module)
    reader = reader_for(type(objects[-1]))
    buffer = contents(objects[-1], reader)[0] if reader else None
    if reader and buffer and buffer.address != block.address and buffer.size < block.size and path.hops > 3:
        steps.append(".grad_fn")
        note = "its autograd graph keeps the saved tensors alive"
    note = note or (buffer.note if buffer else None)
    group = name + "".join(steps[: _container_index(path)])
    is_text = type(objects[-1]) in (str, bytes, list, dict, tuple) or not reader
    mechanism = (
        "thread" if root.thread
        else "graph" if "autograd" in (note or "")
        else "view" if "view" in (note or "")
        else "instance" if " instance " in name
        else "pytest_node" if name.startswith("request.") and not (root.owner == "pytest" and is_text)
        else "cache" if any("lru_cache" in step for step in steps)
        else None
    )  # fmt: skip
    definitions = [each for each in objects if is_a(each, types.FunctionType)]
    is_librarys = any(not ownership.is_users(each.__code__.co_filename) for each in definitions)
    owner = "library" if root.owner == "user" and is_librarys else root.owner
    pieces = (name, *filter(None, steps))
    return Holder("".join(pieces), group, 0, "host", note, steps=pieces, owner=owner, mechanism=mechanism)
