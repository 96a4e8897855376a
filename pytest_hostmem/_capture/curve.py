"""Resident memory over one window, from the poller's readings.

Each rise goes to the line that was running, and each fall takes back the latest rises. That is the one plain rule for
memory that no block explains, and its sites are marked approximate.
"""

from __future__ import annotations

from collections.abc import Callable

from .._host.poller import STEP
from .._model.allocations import Allocation, AllocationLog, BlockKind, Moment
from .._model.readings import Poll, Reading
from .._model.stack import NOWHERE, Stack

# These bound its memory, however long the test.
_MOST_STACKS = 2000
_MOST_MOMENTS = 2000

# Says whether a spike that only the kernel's high-water mark saw was host memory, given its bytes and its poll.
SpikeJudge = Callable[[int, Poll], bool]


class Curve:
    def __init__(self, start: Reading, touched: int | None) -> None:
        """`touched` is the tracker's total, or `None` without the tracker."""
        self.last = start
        self.floor = start.host  # moves with whatever happens while the window is paused
        self.height = self.highest = self.lowest = 0
        self.possible = 0  # the height that page faults could have reached between two polls
        self.unexplained = 0  # all rises that no block accounts for, also those that have fallen again
        self.most_shared = start.shared
        self._touched = touched
        self._rows: dict[Allocation, int] = {}
        self._held: list[int] = []
        self._rises: list[list[int]] = []  # a row and its bytes, the latest last
        self._changed: set[int] = set()
        self._moments: list[Moment] = []
        self._has_risen = False

    def resume(self, reading: Reading, moved: int, touched: int | None) -> None:
        self.last, self.floor, self._touched = reading, self.floor + moved, touched

    def add(self, poll: Poll, is_memory: SpikeJudge | None) -> int:
        """Adds a poll, and returns the highest host memory since the previous one."""
        reading, last = poll.reading, self.last
        top = reading.host
        unseen = reading.host + poll.spike - max(reading.host, last.host)
        if unseen >= STEP and (is_memory is None or is_memory(unseen, poll)):
            top += poll.spike
        if poll.faulted:
            at_the_mark = reading.host + reading.high - reading.rss
            self.possible = max(self.possible, min(last.host + poll.faulted, at_the_mark) - self.floor)
        self.last, self.most_shared = reading, max(self.most_shared, reading.shared)
        if top - self.floor > self.height:
            self._rise(top - self.floor - self.height, poll)
        if reading.host - self.floor < self.height:
            self._fall(self.height - (reading.host - self.floor))
        return top

    def _rise(self, size: int, poll: Poll) -> None:
        explained = 0
        if self._touched is not None:
            explained = size if poll.stack is None else min(poll.touched - self._touched, size)
            explained = size if size - explained < STEP else explained
            self._touched = max(poll.touched, self._touched)
        stack = poll.stack or NOWHERE
        self._note_rise(stack, BlockKind.EXPLAINED_RISE, explained)
        self._note_rise(stack, BlockKind.RISE, size - explained)
        self.unexplained += size - explained
        self.height += size
        self.highest = max(self.highest, self.height)
        self._has_risen = True

    def _note_rise(self, stack: Stack, kind: BlockKind, size: int) -> None:
        if size <= 0:
            return
        allocation = Allocation(stack, 0, kind)
        if len(self._rows) >= _MOST_STACKS and allocation not in self._rows:
            allocation = Allocation(NOWHERE, 0, kind)
        row = self._rows.setdefault(allocation, len(self._rows))
        if row == len(self._held):
            self._held.append(0)
        if not self._rises or self._rises[-1][0] != row:
            self._rises.append([row, 0])
        self._rises[-1][1] += size
        self._held[row] += size
        self._changed.add(row)

    def _fall(self, size: int) -> None:
        if self._has_risen and (len(self._moments) < _MOST_MOMENTS or self.height == self.highest):
            self._moments.append(self._changes())
            self._changed.clear()
        self._has_risen = False
        self.height -= size
        self.lowest = min(self.lowest, self.height)
        while size and self._rises:
            row, held = self._rises[-1]
            taken = min(held, size)
            size -= taken
            self._held[row] -= taken
            self._changed.add(row)
            self._rises[-1][1] -= taken
            if taken == held:
                self._rises.pop()

    def _changes(self) -> Moment:
        return tuple([(row, 0, self._held[row]) for row in sorted(self._changed)])

    def log(self) -> AllocationLog:
        return AllocationLog(tuple(self._rows), (*self._moments, self._changes()))

    def unexplained_now(self) -> dict[Stack, int]:
        rows = self._rows.items()
        return {
            each.stack: self._held[row]
            for each, row in rows
            if each.kind is BlockKind.RISE and self._held[row]
        }
