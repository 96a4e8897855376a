"""The allocation tracker. This is the one place that decides whether it can run, and says why not."""

from __future__ import annotations

import array
import atexit
import contextlib
import os
import struct
import sys
from collections.abc import Callable, Iterable, Iterator

from .._model.allocations import (
    LARGE,
    Allocation,
    AllocationLog,
    Block,
    BlockEvent,
    BlockKind,
    Change,
    Moment,
    PileCounts,
    inverted,
)
from .._model.readings import Reading, Tracked
from .._model.stack import Stack
from .._native import MISSING, core
from . import descriptors, system
from .allocators import HAS_MIMALLOC, IS_FREE_THREADED, has_own_objects
from .libraries import NativeLibrary
from .stacks import stack_with

_ROW = struct.Struct("3Q")
_CHANGE = struct.Struct("2IQ")
_EVENT = struct.Struct("4Q")
_BLOCK = struct.Struct("7Q")
_BORN = struct.Struct("8Q")
_COHORT = struct.Struct("Q4I3q")
_OPENING = struct.Struct("10q2q5Q8x")
_END_OF_MOMENT = 2**32 - 1
_KINDS = tuple(BlockKind)
_new = tuple.__new__  # a named tuple's own constructor is written in Python
_SANITIZERS = {
    "__asan_init": "AddressSanitizer",
    "__tsan_init": "ThreadSanitizer",
    "__msan_init": "MemorySanitizer",
}
_RIVAL = "memray is tracing, and a process has room for one tracker"


def obstacle_to_hooks() -> str | None:
    """Why nothing can be interposed in this process."""
    if core is None:
        return MISSING
    everything = NativeLibrary()
    tool = next((name for symbol, name in _SANITIZERS.items() if hasattr(everything, symbol)), None)
    if tool or "vgpreload" in os.environ.get("LD_PRELOAD", ""):
        return f"{tool or 'Valgrind'} has replaced malloc"
    if "NV_TPS_LAUNCH_TOKEN" in os.environ or "NSYS_PROFILING_SESSION_ID" in os.environ:
        return "Nsight has hooked the loader"
    return None


def obstacle() -> str | None:
    """Why the tracker cannot run in this process."""
    if reason := obstacle_to_hooks():
        return reason
    if IS_FREE_THREADED:
        return "this Python is free-threaded"
    if sys.version_info >= (3, 16):
        return "the tracker cannot read the frames of this version of Python"
    return None


