"""What a row of the table of mechanisms is given, and what it answers."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import NamedTuple

from ..._model.edges import Edge
from .buffers import Look
from .classes import attributes, is_named
from .owners import USER
from .paths import Step
from .roots import Root

NEAR_AN_ENTRY = 4  # objects from a container on: itself, a record, a wrapper, and what was put there
CALLABLES = (types.MethodType, types.FunctionType, functools.partial)


class Route(NamedTuple):
    """A chain, and all that is known of it. `steps[n]` leads from `objects[n]` to the next."""

    root: Root
    objects: list[object]
    steps: list[Step]
    grows: int  # the index of the container that grows
    container: str  # the path to it
    owner: str
    look: Look | None  # of the array or tensor at its end
    block: int  # the size of the largest block behind that
    is_graph: bool
    is_new: bool  # no earlier case added to a container on it
    link: Edge | None  # by which the new value holds the one whose place it took
    local_class: str | None  # in the container: one that a function of the user's defines
    gain: int | None  # the container's, in entries, since an earlier case
    is_librarys_class: bool  # the container's

    def first(self, test: Callable[[object], bool]) -> int | None:
        return next((index for index, value in enumerate(self.objects) if test(value)), None)

    def lists(self, value: object) -> bool:
        """Whether the user's own container has it, or what wraps it, as an entry."""
        return self.owner == USER and any(each is value for each in self.objects[self.grows :][:3])

    def has(self, *classes: str) -> bool:
        return any(is_named(value, *classes) for value in self.objects)


class Mechanism(NamedTuple):
    name: str | None
    note: str | None = None
    shown_as: str | None = None  # for the whole path, where that runs through a library's insides
    subject: str = ""  # the function or attribute of which that text speaks
    registry: str | None = None  # of a callback


def is_cache(value: object) -> bool:
    return is_named(value, "functools._lru_cache_wrapper") or "cache_clear" in attributes(value)


def records_calls(step: Step) -> bool:
    return step.attribute in ("_mock_call_args", "_mock_call_args_list", "_mock_mock_calls", "method_calls")
