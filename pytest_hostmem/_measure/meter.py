"""Opens and closes windows, and turns each into a record."""

from __future__ import annotations

import dataclasses
import gc
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .. import _system
from .._attribution.attributor import Attributor
from .._attribution.ownership import Ownership
from .._attribution.rules import Rules
from .._probes.heap import open_heap
from .._probes.process import open_process
from .._records.model import Resident, TestRecord
from .._sizes import MiB
from .aftermath import NOTICEABLE, Account, Aftermath, Leftovers
from .device import DeviceMeter
from .explanation import Explanation, explain
from .family import FamilyWatch
from .garbage import CollectorPaused
from .holders import HolderSearch
from .inquiry import Inquiry
from .sampler import Sampler
from .settling import Level, Leveller
from .threads import Threads, faults_and_waits
from .tracing import Tracing, TracingPolicy
from .warmup import Claim, Signs, WarmUp
from .window import SpikeCheck, Watcher, Window


@dataclass(slots=True)
class Request:
    """What the hooks know about a window before it opens."""

    group: str | None = None  # the cases that are judged together; None outside tests
    careful: bool = False  # a verdict depends on the figures, so no step is skipped to save time
    judges_peak: bool = False
    needs_events: bool = False  # a budget needs the allocations traced
    trace_driver: bool = False
    pinned_budget: bool = False
    rival: Callable[[], str | None] = lambda: None  # why this test must not be traced
    timeout: Callable[[], float | None] = lambda: None
    watcher: Watcher | None = None