class Tracker:
    """The tracker's Python side.

    Its windows and stacks work also while it is off, for the poller and CUDA's events.
    """

    _latest: Tracker | None = None

    @classmethod
    def of_this_process(cls) -> Tracker | None:
        """The tracker that has not been shut down. A forked child has none."""
        return cls._latest if cls._latest and cls._latest._pid == system.getpid() else None

    def __init__(self, *, off_because: str | None) -> None:
        Tracker._latest, self._pid = self, system.getpid()
        self.interval, self._is_warmup = LARGE, False
        self.pagemap = -1
        self.is_residency_exact = False
        self.slice = 0
        self.on_changes: Callable[[list[Change]], None] | None = None  # it hears them slice by slice
        self._taken: dict[tuple[int, ...], Change] = {}  # as slices were cut, until `take_changes`
        self._turn(off_because or obstacle())
        self._is_off_for_good = self.off_because is not None
        if core is None:
            return
        with contextlib.suppress(OSError):
            self.pagemap = descriptors.keep_open("/proc/self/pagemap", os.O_RDONLY)
        self.is_residency_exact = core.reset(self.pagemap)
        self.slice = core.cut_slice()
        if self.off_because is None and not reads_frames_rightly():
            self._turn("this Python's frames are not as its headers say")
            self._is_off_for_good = True
        if self.off_because is None:
            core.mark_arenas(HAS_MIMALLOC)
            atexit.register(core.stop)  # no thread may read frames while the interpreter frees them
            self.resume()

    def _turn(self, off_because: str | None) -> None:
        self.off_because, self.is_on = off_because, off_because is None

    def suspend(self, reason: str) -> None:
        if self.is_on:
            core.stop()
            core.sample_objects(False)
            self._turn(reason)

    def resume(self) -> None:
        """Starts afresh, since frees were missed meanwhile. No window may be open."""
        if self._is_off_for_good or core.is_on():
            return
        if core.has_rival():
            self._turn(_RIVAL)
            return
        core.reset(self.pagemap)
        self._turn(core.start())
        self._is_off_for_good = self.off_because is not None
        core.sample_objects(self.is_on and has_own_objects())

    def check(self) -> bool:
        """Whether it has seen everything since the last check. memray takes the hooks, and does not give them back."""
        if self.is_on and not core.is_intact():
            self.suspend(_RIVAL)
        elif self.is_on and not core.is_on():
            self.suspend("a test has run pytest with --hostmem inside this process")
        return self.is_on

    def stay_on_top(self, is_wanted: bool) -> None:
        """Keeps our hooks on top of a memray that we started ourselves, so that both see every allocation."""
        if self.is_on:
            core.stay_on_top(is_wanted)

    def open(self, *, logs_every_block: bool) -> int:
        return core.open_window(logs_every_block) if core else 0

    def switch(self, window: int) -> None:
        if core:
            core.switch_window(window)

    def close(self, window: int) -> None:
        if core:
            core.close_window(window)

    def sample_every(self, interval: int, *, is_warmup: bool = False) -> None:
        """Sets how many bytes of small blocks there are to one sample. In a warm-up that widens as they add up."""
        if core and (interval != self.interval or is_warmup or self._is_warmup):
            self.interval, self._is_warmup = interval, is_warmup
            core.sample_every(interval, is_warmup)

    def take_free_objects(self) -> list[object]:
        return core.take_free_objects() if self.is_on else []

    def drop_pythons_caches(self) -> None:
        if self.is_on:
            core.drop_pythons_caches()

    def totals(self, *, of_older_blocks: bool = False) -> Tracked:
        """Brings the residency of the open windows' blocks up to date, and if asked that of all."""
        return _new(Tracked, core.totals(of_older_blocks))

    def log(self, window: int) -> AllocationLog:
        return log_from(*core.read_ledger(window))

    def blocks(self, window: int) -> list[Block]:
        """The window's blocks that are still allocated."""
        return blocks_from(core.live_blocks(window))

    def take_changes(self) -> list[Change]:
        """The changes since the last call, summed over slices. A device's blocks have changes also while it is off."""
        changes = self._new_changes(is_exact=True)
        if not (self._taken or self.on_changes):
            return changes
        self._keep(changes)
        taken, self._taken = self._taken, {}
        return list(taken.values())

    def cut(self, *, is_exact: bool) -> None:
        """Begins a new slice. With `is_exact`, Python's caches go first, and every block is measured."""
        if is_exact:
            self.drop_pythons_caches()
            core.totals(True)
        self._keep(self._new_changes(is_exact=False))
        self.slice = core.cut_slice()

    def _new_changes(self, *, is_exact: bool) -> list[Change]:
        table = core.take_changes(is_exact) if core else b""
        changes = [_new(Change, fields) for fields in _COHORT.iter_unpack(table)] if table else []
        if self.on_changes:
            self.on_changes(changes)
        return changes

    def _keep(self, changes: list[Change]) -> None:
        for stack, born_in, at, _, kind, *sums in changes:
            if earlier := self._taken.pop(key := (stack, born_in, at, kind), None):
                sums = [own + more for own, more in zip(sums, earlier[-3:], strict=True)]
            if any(sums[born_in == at :]):  # for an older block, even a resize alone is worth keeping
                self._taken[key] = _new(Change, (stack, born_in, at, 0, kind, *sums))

    def blocks_born_at(self, stacks: Iterable[int], samples: int = 4096) -> Iterator[tuple[int, int, Block]]:
        """The stacks' live blocks, each after its stack's key and its slice.

        Of the host's small ones it gives about `samples`, weighted to stand for all, and some of each stack.
        """
        table = core.blocks_born_at(array.array("Q", sorted(stacks)).tobytes(), samples) if core else b""
        for address, *fields, born, key in _BORN.iter_unpack(table):
            yield key, born, _new(Block, (inverted(address), *fields, stack_with(key)))

    def watch_piles(self, on_due: Callable[[], object] | None) -> Callable[[], object] | None:
        """Has `on_due` called in the middle of a thread's work when a slice is due. Returns the previous callback."""
        return core.watch_piles(on_due) if core else None

    def pile(self, stack: int, epoch: int) -> PileCounts:
        return PileCounts(*core.pile(stack, epoch))

    def shut_down(self) -> None:
        Tracker._latest = None
        if core:
            atexit.unregister(core.stop)
        self.suspend("the run has ended")
        if self.pagemap >= 0:
            core.reset(-1)
            descriptors.close(self.pagemap)
            self.pagemap = -1


def unpack_opening(opening: bytes) -> tuple[Reading, Tracked]:
    fields = _OPENING.unpack(opening)
    return _new(Reading, fields[:10]), _new(Tracked, fields[10:])


def log_from(
    rows: bytes, changes: bytes, events: bytes, *dropped: int, stack_with: Callable[[int], Stack] = stack_with
) -> AllocationLog:
    moments: list[Moment] = []
    moment: list[tuple[int, int, int]] = []
    for change in _CHANGE.iter_unpack(changes):
        if change[0] == _END_OF_MOMENT:
            moments.append(tuple(moment))
            moment.clear()
        else:
            moment.append(change)
    return AllocationLog(
        tuple(
            [
                _new(Allocation, (stack_with(key), size, _KINDS[kind]))
                for key, size, kind in _ROW.iter_unpack(rows)
            ]
        ),
        tuple(moments),
        tuple(
            [
                _new(BlockEvent, (kind, at, size, stack_with(key)))
                for kind, at, size, key in _EVENT.iter_unpack(events)
            ]
        ),
        *dropped,
    )


def blocks_from(table: bytes) -> list[Block]:
    return [Block._make((*fields[:-1], stack_with(fields[-1]))) for fields in _BLOCK.iter_unpack(table)]


def reads_frames_rightly() -> bool:
    """Checks that the extension reads frames correctly, since it may have been built for another patch release.

    The kernel does this reading, so it cannot crash.
    """
    frames, line = stack_with(core.stack_of_test()).frames, sys._getframe().f_lineno
    return not core.can_peek() or [frame[1:3] for frame in frames[:1]] == [("reads_frames_rightly", line)]
