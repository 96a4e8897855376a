"""Opens, pauses and closes windows, and gives a `Capture` of each."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from .. import _regions
from .._attribution.attributor import Attributor
from .._attribution.stores import StoreFinder
from .._attribution.warmup import Warmup
from .._devices.backend import DeviceWindow
from .._devices.meter import DeviceMeter
from .._holders.growth import CensusSearch
from .._holders.roots import Roots
from .._holders.search import BlockSearch
from .._host import system
from .._host.allocators import IS_FREE_THREADED, open_heap
from .._host.poller import NativePoller
from .._host.process import LinuxProcess, open_process
from .._host.symbols import Symbols
from .._host.tracker import Tracker
from .._model.accuracy import PEAK_ACCURACY, SMALLEST_STEP
from .._model.allocations import LARGE, Block
from .._model.capture import Capture, DeviceFigures, QuietCapture, Remains
from .._model.readings import Tracked
from .._model.records import Holder
from .blind_spots import Reuse, SpikeCheck
from .causes import CauseFinder
from .child_growth import ChildLevel
from .faults import Faults
from .history import SweepHistory, sweep_that_lost
from .levels import Levels
from .limits import HIDDEN_OBJECTS, note_limits_of_rss, standing_limits
from .logs import Logs
from .mapped_files import MappingHolders
from .object_sampling import ObjectSampling
from .outlived import outlived
from .outside import OutsideWatch
from .polling import Polling
from .quiet import QuietWay
from .request import Leftovers, Request
from .settling import Settled, Settler
from .start_levels import StartLevels
from .stock import most_in_arenas
from .storing import Watches, add_leaving_lines
from .tools import Tools
from .watcher import Watcher
from .window import Window

_MOST_HISTORIES = 1024


@dataclass(slots=True, eq=False, repr=False)
class MeterOptions:
    trace: str  # auto, all or off
    may_settle: bool
    folder: str | None  # for memray's captures
    captures: str | None  # takes its place, and they are kept
    last_words: str | None  # the file in which the tracker notes its largest blocks
    tmpfs_folders: list[str]
    warn: Callable[[str], None]


class Meter:
    def __init__(
        self, options: MeterOptions, attributor: Attributor, roots: Roots, device: DeviceMeter, faults: Faults
    ) -> None:
        self.device = device
        self.symbols = Symbols()
        self.tracker = Tracker(
            off_because="tracing is switched off (--hostmem-trace=off)" if options.trace == "off" else None
        )
        self._faults = faults
        self._process = open_process()
        self._heap = open_heap()
        self._levels = Levels(self._process, self._heap, self.tracker, may_trim=options.may_settle)
        self._settler = Settler(self._levels, self.tracker)
        self._logs = Logs(
            self.tracker, options.folder, options.captures, options.warn, uses_memray=options.trace == "all"
        )
        self._outside = OutsideWatch(options.tmpfs_folders, faults)
        self.polling = Polling(self._process, self.tracker, options.last_words)
        self._watcher = Watcher(self.polling.poller, SpikeCheck(self._process), self._outside, faults)
        is_glibc = self._heap.name == "glibc"
        self._tools = Tools(
            self._levels, attributor, Warmup(attributor, self.symbols),
            BlockSearch(roots, is_glibc=is_glibc), CensusSearch(roots), faults,
            StoreFinder(roots.ownership, roots.user_files),
        )  # fmt: skip
        self._mapping_holders = MappingHolders(BlockSearch(roots, is_glibc=is_glibc), self._tools.stores)
        self._watches = Watches(self._tools.blocks, roots.user_files)
        self._histories: dict[str | None, SweepHistory] = {}
        self._objects = ObjectSampling(self.tracker)
        self._open: list[int] = []  # the innermost last
        self._newest = 0
        self._starts = StartLevels(self._levels, self.tracker)
        self._untracked: str | None = self.tracker.off_because
        self._quiet = None if options.trace == "all" else self._quiet_way()
        _regions.on_edge = self.polling.note_regions

    def _quiet_way(self) -> QuietWay | None:
        """Only where every figure is exact, since its records give no reasons."""
        process, outside = self._process, self._outside
        if not (isinstance(process, LinuxProcess) and isinstance(self.polling.poller, NativePoller)):
            return None
        if outside.children_unavailable:
            return None
        if not (self.tracker.is_on and self.tracker.is_residency_exact):
            return None
        return QuietWay(
            process, self._levels, self._starts, self._settler, self._watcher, outside, self.device
        )

    def shut_down(self) -> None:
        _regions.on_edge = None
        self._watcher.stop()
        self.tracker.shut_down()
        self.polling.close()
        self._process.close()

    def unmeasured(self) -> dict[str, str]:
        reasons = self.device.unmeasured()
        reasons |= standing_limits(self._process, self._heap, self.tracker, self._untracked)
        if self._outside.children_unavailable:
            reasons["children"] = self._outside.children_unavailable
        return reasons

    def blocks_of_open_window(self) -> list[Block]:
        return self.tracker.blocks(self._open[-1]) if self._open else []

    def holders_of(self, closed_window: int, sweep: str) -> tuple[Holder, ...]:
        return outlived(self._tools, closed_window, sweep) if self.tracker.is_on else ()

    def start_afresh(self, *, collect: bool = False) -> None:
        """Something outside any window has changed what is held."""
        if collect and self._levels.may_trim:
            gc.collect()
        self._tools.census.forget()
        for history in self._histories.values():
            history.blocks.forget()
        self._starts.forget()

    # Opening

    def open(self, request: Request) -> Window:
        history = self._histories.get(request.group) if request.group else None
        if request.is_careful and self.tracker.is_on:
            self._settler.trim()
        needs_a_count = history or request.judges_retained or request.rival or self._open
        counted = request.group and not needs_a_count and self._starts.count_for(request.group)
        if self._quiet and counted and (window := self._quiet.open(request, counted.objects)):
            self._objects.start_if_wanted(window, counted.objects, history)
        else:
            window = self._open_in_full(request, history)
        self._open.append(window.number)
        self._newest = window.number
        self.polling.test_thread = system.thread_ident()
        return window

    def _open_in_full(self, request: Request, history: SweepHistory | None) -> Window:
        unmeasured: dict[str, str] = {}
        self._choose_tracking(request)
        children = ChildLevel()
        with self._faults.step(unmeasured, "children"):
            children = self._outside.children_level()
        if (request.group or request.ignored_below) and (self.device.is_in_use or not self.tracker.is_on):
            with self._faults.step():
                self._tools.census.prepare(for_host=not self.tracker.is_on)
        memray = self._logs.start_memray(request, unmeasured) if request.group else None
        device = None
        with self._faults.step(unmeasured, "pinned", "gpu"):
            device = self.device.open((self._starts.resting or self._process.read()).locked, request.device)
        if history and self.tracker.is_on:
            with self._faults.step():
                self._watches.start(history)
        must_count = request.judges_retained or memray is not None or history is not None
        if not self.tracker.is_on:
            must_count |= request.is_careful  # which trims, too
        elif must_count:
            self._settler.trim()
        start, count, pytests = self._starts.next(request.group, must_count=must_count)
        number = self.tracker.open(logs_every_block=memray is not None)
        window = Window(request, number, count, device or DeviceWindow(0), len(sys.modules))
        window.start_at(start)
        window.children = window.most_children = children.held
        window.child_level = children
        window.pytests_since_last, window.memray, window.unmeasured = pytests, memray, unmeasured
        if IS_FREE_THREADED and self._settler.uncounted >= PEAK_ACCURACY:
            window.lower_bounds["peak"] = f"it may have reused what earlier tests left, and {HIDDEN_OBJECTS}"
        if start.tracked is None:
            reuse = Reuse(start, self._settler.stuck, self._heap)
            window.reuse = reuse if reuse.is_possible else None
        else:
            self._objects.start_if_wanted(window, start.objects, history)
            with self._faults.step():
                window.gone = history.blocks.gone(start.tracked, self.tracker) if history else 0
        self._watcher.attach(window)
        return window

    def _choose_tracking(self, request: Request) -> None:
        was_on = self.tracker.is_on
        if request.rival:
            self.tracker.suspend(request.rival)
        elif not self._open and not self.tracker.check():
            self.tracker.resume()
        if self.tracker.is_on != was_on:
            self.start_afresh()
        self._untracked = self._untracked or self.tracker.off_because

    # Pausing

    def pause(self, window: Window) -> None:
        """What happens until `resume` is not charged to this window."""
        if window.paused_at is not None:
            return
        self._watches.stop()
        self._watcher.detach(window)
        self.device.give_away(window.device)
        window.paused_at = self._levels.count()
        self.tracker.switch(0)
        window.modules -= len(sys.modules)
        with self._faults.step(window.unmeasured, "children"):
            self._outside.pause(window)
        with self._faults.step(window.unmeasured, "pinned", "gpu"):
            window.device.pause()
        self._starts.forget()

    def resume(self, window: Window) -> None:
        paused_at, window.paused_at = window.paused_at, None
        if paused_at is None:
            return
        with self._faults.step(window.unmeasured, "pinned", "gpu"):
            window.device.resume()
        with self._faults.step(window.unmeasured, "children"):
            self._outside.resume(window)
        window.modules += len(sys.modules)
        level = self._levels.count()
        self.tracker.switch(window.number)
        window.start = window.start.shifted(paused_at, level)
        reading = level.reading
        window.curve.resume(
            reading, reading.host - paused_at.reading.host, level.tracked and level.tracked.touched
        )
        self._watcher.attach(window)

    # Closing

    def abandon(self, window: Window) -> None:
        self._watches.stop()
        self._watcher.forget_window()
        if window.memray:
            window.memray.discard()
        self._objects.stop(window)
        self.tracker.close(window.number)
        self._open.remove(window.number)

    def close_if_quiet(self, window: Window) -> QuietCapture | None:
        capture = self._quiet.close(window) if self._quiet else None
        if capture:
            self._objects.stop(window)
            self._open.remove(window.number)
        return capture

    def close(self, window: Window, leftovers: Leftovers) -> Capture:
        self._watches.stop()
        self.device.give_away(window.device)
        try:
            if "peak" in window.unmeasured:  # so it holds another window's memory, or lacks its own
                raise RuntimeError("the window could not be paused or resumed")
            self.resume(window)
            self._watcher.detach(window)
            return self._capture(window, leftovers, system.now())
        finally:
            self.abandon(window)

    def _capture(self, window: Window, leftovers: Leftovers, ended: float) -> Capture:
        curve, start, last = window.curve, window.start, window.curve.last
        if window.memray:
            window.memray.stop()
        if start.tracked and not self.tracker.check():
            window.lower_bounds["peak"] = (
                f"the tracker was stopped during the test: {self.tracker.off_because}"
            )
            self._untracked = self._untracked or self.tracker.off_because
            start = window.start = start._replace(tracked=None)
        tracked = self.tracker.totals() if start.tracked else None
        wants_log = tracked and (tracked.own_peak > LARGE or window.memray)
        remains = device = settled = None
        if self._is_still(window, tracked, leftovers) and (
            device := window.device.finish_if_idle(last.locked)
        ):
            # What little stayed is pytest's report.
            remains = Remains(pytest=max(curve.height, 0) + window.pytests_since_last)
            self._starts.resting = last
            if leftovers.drop_frames and self._levels.may_trim:
                leftovers.drop_frames()
        else:
            with self._faults.step(window.unmeasured, "retained"):
                settled = self._settler.settle(window)
                self._starts.rest_at(settled.level)
        self.tracker.switch(0)
        source, log = self._logs.read(window, is_wanted=bool(wants_log), faults=self._faults)
        if log and tracked and tracked.own_peak >= PEAK_ACCURACY and most_in_arenas(log) >= PEAK_ACCURACY:
            self._objects.made_of_objects.add(window.request.group)
        if settled:
            with self._faults.step(window.unmeasured, "retained"):
                if log:
                    settled.stock.set_replacements_aside(log)
                self._outside.set_older_pages_aside(window, settled.stock)
                remains = self._find_causes(window, settled, leftovers)
        if device is None:
            with self._faults.step(window.unmeasured, "pinned", "gpu"):
                device = window.device.finish(last.locked, self._tools.attributor.locate)
        if device is None or "gpu" in window.unmeasured:
            device = DeviceFigures()
        if settled and remains:
            held = sum(share.bytes for share in remains.shares if share.cause not in ("cycle", "pytest"))
            window.timeline.end(ended, start.reading.host + held + remains.output - remains.freed)
        self._note_lower_bounds(window, remains)
        outside = self._outside.close(window)
        if max(outside.children, outside.tmpfs) >= SMALLEST_STEP and (sweep := window.request.group):
            with self._faults.step():
                outside = add_leaving_lines(outside, self._tools.stores, sweep)
                if window.start.tracked and window.kept_files:
                    holder = self._mapping_holders.find(
                        window.kept_files, self._outside.files.mappings(), sweep
                    )
                    outside = replace(outside, tmpfs_holder=holder)
                self.count_again()  # it has read the user's files
        return Capture(
            first=window.first,
            last=last,
            started=system.wall_time(window.began),
            duration=ended - window.began,
            splits_rss=self._process.splits_rss,
            rise=curve.highest,
            possible_rise=curve.possible,
            rises=curve.log(),
            timeline=window.timeline.samples(ended - window.began),
            source=source,
            log=log,
            memray_file=window.memray.path if window.memray and window.memray.is_kept else None,
            reusable=tracked.touched - start.tracked.touched if tracked and start.tracked else 0,
            is_residency_exact=self.tracker.is_residency_exact and tracked is not None,
            dropped=tracked.dropped - start.tracked.dropped if tracked and start.tracked else 0,
            remains=remains,
            outside=outside,
            device=device,
            lower_bounds=window.lower_bounds,
            unmeasured=window.unmeasured,
        )

    def _is_still(self, window: Window, tracked: Tracked | None, leftovers: Leftovers) -> bool:
        request, before = window.request, window.start.tracked
        if request.judges_retained or self._starts.is_count_due or (request.is_careful and not tracked):
            return False
        if leftovers.drop_frames and not leftovers.is_skipped:  # its objects may fill free pools
            return False
        moved = tracked.large + tracked.small - before.large - before.small if tracked and before else 0
        return (
            max(abs(moved), abs(window.curve.height)) < SMALLEST_STEP and request.group not in self._histories
        )

    def _find_causes(self, window: Window, settled: Settled, leftovers: Leftovers) -> Remains:
        group = window.request.group
        history = self._histories.pop(group, None) or SweepHistory(window.number, self._newest)
        history.cases += 1
        history.cases_to_sample = max(history.cases_to_sample - 1, 0)
        kept = settled.stock.unexplained
        remains = CauseFinder(self._tools, window, settled, leftovers, history).find()
        if remains.freed >= SMALLEST_STEP and self.tracker.is_on:
            remains = replace(remains, freed_from=sweep_that_lost(self._histories, self.tracker))
        if kept >= SMALLEST_STEP or leftovers.drop_frames:
            self.count_again()  # searching and collecting have moved things
        if group and history.is_worth_keeping:
            self._histories[group] = history
            if len(self._histories) > _MOST_HISTORIES:
                del self._histories[next(iter(self._histories))]
        return remains

    def _note_lower_bounds(self, window: Window, remains: Remains | None) -> None:
        bounds = window.lower_bounds
        if self._watcher.death and not self._outside.children_unavailable:
            bounds["children"] = self._watcher.death
        if window.start.tracked and self.tracker.is_residency_exact:
            return
        note_limits_of_rss(window, remains.freed if remains else 0, may_trim=self._levels.may_trim)
        if self._watcher.death:
            bounds["categories"] = self._watcher.death

    def count_again(self) -> None:
        """After work of our own, whose caches must not pass for the next test's objects."""
        self._starts.rest_at(self._levels.count())
