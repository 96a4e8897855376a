"""Who held a kind of device memory at its highest, where no framework reports blocks."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable

from .._host import stacks
from .._model.sizes import MiB
from .._model.stack import NOWHERE, Stack
from .._native import core

_MOST_RISES = 1024


class HighestHoldings:
    """Fed with the driver's own allocations and frees."""

    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[Stack, int]] = {}
        self._total = self._peak = 0
        self._at_peak: list[tuple[Stack, int]] | None = []  # None while it is now

    def add(self, key: Hashable, stack: Stack, size: int) -> None:
        self.remove(key)
        self._held[key] = stack, size
        self._total += size
        if self._total > self._peak:
            self._peak, self._at_peak = self._total, None

    def remove(self, key: Hashable) -> None:
        if key in self._held:
            self._at_peak = list(self._held.values()) if self._at_peak is None else self._at_peak
            self._total -= self._held.pop(key)[1]

    def at_peak(self) -> tuple[tuple[Stack, int], ...]:
        totals: collections.Counter[Stack] = collections.Counter()
        for stack, size in self._held.values() if self._at_peak is None else self._at_peak:
            totals[stack] += size
        return tuple(totals.items())


class PolledRises(HighestHoldings):
    """Fed with a polled level. A rise goes to the running line, and a fall takes back the latest."""

    def __init__(self, running_line: Callable[[], Stack] | None = None) -> None:
        super().__init__()
        self._running_line = running_line or _running_line

    def observe(self, height: int, line: Stack | None = None) -> None:
        """`line` is where the test was, for a level that is not of this moment."""
        while self._held and self._total > max(height, 0):
            stack, size = self._held[len(self._held) - 1]
            self.remove(len(self._held) - 1)
            if height > self._total:
                self.add(len(self._held), stack, min(height - self._total, size))
        if height - self._total >= MiB and len(self._held) < _MOST_RISES:
            self.add(len(self._held), line or self._running_line(), height - self._total)


def _running_line() -> Stack:
    return stacks.as_running_line(stacks.stack_with(core.stack_of_test())) if core else NOWHERE
