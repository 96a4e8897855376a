"""Notes in the journal how far memory has risen, and where, in case the process is killed."""

from __future__ import annotations

from .._host import system
from .._host.ownership import Ownership
from .._model.place import Place
from .._model.sizes import MiB
from .._model.stack import Stack
from .._storage.entries import RISE_NOTED_EACH, Rise
from .publisher import Publisher

_DEEPEST = 8
_LEAST_RISE = 8 * MiB  # the smallest that is written to the journal


class RiseNotes:
    """One window's `Listener`."""

    def __init__(self, publisher: Publisher, ownership: Ownership) -> None:
        self._publisher = publisher
        self._ownership = ownership
        self._next = _LEAST_RISE

    def next_level(self, floor: int) -> int:
        return floor + self._next

    def hear(self, host: int, height: int, stack: Stack) -> None:
        if height >= self._next:
            self._next = height + max(_LEAST_RISE, height // RISE_NOTED_EACH)
            self._publisher.note(Rise(host, height, system.wall_time(system.now()), self.places(stack)))

    def hear_of_a_child(self, host: int, taken: int) -> None:
        pass

    def seconds_to_wait(self) -> float | None:
        return None

    def places(self, stack: Stack) -> tuple[Place, ...]:
        frames = [frame for frame in stack.running if self._ownership.is_users(frame.file)]
        return tuple(Place(self._ownership.display(frame.file), frame.line) for frame in frames[:_DEEPEST])
