"""Opens and closes windows, and turns each into a record."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

from .._attribution.ownership import Ownership
from .._attribution.rules import Rules
from .._devices.meter import DeviceFigures, DeviceMeter
from .._holders.garbage import CollectorPaused
from .._holders.search import HolderSearch
from .._host import system
from .._host.allocators import SmallObjects, open_heap
from .._host.process import Reading, open_process
from .._model.records import Holder, Kept, Resident, TestRecord
from .aftermath import NOTICEABLE, Aftermath, Leftovers
from .blind_spots import Reuse, SpikeCheck
from .explanation import Explanation
from .family import FamilyWatch
from .inquest import Inquest
from .request import Measuring, Request
from .sampler import Sampler
from .settling import Level, Leveller
from .threads import Threads
from .tracing import TracingPolicy
from .window import Window


@lru_cache(maxsize=64)
def _kept_by_pytest(size: int, output: int, trimmed: int) -> Kept:
    return Kept(pytest=size, output=min(output, size), trimmed=trimmed)


class Meter:
    def __init__(
        self,
        ownership: Ownership,
        rules: Rules,
        search: HolderSearch,
        policy: TracingPolicy,
        device: DeviceMeter,
        *,
        may_settle: bool,
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._policy = policy
        self._may_settle = may_settle
        self.device = device
        self._process = open_process()
        self._heap = open_heap()
        self._objects = SmallObjects()  # the sampler's own
        self._leveller = Leveller(self._process, self._heap, may_trim=may_settle)
        self._aftermath = Aftermath(self._leveller, search, may_settle=may_settle)
        self.threads = Threads(ownership)
        self._spikes = SpikeCheck(self._process)
        self._sampler = Sampler(self._process, on_fault)
        self._family = FamilyWatch(self._sampler.children)
        self._inquest = Inquest(self._aftermath, ownership, rules)
        self._resting: Level | None = None  # where the last window ended, unless more has happened since
        self._sampler.start()

    def shut_down(self) -> None:
        self._sampler.stop()
        self._process.close()

    def unmeasured(self) -> dict[str, str]:
        reasons = self.device.unmeasured()
        if self._process.sampled_because:
            reasons["exact_peak"] = (
                f"peaks are sampled and can miss short spikes: {self._process.sampled_because}"
            )
        if not self._process.splits_rss:
            reasons["rss_parts"] = "file-backed pages cannot be told apart here, so they count as host memory"
        if self._heap.name == "unknown":
            reasons["heap"] = "this allocator cannot be trimmed or counted, so free heap reads as retained"
        if self._sampler.children.unavailable:
            reasons["children"] = self._sampler.children.unavailable
        return reasons

    def recount(self, *, collect: bool = False) -> None:
        """Something outside any window has changed what is held: start afresh from here."""
        if collect and self._may_settle:
            gc.collect()
        with CollectorPaused():
            self._aftermath.recount()
        self._resting = None

    def open(self, request: Request) -> Measuring:
        inquiry = self._inquest.inquiries.get(request.group or "")
        unmeasured: dict[str, str] = {}
        tracing = self._policy.start(request, inquiry, unmeasured) if request.group else None
        children = self._family.held_now()
        faults = self.threads.adopt_caller()
        self._spikes.refresh(older_than=0.1)
        resting, self._resting = self._resting, None
        locked = (resting.reading if resting else self._process.read()).locked
        device = self.device.open(locked, request.device)
        if resting is None or tracing or request.careful:
            resting = self._leveller.level()
        with self._sampler.lock:
            start = self._start_from(resting)
            window = Window(start, self.threads, self._spikes, self._process, device)
            window.watcher, window.limit = request.watcher, request.limit
            window.skims_imports = request.skims_imports
            if start.objects or self._aftermath.stuck:
                window.reuse = Reuse(start, self._aftermath.stuck, self._heap, self._objects) or None
            self._sampler.attach(window)
        return Measuring(request, window, tracing, len(sys.modules), faults, children, unmeasured=unmeasured)

    def _start_from(self, resting: Level) -> Level:
        reading = resting.reading
        if self._process.has_moved(reading):
            reading = self._process.read()
            if abs(reading.host - resting.reading.host) >= 4 * NOTICEABLE:
                resting = self._leveller.level()
                reading = resting.reading
        self._process.reset_high()
        if reading.high != reading.rss:
            reading = reading._replace(high=reading.rss)
        return Level(reading, resting.heap, resting.objects)

    def pause(self, measuring: Measuring) -> None:
        """What happens until `resume` is not charged to this window."""
        if measuring.paused_at is not None:
            return
        window = measuring.window
        self._sampler.detach(window)
        measuring.paused_at = self._leveller.level()
        trimmed = window.last.host - measuring.paused_at.reading.host
        window.ledger.fall(trimmed)
        measuring.trimmed += max(trimmed, 0)
        measuring.modules -= len(sys.modules)
        window.device.pause()
        self._resting = measuring.paused_at

    def resume(self, measuring: Measuring) -> None:
        paused_at, measuring.paused_at = measuring.paused_at, None
        if paused_at is None:
            return
        window = measuring.window
        window.device.resume()
        measuring.modules += len(sys.modules)
        measuring.children = max(measuring.children, self._family.held_now())
        level, self._resting = self._leveller.level(), None
        with self._sampler.lock:
            self._process.reset_high()
            window.resume_from(window.start.shifted(paused_at, level), self._process.read())
            self._sampler.attach(window)

    def trace_from_here(self, measuring: Measuring) -> None:
        """For a budget that the test's body has just set."""
        if measuring.tracing is None or not measuring.tracing.for_events:
            self.pause(measuring)
            if measuring.tracing:
                measuring.tracing.discard()
            measuring.request.needs_events = True
            measuring.tracing = self._policy.start(measuring.request, None, measuring.unmeasured)
            self.resume(measuring)

    def abandon(self, measuring: Measuring) -> None:
        self._sampler.attach(None)
        if measuring.tracing:
            measuring.tracing.discard()

    def close(
        self,
        measuring: Measuring,
        blank: partial[TestRecord],
        parameters: Mapping[str, object],
        leftovers: Leftovers,
    ) -> TestRecord:
        """Returns the record with its figures filled in."""
        self.resume(measuring)
        window = measuring.window
        self._sampler.detach(window)
        end = window.last
        count_heap = self._aftermath.wants_count(measuring.request, window.duration, leftovers)
        moved = end.host - window.start.reading.host
        is_still = not (count_heap or window.ledger.risen or measuring.tracing) and abs(moved) < NOTICEABLE
        if is_still and (device := window.device.finish_if_idle(end.locked)):
            # Most tests of a large suite end here. What little stayed is pytest's report.
            self._inquest.dismiss(measuring.request.group)
            self._resting = Level(end)
            kept = _kept_by_pytest(max(moved, 0), leftovers.output, measuring.trimmed)
            return self._record(measuring, blank, end, Explanation.of_a_small(window.peak), kept, device)

        if measuring.tracing:
            measuring.tracing.stop()
            window.last = self._process.read()
        with CollectorPaused():  # a collection in the middle of settling would hide the cycles that it frees
            account, found, device = self._inquest.hold(
                measuring, blank.keywords.get("budgets", ()), parameters, leftovers, count_heap=count_heap
            )
        # Attribution parses source, which is a little memory; a search or a trace is more.
        attributed = bool(window.ledger.risen and self._leveller.allowance)
        self._resting = None if account.disturbed or measuring.tracing or attributed else account.level
        return self._record(
            measuring, blank, end, found, account.kept(), device, account.warmup, tuple(account.holders)
        )

    def _record(
        self,
        measuring: Measuring,
        blank: partial[TestRecord],
        end: Reading,
        found: Explanation,
        kept: Kept,
        device: DeviceFigures,
        warmup: int = 0,
        holders: tuple[Holder, ...] = (),
    ) -> TestRecord:
        window = measuring.window
        return blank(
            peak=found.peak,
            retained=kept.live + kept.native + kept.cycle,
            warmup=warmup,
            rss_start=window.first.rss,
            rss_end=end.rss,
            pinned_peak=device.pinned_peak,
            gpu_peak=device.gpu_peak,
            children_peak=self._family.peak(window, measuring.children),
            unmeasured=measuring.unmeasured | device.unmeasured,
            sites=found.sites,
            started=round(system.wall_time(window.began), 4),
            duration=round(window.duration, 4),
            host_start=window.first.host,
            rss_parts=Resident(*end[:4]) if self._process.splits_rss else None,
            lower_bound=found.lower_bound or (None if self._may_settle else "settling is switched off"),
            attribution=found.method,
            traced=found.traced_the_kept,
            category_peaks=found.category_peaks,
            category_sites=found.category_sites,
            timeline=window.timeline.samples(window.duration),
            kept=kept,
            kept_sites=found.kept_sites,
            holders=holders,
            regrowths=found.regrowths,
            segments=self._family.segments_left(window),
            device=device.usage,
        )
