"""Windows on a machine with an NVIDIA driver: polled levels, and the driver's events where wanted."""

from __future__ import annotations

from dataclasses import replace

from ..._model.capture import DeviceEvidence, DeviceFigures
from ..._model.device import DeviceUsage
from ..backend import UNTOUCHED, DeviceLevels, DeviceNeeds, DeviceWindow
from ..pool_blocks import PoolWindow
from ..torch_pool import UNREPORTED_PEAK
from .account import Account, Locate
from .ledger import is_still_kept
from .monitor import CardReading, Monitor, outside_rise
from .span import Span, SpanChanges, starts_cuda
from .tracer import Tracer
from .warmup import FirstUses, looks_like_first_use

_IDLE = SpanChanges()
_NOT_FOUND = (
    "NVML cannot find this process (in a container, try --pid=host); "
    "the JSON has the device-wide figure, for all processes, as gpu_device_wide"
)
_JAX_HAS_NO_BLOCKS = (
    "JAX tells how much it holds, but not who asked for it: its arrays go to the line that was running when a poll "
    "saw them, and it works ahead of Python"
)


def _uses_jax(reading: CardReading) -> bool:
    return any(framework == "jax" and pool.reserved for (framework, _), pool in reading.pools.items())


class Cuda:
    """What the windows of one process share. Raises Unavailable where the driver cannot be used."""

    def __init__(self, *, trace_driver: bool) -> None:
        self._traces_all = trace_driver
        self.monitor = Monitor(on_initialised=lambda reading: self.warmup.note_initialised(reading))
        self.warmup: FirstUses = FirstUses(self.monitor.driver)
        self.tracer = Tracer(whole_run=trace_driver)
        self.traced_windows = 0  # open or paused

    @property
    def is_in_use(self) -> bool:
        return self.monitor.latest.contexts > 0

    def machine(self) -> dict[str, str]:
        return self.monitor.nvml.machine()

    def open(self, locked: int, needs: DeviceNeeds) -> DeviceWindow:
        self.monitor.adopt_after_fork()
        trace = self._traces_all or needs.calls or needs.pinned or needs.retained or needs.gpu
        trace |= self.monitor.frameworks.torch.uses_drivers_pool  # nothing else tells of its blocks
        # Tracing goes on through a nested fixture, or the test would miss what that frees.
        return CudaWindow(self, locked, needs, trace=trace or self.traced_windows > 0)

    def levels(self, locked: int) -> DeviceLevels:
        self.monitor.adopt_after_fork()
        reading = self.monitor.read()
        if self.monitor.failure is not None:
            return None, None
        return locked + reading.pinned + self.tracer.registered(), reading.gpu

    def unmeasured(self) -> dict[str, str]:
        reasons = {}
        if self.monitor.failure is not None:
            reasons["gpu"] = reasons["pinned"] = self.monitor.failure
        elif self.monitor.latest.gpu is None:
            reasons["gpu"] = _NOT_FOUND
        if self.tracer.reason is not None:
            reasons["cuda"] = self.tracer.reason
        return reasons

    def close(self) -> None:
        self.monitor.close()
        self.warmup.close()
        self.tracer.close()


