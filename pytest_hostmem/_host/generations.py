"""Decides which objects a garbage collection has to look at."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from .._native import core
from .system import collector_paused

if core:
    core.unhide_objects()  # of an earlier copy of this package, which pytester has dropped from sys.modules


@contextlib.contextmanager
def hidden_from_collector() -> Iterator[None]:
    """Hides the objects of our modules as they are imported.

    They last, and would add 10 ms to each full collection.
    """
    with collector_paused():
        first: list[object] = []
        yield
        if core:
            core.hide_objects(first)


@contextlib.contextmanager
def uncounted_by_collector() -> Iterator[None]:
    """Keeps our objects out of the collector's count.

    They would bring its collections forward, and so hide garbage that piles up in a plain run.
    """
    with collector_paused():
        count = gc.get_count()[0]
        try:
            yield
        finally:
            if core:
                core.lower_young_count(count)


class ObjectMark:
    """Collects the garbage among the objects that are newer than it, at the cost of those alone."""

    __slots__ = ("_mark",)

    def __init__(self) -> None:
        self._mark = core and core.mark_objects()

    def make_young(self) -> bool:
        """Returns whether the next young collection will see every newer object."""
        return self._mark is not None and core.make_young(self._mark)

    def collect(self) -> int:
        self.make_young()
        return gc.collect(1)
