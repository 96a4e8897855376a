"""What a window left that is only garbage: the frames of a test that raised, and reference cycles."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable

from .._holders.garbage import collect_and_name
from .._model.accuracy import PEAK_ACCURACY, SMALLEST_STEP
from .._model.allocations import BlockKind
from .._model.capture import Share
from .._model.kinds import Cause
from .history import FIRST_FULL_SEARCH, SweepHistory
from .levels import Levels, change
from .stock import Stock
from .window import Window

_HAS_GENERATIONS = sys.version_info < (
    3,
    14,
)  # later, part of the old objects goes with each young collection
_MOST_FRUITLESS = 2  # full collections in a sweep, unless far more has stayed since
_OWN_TABLES = 3  # objects have up to so many bytes from malloc for each of their own


class Collector:
    """For one window. Each step frees something, and labels the shares that went."""

    def __init__(
        self, levels: Levels, window: Window, stock: Stock, history: SweepHistory, *, has_raised: bool
    ) -> None:
        self._levels = levels
        self._window = window
        self._stock = stock
        self._history = history
        self._has_raised = has_raised
        self._has_seen_all = False  # of the window's objects

    def collect_young(self) -> None:
        if not self._window.request.is_careful and not self._history.has_cycles:
            self._has_seen_all = _HAS_GENERATIONS and promotions() == self._window.promotions
            self.release(lambda: gc.collect(1))

    def is_worth_collecting(self, on_host: int, on_device: int) -> bool:
        """A full collection takes 100 to 300 ms with torch imported."""
        history, stayed = self._history, max(0 if self._has_seen_all else on_host, on_device)
        is_tried = (
            history.fruitless_collections >= _MOST_FRUITLESS and stayed <= 2 * history.largest_fruitless
        )
        if stayed < SMALLEST_STEP or is_tried:
            return False
        is_suspect = history.has_cycles or (history.keepers >= FIRST_FULL_SEARCH and history.may_creep)
        return self._window.request.is_careful or stayed >= PEAK_ACCURACY // 2 or is_suspect

    def collect_fully(self, on_device: int) -> None:
        history, stayed = self._history, max(self._stock.unexplained, on_device)
        wants_names = (self._window.request.is_careful or history.has_cycles) and not history.cycle_types
        released = self.release(self._collect_and_name if wants_names else gc.collect)
        if released + on_device - self._window.device.may_be_held() >= stayed / 4:
            history.fruitless_collections = 0
            return
        history.fruitless_collections += 1
        history.largest_fruitless = max(history.largest_fruitless, stayed)
        history.cycle_types = history.cycle_types if history.has_cycles else ()

    def _collect_and_name(self) -> None:
        """The collector may have come by itself meanwhile, and left only pytest's garbage."""
        large = (share for share in self._stock.open_blocks if _is_exact(share))
        sizes = (block.resident for share in large for block in share.blocks)
        self._history.cycle_types = collect_and_name(min(sizes, default=0) // 2)

    def release(self, action: Callable[[], object]) -> int:
        """Returns how much of what was open it freed."""
        stock, levels = self._stock, self._levels
        if stock.unexplained < SMALLEST_STEP:
            action()
            return 0
        unexplained, before = stock.unexplained, levels.count()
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
            stock.take(-size, _of_kind(kind), **(labels if is_much or is_buffers else {}))
        return unexplained - stock.unexplained


def promotions() -> int:
    """Changes whenever young objects have become old."""
    return gc.get_count()[2]


def _is_exact(share: Share) -> bool:
    return share.kind not in (BlockKind.SAMPLE, BlockKind.OBJECT)


def _of_kind(kind: BlockKind) -> Callable[[Share], bool]:
    return lambda share: share.kind is kind
