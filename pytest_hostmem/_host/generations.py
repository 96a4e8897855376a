"""Decides which objects a garbage collection has to look at."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from .._native import core
from . import forks
from .system import collector_paused

_FAR_BACK = -(2**30)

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
    """Keeps our objects out of the collector's count, which is set far back meanwhile.

    They would bring its collections forward, and so free garbage that piles up in a plain run.
    """
    count = max(gc.get_count()[0], 0)  # another thread may have set it back already
    try:
        _set_count(_FAR_BACK)
        yield
    finally:
        now = gc.get_count()[0]  # a collection sets it to 0
        _set_count(count if now < 0 else min(now, count))


def _set_count(count: int) -> None:
    if core:
        core.set_young_count(count)


forks.in_child.append(lambda: _set_count(max(gc.get_count()[0], 0)))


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
