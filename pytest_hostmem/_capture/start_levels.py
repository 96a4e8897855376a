"""The level from which each window starts.

Counting Python's objects takes a pass over all their pools, a millisecond beside torch. So one count serves several
windows in which nothing moved. They cannot go without: small objects can fill free pools and leave RSS as it was.
"""

from __future__ import annotations

from typing import NamedTuple

from .._host.tracker import Tracker
from .._model.accuracy import SMALLEST_STEP
from .._model.readings import Reading
from .levels import Level, Levels, change

COUNTED_EVERY = 4  # windows
_UNCOUNTED_SHARE = 8  # a long sweep that has kept nothing so far goes on for an eighth of its length
_FAR = 4 * SMALLEST_STEP  # more than pytest's reports can have moved between two tests


class StartLevel(NamedTuple):
    level: Level
    counted_ago: int = 1  # windows since Python's objects were counted, this one included
    pytests: int = 0  # what pytest has kept since the last window ended, as when it formats a test's warnings


class StartLevels:
    def __init__(self, levels: Levels, tracker: Tracker) -> None:
        self.resting: Reading | None = None  # where the last window ended
        self._levels = levels
        self._tracker = tracker
        self._counted: Level | None = None
        self._counted_ago = 0
        self._group: str | None = None
        self._in_a_row = 0  # cases of that group

    def forget(self) -> None:
        self._counted = self.resting = None

    def rest_at(self, counted: Level) -> None:
        self._counted, self._counted_ago, self.resting = counted, 0, counted.reading

    def next(self, group: str | None, *, must_count: bool) -> StartLevel:
        counted, resting, self.resting = self._counted, self.resting, None
        if group != self._group:
            # Or it would answer for the last sweep's objects.
            must_count |= self._counted_ago >= COUNTED_EVERY
            self._group, self._in_a_row = group, 0
        self._in_a_row += 1
        process = self._levels.process
        reading = resting if resting and not process.has_moved(resting) else process.read()
        is_far = resting is not None and abs(reading.host - resting.host) >= _FAR
        if counted is None or must_count or is_far:
            self._counted, self._counted_ago = self._levels.count(), 1
            since = change(counted, self._counted).held if counted and is_far else 0
            return StartLevel(self._counted, pytests=since if since >= SMALLEST_STEP else 0)
        self._counted_ago += 1
        tracked = self._tracker.totals() if counted.tracked else None
        return StartLevel(Level(reading, counted.objects, tracked, counted.heap), self._counted_ago)

    @property
    def is_count_due(self) -> bool:
        return self._counted_ago >= max(COUNTED_EVERY, self._in_a_row // _UNCOUNTED_SHARE)
