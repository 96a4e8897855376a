"""Calls a function in rounds, and notes what each stack has kept after each."""

from __future__ import annotations

import collections
import gc
import inspect
import itertools
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from pathlib import Path

from ..._host import system
from ..._host.children import Children
from ..._host.generations import ObjectMark
from ..._host.stacks import stack_with
from ..._host.symbols import Symbols
from ..._host.tracker import Tracker
from ..._model.accuracy import SMALLEST_STEP
from ..._model.allocations import Block, Change
from ..._model.stack import without_offsets
from ..._native import core
from ..._peaks.beneath import beyond_the_allocator
from ..thresholds import FEWEST_EPOCHS

_MOST_BLOCKS = 200_000  # a fifth of the tracker's table
# Stands in for a stack. Of child processes only their resident memory is known, so a small rise is no sign of a leak.
IN_CHILDREN = 1
_NOT_RUN = "assert_no_leak cannot run an async or a generator function: pass one that runs it to its end"
_PACKAGE = str(Path(__file__).parents[2])


def _repeat(function: Callable[[], object], times: int) -> None:
    __tracebackhide__ = True
    for _ in itertools.repeat(None, times):
        _refuse_if_not_run(function())


def _refuse_if_not_run(result: object) -> None:
    __tracebackhide__ = True
    if type(result) is types.CoroutineType:
        result.close()  # or Python warns that it was never awaited
        raise TypeError(_NOT_RUN)
    if type(result) is types.AsyncGeneratorType or _is_a_new_generator(result):
        raise TypeError(_NOT_RUN)


def _is_a_new_generator(value: object) -> bool:
    """A generator expression is none, since the function that returns it has done its own work."""
    if type(value) is not types.GeneratorType or value.gi_code.co_name == "<genexpr>":
        return False
    return inspect.getgeneratorstate(value) == inspect.GEN_CREATED


def is_of_the_calls(key: int) -> bool:
    """Whether the stack is from the calls under test, and not from another thread."""
    return any(frame.file == __file__ for frame in stack_with(key).frames)


def _is_between_rounds(key: int) -> bool:
    """Whether the stack is of our own sums, which beside a few calls would be many bytes a call."""
    ours = [frame.function for frame in stack_with(key).frames if frame.file.startswith(_PACKAGE)]
    return "assert_no_leak" in ours and _repeat.__name__ not in ours


class _ChildrensRise:
    """The change in child processes' resident memory, without each one's first two rises: its start and first job."""

    def __init__(self, children: Children) -> None:
        self._children = children
        self._sizes: dict[int, int] = {}
        self._rises = collections.Counter[int]()
        self.left_out = 0  # how many such rises there have been

    def rise(self) -> int:
        before, activity = self._sizes, self._children.counts().activity
        self._sizes = {pid: pages.anonymous for pid, pages in activity.items()}
        changes = {pid: size - before[pid] for pid, size in self._sizes.items() if pid in before}
        warm = {pid for pid in changes if self._rises[pid] >= FEWEST_EPOCHS - 1}
        risen = {pid for pid, change in changes.items() if change >= SMALLEST_STEP}
        self._rises.update(risen)
        self.left_out += len(risen - warm)
        return sum(changes[pid] for pid in warm)


