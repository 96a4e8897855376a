"""A backward pass frees what a custom Function has saved, but not the attributes of its `ctx`."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from ..._native import core
from ..holders.python_nodes import has_been_used
from .slices import Pile


class Contexts:
    """Follows two of the `ctx` objects that keep a pile, until a backward pass has used them."""

    def __init__(self, pile: Pile, contexts: list[object]) -> None:
        self.used_at = 0  # the most bytes that the pile had had when that was seen
        self._pile, self._highest = pile, pile.bytes
        # A graph goes in one call of torch's. The death of one end is the last moment at which the other can be read.
        ends = [] if any(map(has_been_used, contexts)) else contexts[:1] + contexts[-1:]
        on_death = partial(core.on_death, self.check)
        self._ends: list[weakref.ref[Any]] = [weakref.ref(each, on_death) for each in ends]

    def check(self) -> None:
        self._highest = max(self._highest, self._pile.bytes)
        if any(has_been_used(each) for end in self._ends if (each := end()) is not None):
            self.used_at, self._ends = self._highest, []
