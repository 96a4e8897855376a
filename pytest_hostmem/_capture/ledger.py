"""Who holds the memory above a window's start, kept from the rises and falls that the sampler sees."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from .._model.sizes import MiB
from .._model.stack import NOWHERE, Origin, Stack
from .lifetimes import Fate, fate

Holdings = dict[Origin, int]

# These bound the ledger's own memory and time, however long the test.
_MOST_BLOCKS = 64
_MOST_CRESTS = 128
_MOST_ORIGINS = 2000


@dataclass(slots=True, eq=False, repr=False)
class Block:
    origin: Origin
    size: int


@dataclass(slots=True, eq=False, repr=False)
class Ladder:
    """One origin's run of ever larger blocks."""

    count: int = 0
    total: int = 0
    largest: int = 0


class Ledger:
    def __init__(self) -> None:
        self.height = 0
        self.lowest = 0
        self.risen: Holdings = {}  # all that each origin ever took
        self.ladders: dict[Origin, Ladder] = {}
        self._blocks: list[Block] = []
        self._growing: Block | None = None
        self._unsettled_fall = 0  # one free can span several samples
        self._crests: dict[frozenset[Origin], tuple[int, Holdings]] = {}

    def rise(self, size: int, origin: Origin) -> None:
        if size <= 0:
            return
        block = self._growing
        if block is None or block.origin is not origin or self._unsettled_fall:
            block = self._block_for(origin)
        block.size += size
        self.height += size
        self.risen[block.origin] = self.risen.get(block.origin, 0) + size

    def _block_for(self, origin: Origin) -> Block:
        self._settle_fall(origin.stack)
        if origin not in self.risen and len(self.risen) >= _MOST_ORIGINS:
            origin = NOWHERE
        growing = self._growing
        if growing and growing.origin.sudden and growing.origin.stack == origin.stack and not origin.sudden:
            self._blame_earlier(growing)
        if growing is None or growing.origin != origin:
            self._close_block()
            growing = self._growing = Block(origin, 0)
            self._blocks.append(growing)
        return growing

    def fall(self, size: int) -> None:
        if size <= 0:
            return
        self._note_crest()
        self._unsettled_fall += size
        self.height -= size
        self.lowest = min(self.lowest, self.height)

    def crests(self) -> list[tuple[int, Holdings]]:
        """The highest moment of each combination of holders."""
        self._note_crest()
        return list(self._crests.values())

    def survivors(self) -> Holdings:
        self._settle_fall(())
        return self._holdings()

    def _blame_earlier(self, block: Block) -> None:
        """The call goes on without the GIL, so it was not what held the GIL while memory jumped."""
        self.risen[block.origin] -= block.size
        block.origin = Origin(block.origin.stack, block.origin.regions, sudden=True, earlier=True)
        self.risen[block.origin] = self.risen.get(block.origin, 0) + block.size

    def _holdings(self) -> Holdings:
        holdings: Holdings = {}
        for block in self._blocks:
            holdings[block.origin] = holdings.get(block.origin, 0) + block.size
        return holdings

    def _close_block(self) -> None:
        block, self._growing = self._growing, None
        if block is not None:
            ladder = self.ladders.setdefault(block.origin, Ladder())
            if block.size > ladder.largest * 1.02:
                ladder.count, ladder.total, ladder.largest = (
                    ladder.count + 1,
                    ladder.total + block.size,
                    block.size,
                )
        if len(self._blocks) > _MOST_BLOCKS:
            self._merge_blocks()

    def _merge_blocks(self) -> None:
        blocks = [Block(origin, size) for origin, size in self._holdings().items()]
        small = sorted(blocks, key=lambda block: -block.size)[_MOST_BLOCKS // 2 :]
        for block in small:
            blocks.remove(block)
        self._blocks = [Block(NOWHERE, sum(block.size for block in small)), *blocks]

    def _note_crest(self) -> None:
        if self._unsettled_fall or self._growing is None:
            return
        self._close_block()
        holdings = self._holdings()
        key = frozenset(origin for origin, size in holdings.items() if size >= MiB)
        if key not in self._crests or self._crests[key][0] < self.height:
            self._crests[key] = (self.height, holdings)
        if len(self._crests) > _MOST_CRESTS:
            del self._crests[min(self._crests, key=lambda key: self._crests[key][0])]

    def _settle_fall(self, now: Stack) -> None:
        size, self._unsettled_fall = self._unsettled_fall, 0
        if not size:
            return
        for block in self._likeliest_freed(size, now):
            taken = min(block.size, size)
            block.size -= taken
            size -= taken
        self._blocks = [block for block in self._blocks if block.size]

    def _likeliest_freed(self, size: int, now: Stack) -> list[Block]:
        newest_first = self._blocks[::-1]
        if size < MiB or len(newest_first) < 2 or size >= sum(block.size for block in newest_first) - MiB:
            return newest_first
        # A sliver that a late sample put on the next call says nothing about what was alive then.
        latest = next(
            (block for block in newest_first if block.size >= size / 8), newest_first[0]
        ).origin.stack
        fates = {block.origin: fate(block.origin.stack, latest, now) for block in newest_first}
        ranked = sorted(newest_first, key=lambda block: fates[block.origin])
        doomed = [block for block in ranked if fates[block.origin] < Fate.HELD]
        enough = sum(block.size for block in doomed) >= 0.8 * size
        recent = itertools.accumulate(block.size for block in newest_first)
        if not enough and any(abs(total - size) <= 0.12 * size for total in recent):
            return newest_first
        # A free is a whole buffer, so a block of the same size is the best evidence there is.
        same_size = [
            block for block in (doomed if enough else ranked) if abs(block.size - size) <= 0.12 * size
        ]
        return same_size[:1] + ranked