class Rounds:
    """Each round is a slice. To `Cohorts` it stands in for the tracker, with the slices as epochs."""

    is_on = True

    def __init__(self, tracker: Tracker, children: Children, after_round: Callable[[], None]) -> None:
        self.calls = 0
        self.size = 0  # the calls in the latest round
        self.seconds = 0.0  # how long that round took
        self.streaks = collections.Counter[int]()  # by stack, in how many rounds in a row it has gained
        self.gains: dict[int, int] = {}  # by stack, in the latest round
        self.has_a_child_risen = False  # in the latest round, whether that was left out or not
        self._tracker = tracker
        self._children = _ChildrensRise(children)
        self._after_round = after_round
        self._change = collections.Counter[int]()
        self._changes: list[Change] = []
        self._ways: dict[Hashable, int] = {}
        self._symbols = Symbols()
        self._way_of: dict[int, int] = {}
        self._excused: set[int] = set()
        self._levels, self._bounds = collections.Counter[int](), collections.Counter[int]()  # by stack
        self._blocks = self.bytes = 0
        self._free_objects: list[object] = []
        self._mark = ObjectMark()

    @property
    def epoch(self) -> int:
        return 2 * self._tracker.slice

    def way_of(self, key: int) -> int:
        """One key for the stacks with the same lines and native frames.

        They can differ in where the calling thread was. And once Python has specialised a call, that has another
        instruction and another way through the interpreter.
        """
        if key not in self._way_of:
            stack = stack_with(key)
            native = tuple(address for address, _ in beyond_the_allocator(stack.native, self._symbols))
            self._way_of[key] = self._ways.setdefault((without_offsets(stack.frames), native), key)
        return self._way_of[key]

    def hear(self, changes: list[Change]) -> None:
        for change in changes:
            self._change[self.way_of(change.stack)] += change.bytes
            self._blocks, self.bytes = self._blocks + change.blocks, self.bytes + change.bytes
            born_in = 2 * change.slice or self.epoch
            self._changes.append(
                change._replace(born_in=born_in, at=born_in if change.bytes > 0 else self.epoch)
            )

    def run(self, function: Callable[[], object], size: int) -> None:
        __tracebackhide__ = True
        core.unseen(self._begin)
        began, left_out = system.now(), self._children.left_out
        _repeat(function, size)
        self.calls, self.size, self.seconds = self.calls + size, size, system.now() - began
        core.unseen(self._end)
        self.has_a_child_risen = self._children.left_out > left_out or IN_CHILDREN in self.gains

    def _begin(self) -> None:
        if self.calls:
            self._tracker.sample_every(1 if self._blocks < _MOST_BLOCKS else 8 * self.bytes // _MOST_BLOCKS)
        else:
            self._tracker.sample_every(1, is_warmup=True)  # the first call may compile
            self._measure()
            self._change.clear()
            self._changes.clear()

    def _measure(self) -> None:
        # Empty Python's free lists, or their objects count as kept and their next user goes unseen.
        self._free_objects.append(self._tracker.take_free_objects())
        self._tracker.cut(is_exact=True)
        rise = self._children.rise()
        if abs(rise) >= SMALLEST_STEP and IN_CHILDREN not in self._excused:
            self._change[IN_CHILDREN] += rise
            self.bytes += rise

    def _end(self) -> None:
        self._after_round()
        self._measure()
        if any(gain > 0 for gain in self._change.values()):
            self._mark.collect()
            self._mark = ObjectMark()
            self._measure()
        change, self._change = self._change, collections.Counter()
        self._excused |= set(filter(_is_between_rounds, change))
        # A stack that frees has a bound, unless one round outgrows all that it had by then.
        self._bounds |= collections.Counter({key: self._levels[key] for key in change if change[key] < 0})
        self._levels.update(change)
        self.gains = {
            key: size for key, size in change.items() if size > self._bounds[key] and key not in self._excused
        }
        self.streaks = collections.Counter({key: self.streaks[key] + 1 for key in self.gains})

    def rate(self, rounds: int, of: Callable[[int], bool] = bool) -> float:
        """The bytes kept per call, over the stacks that have gained in at least `rounds` rounds in a row."""
        gains = (size for key, size in self.gains.items() if self.streaks[key] >= rounds and of(key))
        return sum(gains) / self.size

    def excuse_other_threads(self) -> None:
        """Excuses the stacks of other threads that change even while no call is made."""
        system.sleep(self.seconds)
        core.unseen(partial(self._excuse, lambda key, size: size != 0 and not is_of_the_calls(key)))

    def excuse_garbage(self) -> None:
        """Excuses the stacks whose gain is garbage that only a full collection finds."""
        gc.collect()
        core.unseen(partial(self._excuse, lambda key, size: 2 * size <= -self.gains.get(key, 0) < 0))

    def _excuse(self, is_excused: Callable[[int, int], bool]) -> None:
        self._measure()
        self._excused |= {key for key, size in self._change.items() if is_excused(key, size)}
        self.gains = {key: size for key, size in self.gains.items() if key not in self._excused}
        self._change.clear()

    def take_changes(self) -> list[Change]:
        """The changes of the stacks that still gain."""
        self._tracker.cut(is_exact=False)
        changes, self._changes = self._changes, []
        return [change for change in changes if self.way_of(change.stack) in self.gains]

    def blocks_born_at(self, stacks: Iterable[int]) -> Iterator[tuple[int, int, Block]]:
        for key, born, block in self._tracker.blocks_born_at(stacks):
            yield key, born, block._replace(epoch=2 * born)
