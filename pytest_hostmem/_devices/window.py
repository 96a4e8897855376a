"""One window's figures from the ledger. They need no driver, and a back end adds what only that can tell."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from .._host.device_levels import Level, Levels, Rise, read_levels
from .._model.accuracy import PEAK_ACCURACY
from .._model.allocations import AllocationLog
from .._model.capture import DeviceFigures
from .._model.device import Card, DeviceUsage
from .._model.kinds import Cause
from .._model.retained import RetainedMemory
from .backend import NOTHING_RETAINED, UNTOUCHED, DeviceLevels, DeviceWindow, Locate
from .frameworks import PrivatePools, is_getting_ready, wait_for_queued_frees
from .pool_blocks import PoolWindow

_UNSEEN_POOL = "the pool of this version of a framework does not tell its blocks from its cache"


class _Figures(NamedTuple):
    """A window's figures for one kind of memory, without warm-up."""

    in_use: int  # at its highest
    peak: int  # the same, or with the pools' growth if that is more
    retained: int
    released: int
    warmup: int


class LedgerWindow(DeviceWindow):
    def __init__(self, private_pools: PrivatePools, locked: int) -> None:
        super().__init__(locked)
        self._private_pools = private_pools
        self._blocks = PoolWindow()
        self._gpu, self._pinned = Rise(), Rise()
        self._cards: dict[int, Rise] = {}
        self._has_new_segments = False
        self._both_peak = 0  # mlock and CUDA at one moment
        self._before_collecting = 0  # what had stayed on the GPU
        self._start: Levels | None = read_levels(restart=True)  # None while it is paused

    def _end(self) -> Levels:
        start, end, self._start = self._start, read_levels(), None
        if start is not None and start != end:
            self._gpu.add(start.gpu, end.gpu)
            self._pinned.add(start.pinned, end.pinned)
            self._has_new_segments |= end.segments > start.segments
            before = dict(start.by_card())
            for index, level in end.by_card():
                self._cards.setdefault(index, Rise()).add(before.get(index, Level()), level)
        return end

    def _changes(self) -> tuple[Level, Level]:
        """The change in GPU and in pinned memory so far."""
        if self._start is not None:
            self._end()
            self._start = read_levels(restart=True)
        return self._gpu.change, self._pinned.change

    def sample(self, locked: int) -> DeviceLevels:
        super().sample(locked)
        start, now = self._start, read_levels()
        if start is not None and locked > self._locked_base:
            by_cuda = self._pinned.change.held + now.pinned.held - start.pinned.held
            self._both_peak = max(self._both_peak, locked - self._locked_base + by_cuda)
        return locked + now.pinned.taken, max(now.gpu.taken, now.gpu.in_use)

    def pause(self) -> None:
        super().pause()
        self._blocks.pause()
        self._end()

    def resume(self) -> None:
        super().resume()
        self._blocks.resume()
        self._start = self._start or read_levels(restart=True)

    def figures_if_unused(self) -> DeviceFigures | None:
        return (
            UNTOUCHED if not self._cards and read_levels() == self._start and not self._pinned.held else None
        )

    def settle(self) -> None:
        def stayed() -> tuple[bool, bool]:
            gpu, pinned = self._changes()
            return gpu.in_use > 0, pinned.in_use > 0

        if any(stayed()):
            wait_for_queued_frees(stayed)
        if self._has_new_segments:
            self._private_pools.update()
        self._before_collecting = self._changes()[0].in_use

    def pinned_cache(self) -> int:
        change = self._changes()[1]
        return max(change.taken - change.in_use, 0)

    def finish_if_idle(self, locked: int, locate: Locate) -> DeviceFigures | None:
        is_idle = super().finish_if_idle(locked, locate) and not self.started_runtime()
        return self.finish(locked, locate, NOTHING_RETAINED) if is_idle else None

    def finish(self, locked: int, locate: Locate, retained: RetainedMemory) -> DeviceFigures:
        levels, evidence = self._end(), self._blocks.close()
        locked_change = locked - self._locked_base
        if self._gpu == self._pinned == Rise() and not (locked_change or self._locked_peak):
            return UNTOUCHED

        gpu = _figures("gpu", self._gpu, evidence.gpu, retained)
        pinned = _figures("pinned", self._pinned, evidence.pinned, retained)
        pool, pinned_change = self._pinned, pinned.retained - pinned.released + locked_change
        usage = DeviceUsage(
            gpu_retained=gpu.retained,
            gpu_released=gpu.released,
            gpu_live_peak=gpu.in_use,
            gpu_live_retained=gpu.retained,
            gpu_collected=max(self._before_collecting - max(self._gpu.change.in_use, 0), 0),
            gpu_warmup=gpu.warmup + max(self._gpu.change.aside, 0),
            pinned_retained=max(pinned_change, 0),
            pinned_released=max(-pinned_change, 0),
            pinned_cached=self.pinned_cache(),
            pinned_rounded=pool.pooled,
            pinned_asked=pool.pooled - pool.rounding if pool.rounding > 0 else None,
            cards=tuple(
                Card(
                    index,
                    min(rise.in_use, gpu.in_use),
                    min(max(rise.change.in_use, 0), gpu.retained),
                    rise.held,
                )
                for index, rise in sorted(self._cards.items())
                if rise.in_use or rise.held
            ),
        )
        stacks = (row.stack for log in (evidence.gpu, evidence.pinned) if log for row in log.allocations)
        warm = frozenset(
            each for each in stacks if each in retained.device_warmup_stacks or is_getting_ready(each)
        )
        figures = DeviceFigures(
            pinned_peak=max(pinned.peak, self._locked_peak, self._both_peak, pinned_change),
            gpu_peak=gpu.peak,
            usage=usage,
            evidence=replace(evidence, warmup=warm, cache=gpu.peak - gpu.in_use),
        )
        return _without_a_pool(figures, usage) if levels.has_unseen_pool else figures


