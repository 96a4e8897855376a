"""The input and the result of the functions that recognise a mechanism."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import NamedTuple

from ..._host.ownership import Ownership
from ..._model.edges import Edge
from .buffers import ArrayInfo
from .classes import attributes, is_named
from .owners import USER
from .paths import Step
from .roots import Root

# How many objects to look at from a container on: itself, a record, a wrapper, and the value.
NEAR_AN_ENTRY = 4
CALLABLES = (types.MethodType, types.FunctionType, functools.partial)


class Route(NamedTuple):
    """A chain, and all that is known of it. `steps[n]` leads from `objects[n]` to the next."""

    root: Root
    objects: list[object]
    steps: list[Step]
    grows: int  # the index of the container that grows
    container: str  # the path to it
    named: object  # what that path stands for: the container, or the extension's object that hides it
    owner: str
    array: ArrayInfo | None  # of the array or tensor at its end
    block: int  # the size of the largest block behind that
    is_graph: bool
    is_new: bool  # no earlier case added to a container on the chain
    link: Edge | None  # by which the new value holds the one whose place it took
    local_class: str | None  # a class in the container that a function of the user's defines
    gain: int | None  # the entries that the container has gained since an earlier case
    ownership: Ownership

    def first(self, test: Callable[[object], bool]) -> int | None:
        return next((index for index, value in enumerate(self.objects) if test(value)), None)

    def lists(self, value: object) -> bool:
        """Whether the value, or a wrapper of it, is an entry of the user's own container."""
        return self.owner == USER and any(each is value for each in self.objects[self.grows :][:3])

    def has(self, *classes: str) -> bool:
        return any(is_named(value, *classes) for value in self.objects)


class Mechanism(NamedTuple):
    name: str | None
    note: str | None = None
    shown_as: str | None = None  # replaces the whole path, where that runs through a library's internals
    subject: str = ""  # the function or attribute that `shown_as` names
    registry: str | None = None  # of a callback


def is_cache(value: object) -> bool:
    return is_named(value, "functools._lru_cache_wrapper") or "cache_clear" in attributes(value)


def records_calls(step: Step) -> bool:
    return step.attribute in ("_mock_call_args", "_mock_call_args_list", "_mock_mock_calls", "method_calls")
