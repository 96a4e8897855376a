"""The levels of pinned and GPU memory over an unbroken stretch of one window."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from functools import partial

from ..._model.accuracy import PEAK_ACCURACY
from ..._model.device import Card
from ..._model.frozen import frozen
from ..._model.sizes import MiB
from ..._model.stack import Stack
from ..backend import DeviceNeeds
from ..rises import PolledRises
from ..torch_pool import Pool, without_scalars
from .monitor import CardReading, Monitor, outside_rise
from .warmup import FirstUses

_sleep = partial(time.sleep)


@dataclass(slots=True)
class SpanChanges:
    """Changes from a start. A window adds up its spans."""

    gpu_peak: int = 0
    gpu_change: int = 0
    live_peak: int = 0
    live_change: int = 0
    warmup: int = 0
    pools_moved: bool = False
    device_wide: int | None = None
    process_found: bool = True
    may_be_higher: bool = False  # `gpu_peak`, since torch did not report its blocks
    pinned_peak: int = 0
    pinned_change: int = 0
    pinned_cached: int = 0
    pinned_cache_known: bool = True
    pinned_rounded: int = 0
    pinned_asked: int | None = None
    started_cuda: bool = False
    workspaces: frozenset[int] = frozenset()
    cache: int = 0  # how far the pools grew
    cards: dict[int, Card] = field(default_factory=dict)
    outside: tuple[tuple[Stack, int], ...] = ()  # polled, as is the next
    pinned: tuple[tuple[Stack, int], ...] = ()

    def extend(self, later: SpanChanges) -> None:
        if self.gpu_change + later.gpu_peak > self.gpu_peak:
            self.outside = later.outside
        if self.pinned_change + later.pinned_peak > self.pinned_peak:
            self.pinned = later.pinned
        self.workspaces |= later.workspaces
        self.cache += later.cache
        for index, card in later.cards.items():
            own = self.cards.get(index, Card(index, 0))
            peak = max(own.live_peak, own.live_retained + card.live_peak)
            rise = None if card.rise is None else max(own.rise or 0, card.rise)
            self.cards[index] = Card(index, peak, own.live_retained + card.live_retained, rise)
        self.gpu_peak = max(self.gpu_peak, self.gpu_change + later.gpu_peak)
        self.live_peak = max(self.live_peak, self.live_change + later.live_peak)
        self.pinned_peak = max(self.pinned_peak, self.pinned_change + later.pinned_peak)
        self.gpu_change += later.gpu_change
        self.live_change += later.live_change
        self.warmup += later.warmup
        self.pinned_change += later.pinned_change
        self.pinned_cached += later.pinned_cached
        self.pools_moved |= later.pools_moved
        self.started_cuda |= later.started_cuda
        self.process_found &= later.process_found
        self.may_be_higher |= later.may_be_higher
        self.pinned_cache_known &= later.pinned_cache_known
        self.device_wide = max(self.device_wide or 0, later.device_wide or 0) or None
        if later.pinned_rounded > self.pinned_rounded:
            self.pinned_rounded, self.pinned_asked = later.pinned_rounded, later.pinned_asked


@frozen
class Traced:
    """What the driver's own events say about a span. They miss no spike."""

    device_peak: int
    pinned_peak: int
    pinned_change: int
    retained_handles: int  # freed by the program, and still charged to this process
    exported_handles: int  # the same, but charged to the device only


