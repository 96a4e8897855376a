"""The most that the Python children without a record have gained at once. Any category may have held it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping

from .._host.children import has_memory, runs_another_program
from .._model.accuracy import PEAK_ACCURACY
from .._model.children import ChildLog


class UnfollowedPeak:
    """Python is followed only from when it is up until it runs exec, so a child is asked more than once."""

    def __init__(self, is_followed: Callable[[int], bool]) -> None:
        self._is_followed = is_followed
        self._known: set[int] = set()  # followed, or another program, which has no categories
        self._unfollowed_at: dict[int, float] = {}  # by pid, when it last answered that it was not
        self._gains: Mapping[int, int] = {}  # by pid, at the peak

    @property
    def bytes(self) -> int:
        return self._sum(self._gains)

    def _sum(self, gains: Mapping[int, int]) -> int:
        return sum(gain for pid, gain in gains.items() if pid not in self._known)

    def note(self, gains: Mapping[int, int], rising: Container[int], time: float) -> None:
        # Any program takes about that much to start, and so does Python before it can be followed.
        gains = {pid: gain for pid, gain in gains.items() if gain > PEAK_ACCURACY}
        for pid in (pid for pid in gains if pid in rising or pid not in self._known):
            if self._is_followed(pid) or runs_another_program(pid):
                self._known.add(pid)
            elif has_memory(pid):  # one that has ended gives no answer
                self._known.discard(pid)
                self._unfollowed_at[pid] = time
        self._gains = max(self._gains, gains, key=self._sum)

    def note_records(self, logs: Iterable[ChildLog]) -> None:
        """A short child can have been polled only while Python was starting."""
        self._known.update([log.pid for log in logs if log.started > self._unfollowed_at.get(log.pid, 0)])
