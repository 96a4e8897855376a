"""The births and deaths inside one window, by line and slice. It runs in the middle of a test, and reads no file."""

from __future__ import annotations

import collections
import itertools
import struct
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from ..._host.ownership import Ownership
from ..._host.stacks import stack_with
from ..._host.tracker import Tracker
from ..._model.allocations import KINDS_A_MEMORY, SAMPLED, Block, Change, PileCounts, memory_of
from ..._model.stack import Stack, without_offsets
from ..history import History
from ..holders.walker import MOST_BLOCKS
from ..thresholds import FEWEST_EPOCHS, FEWEST_SLICES

_MOST_STACKS = 50_000
_SAMPLES = 128  # of small blocks: a look only has to tell who has most of a pile, and the test waits for it
_OLDER = -1  # in place of a slice, for the blocks of earlier windows
# The arguments of `Pile.add`. As objects they would take far more room, which counts in the test's peak.
_HEARD = struct.Struct("qQqq")


@dataclass(slots=True, eq=False, repr=False)
class Pile:
    """The large blocks of one Python stack, or the small ones beneath one of the user's calls."""

    stack: Stack  # the first stack that was seen
    call: Hashable  # the user's frames
    kind: int
    history: History = field(default_factory=lambda: History([]))
    alive: dict[int, int] = field(default_factory=dict)  # bytes, by the slice of their birth
    bytes: int = 0  # with what older blocks have gained or lost
    # The keys of its stacks, with the bytes that each allocated.
    keys: collections.Counter[int] = field(default_factory=collections.Counter)
    freed: collections.Counter[int] = field(default_factory=collections.Counter)  # bytes, by key
    falls: collections.Counter[int] = field(default_factory=collections.Counter)  # how often, by key
    heard: bytearray = field(default_factory=bytearray)
    blocks: int = 0  # how many its stacks have allocated
    is_a_buffer: bool = False  # its blocks grow in place, so a death lets go of nothing
    whole: Pile | None = None  # the pile that its stacks were set apart from

    @property
    def memory(self) -> str:
        return memory_of(self.kind)

    @property
    def is_sampled(self) -> bool:
        return self.kind % KINDS_A_MEMORY in SAMPLED

    @property
    def is_being_filled(self) -> bool:
        """Whether it grows only because more pages of the same few blocks are written."""
        return self.blocks < FEWEST_EPOCHS and not (self.is_sampled or self.is_a_buffer)

    def may_be_rising(self) -> bool:
        """A cheap test for any shape of growth: blocks of many slices, or a value that has been many sizes."""
        born = self.history.born
        has_many_sizes = len(born) >= FEWEST_SLICES * (1 if self.is_a_buffer else 2)
        has_grown = has_many_sizes and self.bytes >= FEWEST_SLICES * next(iter(born.values()))
        return has_grown or len(self.alive) >= FEWEST_SLICES

    def add(self, now: int, key: int, born: int, size: int) -> None:
        """Notes that a stack's blocks of one slice, or its `_OLDER` ones, have changed by so many bytes."""
        history = self.history
        self.heard += _HEARD.pack(now, key, born, size)
        self.bytes += size
        if size > 0:
            self.keys[key] += size
        else:
            self.freed[key] -= size
            self.falls[key] += 1
        if born == _OLDER or (size < 0 and born not in self.alive):
            return
        if size > 0 or born >= now:
            history.born[born] = history.born.get(born, 0) + size
        else:
            history.deaths.append((now, born, -size))
        if (left := self.alive.pop(born, 0) + size) > 0:
            self.alive[born] = left
        elif not (self.alive or self.is_a_buffer) and len(history.born) < FEWEST_EPOCHS:
            self.history = History([])  # a temporary needs none

    def hand_over(self, keys: set[int], other: Pile) -> None:
        """Moves some of its stacks to the other pile, as if they had always been there."""
        heard, self.heard = self.heard, bytearray()
        self.history, self.alive, self.bytes = History([]), {}, 0
        for by_key in (self.keys, self.freed, self.falls):
            by_key.clear()
        for now, key, born, size in _HEARD.iter_unpack(heard):
            (other if key in keys else self).add(now, key, born, size)

    def before(self, start: int) -> Pile:
        """What its present stacks had as that slice began."""
        if all(each[0] < start for each in _HEARD.iter_unpack(self.heard)):
            return self
        earlier = Pile(self.stack, self.call, self.kind)
        for each in _HEARD.iter_unpack(self.heard):
            if each[0] < start:
                earlier.add(*each)
        return earlier