class Span:
    """Use it inside `with monitor`."""

    def __init__(self, monitor: Monitor, warmup: FirstUses, start: CardReading, needs: DeviceNeeds) -> None:
        self._monitor, self._warmup = monitor, warmup
        self.start = self._previous = start = monitor.restart_peaks(start)
        self._census = warmup.census(start)
        self._driver_rise = self._live_rise = self._pinned_rise = self._pool_rise = self._device_wide = 0
        self._has_pinned_budget = needs.pinned
        self._outside, self._pinned = PolledRises(), PolledRises()
        self._pools_rise = 0
        self._workspaces: dict[int, int] | None = None
        self._live_by_card: dict[int, int] = {}
        self._rise_by_card: dict[int, int] = {}
        self._waits = [0.04, 0.008, 0.002]  # seconds, from the end

    def observe(self, reading: CardReading, line: Stack | None = None) -> None:
        if not reading.contexts:
            return
        start = self.start
        if reading.gpu is not None and start.gpu is not None:
            self._driver_rise = max(self._driver_rise, reading.gpu - start.gpu)
        self._device_wide = max(self._device_wide, reading.device_wide or 0)
        # JAX's level may be older than the others', and their sum then one that never was.
        in_jax = _jax_live(reading) - _jax_live(start)
        self._live_rise = max(self._live_rise, in_jax, reading.live - start.live - max(in_jax, 0))
        for key, pool in reading.pools.items():
            at_start = start.pools.get(key, Pool())
            if pool.peak > at_start.peak:
                self._live_rise = max(self._live_rise, pool.peak - at_start.live)
        self._observe_cards(reading)
        self._pools_rise = max(
            self._pools_rise, reading.reserved - _upfront(reading) - start.reserved + _upfront(start)
        )
        # JAX reports no blocks, so its arrays count with what lies outside the pools. Starting CUDA is nobody's.
        if start.contexts and reading.outside_pools is not None and start.outside_pools is not None:
            self._outside.observe(reading.outside_pools - start.outside_pools + in_jax, line)
        self._pinned.observe(reading.pinned - start.pinned)
        self._pinned_rise = max(self._pinned_rise, reading.pinned - start.pinned)
        self._observe_pinned_pool(reading)
        self._previous = reading

    def _observe_cards(self, reading: CardReading) -> None:
        start = self.start
        for key, pool in reading.pools.items():
            at_start = start.pools.get(key, Pool())
            rise = (pool.peak if pool.peak > at_start.peak else pool.live) - at_start.live
            self._live_by_card[key[1]] = max(self._live_by_card.get(key[1], 0), rise)
        for index, size in enumerate(reading.by_card):
            if size is not None:
                rise = size - (start.by_card[index] or 0 if start.by_card else 0)
                self._rise_by_card[index] = max(self._rise_by_card.get(index, 0), rise)

    def _cards(self, end: CardReading, workspaces: int) -> dict[int, Card]:
        cards = {}
        for index in {*self._live_by_card, *self._rise_by_card}:
            now, before = (
                sum(p.live for key, p in each.pools.items() if key[1] == index) for each in (end, self.start)
            )
            warm = min(workspaces, max(now - before, 0))
            workspaces -= warm
            peak, rise = max(self._live_by_card.get(index, 0) - warm, 0), self._rise_by_card.get(index)
            if peak or rise:
                cards[index] = Card(index, peak, max(now - before - warm, 0), rise)
        return cards

    def _observe_pinned_pool(self, reading: CardReading) -> None:
        pool, previous = reading.pinned_pool, self._previous.pinned_pool
        self._pool_rise = max(self._pool_rise, pool.reserved - self.start.pinned_pool.reserved)
        requests = pool.requests - previous.requests
        if requests > 0:  # even if the cache served them all, one block was at least as large as their mean
            self._pool_rise = max(self._pool_rise, (pool.handed_out - previous.handed_out) // requests)

    def stayed(self, reading: CardReading) -> int:
        start = self.start
        return (
            outside_rise(start, reading)
            + max(reading.live - start.live, 0)
            + max(reading.pinned - start.pinned, 0)
        )

    def in_workspaces(self, end: CardReading) -> int:
        """The live bytes that are cuBLAS's. Ask only once the span's work is done: they are looked for once."""
        rise = end.live - self.start.live
        if (
            self._workspaces is None
            and rise >= MiB
            and any(framework == "torch" for framework, _ in end.pools)
        ):
            self._workspaces = self._monitor.frameworks.new_workspaces()
        return max(min(sum((self._workspaces or {}).values()), rise), 0)

    def pinned_cache(self, reading: CardReading) -> int:
        """The growth of torch's pinned pool; of all pinned memory where a pool does not tell its size."""
        if reading.pinned > self.start.pinned and self._monitor.frameworks.hides_pinned_cache(reading.pools):
            return reading.pinned - self.start.pinned
        return without_scalars(reading.pinned_pool.reserved - self.start.pinned_pool.reserved)

    def settled_reading(self) -> CardReading:
        """JAX frees an array only when the work that was queued on it is done."""
        reading = self._monitor.read()
        while self._waits and _jax_live(reading) > _jax_live(self.start):
            _sleep(self._waits.pop())
            reading = self._monitor.read()
        return reading

    def close(self, end: CardReading, traced: Traced | None) -> SpanChanges:
        self.observe(end)
        tally = SpanChanges(started_cuda=starts_cuda(self.start, end))
        if end.contexts or self.start.contexts or traced:
            self._tally_gpu(tally, end, traced)
            self._tally_pinned(tally, end, traced)
        return tally

    def _tally_gpu(self, tally: SpanChanges, end: CardReading, traced: Traced | None) -> None:
        start = self.start
        live_change = end.live - start.live
        workspaces = self.in_workspaces(end)
        tally.workspaces = frozenset(self._workspaces or ())
        tally.cards, tally.cache = self._cards(end, workspaces), self._pools_rise
        tally.outside, tally.pinned = self._outside.at_peak(), self._pinned.at_peak()
        tally.live_peak = max(max(self._live_rise, live_change) - workspaces, 0)
        tally.live_change = live_change - workspaces
        tally.pools_moved = end.reserved != start.reserved
        if start.outside_pools is None or end.outside_pools is None:
            tally.process_found = False
            tally.device_wide = self._device_wide or None
            return

        retained, exported = (traced.retained_handles, traced.exported_handles) if traced else (0, 0)
        first_use = self._warmup.split(
            start, self._census, end, unreleased=retained, new_blas_handle=workspaces > 0
        )
        in_pools = workspaces + max(_upfront(end) - _upfront(start), 0)
        tally.warmup = first_use.driver + first_use.libraries + in_pools
        asked_peak = traced.device_peak - first_use.libraries - in_pools if traced else 0
        torch = self._monitor.frameworks.torch
        unreported = torch.unreported_rise() - in_pools
        if traced and torch.uses_drivers_pool:  # each of its blocks is then among the driver's events
            tally.live_peak, unreported = max(tally.live_peak, min(asked_peak, unreported)), 0
        tally.gpu_peak = max(self._driver_rise - tally.warmup, asked_peak, tally.live_peak)
        tally.may_be_higher = unreported > tally.gpu_peak + PEAK_ACCURACY
        outside = end.outside_pools - start.outside_pools - sum(first_use)
        tally.gpu_change = tally.live_change + outside + exported

    def _tally_pinned(self, tally: SpanChanges, end: CardReading, traced: Traced | None) -> None:
        start = self.start
        rounded = without_scalars(self._pool_rise)
        tally.pinned_peak = max(traced.pinned_peak if traced else self._pinned_rise, rounded)
        tally.pinned_change = traced.pinned_change if traced else end.pinned - start.pinned
        tally.pinned_cached = without_scalars(end.pinned_pool.reserved - start.pinned_pool.reserved)
        if tally.pinned_change > tally.pinned_cached and self._monitor.frameworks.hides_pinned_cache(
            end.pools
        ):
            tally.pinned_cached, tally.pinned_cache_known = tally.pinned_change, False
        tally.pinned_rounded = rounded
        if self._has_pinned_budget and tally.pinned_cached >= PEAK_ACCURACY:
            sizes = self._monitor.frameworks.pinned_requests().values()
            # Only if the tensors that are left are exactly those that the blocks were made for.
            if without_scalars(sum(1 << (size - 1).bit_length() for size in sizes)) == rounded:
                tally.pinned_asked = sum(sizes)


def _jax_live(reading: CardReading) -> int:
    return sum(pool.live for (framework, _), pool in reading.pools.items() if framework == "jax")


def _upfront(reading: CardReading) -> int:
    return sum(pool.upfront for pool in reading.pools.values())


def starts_cuda(start: CardReading, end: CardReading) -> bool:
    """JAX does most of its starting at its first array, which may come long after its context."""
    return (
        end.initialised > start.initialised or end.contexts > start.contexts or _in_jax(end) > _in_jax(start)
    )


def _in_jax(reading: CardReading) -> bool:
    return any(pool.reserved for (framework, _), pool in reading.pools.items() if framework == "jax")
