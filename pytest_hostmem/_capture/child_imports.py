"""What running children hold for their imports. The limit leaves it out, since it is none of the test's doing."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

from .._children.following import Following
from .._model.allocations import BlockKind
from .._model.children import ChildLog
from .._model.stack import IMPORT_FUNCTION, Stack
from .._peaks.live_set import Highest, highest_by, live_at


class ChildImports:
    """Two threads call this, so each table is replaced and not changed."""

    def __init__(self, following: Following | None) -> None:
        self._following = following
        self._earlier: dict[int, int] = {}  # by pid, in the turns that have ended
        self._present: dict[int, tuple[float, int]] = {}  # by pid, with when its record was written

    def held_by(self, running: Container[int]) -> int:
        """The import memory of the running children, as far as their records have been read."""
        present = ((pid, size) for pid, (_, size) in self._present.items())
        return sum(size for pid, size in (*self._earlier.items(), *present) if pid in running)

    def read_again(self, running: Container[int]) -> None:
        """Rereads the children's records, which takes a tenth of a second for one that has imported torch."""
        if self._following:
            known = {pid: written for pid, (written, _) in self._present.items()}
            news = self._following.peek(running, known)
            self._present = self._present | {log.pid: (written, _imports(log)) for written, log in news}

    def end_turn(self, logs: Iterable[ChildLog], running: Container[int]) -> None:
        earlier = {pid: size for pid, size in self._earlier.items() if pid in running}
        for log in (log for log in logs if log.is_running):
            earlier[log.pid] = earlier.get(log.pid, 0) + _imports(log)
        self._earlier, self._present = earlier, {}


class BlocksLeft(NamedTuple):
    imports: int
    others: int


def is_of_an_import(stack: Stack) -> bool:
    """A child ends the stack of such a block at `IMPORT_FUNCTION`."""
    return bool(stack.frames) and stack.frames[-1].function == IMPORT_FUNCTION


def blocks_left(log: ChildLog) -> BlocksLeft:
    """The bytes in a child's blocks as its record ends."""
    sizes = {True: 0, False: 0}
    for row, _, size in live_at(log.host, len(log.host.moments)):
        sizes[is_of_an_import(log.host.allocations[row].stack)] += size
    return BlocksLeft(sizes[True], sizes[False])


def most_beside_imports(log: ChildLog) -> int:
    """The most that a child's own blocks held at once. Shared memory is left out, since it may be ours too."""
    keys = [
        (kind is not BlockKind.SHARED and not is_of_an_import(stack),)
        for stack, _, kind in log.host.allocations
    ]
    return highest_by(log.host, keys).get(True, Highest()).bytes


def _imports(log: ChildLog) -> int:
    return max(blocks_left(log).imports + log.beside_imports, 0)