def _figures(memory: str, rise: Rise, log: AllocationLog | None, retained: RetainedMemory) -> _Figures:
    """Combines the levels with the cohorts.

    The levels are exact, but what a test frees of older blocks lowers them. The cohorts only sample small blocks.
    """
    warmup = sum(size for site, size in retained.device_warmup if site.memory == memory)
    in_use, held = rise.in_use, rise.held
    scratch = [is_getting_ready(row.stack) for row in log.allocations] if log else []
    if log and (warmup or any(scratch)):  # the peak may have come before the warm-up, or with it
        own = [
            not (each or row.stack in retained.device_warmup_stacks)
            for each, row in zip(scratch, log.allocations, strict=True)
        ]
        aside = warmup + _highest(log, scratch)
        in_use, held = max(in_use - aside, min(in_use, _highest(log, own))), held - aside
    kept = sum(
        size
        for site, size in retained.shares
        if site.memory == memory and site.cause not in (Cause.CYCLE, Cause.PYTEST)
    )
    change = rise.change.in_use - warmup
    stayed = kept if kept > max(change, 0) + PEAK_ACCURACY else max(change, 0)
    return _Figures(in_use, max(in_use, held), stayed, max(stayed - change, 0), warmup)


def _highest(log: AllocationLog, is_counted: list[bool]) -> int:
    sizes, total, highest = [0] * len(is_counted), 0, 0
    for moment in log.moments:
        for row, _, size in moment:
            total += (size - sizes[row]) * is_counted[row]
            sizes[row] = size
        highest = max(highest, total)
    return highest


def _without_a_pool(figures: DeviceFigures, usage: DeviceUsage) -> DeviceFigures:
    """The figures where a pool is unseen. Its cache then looks like blocks in use, and hides what is taken from it."""
    return replace(
        figures,
        usage=replace(usage, gpu_retained=None, gpu_live_retained=0, pinned_retained=None),
        unmeasured=dict.fromkeys(("gpu_retained", "pinned_retained"), _UNSEEN_POOL),
        lower_bounds=dict.fromkeys(("gpu_peak", "pinned"), _UNSEEN_POOL),
    )
