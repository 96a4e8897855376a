"""In which epoch each thread was started, which ones registered with atexit, and which graphs are older."""

from __future__ import annotations

import atexit
import sys
import threading

from ..thresholds import FEWEST_EPOCHS
from .classes import attributes
from .graphs import is_built_before, next_node_number
from .roots import target_of

_MOST_EPOCHS = 4096


class Started:
    def __init__(self) -> None:
        self._threads: dict[tuple[int, object], int] = {}
        self._at_exit = atexit._ncallbacks()  # it shows only how many functions it has
        self._modules = len(sys.modules)
        self._registering: dict[int, None] = {}
        self._next_node = 0
        self.note(0)

    def note(self, epoch: int) -> None:
        """Credits this epoch with the threads and atexit functions that are new since the last call."""
        if len(self._threads) != 1 or threading.active_count() > 1:
            self._threads = {
                key: self._threads.get(key, epoch) for key in map(_identity, threading.enumerate())
            }
        self._next_node = next_node_number()
        before, self._at_exit = self._at_exit, atexit._ncallbacks()
        modules, self._modules = self._modules, len(sys.modules)
        if self._at_exit > before and self._modules == modules:  # many a module registers one as it loads
            self._registering[epoch] = None
            if len(self._registering) > _MOST_EPOCHS:
                del self._registering[next(iter(self._registering))]

    def is_older(self, thread: threading.Thread, epoch: int) -> bool:
        """Whether another epoch started the thread. Order does not tell: a fixture's epoch comes after its test's."""
        return self._threads.get(_identity(thread), epoch) != epoch

    def is_lasting(self, thread: threading.Thread, epoch: int) -> bool:
        """Whether it serves case after case. One that each case starts anew can also allocate after its own."""
        alike = (each for each in threading.enumerate() if target_of(each) == target_of(thread))
        epochs = {self._threads.get(_identity(each)) for each in alike}
        return self.is_older(thread, epoch) and len(epochs) < FEWEST_EPOCHS

    def has_an_older_graph(self, value: object) -> bool:
        """Whether its autograd graph was complete before the open window began. Each thread numbers its own nodes."""
        return is_built_before(value, self._next_node)

    def has_registered_at_exit(self, epoch: int) -> bool:
        return epoch in self._registering


def _identity(thread: threading.Thread) -> tuple[int, object]:
    return id(thread), attributes(thread).get("_native_id")