@dataclass(slots=True, eq=False)
class Measuring:
    """An open window."""

    request: Request
    window: Window
    tracing: Tracing | None
    modules: int
    faults: int
    children: int
    paused_at: Level | None = None
    trimmed: int = 0
    unmeasured: dict[str, str] = field(default_factory=dict)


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
        self._ownership = ownership
        self._rules = rules
        self._policy = policy
        self._may_settle = may_settle
        self.device = device
        self._process = open_process()
        self._heap = open_heap()
        self._leveller = Leveller(self._process, self._heap, may_trim=may_settle)
        self._aftermath = Aftermath(self._leveller, search, may_settle=may_settle)
        self.threads = Threads(ownership)
        self._spikes = SpikeCheck(self._process)
        self._sampler = Sampler(on_fault)
        self._family = FamilyWatch(self._sampler.children)
        self._warmup = WarmUp()
        self._inquiries: dict[str, Inquiry] = {}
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
        inquiry = self._inquiries.get(request.group) if request.group else None
        unmeasured: dict[str, str] = {}
        tracing = self._policy.start(request, inquiry, unmeasured) if request.group else None
        children = self._family.held_now()
        faults = self.threads.adopt_caller()
        self._spikes.refresh(older_than=0.1)
        resting, self._resting = self._resting, None
        locked = (resting.reading if resting else self._process.read()).locked
        device = self.device.open(
            locked, trace_driver=request.trace_driver, pinned_budget=request.pinned_budget
        )
        if resting is None or tracing or request.careful:
            resting = self._leveller.level()
        with self._sampler.lock:
            self._process.reset_high()
            start = resting._replace(reading=self._process.read())
            if abs(start.reading.host - resting.reading.host) >= 4 * NOTICEABLE:
                start = self._leveller.level()
                self._process.reset_high()
            window = self._sampler.window = Window(start, self.threads, self._spikes, self._process, device)
            window.watcher = request.watcher
        return Measuring(request, window, tracing, len(sys.modules), faults, children, unmeasured=unmeasured)

    def pause(self, measuring: Measuring) -> None:
        """What happens until `resume` is not charged to this window."""
        if measuring.paused_at is not None:
            return
        window = self._detach(measuring)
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
            self._sampler.window = window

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
        self._sampler.window = None
        if measuring.tracing:
            measuring.tracing.discard()

    def _detach(self, measuring: Measuring) -> Window:
        with self._sampler.lock:
            self._sampler.window = None
            measuring.window.sample(at_edge=True)
        return measuring.window

    def close(
        self, measuring: Measuring, record: TestRecord, parameters: Mapping[str, object], leftovers: Leftovers
    ) -> TestRecord:
        """Returns the record with its figures filled in."""
        with CollectorPaused():  # a collection in the middle of settling would hide the cycles that it frees
            return self._close(measuring, record, parameters, leftovers)

    def _close(
        self, measuring: Measuring, record: TestRecord, parameters: Mapping[str, object], leftovers: Leftovers
    ) -> TestRecord:
        self.resume(measuring)
        window, request = self._detach(measuring), measuring.request
        duration, rss_end = _system.now() - window.began, window.last
        faults = faults_and_waits()[0] - measuring.faults
        if measuring.tracing:
            measuring.tracing.stop()
            window.last = self._process.read()
        imported = len(sys.modules) > measuring.modules
        inquiry = self._inquiries.get(request.group or "") or Inquiry()
        account = self._aftermath.settle(window, leftovers, careful=request.careful)
        attributor = Attributor(self._ownership, self._rules, parameters)
        if request.group or self._is_more_than_imports(window, account, attributor):
            self._aftermath.explain(account, window, leftovers, inquiry, careful=request.careful)
        device = window.device.finish(account.level.reading.locked, attributor.locate)
        if device.readbacks:
            attributor = Attributor(self._ownership, self._rules, parameters, device.readbacks)

        account.set_aside_pinned_cache(window.device.pinned_cache())
        claim = Claim({}, 0)
        if account.unexplained >= NOTICEABLE or (imported and window.peak >= MiB):
            threads = rss_end.threads - window.start.reading.threads
            signs = Signs(imported, threads, rss_end.file - window.first.file, device.started_cuda)
            claim = self._warmup.claim(window, signs, attributor, account.unexplained)
            account.warmup = min(account.unexplained, claim.total)
        if request.group:
            self._aftermath.search_everywhere(account, inquiry)
        account.trimmed += measuring.trimmed
        window.plot_end(window.start.reading.host + account.held + account.output)
        kept = account.kept()
        found = explain(
            window, account, claim, attributor, measuring.tracing, record.budgets, measuring.unmeasured
        )
        if request.group:
            self._learn(request.group, inquiry, measuring, found, account, faults, duration)
        # Attribution parses source, which is a little memory; a search or a trace is more.
        attributed = bool(window.ledger.risen and self._leveller.allowance)
        self._resting = None if account.disturbed or measuring.tracing or attributed else account.level
        return dataclasses.replace(
            record,
            peak=found.peak,
            retained=kept.live + kept.native + kept.cycle,
            warmup=account.warmup,
            rss_start=window.first.rss,
            rss_end=rss_end.rss,
            pinned_peak=device.pinned_peak,
            gpu_peak=device.gpu_peak,
            children_peak=self._family.peak(window, measuring.children),
            unmeasured=measuring.unmeasured | device.unmeasured,
            sites=found.sites,
            started=round(_system.wall_time(window.began), 4),
            duration=round(duration, 4),
            host_start=window.first.host,
            rss_parts=Resident(*rss_end[:4]) if self._process.splits_rss else None,
            lower_bound=found.lower_bound or (None if self._may_settle else "settling is switched off"),
            attribution=found.method,
            traced=found.traced_the_kept,
            category_peaks=found.category_peaks,
            category_sites=found.category_sites,
            timeline=window.timeline.samples(duration),
            kept=kept,
            kept_sites=found.kept_sites,
            holders=tuple(account.holders),
            regrowths=found.regrowths,
            segments=self._family.segments_left(window) if request.group else (),
            device=device.usage,
        )

    def _is_more_than_imports(self, window: Window, account: Account, attributor: Attributor) -> bool:
        """Nearly every collected file keeps a little, and a search after each would take quadratic time."""
        if account.held < 4 * MiB:
            return False
        risen = window.ledger.risen.items()
        return account.held - sum(size for o, size in risen if attributor.of_origin(o).importing) >= 4 * MiB

    def _learn(
        self,
        group: str,
        inquiry: Inquiry,
        measuring: Measuring,
        found: Explanation,
        account: Account,
        faults: int,
        duration: float,
    ) -> None:
        retained = account.live + account.unexplained + account.cycle
        if retained >= NOTICEABLE:
            inquiry.keepers += 1
            inquiry.small_objects = account.objects > retained / 2
            inquiry.located |= found.traced_the_kept
            inquiry.escaped_tracer |= measuring.tracing is not None and not found.traced_the_kept
        # Touching many times the peak is what a regrown buffer looks like from outside.
        touched = max(faults * 4096, sum(measuring.window.ledger.risen.values()))
        inquiry.may_churn |= "::" in group and touched >= max(3 * measuring.window.peak, 16 * MiB)
        inquiry.longest = max(inquiry.longest, duration)
        if inquiry.keepers or inquiry.may_churn or inquiry.fruitless_collections:
            self._inquiries[group] = inquiry
