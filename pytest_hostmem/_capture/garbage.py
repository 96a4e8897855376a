"""What a window left that is only garbage: the frames of a test that raised, and reference cycles."""

from __future__ import annotations

import gc
from collections.abc import Callable, Set

from .._holders.garbage import NO_CYCLE
from .._holders.search import BlockSearch
from .._host.generations import ObjectMark
from .._model.accuracy import PEAK_ACCURACY, SMALL_GARBAGE, SMALLEST_STEP
from .._model.allocations import BlockKind
from .._model.capture import Share
from .._model.kinds import Cause
from .history import FIRST_FULL_SEARCH, TELLING, Keeper, SweepHistory
from .levels import Change, Levels, change
from .stock import Stock, total
from .window import Window

_LARGEST_OBJECT = 512  # of Python's own allocator
_LARGE_LEFTOVER = PEAK_ACCURACY // 2  # worth a full collection in any case
_OWN_TABLES = 3  # objects have up to so many bytes from malloc for each of their own


class Collector:
    """For one window. Each step frees something, and labels the shares that went."""

    def __init__(
        self, levels: Levels, window: Window, stock: Stock, history: SweepHistory, search: BlockSearch
    ) -> None:
        self.small_garbage = 0  # which is not counted as retained
        self.counted_garbage = 0  # the objects that bring Python's next collection nearer
        self.has_seen_all = False
        self.has_seen_own = False  # all the objects that the window made; older ones can hold its blocks too
        self.test_collected = window.count.mark.has_had_a_full_collection()
        self.is_young = not window.count.mark.have_objects_aged()
        self._levels = levels
        self._window = window
        self._is_budgeted = window.request.judges_retained
        self._stock = stock
        self._history = history
        self._search = search
        self._cause = Cause.CYCLE

    @property
    def _wants_names(self) -> bool:
        return (self._is_budgeted or self._history.has_cycles) and not self._history.cycle.types

    @property
    def has_found_cycles(self) -> bool:
        """Enough that their names would be told."""
        found = total(share for share in self._stock.shares if share.cause is Cause.CYCLE)
        return found >= (1 if self._is_budgeted else SMALL_GARBAGE)

    def drop_frames(self, drop: Callable[[], None]) -> None:
        """All garbage of a test that raised is pytest's."""
        self._cause = Cause.PYTEST
        self._release(drop)

    def collect_replaced(self) -> None:
        """A value that takes the place of the last case's has a holder, but what piles up is garbage."""
        history, stock = self._history, self._stock
        last, history.last_keeper = history.last_keeper, Keeper(self._window.number, self._window.count.mark)
        stayed = stock.unexplained
        if last is None or not history.replacements.is_due(stayed):
            history.replacements.pass_over(stayed)
            return
        self._collect_since(last.mark, last.window)
        if stayed - stock.unexplained >= TELLING * stayed:
            history.replacements.succeeded()
        else:
            history.replacements.failed(stayed)

    def collect_own(self) -> None:
        """Among the objects that the window made."""
        if not self.has_seen_own:
            self._collect_since(self._window.count.mark)

    def _collect_since(self, mark: ObjectMark, earlier: int | None = None) -> None:
        history, stayed = self._history, self._stock.unexplained
        self.has_seen_own = mark.make_young()
        if not (self._wants_names and history.namings.is_due(stayed)):
            history.namings.pass_over(stayed)
            self._release(mark.collect, earlier)
        elif self.has_seen_own:  # or a full collection has to look at it
            self._release(lambda: self._name_and(mark.collect), earlier)
            if not (self.has_found_cycles and history.cycle.types):
                history.namings.failed(stayed)
                history.cycle = NO_CYCLE
        elif not history.collections.is_due(stayed):
            self._release(mark.collect, earlier)
        if self.has_found_cycles and not history.has_cycles:
            history.collections.succeeded()  # so that the next case names the cycle

    def collect_if_worth_it(self, on_host: int, on_device: int) -> None:
        history = self._history
        is_expected = history.has_cycles or self._is_budgeted
        stayed = max(on_host if is_expected or not self.has_seen_own else 0, on_device)
        if stayed < SMALLEST_STEP:
            return
        is_suspect = history.keepers >= FIRST_FULL_SEARCH and history.is_suspect(self._is_budgeted)
        if (is_expected or is_suspect or stayed >= _LARGE_LEFTOVER) and history.collections.is_due(stayed):
            self.collect_fully(stayed)
        else:
            history.collections.pass_over(stayed)

    def collect_fully(self, stayed: int) -> None:
        """It takes 100 to 600 ms with torch imported."""
        history, stock, device = self._history, self._stock, self._window.device
        on_device, released, unexplained = device.may_be_held(), stock.released, stock.unexplained
        garbage = self._release((lambda: self._name_and(gc.collect)) if self._wants_names else gc.collect)
        self.has_seen_all = True
        earlier = history.collections.passed_over
        of_earlier_cases = min(max(garbage - unexplained, 0), earlier)
        stock.freed += of_earlier_cases
        own = stock.released - released + on_device - device.may_be_held()
        found = max(own, garbage) if self._is_budgeted else own * (own >= SMALL_GARBAGE)
        if found >= TELLING * stayed:
            history.collections.succeeded()
            return
        # Small garbage that was left for longer would pass for a leak.
        history.collections.failed(stayed, waits_longer=2 * garbage <= earlier + stayed)
        history.cycle = history.cycle if history.has_cycles else NO_CYCLE

    def _name_and(self, collect: Callable[[], int]) -> int:
        """The collector may have come by itself meanwhile, and left only pytest's garbage."""
        self._history.cycle = self._search.cycle(self._stock.open_blocks, collect)
        return collect()

    def _release(self, action: Callable[[], int | None], earlier: int | None = None) -> int:
        """A collection gives its count of objects. Returns their bytes, older ones' too, if anything was open.

        `earlier`: the window of a case whose blocks this one's may have replaced.
        """
        stock, levels = self._stock, self._levels
        if stock.unexplained < SMALLEST_STEP:
            action()
            return 0
        if levels.tracker.is_on and any(map(_is_exact, stock.open_blocks)):
            stock.drop_all_but({block.address for block in levels.tracker.blocks(self._window.number)})
        replaced = levels.tracker.blocks(earlier) if earlier else []
        before = levels.count()
        # It also empties Python's free lists, which the next case fills again, so only the count is evidence.
        at_most = (action() or 0) * _LARGEST_OBJECT
        moved = change(before, levels.count())
        alive = (
            {block.address for block in levels.tracker.blocks(self._window.number)}
            if before.tracked
            else set()
        )
        if before.tracked:
            large, labels = filter(_is_exact, stock.open_shares), {"cause": self._cause}
            stock.label_blocks({b.address: labels for s in large for b in s.blocks if b.address not in alive})
        if earlier:
            left = {block.address for block in levels.tracker.blocks(earlier)}
            stock.label_successors((b for b in replaced if b.address not in left), cause=self._cause)
        self.counted_garbage += min(self._take_small(moved, alive), at_most)
        return min(max(-moved.held, 0), at_most)

    def _take_small(self, moved: Change, alive: Set[int]) -> int:
        """What went and had no block of its own. Returns the part that was objects, and not their buffers."""
        is_retained = self._cause is Cause.PYTEST or -moved.objects - moved.small >= PEAK_ACCURACY
        objects = 0
        for kind, size in (
            (BlockKind.OBJECT, -moved.objects),
            (BlockKind.SAMPLE, -moved.small),
            (BlockKind.RISE, -moved.unplaced),
        ):
            is_buffers = kind is not BlockKind.OBJECT and size > _OWN_TABLES * -moved.objects
            labels = {"cause": self._cause} if is_retained or is_buffers else {}
            taken = self._stock.take(size, _freed(kind, alive), **labels)
            taken += self._stock.take(size - taken, _of_kind(kind), **labels)
            self.small_garbage += 0 if labels else taken
            objects += 0 if is_buffers else taken
        return objects


def _is_exact(share: Share) -> bool:
    return share.kind not in (BlockKind.SAMPLE, BlockKind.OBJECT)


def _of_kind(kind: BlockKind) -> Callable[[Share], bool]:
    return lambda share: share.kind is kind


def _freed(kind: BlockKind, alive: Set[int]) -> Callable[[Share], bool]:
    return lambda share: share.kind is kind and alive.isdisjoint(block.address for block in share.blocks)
