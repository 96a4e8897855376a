"""`region`: the user's own label for a stretch of code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import wraps
from inspect import iscoroutinefunction, isgeneratorfunction
from typing import Any, TypeVar, cast

from ._children.inside import VARIABLE
from ._host.system import thread_ident
from ._native import core

F = TypeVar("F", bound=Callable[..., Any])

open_regions: dict[int, tuple[str, ...]] = {}  # by thread, the outermost first

# Set while the plugin is on. It is told the calling thread's regions just before they change.
on_edge: Callable[[tuple[str, ...]], None] | None = None


def _in_a_child() -> None:
    """Sends regions straight to the tracker, since a child that we follow has no poller."""
    global on_edge
    on_edge = None
    if VARIABLE in os.environ and core:
        from ._host.stacks import set_regions

        on_edge = set_regions


_in_a_child()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_a_child)  # the parent's poller may have held its lock


class region(contextlib.AbstractContextManager["region"]):
    """Charges the memory taken inside to a category, or to a name of your own.

    A context manager and a decorator. It does nothing while the plugin is off.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"region takes a name, as in region('readback'), not {name!r}")
        self.name = name

    def __enter__(self) -> region:
        if on_edge is not None:
            names = (*open_regions.get(thread_ident(), ()), self.name)
            on_edge(names)
            open_regions[thread_ident()] = names
        return self

    def __exit__(self, *exception: object) -> None:
        if on_edge is not None:
            names = list(open_regions.get(thread_ident(), ()))
            if self.name in names:  # not always the last: coroutines interleave
                del names[len(names) - 1 - names[::-1].index(self.name)]
            on_edge(tuple(names))
            open_regions[thread_ident()] = tuple(names)
            if not names:
                del open_regions[thread_ident()]

    def __call__(self, function: F) -> F:
        @wraps(function)
        def labelled(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @wraps(function)
        async def labelled_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        @wraps(function)
        def labelled_generator(*args: Any, **kwargs: Any) -> Any:
            # Only while it runs: what its consumer does between two items is not in the region.
            with contextlib.closing(function(*args, **kwargs)) as generator:
                resume, argument = generator.send, None
                while True:
                    try:
                        with self:
                            item = resume(argument)
                    except StopIteration as end:
                        return end.value
                    try:
                        resume, argument = generator.send, (yield item)
                    except Exception as thrown:
                        resume, argument = generator.throw, thrown

        if isgeneratorfunction(function):
            return cast(F, labelled_generator)
        return cast(F, labelled_coroutine if iscoroutinefunction(function) else labelled)
