"""`region`: the user's own label for a stretch of code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import wraps
from inspect import iscoroutinefunction, isgeneratorfunction
from typing import Any, TypeVar, cast

from ._host.system import thread_ident

F = TypeVar("F", bound=Callable[..., Any])

open_regions: dict[int, tuple[str, ...]] = {}  # by thread, the outermost first

# Set while the plugin is on. Takes a sample, so that a region's edges are exact.
on_edge: Callable[[], None] | None = None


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
            on_edge()
            open_regions[thread_ident()] = (*open_regions.get(thread_ident(), ()), self.name)
        return self

    def __exit__(self, *exception: object) -> None:
        if on_edge is not None:
            on_edge()
            names = list(open_regions.pop(thread_ident(), ()))
            if self.name in names:  # not always the last: coroutines interleave
                del names[len(names) - 1 - names[::-1].index(self.name)]
            if names:
                open_regions[thread_ident()] = tuple(names)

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