class Slices:
    def __init__(self, tracker: Tracker, ownership: Ownership, epoch: int) -> None:
        self.epoch = epoch
        self.piles: dict[Hashable, Pile] = {}
        self.now = tracker.slice
        self.count = 0
        self.has_steps = False
        self._tracker = tracker
        self._ownership = ownership
        self._by_stack: dict[tuple[int, int], Pile | None] = {}

    @property
    def is_full(self) -> bool:
        """Whether new stacks are being left out."""
        return len(self._by_stack) >= _MOST_STACKS

    def cut(self, *, is_exact: bool = False) -> None:
        """Starts a new slice. The tracker passes the changes of the old one to `hear`."""
        self._tracker.cut(is_exact=is_exact)
        self.now, self.count = self._tracker.slice, self.count + 1

    def hear(self, changes: list[Change]) -> None:
        changed: dict[Pile, list[Change]] = collections.defaultdict(list)
        for change in sorted(changes, key=lambda change: change.slice):
            if (
                change.at == self.epoch
                and change.bytes
                and (pile := self._pile_of(change.stack, change.kind))
            ):
                if not pile.is_sampled:
                    pile.is_a_buffer = self._tracker.pile(change.stack, self.epoch).only_grows
                born = change.slice if change.born_in == change.at else _OLDER
                pile.add(self.now, change.stack, born, change.bytes)
                pile.blocks += max(change.blocks, 0)
                changed[pile].append(change)
        for pile, own in changed.items():
            if pile.is_sampled and not pile.whole:
                self.set_apart(pile, {each.stack for each in own if self._lets_go(pile, each)}, "let go")

    def _lets_go(self, pile: Pile, change: Change) -> bool:
        """Whether the change's stack makes garbage, or frees old blocks as it makes new ones."""
        key = change.stack
        if change.bytes < 0:
            return 2 * self._tracker.pile(key, self.epoch).collected > pile.keys[key]
        # Without its rare stacks' few dead blocks, a full cache would seem to have lost none.
        return pile.falls[key] >= FEWEST_EPOCHS and 2 * pile.freed[key] > pile.keys[key]

    def set_apart(self, pile: Pile, keys: set[int], reason: str) -> None:
        """Gives the stacks a pile of their own, or a leak in the same call would pass for garbage or a cache."""
        if keys:
            other = self.piles.setdefault((pile, reason), Pile(pile.stack, pile.call, pile.kind, whole=pile))
            pile.hand_over(keys, other)
            self._by_stack |= {(key, pile.kind): other for key in keys}

    def _pile_of(self, key: int, kind: int) -> Pile | None:
        if (key, kind) not in self._by_stack and not self.is_full:
            self._by_stack[key, kind] = self._classify(stack_with(key), kind)
        return self._by_stack.get((key, kind))

    def _classify(self, stack: Stack, kind: int) -> Pile | None:
        """The stack's pile, or `None` for an import and for what no line of the user's asked for."""
        is_users = self._ownership.is_users
        call = without_offsets(frame for frame in stack.frames if is_users(frame.file))
        if not (call or any(is_users(frame.file) for frame in stack.running)):
            return None
        # A module of the user's may build a table as it loads. That counts only where steps are marked.
        beneath = itertools.takewhile(
            lambda frame: not (self.has_steps and is_users(frame.file)), stack.frames
        )
        if any(frame.file.startswith("<frozen importlib") for frame in beneath):
            return None
        way = () if call and kind % KINDS_A_MEMORY in SAMPLED else without_offsets(stack.frames)
        return self.piles.setdefault((call, way, kind), Pile(stack, call or way, kind))

    def counts_of(self, pile: Pile) -> PileCounts:
        own = (self._tracker.pile(key, self.epoch) for key in pile.keys)
        highest, collected, is_refilled, only_grows = zip(*own, strict=True)
        return PileCounts(max(highest), sum(collected), any(is_refilled), all(only_grows))

    def blocks_of(self, piles: Iterable[Pile], samples: int = _SAMPLES) -> dict[Pile, list[Block]]:
        """The piles' live blocks.

        Each one's epoch is set to its slice, numbered so that the last is the window's epoch.
        """
        found: dict[Pile, list[Block]] = {pile: [] for pile in piles}
        keys = {key for pile in found for key in pile.keys}
        for key, born, block in self._tracker.blocks_born_at(keys, samples):
            if block.epoch == self.epoch and (pile := self._by_stack.get((key, block.kind))) in found:
                found[pile].append(block._replace(epoch=self.epoch - (self.now - born)))
        return found

    def without_their_oldest(self, piles: Iterable[Pile]) -> set[Pile]:
        """The piles that have lost the older half of their slices since the window's end, and kept the newer.

        What a full cache lets go may be cycles, which die only when we collect them. Slices get longer, so the older
        half has few of the bytes, and a look's few samples would often miss it.
        """
        return {
            pile
            for pile, blocks in self.blocks_of(piles, MOST_BLOCKS).items()
            if blocks
            and self.now - self.epoch + min(each.epoch for each in blocks)
            > sorted(pile.alive)[len(pile.alive) // 2]
        }
