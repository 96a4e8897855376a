"""What a window left that is only garbage: the frames of a test that raised, and reference cycles."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable

from .._holders.garbage import collect_and_name
from .._model.accuracy import PEAK_ACCURACY, SMALL_GARBAGE, SMALLEST_STEP
from .._model.allocations import BlockKind
from .._model.capture import Share
from .._model.kinds import Cause
from .history import FIRST_FULL_SEARCH, SweepHistory
from .levels import Levels, change
from .stock import Stock, total
from .window import Window

# From 3.14 on, part of the old objects can go with each young collection.
_HAS_GENERATIONS = sys.version_info < (3, 14)
_LARGEST_OBJECT = 512  # of Python's own allocator
_OWN_TABLES = 3  # objects have up to so many bytes from malloc for each of their own


class Collector:
    """For one window. Each step frees something, and labels the shares that went."""

    def __init__(
        self, levels: Levels, window: Window, stock: Stock, history: SweepHistory, *, has_raised: bool
    ) -> None:
        self.small_garbage = 0  # which is not counted as retained
        self._levels = levels
        self._window = window
        self._is_budgeted = window.request.judges_retained
        self._stock = stock
        self._history = history
        self._has_raised = has_raised
        self._has_seen_own = False  # all the objects that the window made; older ones can hold its blocks too
        self._has_seen_all = False

    @property
    def _wants_names(self) -> bool:
        return (self._is_budgeted or self._history.has_cycles) and not self._history.cycle_types

    @property
    def has_found_cycles(self) -> bool:
        """Enough that their names would be told."""
        found = total(share for share in self._stock.shares if share.cause is Cause.CYCLE)
        return found >= (1 if self._is_budgeted else SMALL_GARBAGE)

    def collect_young(self) -> None:
        """Unless the garbage has to be looked at first."""
        history, stock = self._history, self._stock
        if self._wants_names and history.collections.is_due(stock.unexplained):
            return
        self._has_seen_own = _HAS_GENERATIONS and promotions() == self._window.promotions
        self.release(lambda: gc.collect(1))
        if self.has_found_cycles and not history.has_cycles:
            history.collections.note(0, is_fruitful=True)  # so that the next case names the cycle

    def collect_if_worth_it(self, on_host: int, on_device: int) -> None:
        """A full collection takes 100 to 600 ms with torch imported."""
        history = self._history
        is_excluded = self._has_seen_own and not (history.has_cycles or self._is_budgeted)
        stayed = max(0 if is_excluded else on_host, on_device)
        if stayed < SMALLEST_STEP:
            return
        history.collections.passed_over += stayed
        is_suspect = history.has_cycles or (
            history.keepers >= FIRST_FULL_SEARCH and history.is_suspect(self._is_budgeted)
        )
        is_wanted = self._is_budgeted or stayed >= PEAK_ACCURACY // 2 or is_suspect
        if is_wanted and history.collections.is_due(stayed):
            self._collect_fully(stayed)

    def collect_before_a_search(self, *, is_urgent: bool) -> bool:
        """Or what only garbage holds would seem to be held by no object. Returns whether the search may go ahead."""
        history = self._history
        if not self._has_seen_all and (is_urgent or history.keepers >= history.next_collection_for_a_search):
            self._collect_fully(self._stock.unexplained)
            if self._stock.unexplained < SMALLEST_STEP:
                history.next_collection_for_a_search = 4 * history.keepers
        return self._has_seen_all

    def _collect_fully(self, stayed: int) -> None:
        history, stock, device = self._history, self._stock, self._window.device
        earlier = max(history.collections.passed_over - stayed, 0)
        on_device, released, unexplained = device.may_be_held(), stock.released, stock.unexplained
        objects = -gc.get_stats()[-1]["collected"]
        freed = self.release(self._collect_and_name if self._wants_names else gc.collect)
        objects += gc.get_stats()[-1]["collected"]
        # It also empties Python's free lists, which the next case fills again, so only objects are evidence.
        garbage = min(freed, objects * _LARGEST_OBJECT)
        of_earlier_cases = min(max(garbage - unexplained, 0), earlier)
        stock.freed += of_earlier_cases
        own = stock.released - released + on_device - device.may_be_held()
        found = max(own, garbage) if self._is_budgeted else own * (own >= SMALL_GARBAGE)
        is_fruitful = 4 * found >= stayed
        history.collections.note(stayed, is_fruitful=is_fruitful)
        if not is_fruitful and 2 * of_earlier_cases > earlier:  # small garbage, which piles up
            history.collections.keep_pace()
        history.cycle_types = history.cycle_types if is_fruitful or history.has_cycles else ()
        self._has_seen_all = True

    def _collect_and_name(self) -> None:
        """The collector may have come by itself meanwhile, and left only pytest's garbage."""
        large = (share for share in self._stock.open_blocks if _is_exact(share))
        sizes = (block.resident for share in large for block in share.blocks)
        self._history.cycle_types = collect_and_name(min(sizes, default=0) // 2)

    def release(self, action: Callable[[], object]) -> int:
        """Returns the bytes that it freed, older ones too, if anything was open."""
        stock, levels = self._stock, self._levels
        if stock.unexplained < SMALLEST_STEP:
            action()
            return 0
        before = levels.count()
        action()
        moved = change(before, levels.count())
        labels = {"cause": Cause.PYTEST if self._has_raised else Cause.CYCLE}
        if before.tracked:
            alive = {block.address for block in levels.tracker.blocks(self._window.number)}
            large = filter(_is_exact, stock.open_shares)
            stock.label_blocks({b.address: labels for s in large for b in s.blocks if b.address not in alive})
        if moved.unplaced < _OWN_TABLES * moved.objects:
            stock.take(-moved.unplaced, _of_kind(BlockKind.RISE), **labels)
        # The collector runs by the count of objects: it soon finds small garbage, and never hurries for buffers.
        is_much = self._has_raised or -moved.objects - moved.small >= PEAK_ACCURACY
        for kind, size in (
            (BlockKind.OBJECT, moved.objects),
            (BlockKind.SAMPLE, moved.small),
            (BlockKind.RISE, moved.unplaced),
        ):
            is_buffers = kind is BlockKind.SAMPLE and size < _OWN_TABLES * moved.objects
            if is_much or is_buffers:
                stock.take(-size, _of_kind(kind), **labels)
            else:
                self.small_garbage += stock.take(-size, _of_kind(kind))
        return max(-moved.held, 0)


def promotions() -> int:
    """Rises whenever young objects have become old."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _is_exact(share: Share) -> bool:
    return share.kind not in (BlockKind.SAMPLE, BlockKind.OBJECT)


def _of_kind(kind: BlockKind) -> Callable[[Share], bool]:
    return lambda share: share.kind is kind
