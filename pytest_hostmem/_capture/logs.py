"""A window's allocation log: the tracker's, or under --hostmem-trace=all memray's."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable

from .._host.memray import MemrayFailed, MemrayTrace
from .._host.tracker import Tracker
from .._model.allocations import LARGE, Allocation, AllocationLog, BlockEvent, BlockKind, EventKind, Moment
from .faults import Faults
from .request import Request
from .window import Window

_NO_BLOCKS = AllocationLog()
_FINEST = LARGE // 4  # a smaller rise of small blocks makes no moment of its own, unless it is the peak


class Logs:
    def __init__(
        self,
        tracker: Tracker,
        folder: str | None,
        keep_in: str | None,
        warn: Callable[[str], None],
        *,
        uses_memray: bool,
    ) -> None:
        self._tracker = tracker
        self._folder = keep_in or folder
        self._keeps = keep_in is not None
        self._warn = warn
        self._uses_memray = uses_memray
        self._broken: str | None = None

    def start_memray(self, request: Request, unmeasured: dict[str, str]) -> MemrayTrace | None:
        if not self._uses_memray:
            return None
        try:
            if reason := self._broken or request.rival or request.memray_obstacle():
                raise MemrayFailed(reason)
            return MemrayTrace(self._folder, request.name, self._tracker.stay_on_top)
        except MemrayFailed as failure:
            self._note(failure, unmeasured)
        return None

    def _note(self, failure: MemrayFailed, unmeasured: dict[str, str]) -> None:
        unmeasured["trace"] = str(failure)
        if failure.for_good:
            self._broken = str(failure)
            self._warn(f"memray does not trace: {failure}")

    def read(self, window: Window, *, is_wanted: bool, faults: Faults) -> tuple[str, AllocationLog | None]:
        """Returns the name of the log's source, and the log."""
        log = None
        if window.start.tracked and not is_wanted:
            log = _NO_BLOCKS
        elif window.start.tracked:
            with faults.step(window.lower_bounds, "peak"):
                log = self._tracker.log(window.number)
        if window.memray:
            window.memray.is_kept = self._keeps  # even if it turns out too long to replay
            with faults.step(window.unmeasured, "trace"):
                try:
                    return "memray", replay(window.memray.events(), log)
                except MemrayFailed as failure:
                    self._note(failure, window.unmeasured)
        if log is None:
            window.unmeasured["live_peak"] = window.unmeasured["reallocations"] = (
                self._tracker.off_because or faults.latest or "the tracker was off as the test began"
            )
        return "sampler" if log is None else "tracker", log


def replay(events: Iterable[BlockEvent], tracked: AllocationLog | None) -> AllocationLog:
    """Merges memray's events with the tracker's into one log.

    memray knows every small block, and the tracker knows the large ones' columns and residency. The two sequences
    are aligned at each free.
    """
    ledger = _LedgerReplay()
    pending = collections.deque(tracked.events if tracked and not tracked.dropped_events else ())
    to_come = collections.Counter((event.kind, event.address) for event in pending)
    for event in events:
        if to_come[event.kind, event.address] and (event.size >= LARGE or ledger.is_large(event.address)):
            while True:
                own = pending.popleft()
                to_come[own.kind, own.address] -= 1
                ledger.add(own, is_measured_later=True)
                if (own.kind, own.address) == (event.kind, event.address):
                    break
        elif tracked is None or tracked.dropped_events or event.size < LARGE:
            ledger.add(event, is_measured_later=False)
    for own in pending:
        ledger.add(own, is_measured_later=True)
    return ledger.log()


class _LedgerReplay:
    """The Python twin of _native/ledger.c, for replaying a complete list of events."""

    def __init__(self) -> None:
        self._rows: dict[Allocation, int] = {}
        self._held: dict[int, tuple[int, int]] = collections.defaultdict(lambda: (0, 0))
        # By address, each live block's row, size and resident bytes.
        self._live: dict[int, tuple[int, int, int]] = {}
        self._changed: set[int] = set()
        self._moments: list[Moment] = []
        self._events: list[BlockEvent] = []
        self._total = self._peak = self._lowest = 0

    def is_large(self, address: int) -> bool:
        return address in self._live and self._live[address][1] >= LARGE

    def add(self, event: BlockEvent, *, is_measured_later: bool) -> None:
        kind, address, size, stack = event
        if kind != EventKind.MEASURED and (size >= LARGE or self.is_large(address)):
            self._events.append(event)
        if kind == EventKind.MEASURED and address in self._live:
            row, requested, resident = self._live[address]
            self._live[address] = row, requested, size
            self._change(row, 0, size - resident)
        elif kind != EventKind.OLDER_FREED and address in self._live:
            row, _, resident = self._live.pop(address)
            self._change(row, -1, -resident)
        if kind in (EventKind.ALLOCATED, EventKind.RESIZED):
            allocation = Allocation(stack, size) if size >= LARGE else Allocation(stack, 0, BlockKind.SAMPLE)
            row, resident = (
                self._rows.setdefault(allocation, len(self._rows)),
                0 if is_measured_later else size,
            )
            self._live[address] = row, size, resident
            self._change(row, 1, resident)

    def _change(self, row: int, count: int, size: int) -> None:
        if size < 0 and self._total - self._lowest >= (1 if self._total > self._peak + _FINEST else _FINEST):
            self._note_moment()
        self._held[row] = self._held[row][0] + count, self._held[row][1] + size
        self._changed.add(row)
        self._total += size
        self._lowest = min(self._lowest, self._total)

    def _note_moment(self) -> None:
        self._moments.append(tuple((row, *self._held[row]) for row in sorted(self._changed)))
        self._changed.clear()
        self._peak, self._lowest = max(self._peak, self._total), self._total

    def log(self) -> AllocationLog:
        self._note_moment()
        return AllocationLog(tuple(self._rows), tuple(self._moments), tuple(self._events))