class CudaWindow(DeviceWindow):
    def __init__(self, cuda: Cuda, locked: int, needs: DeviceNeeds, *, trace: bool) -> None:
        super().__init__(locked)
        self._cuda, self._monitor = cuda, cuda.monitor
        self._account = Account() if trace else None
        self._needs = needs
        self._tally = SpanChanges()
        self._both_peak = 0  # mlock and CUDA at one moment
        self._span: Span | None = None
        self._before_settling: CardReading | None = None
        self._nothing_stayed = self._has_tally = False
        cuda.traced_windows += trace
        self._blocks = PoolWindow()
        with self._monitor:
            self._monitor.frameworks.cupy.watch()
            start = self._monitor.read_unless_fresh()
            if needs.pinned and start.contexts:
                self._monitor.frameworks.empty_pinned_caches()
                start = self._monitor.read()
            self._begin(start)

    def _begin(self, start: CardReading) -> None:
        if self._account is not None:
            self._cuda.tracer.begin(self._account)
        self._span = Span(self._monitor, self._cuda.warmup, start, self._needs)
        self._monitor.watch(self._span.observe)

    def _end(self, span: Span, reading: CardReading) -> None:
        self._monitor.watch(None)
        self._span = None
        self._tally.extend(span.close(reading, self._cuda.tracer.end() if self._account else None))
        self._has_tally = self._tally != _IDLE

    def sample(self, locked: int) -> DeviceLevels:
        super().sample(locked)
        span, latest = self._span, self._monitor.latest
        if span is not None:
            if locked > self._locked_base:
                by_cuda = self._tally.pinned_change + latest.pinned - span.start.pinned
                self._both_peak = max(self._both_peak, locked - self._locked_base + by_cuda)
            if self._account is not None:
                self._cuda.tracer.drain()
        return locked + latest.pinned, latest.gpu

    def pause(self) -> None:
        super().pause()
        self._blocks.pause()
        with self._monitor:
            if self._span is not None:
                self._end(self._span, self._monitor.read())

    def resume(self) -> None:
        super().resume()
        self._blocks.resume()
        with self._monitor:
            if self._span is None:
                self._begin(self._monitor.read())

    def figures_if_unused(self) -> DeviceFigures | None:
        start = self._span.start if self._span else None
        if self._account is not None or start is None or start.contexts or self._has_tally:
            return None
        return UNTOUCHED if self._monitor.is_still_at(start) else None

    def finish_if_idle(self, locked: int) -> DeviceFigures | None:
        if self._account is not None or super().finish_if_idle(locked) is None:
            return None
        if self.figures_if_unused():  # as after every test of a suite that never uses the card
            self._monitor.watch(None)
            self._blocks.close()
            return UNTOUCHED
        # Only traced calls have places.
        return None if self.stayed() else self.finish(locked, lambda stack: None)

    def stayed(self) -> int:
        stayed = 0
        with self._monitor:
            if self._span is None:
                return 0
            reading = self._span.settled_reading()
            self._span.observe(reading)
            earlier = max(self._tally.gpu_change, 0) + max(self._tally.pinned_change, 0)
            stayed = earlier + self._span.stayed(reading)
            if self._before_settling is None:
                self._before_settling, self._nothing_stayed = reading, not stayed
        return stayed

    def may_be_held(self) -> int:
        held, span, now = self.stayed_in_pools(), self._span, self._before_settling
        if span and now and (self._needs.retained or not looks_like_first_use(span.start, now)):
            held += outside_rise(span.start, self._monitor.latest)
        return held

    def stayed_in_pools(self) -> int:
        stayed = self.stayed()
        with self._monitor:
            if span := self._span:
                stayed -= outside_rise(span.start, self._monitor.latest) + span.in_workspaces(
                    self._monitor.latest
                )
        return max(stayed, 0)

    def started_runtime(self) -> bool:
        span, now = self._span, self._before_settling
        return self._tally.started_cuda or bool(span and now and starts_cuda(span.start, now))

    def pinned_cache(self) -> int:
        cached = self._tally.pinned_cached
        with self._monitor:
            if self._span is not None and self._before_settling is not None:
                cached += self._span.pinned_cache(self._before_settling)
        return max(cached, 0)

    def finish(self, locked: int, locate: Locate) -> DeviceFigures:
        collected = 0
        with self._monitor:
            if self._span is not None:
                before = self._before_settling
                end = before if before is not None and self._nothing_stayed else self._span.settled_reading()
                if before is not None and before is not end:
                    collected = max(before.live - max(end.live, self._span.start.live), 0)
                self._end(self._span, end)
        log, left = self._blocks.close()
        if self._account is not None:
            # Those of before a pause, such as a failure's, may have been released in teardown.
            self._account.unreleased[:] = filter(is_still_kept, self._account.unreleased)
            self._cuda.traced_windows -= 1
            if not self._cuda.traced_windows:
                self._cuda.tracer.rest()
        if self._monitor.failure is not None:
            return DeviceFigures(unmeasured=dict.fromkeys(("pinned", "gpu"), self._monitor.failure))
        change = locked - self._locked_base
        if self._account is None and not (self._has_tally or log or change or self._locked_peak):
            return UNTOUCHED
        tally, account = self._tally, None if self._account is None or self._account.gap else self._account
        outside = (
            account and not _uses_jax(self._monitor.latest) and account.on_device.at_peak()
        ) or tally.outside
        pinned = account.page_locked.at_peak() if account else tally.pinned
        evidence = DeviceEvidence(log, left, tally.workspaces, tally.cache, outside, pinned)
        return replace(self._with_events(self._figures(change, collected), locate), evidence=evidence)

    def _figures(self, locked_change: int, collected: int) -> DeviceFigures:
        tally = self._tally
        at_end = locked_change + tally.pinned_change
        pinned_change = at_end - tally.pinned_cached
        usage = DeviceUsage(
            gpu_retained=max(tally.gpu_change, 0) if tally.process_found else None,
            gpu_released=max(-(tally.gpu_change if tally.process_found else tally.live_change), 0),
            gpu_live_peak=tally.live_peak,
            gpu_live_retained=max(tally.live_change, 0),
            gpu_collected=collected,
            gpu_warmup=tally.warmup,
            gpu_device_wide=tally.device_wide,
            pinned_retained=max(pinned_change, 0) if tally.pinned_cache_known else None,
            pinned_released=max(-pinned_change, 0),
            pinned_cached=max(tally.pinned_cached, 0),
            pinned_rounded=tally.pinned_rounded,
            pinned_asked=tally.pinned_asked,
            cards=tuple(tally.cards.values()),
        )
        unmeasured = {}
        if not tally.process_found:
            unmeasured["gpu"] = _NOT_FOUND
        if tally.gpu_peak and _uses_jax(self._monitor.latest):
            unmeasured["exact_gpu_sites"] = _JAX_HAS_NO_BLOCKS
        if not tally.pinned_cache_known:
            unmeasured["pinned_retained"] = (
                "the pinned pools of CuPy and JAX do not tell live bytes from cache"
            )
        return DeviceFigures(
            pinned_peak=max(tally.pinned_peak, self._locked_peak, self._both_peak, at_end),
            gpu_peak=tally.gpu_peak if tally.process_found else None,
            usage=usage,
            unmeasured=unmeasured,
            lower_bounds={"gpu_peak": UNREPORTED_PEAK} if tally.may_be_higher else {},
        )

    def _with_events(self, figures: DeviceFigures, locate: Locate) -> DeviceFigures:
        account = self._account
        if account is None or figures.usage is None:
            return figures
        if account.gap:
            return replace(figures, unmeasured={**figures.unmeasured, "cuda": account.gap})
        # A pool's new blocks stay too, and their lines would point away from the leak.
        in_pools = {"device": self._tally.pools_moved, "pinned": self._tally.pinned_cached > 0}
        usage = replace(
            figures.usage,
            pinned_allocations=account.pinned_allocations,
            pageable_readback=account.pageable_readback,
            calls=account.calls(locate),
            kept_calls=tuple(c for c in account.kept_calls(locate) if not in_pools[c.kind.split("_")[0]]),
            unreleased=account.unreleased_by_line(locate),
            dropped_calls=account.dropped,
        )
        return replace(figures, usage=usage, readbacks=account.readbacks())
