"""Tells what child processes have kept from what else makes their memory rise."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from .._host.child_heap import free_heaps
from .._host.children import Activity, Pages
from .._model.accuracy import SMALLEST_STEP
from .._model.children import ChildLog, ProcessMemory
from .._model.frozen import EMPTY
from .child_imports import blocks_left, is_of_an_import


class ChildLevel(NamedTuple):
    held: int = 0
    activity: Activity | None = EMPTY  # `None` where a process came or went while it was read
    shares: Mapping[int, ProcessMemory] = EMPTY

    def huge(self, pid: int) -> int:
        return self.shares[pid].huge if pid in self.shares else 0


class ChildGrowth:
    """Measures children's growth, less the rises that are not leaks.

    A forked child keeps the old copy of each page that its parent changes or frees. It also inherits the parent's
    free chunks, and malloc can hand it a different one for each job.
    """

    def __init__(self) -> None:
        self._free_heaps: dict[int, dict[int, int]] = {}  # by pid and by heap, as last read

    def between(
        self, start: ChildLevel, end: ChildLevel, logs: Iterable[ChildLog], starting: Set[int]
    ) -> int:
        """The bytes that the children kept between two levels. `logs` are their own records of that time.

        Those in `starting` serve many tests, and nobody need have waited until they were ready. So only their own
        blocks count. A forked one is ready at once.
        """
        rise = end.held - start.held
        if rise <= 0 or start.activity is None or end.activity is None:
            return rise
        taken = {
            pid: _most_taken(start.activity.get(pid, Pages()), now, end.huge(pid) - start.huge(pid))
            for pid, now in end.activity.items()
        }
        self._free_heaps = {pid: size for pid, size in self._free_heaps.items() if pid in taken}
        running = {log.pid: log for log in logs if log.is_running}
        if rise >= SMALLEST_STEP:
            lasting = [pid for pid in start.activity if taken.get(pid, 0) >= SMALLEST_STEP]
            for pid in lasting:
                in_blocks = sum(blocks_left(running[pid])) if pid in running else 0
                free = self._new_free_heap(pid, rise - in_blocks)
                rise, taken[pid] = rise - free, max(taken[pid] - free, in_blocks)
        for pid in (pid for pid, now in end.activity.items() if pid in starting and not now.is_forked):
            taken[pid] = min(taken[pid], _most_beyond_imports(running[pid]) if pid in running else 0)
        return max(min(rise, sum(taken.values())), 0)

    def _new_free_heap(self, pid: int, unexplained: int) -> int:
        """How far the child's free heap has grown.

        Reading it is costly, so the first reading waits until the child has grown. A heap's first counts for at most
        `unexplained`, so that it never hides the child's live blocks.
        """
        now, before = free_heaps(pid), self._free_heaps.setdefault(pid, {})
        known = sum(size - before[start] for start, size in now.items() if start in before)
        first = sum(size for start, size in now.items() if start not in before)
        before |= now
        return max(known, min(known + first, unexplained), 0)


def _most_beyond_imports(log: ChildLog) -> int:
    """The most that a child's own blocks can hold. It may have filled the latest since it wrote its record."""
    return blocks_left(log).others + sum(rest for stack, rest in log.unfilled if not is_of_an_import(stack))


def _most_taken(before: Pages, now: Pages, huge: int) -> int:
    """The most that a child has taken. Each small page costs it a fault, whether it is new or a copy.

    Copying from a huge page splits it, so a child that does both at once can have taken up to twice this.
    """
    by_faults = now.faulted - before.faulted + max(huge, 0)
    return max(now.anonymous - before.anonymous, by_faults) + max(now.shared - before.shared, 0)
