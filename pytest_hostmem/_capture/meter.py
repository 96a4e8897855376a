"""Opens, pauses and closes windows, and gives a `Capture` of each."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from .. import _regions
from .._children.following import Following
from .._devices.backend import NOTHING_RETAINED, DeviceWindow
from .._devices.meter import DeviceMeter
from .._host import system
from .._host.allocators import HAS_MIMALLOC, open_heap
from .._host.poller import NativePoller
from .._host.process import LinuxProcess, open_process
from .._host.symbols import Symbols
from .._host.tracker import Tracker
from .._leaks.holders.roots import Roots
from .._leaks.holders.search import BlockSearch
from .._leaks.warmup import FIRST_CALLS, IMPORTS, STARTING_CUDA
from .._model.accuracy import PEAK_ACCURACY, SMALLEST_STEP
from .._model.allocations import LARGE, Block
from .._model.capture import Capture, DeviceFigures, Outside, QuietCapture
from .._model.kinds import RETAINED
from .._model.readings import Reading, Tracked
from .._model.retained import RetainedMemory
from .._peaks.attributor import Attributor
from .blind_spots import Reuse, SpikeCheck
from .child_growth import ChildLevel
from .faults import Faults
from .levels import Level, Levels, change
from .limits import HIDDEN_OBJECTS, note_limits_of_rss, standing_limits
from .logs import Logs
from .loops import Loops
from .mapped_files import MappingHolders
from .outside import OutsideWatch
from .polling import Polling
from .quiet import FastPath
from .request import Leftovers, Request
from .retention import Retention
from .settling import Settled, Settler
from .watcher import Watcher
from .window import Window


@dataclass(slots=True, eq=False, repr=False)
class MeterOptions:
    trace: str  # auto, all or off
    may_settle: bool
    folder: str | None  # for memray's captures
    captures: str | None  # takes its place, and they are kept
    last_words: str | None  # the file in which the tracker notes its largest blocks
    tmpfs_folders: list[str]
    warn: Callable[[str], None]
    following: Following | None = None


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
        self.outside = self._outside = OutsideWatch(options.tmpfs_folders, faults, options.following)
        self.polling = Polling(self._process, self.tracker, options.last_words)
        self._watcher = Watcher(self.polling.poller, SpikeCheck(self._process), self._outside, faults)
        self.retention = retention = Retention(self._levels, roots, attributor, self.symbols)
        self._attributor = attributor
        self._mapping_holders = MappingHolders(
            BlockSearch(roots, retention.started, is_glibc=self._heap.name == "glibc"), retention.stores
        )
        search = BlockSearch(roots, retention.started, is_glibc=self._heap.name == "glibc", is_in_a_loop=True)
        self.loops = Loops(
            self._process, self._outside, self.tracker, roots, search, faults, retention.sample_for
        )
        self._open: list[int] = []  # the innermost last
        self._opened = 0
        self._resting: Reading | None = None  # where the last window ended, if nothing has happened since
        self._counted: Level | None = None  # without the tracker, where the allocators were last asked
        self._untracked: str | None = self.tracker.off_because
        self._quiet = None if options.trace == "all" else self._fast_path()
        _regions.on_edge = self.polling.note_regions

    def _fast_path(self) -> FastPath | None:
        """Only where every figure is exact, since its records give no reasons."""
        process, outside = self._process, self._outside
        if not (isinstance(process, LinuxProcess) and isinstance(self.polling.poller, NativePoller)):
            return None
        if outside.children_unavailable:
            return None
        if not (self.tracker.is_on and self.tracker.is_residency_exact):
            return None
        return FastPath(process, self._watcher, outside, self.device)

    def shut_down(self) -> None:
        _regions.on_edge = None
        self.loops.shut_down()
        self._watcher.stop()
        self.tracker.shut_down()
        self.polling.close()
        self._outside.shut_down()
        self._process.close()

    def unmeasured(self) -> dict[str, str]:
        reasons = self.device.unmeasured()
        reasons |= standing_limits(self._process, self._heap, self.tracker, self._untracked)
        if self._outside.children_unavailable:
            reasons["children"] = self._outside.children_unavailable
        return reasons

    def blocks_of_open_window(self) -> list[Block]:
        return self.tracker.blocks(self._open[-1]) if self._open else []

    def start_afresh(self, *, collect: bool = False) -> None:
        """Something outside any window has changed what is held."""
        if collect and self._levels.may_trim:
            gc.collect()
        self.retention.census.forget()
        self._resting = self._counted = None

    # Opening

    def open(self, request: Request) -> Window:
        if request.is_careful and self.tracker.is_on:
            self._settler.trim()
        with self._faults.step():
            self.retention.prepare(request)
        resting, self._resting = self._resting, None
        is_plain = request.group and not (request.rival or self._open)
        window = self._quiet.open(request, resting) if self._quiet and resting and is_plain else None
        window = window or self._open_in_full(request, resting)
        self._open.append(window.number)
        self.retention.begin(window)
        self.loops.begin(window)
        self.polling.test_thread = system.thread_ident()
        return window

    def _open_in_full(self, request: Request, resting: Reading | None) -> Window:
        unmeasured: dict[str, str] = {}
        self._choose_tracking(request)
        children = ChildLevel()
        with self._faults.step(unmeasured, "children"):
            children = self._outside.children_level()
        if (request.group or request.ignored_below) and not self.tracker.is_on:
            with self._faults.step():
                self.retention.census.prepare()
        memray = self._logs.start_memray(request, unmeasured) if request.group else None
        device = None
        with self._faults.step(unmeasured, "pinned", "gpu"):
            device = self.device.open((resting or self._process.read()).locked, request.device)
        if memray and self.tracker.is_on:
            self._settler.trim()
        start = self._start_level(request)
        number = self.tracker.open(logs_every_block=memray is not None)
        self._opened += 1
        window = Window(
            request, number, 2 * (number or self._opened), device or DeviceWindow(0), len(sys.modules)
        )
        window.start_at(start)
        with self._faults.step(unmeasured, "children"):
            self._outside.begin(window, children)
        window.memray, window.unmeasured = memray, unmeasured
        if HAS_MIMALLOC and self._settler.uncounted >= PEAK_ACCURACY:
            window.lower_bounds["peak"] = f"it may have reused what earlier tests left, and {HIDDEN_OBJECTS}"
        if start.tracked is None:
            reuse = Reuse(start, self._settler.stuck, self._heap)
            window.reuse = reuse if reuse.is_possible else None
        self._watcher.attach(window)
        return window

    def _start_level(self, request: Request) -> Level:
        """Without the tracker a count takes a millisecond, so one serves the windows in which RSS does not move."""
        if self.tracker.is_on:
            return self._levels.count()
        if self._counted is None or request.is_careful:
            self._counted = self._levels.count()
        return self._counted._replace(reading=self._process.read())

    def _choose_tracking(self, request: Request) -> None:
        was_on = self.tracker.is_on
        if request.rival:
            self.tracker.suspend(request.rival)
        elif not self._open and not self.tracker.check():
            self.tracker.resume()
        if self.tracker.is_on != was_on:
            self.start_afresh()
            self.retention.forget_blocks()
        self._untracked = self._untracked or self.tracker.off_because

    # Pausing

    def pause(self, window: Window) -> None:
        """What happens until `resume` is not charged to this window."""
        if window.paused_at is not None:
            return
        self._interrupt()
        self._watcher.detach(window)
        self.device.give_away(window.device)
        window.paused_at = self._levels.count()
        self.tracker.switch(0)
        self.retention.started.note(window.epoch)
        window.modules -= len(sys.modules)
        with self._faults.step(window.unmeasured, "children"):
            self._outside.pause(window)
        with self._faults.step(window.unmeasured, "pinned", "gpu"):
            window.device.pause()
        self._resting = self._counted = None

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
        self.retention.begin(window)
        self.loops.begin(window)
        window.start = window.start.shifted(paused_at, level)
        reading = level.reading
        window.curve.resume(
            reading, reading.host - paused_at.reading.host, level.tracked and level.tracked.touched
        )
        self._watcher.attach(window)

    # Closing

    def _interrupt(self) -> None:
        self.loops.interrupt()
        self.retention.interrupt()

    def abandon(self, window: Window) -> None:
        self.loops.end(window)
        self._interrupt()
        self._watcher.forget_window()
        if window.memray:
            window.memray.discard()
        self.retention.forget(window)
        self.tracker.close(window.number)
        self._open.remove(window.number)

    def close_if_quiet(self, window: Window, leftovers: Leftovers) -> QuietCapture | None:
        if not (self._quiet and window.packed):
            return None
        self._interrupt()
        capture = self._quiet.close(window) if self.retention.is_quiet(window, leftovers) else None
        if capture:
            self._resting = capture.last
            self.loops.end(window)
            self.retention.forget(window)
            self._open.remove(window.number)
        return capture

    def close(self, window: Window, leftovers: Leftovers) -> Capture:
        self._interrupt()
        self.device.give_away(window.device)
        try:
            if "peak" in window.unmeasured:  # so it holds another window's memory, or lacks its own
                raise RuntimeError("the window could not be paused or resumed")
            self.resume(window)
            self.loops.interrupt()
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
        retained = device = settled = None
        with self._faults.step(window.unmeasured, "pinned", "gpu"):
            window.device.settle()
        if self._is_still(window, tracked, leftovers) and (
            device := window.device.finish_if_idle(last.locked, self._attributor.locate)
        ):
            # What has stayed is pytest's report.
            retained, self._resting = RetainedMemory(pytest=max(curve.height, 0)), last
            if leftovers.drop_frames and self._levels.may_trim:
                leftovers.drop_frames()
        else:
            with self._faults.step(window.unmeasured, "retained"):
                settled, self._counted = self._settler.settle(window), None
        self.tracker.switch(0)
        if settled:  # before anything else, since other threads go on
            with self._faults.step(window.unmeasured, "retained"):
                retained = self.retention.explain(
                    window, settled, leftovers, first_use=self._first_use(window, settled)
                )
        source, log = self._logs.read(window, is_wanted=bool(wants_log), faults=self._faults)
        if settled and retained:
            rest, retained = retained, None
            with self._faults.step(window.unmeasured, "retained"):
                retained = self.retention.retained(window, rest)
                held = retained.on_host(*RETAINED) - retained.on_host("cycle") + retained.warmup_bytes
                window.timeline.end(ended, start.reading.host + held + retained.output - retained.freed)
                self._resting = settled.level.reading
        if device is None:
            with self._faults.step(window.unmeasured, "pinned", "gpu"):
                device = window.device.finish(
                    last.locked, self._attributor.locate, retained or NOTHING_RETAINED
                )
        if device is None or "gpu" in window.unmeasured:
            device = DeviceFigures()
        self._note_lower_bounds(window, settled)
        outside = self._with_lines(window, self._outside.close(window))
        touched = tracked.touched - start.tracked.touched if tracked and start.tracked else 0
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
            reusable=None if self.retention.has_used_a_pool(window) else touched,
            is_residency_exact=self.tracker.is_residency_exact and tracked is not None,
            dropped=tracked.dropped - start.tracked.dropped if tracked and start.tracked else 0,
            epoch=window.epoch,
            retained=retained,
            outside=outside,
            device=device,
            lower_bounds=window.lower_bounds,
            unmeasured=window.unmeasured,
        )

    def _is_still(self, window: Window, tracked: Tracked | None, leftovers: Leftovers) -> bool:
        before = window.start.tracked
        if not (tracked and before) and (window.request.is_careful or leftovers.drop_frames):
            return False
        moved = tracked.large + tracked.small - before.large - before.small if tracked and before else 0
        is_level = max(abs(moved), abs(window.curve.height)) < SMALLEST_STEP
        return is_level and self.retention.is_quiet(window, leftovers)

    def _first_use(self, window: Window, settled: Settled) -> str | None:
        """Of what, if that is why memory without blocks has stayed."""
        first, last = window.start.reading, window.curve.last
        if settled.without_blocks < SMALLEST_STEP:
            return None
        if self._outside.has_read_older_pages(window):
            return "reading files that were in RAM"
        if window.device.started_runtime():
            return STARTING_CUDA
        if window.has_imported() and last.shared - first.shared < SMALLEST_STEP:
            return IMPORTS
        # A library's globals are read in, and relocated, with the code that uses them.
        if last.file - first.file >= (settled.without_blocks if self.tracker.is_on else 4 * SMALLEST_STEP):
            return FIRST_CALLS
        return (
            "starting threads"
            if settled.without_blocks <= (last.threads - first.threads) * 4 * LARGE
            else None
        )

    def _with_lines(self, window: Window, outside: Outside) -> Outside:
        """Those that left a process or a file behind, and who maps that file."""
        sweep, stores = window.request.group, self.retention.stores
        if not sweep or max(outside.children, outside.tmpfs) < SMALLEST_STEP:
            return outside
        with self._faults.step():
            outside = replace(
                outside,
                started_at=stores.leaving("children", sweep) if outside.children >= SMALLEST_STEP else None,
                written_at=stores.leaving("tmpfs", sweep) if outside.tmpfs >= SMALLEST_STEP else None,
            )
            if window.start.tracked and window.kept_files:
                mappings = self._outside.files.mappings()
                holder = self._mapping_holders.find(window.kept_files, mappings, sweep, window.epoch)
                outside = replace(outside, tmpfs_holder=holder)
        return outside

    def _note_lower_bounds(self, window: Window, settled: Settled | None) -> None:
        bounds = window.lower_bounds
        if self._watcher.death and not self._outside.children_unavailable:
            bounds["children"] = self._watcher.death
        if window.start.tracked and self.tracker.is_residency_exact:
            return
        freed = -change(window.start, settled.level).bytes if settled else 0
        note_limits_of_rss(window, freed, may_trim=self._levels.may_trim)
        if self._watcher.death:
            bounds["categories"] = self._watcher.death
