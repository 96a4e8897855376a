"""`steps`: marks the turns of a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# Set while the plugin is on. It is called with 1 after each step, and with 0 as a loop starts and ends.
on_step: Callable[[int], None] | None = None
UNCOUNTED = -1  # says that a loop goes uncounted, and that only the next step will show it to be a nested one


class _Loop:
    has_an_inner = False


outermost: _Loop | None = None  # the loop whose steps count


def steps(iterable: Iterable[T]) -> Iterator[T]:
    """Yields the same items, and marks each as a step of the running test or script.

    The first few steps are warm-up. Of nested loops the outermost counts. Without the plugin it only yields.
    """
    items = iter(iterable)
    return items if on_step is None else _marking(items, on_step)


def _marking(items: Iterator[T], mark: Callable[[int], None]) -> Iterator[T]:
    __tracebackhide__ = True
    global outermost
    if outermost is not None:
        if not outermost.has_an_inner:
            outermost.has_an_inner = True
            mark(UNCOUNTED)
        for item in items:
            yield item
        return
    outermost = own = _Loop()
    try:
        mark(0)
        for item in items:
            yield item
            mark(1)
        mark(0)
    finally:
        if outermost is own:
            outermost = None
