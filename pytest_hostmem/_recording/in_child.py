"""Follows loops inside a child process, by the rule for a test's own, and finds who holds what piles up.

A child imports this only once some MiB have piled up in it. It can be ended at any moment, so it writes down what
it knows after each slice, and `child_piles.py` judges that in the test's process.
"""

from __future__ import annotations

import collections
import gc
import json
import resource
import sys
import types
from collections.abc import Iterable, Iterator

from .._children import files
from .._host import privacy, system
from .._host.allocators import open_heap
from .._host.ownership import Ownership
from .._host.signals import Hold
from .._host.stacks import stack_with
from .._host.symbols import Symbols
from .._host.tracker import Tracker
from .._inspection import file_of, module_of
from .._leaks.holders.classes import attributes
from .._leaks.holders.naming import Found
from .._leaks.holders.roots import Named, Roots
from .._leaks.holders.search import BlockSearch
from .._leaks.holders.started import Started
from .._leaks.holders.walker import size_of
from .._leaks.live.loop import Loop
from .._leaks.live.slices import Slices
from .._leaks.thresholds import WORTH_SAYING
from .._model.allocations import Block, BlockKind, Change
from .._model.children import ChildNotes, ChildPile
from .._model.edges import Edge, Via
from .._model.place import NativeFunction
from .._model.stack import IMPORT_FUNCTION, Stack
from .._native import core
from .._peaks.beneath import native_function
from .._storage.codec import changed_fields

_TURNS_BACK = 8
_ENCODER = json.JSONEncoder(default=changed_fields)


class _RunningTracker(Tracker):
    """A handle on the tracker that has run since the child began, and must not be reset."""

    def __init__(self) -> None:
        self.slice, self.on_changes = core.cut_slice(), None
        self._turn(None)

    def _keep(self, changes: list[Change]) -> None:
        """Drops the changes, since nothing in a child reads them later."""


class ChildLoops:
    def __init__(self, folder: str, *, is_forked: bool) -> None:
        self._folder = folder
        self._is_forked = is_forked
        self._tracker = _RunningTracker()
        self._ownership = Ownership("")
        self._roots = Roots(self._ownership, self._arguments, [], ())
        self._search = BlockSearch(self._roots, Started(), is_glibc=open_heap().name == "glibc")
        self._symbols = Symbols()
        self._loop: Loop | None = None
        self._older: tuple[ChildPile, ...] = ()
        self._searched = 0  # the bytes of earlier turns, at the last search for their holders
        self._written = ChildNotes()
        gc.callbacks.append(core.note_collection)
        self._unwinds = core.start_unwinding()

    def on_due(self) -> None:
        with Hold():
            if self._loop is None or self._loop.slices.epoch != core.epoch():
                self._loop = self._begin_turn()
            slices = self._loop.slices.count
            self._loop.on_due()
            if self._loop.slices.count != slices or self._older != self._written.older:
                self._write(ChildNotes(tuple(self._piles(self._loop)), self._older))

    def _begin_turn(self) -> Loop:
        if not self._is_forked and (users := self._roots.user_files()):
            privacy.begin_test("", max(users, key=_running_files().__contains__))
        slices = Slices(self._tracker, self._ownership, core.epoch())
        self._tracker.on_changes, self._written = slices.hear, ChildNotes()
        self._look_at_earlier_turns(slices.epoch)
        return Loop(slices, self._roots, self._search, lambda loop: None)

    def _arguments(self) -> Iterator[Named]:
        """The user's objects that the process was started with, such as a DataLoader's dataset."""
        process = attributes(getattr(sys.modules.get("multiprocessing.process"), "_current_process", None))
        target, values = process.get("_target"), process.get("_args")
        if type(target) is types.FunctionType and type(values) is tuple:
            for name, value in zip(target.__code__.co_varnames, values, strict=False):
                file = file_of(sys.modules.get(module_of(type(value))))
                if file and self._ownership.is_users(file):
                    yield Edge(Via.ARGUMENT, name), value

    def _line_of(self, stack: Stack) -> tuple[str, int] | None:
        frames = stack.frames + stack.running
        if any(frame.function == IMPORT_FUNCTION for frame in frames):
            return None
        return next(((each.file, each.line) for each in frames if self._ownership.is_users(each.file)), None)

    def _piles(self, loop: Loop) -> Iterator[ChildPile]:
        for pile, top in loop.tops().items():
            holder, line = loop.holder_of(pile), self._line_of(pile.stack)
            size, counts = top.bytes, loop.slices.counts_of(pile)
            is_garbage = holder is None and 2 * counts.collected >= size
            is_harmless = not is_garbage and (top.is_bounded or loop.is_activations(pile, top))
            if line and not is_harmless and (holder or not top.is_renewed):
                traits = (
                    is_garbage,
                    pile.kind == BlockKind.OBJECT,
                    counts.is_refilled,
                    loop.is_collector_off(pile),
                )
                native = None
                if not (holder or is_garbage) and size >= WORTH_SAYING:
                    native = self._native_of(
                        stack_with(key) for key, _ in (pile.keys - pile.freed).most_common()
                    )
                yield ChildPile(*line, size, pile.memory, holder, *traits, native)

    def _native_of(self, stacks: Iterable[Stack]) -> NativeFunction | None:
        """The native function of the first stack that has native frames. Those from before our start have none."""
        return native_function(next((each.native for each in stacks if each.native), ()), self._symbols)

    def _look_at_earlier_turns(self, epoch: int) -> None:
        """Finds the holders of lines that kept blocks of several earlier turns, and again at each doubling."""
        by_line: dict[tuple[str, int], list[Block]] = collections.defaultdict(list)
        for window in range(max(epoch // 2 - _TURNS_BACK, 1), epoch // 2):
            for block in self._tracker.blocks(window):
                if line := self._line_of(block.stack):
                    by_line[line].append(block)
        kept = {line: own for line, own in by_line.items() if len({each.epoch for each in own}) > 1}
        size = sum(map(size_of, kept.values()))
        if size < max(2 * self._searched, WORTH_SAYING):
            return
        self._searched = size
        self._search.begin_look(epoch - 2)
        found = zip(kept.items(), self._search.near(list(kept.values())), strict=True)
        piles = (self._older_pile(line, blocks, own) for (line, blocks), own in found)
        # Without its native function, a library's known cache would be taken for a leak.
        self._older = tuple(pile for pile in piles if pile.holder or self._unwinds)

    def _older_pile(self, line: tuple[str, int], blocks: list[Block], found: Found) -> ChildPile:
        size = size_of(blocks)
        if found.holders and 2 * found.bytes >= size:
            return ChildPile(*line, found.bytes, holder=found.holders[0])
        stacks = (block.stack for block in sorted(blocks, key=lambda block: -block.resident))
        return ChildPile(*line, size, native=self._native_of(stacks))

    def _write(self, notes: ChildNotes) -> None:
        may_write = resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY
        if notes != self._written and may_write:
            self._written = notes
            files.write_notes(self._folder, system.getpid(), _ENCODER.encode(notes).encode())


def _running_files() -> set[str]:
    frame, found = sys._getframe(), set()
    while frame := frame.f_back:  # type: ignore[assignment]
        found.add(frame.f_code.co_filename)
    return found
