"""Tells the recorder of leaks about each window, and asks it what the window has retained."""

from __future__ import annotations

import dataclasses

from .._host.symbols import Symbols
from .._leaks.holders.roots import Roots
from .._leaks.holders.started import Started
from .._leaks.live.accumulations import Accumulations
from .._leaks.live.cohorts import LEVEL
from .._leaks.live.explain import Explainer
from .._leaks.live.recorder import Recorder, WindowFacts
from .._leaks.thresholds import FINEST_BUDGET, WARMUP_STEPS
from .._leaks.warmup import FIRST_CALLS, IMPORTS, STARTING_CUDA
from .._model.accuracy import SMALLEST_STEP
from .._model.allocations import LARGE, BlockKind
from .._model.lifetimes import Lifetimes, Release
from .._model.records import NO_ROOM
from .._model.retained import RetainedMemory
from .._model.stack import NOWHERE, Stack
from .._peaks.attributor import Attributor
from .levels import Levels
from .request import Leftovers, Request
from .settling import Settled
from .window import Window

_SAMPLES_A_BUDGET = (
    128  # and 16 once the interval has doubled three times, which keeps the error under a quarter
)
_PINNED = (BlockKind.MAPPING, BlockKind.SHARED, BlockKind.RISE)


class Retention:
    def __init__(self, levels: Levels, roots: Roots, attributor: Attributor, symbols: Symbols) -> None:
        self._levels = levels
        self._tracker = tracker = levels.tracker
        self.started = Started()
        explainer = self._explainer = Explainer.of(
            tracker, roots, attributor, symbols, self.started, levels.moved_by if levels.may_trim else None
        )
        self.stores, self.census, self._watches = explainer.stores, explainer.census, explainer.watches
        self._sites, self._cohorts = explainer.sites, explainer.cohorts
        self._recorder = Recorder(explainer)
        self._free_at_first: int | None = None
        self._latest = 0  # epoch

    # Around a window

    def prepare(self, request: Request) -> None:
        """Catches up before a window opens, so that the window is not charged for this work."""
        self.started.note(self._latest | 1)
        self._recorder.after_test(self._latest | 1)
        if request.group and self._free_at_first is None:
            self._recorder.begin_tests()
            self._free_at_first = self._levels.free_bytes()
        if request.group and self._tracker.is_on:
            self._watches.start(request.group)

    def begin(self, window: Window) -> None:
        """Starts following the window, when it opens and again after each pause."""
        if self._cohorts.teardowns:
            self._cohorts.count_pools(self._latest | 1)
        self._latest, self._cohorts.sweep = window.epoch, window.request.sweep
        self._cohorts.pytests_in.setdefault(window.epoch, 0)
        self.sample_for(window)

    def sample_for(self, window: Window) -> None:
        """Samples small blocks finely enough to check the window's budgets on what stays.

        A loop's first steps are not judged, and a compiler in them would fill the tracker's tables.
        """
        request, steps = window.request, window.loop and window.loop.steps
        if (budget := request.finest_budget) is None:
            return
        self._tracker.sample_every(
            min(int(max(budget, FINEST_BUDGET) / _SAMPLES_A_BUDGET), self._tracker.interval),
            is_warmup=request.growth is request.retained is None
            and not (steps and steps.count >= WARMUP_STEPS),
        )
        if not self._tracker.is_on and budget < SMALLEST_STEP:
            window.lower_bounds["retained"] = "so little can be told from pytest's own only with the tracker"

    def interrupt(self) -> None:
        """Stops following as a window pauses or ends."""
        self._watches.stop()
        self._tracker.sample_every(LARGE)

    def forget(self, window: Window) -> None:
        del self._cohorts.pytests_in[window.epoch]
        if window.request.growth is not None:
            self._recorder.allow(window.request.row, window.request.growth)

    def forget_blocks(self) -> None:
        self._cohorts.forget_all(self._latest | 1)

    def is_quiet(self, window: Window, leftovers: Leftovers) -> bool:
        return not window.loop and self._recorder.is_quiet(
            window.epoch, window.request.row, leftovers.is_last_case
        )

    def has_used_a_pool(self, window: Window) -> bool:
        return self._cohorts.pool_used_in == window.epoch

    # What stayed

    def before_teardown(self, window: Window | None, leftovers: Leftovers) -> None:
        if window:
            self._take_changes(window, leftovers)
            self._recorder.explain(dataclasses.replace(self._facts(window, leftovers), is_last=bool))
        self._recorder.before_teardown(self._latest, leftovers.ending)

    def explain(
        self, window: Window, settled: Settled, leftovers: Leftovers, *, first_use: str | None
    ) -> RetainedMemory:
        """Finds the causes of what stayed, and returns the figures that do not come from cohorts.

        `first_use` names the first use that explains the memory without blocks, if one does.
        """
        epoch, cohorts = window.epoch, self._cohorts
        rises = window.curve.unexplained_now()
        # Without the tracker, captured output is part of the level.
        change = settled.without_blocks - leftovers.output * (not self._tracker.is_on)
        if first_use == IMPORTS and change > 0 and not self._tracker.is_on:
            self._add_level_with_imports(window, change, rises)
        else:
            self._add_level(window, change, first_use, rises)
        self._take_changes(window, leftovers)
        in_pinned_pool = self._leave_out_free_pinned(window, 0)
        if window.loop and window.loop.slices.is_full:
            window.lower_bounds["step_growth"] = NO_ROOM
        piles = window.loop and Accumulations(window.loop, self._explainer, window.request.sweep)
        self._recorder.explain(self._facts(window, leftovers), piles.sites_that_go_on() if piles else ())
        in_pinned_pool += self._leave_out_free_pinned(window, in_pinned_pool)  # garbage has been collected
        in_pools, pool = cohorts.pools.gain_in_free_bytes()
        return RetainedMemory(
            accumulations=piles.findings(was_stopped=leftovers.was_stopped) if piles else (),
            steps=piles.steps(window.request.step_growth) if piles else None,
            pytest=max(cohorts.pytests_in[epoch], 0) if self._tracker.is_on else leftovers.output,
            output=leftovers.output,
            allocator=settled.free_heap + in_pinned_pool + in_pools,
            pool=pool if 2 * in_pools > settled.free_heap + in_pinned_pool + in_pools else None,
            trimmed=settled.trimmed,
            from_arrow=settled.from_arrow,
        )

    def _take_changes(self, window: Window, leftovers: Leftovers) -> None:
        self._cohorts.sweep = window.request.sweep
        self.started.note(window.epoch)
        self._cohorts.update()
        self._cohorts.count_pools(window.epoch)
        if leftovers.drop_frames and self._levels.may_trim:
            self._recorder.drop_frames(window.epoch, leftovers.drop_frames)
        if window.epoch in self._cohorts.births:
            self._tracker.take_free_objects()
            self._cohorts.update(died_in=window.epoch)

    def _facts(self, window: Window, leftovers: Leftovers) -> WindowFacts:
        request = window.request
        return WindowFacts(
            window.epoch,
            request.row,
            request.ignored_below,
            leftovers.retained_budget,
            window.has_imported(),
            leftovers.is_last_case,
        )

    def _add_level_with_imports(self, window: Window, change: int, rises: dict[Stack, int]) -> None:
        """An import explains only what rose during it. A rise whose line no poll saw goes with most of the others."""
        loading = {
            stack: size for stack, size in rises.items() if self._explainer.attributor.is_import(stack)
        }
        unseen = {stack: size for stack, size in rises.items() if not any(stack)}
        if 2 * sum(loading.values()) >= sum(rises.values()) - sum(unseen.values()):
            loading |= unseen
        rest = {stack: size for stack, size in rises.items() if stack not in loading}
        imported = min(sum(loading.values()), change) if rest else change
        self._add_level(window, imported, IMPORTS, loading)
        self._add_level(window, change - imported, FIRST_CALLS, rest)

    def _add_level(self, window: Window, change: int, first_use: str | None, rises: dict[Stack, int]) -> None:
        cohorts, epoch = self._cohorts, window.epoch
        cohorts.running = max(rises, key=rises.__getitem__, default=NOWHERE)
        if change >= SMALLEST_STEP:
            identity = LEVEL, window.request.row or epoch, first_use == IMPORTS, first_use == STARTING_CUDA
            site = self._sites.without_blocks(identity, cohorts.running, library=first_use)
            cohorts.rise(LEVEL, site, epoch, change, is_first=first_use is not None)
        for dying in cohorts.fall(LEVEL, -change) if change <= -SMALLEST_STEP else ():
            cohorts.note_death(dying, epoch, Release.PROGRAM)

    def _leave_out_free_pinned(self, window: Window, already: int) -> int:
        """Takes a pinned pool's free cache out of the cohorts, since it is like free heap. Returns those bytes."""
        pinned, free = window.device.pinned_cache() - already, 0
        for site in list(self._cohorts.births.get(window.epoch, ())):
            if pinned > 0 and site.record.memory == "host" and site.kind in _PINNED:
                size = self._cohorts.leave_out(site, window.epoch, pinned)
                free, pinned = free + size, pinned - size
        return free

    def retained(self, window: Window, rest: RetainedMemory) -> RetainedMemory:
        """Adds the cohorts' figures to `rest`, which `explain` returned."""
        return self._recorder.retained(window.epoch, rest)

    # Publishing

    def take_lifetimes(self, worker: str | None) -> Lifetimes | None:
        return self._recorder.take_lifetimes(worker, self._cohorts.pytests_in)

    def end_run(self, worker: str | None) -> Lifetimes | None:
        if self._free_at_first is None:
            return None
        free_heap = self._levels.free_bytes() - self._free_at_first
        self._recorder.end_run(self._latest | 1)
        return self._recorder.take_lifetimes(worker, (), free_heap or 1)
