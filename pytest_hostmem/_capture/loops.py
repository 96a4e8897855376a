"""Runs our code in the middle of a test, when a slice is due or a step is marked."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Sequence
from functools import partial

from .. import _steps
from .._host import system
from .._host.process import ProcessProbe
from .._host.signals import Hold
from .._host.tracker import Tracker
from .._leaks.holders.roots import Roots
from .._leaks.holders.search import BlockSearch
from .._leaks.live.accumulations import so_far
from .._leaks.live.loop import Loop
from .._leaks.live.slices import Slices
from .._model.accumulation import Accumulation, StepLevel
from .._native import core
from .faults import Faults
from .outside import OutsideWatch
from .window import Window

_NO_TRACKER = "steps can be measured only with the tracker"
_LEFT_OPEN = "a second steps() loop ran in a step that never ended: mark only one, or close() the first"
# Seconds to wait while another thread is in our code. Without waiting, a loop would run on unsliced. The wait is
# bounded because the other thread may need a lock that this one holds.
_LONGEST_WAIT = 1.0


class Loops:
    def __init__(
        self,
        process: ProcessProbe,
        outside: OutsideWatch,
        tracker: Tracker,
        roots: Roots,
        search: BlockSearch,
        faults: Faults,
        after_step: Callable[[Window], None],
    ) -> None:
        self.window: Window | None = None  # a test's or a wide fixture's, while it runs
        self.on_piling: Callable[[Sequence[Accumulation]], None] = lambda piles: None
        self._process = process
        self._outside = outside
        self._tracker = tracker
        self._roots = roots
        self._search = search
        self._faults = faults
        self._after_step = after_step
        self._busy = system.new_lock()  # any thread can come in
        self._pid = system.getpid()
        self._older = {each.ident for each in threading.enumerate()}  # threads, such as other plugins'
        _steps.on_step = self._on_step
        self._tracker.watch_piles(self._on_due)

    def shut_down(self) -> None:
        _steps.on_step = None
        self._tracker.watch_piles(None)

    def begin(self, window: Window) -> None:
        """Starts following the window, when it opens and again after each pause."""
        self.window = window if window.request.row else None
        if window.loop:
            self._listen(window.loop)

    def _listen(self, loop: Loop) -> None:
        self._tracker.on_changes = loop.slices.hear
        gc.callbacks.append(core.note_collection)

    def interrupt(self) -> None:
        """Stops following as a window pauses or ends, and waits for any thread that is in the middle of a step."""
        window, self.window = self.window, None
        if not window or system.getpid() != self._pid:
            return
        with self._busy:
            if window.loop:
                gc.callbacks[:] = [each for each in gc.callbacks if each is not core.note_collection]
                core.note_collection("stop", None)  # another thread may be in the middle of a collection

    def end(self, window: Window) -> None:
        if window.request.group:
            _steps.outermost = None
        if window.loop:
            self._tracker.on_changes = None

    def _on_due(self) -> None:
        __tracebackhide__ = True
        self._enter(Loop.on_due)

    def _on_step(self, taken: int) -> None:
        __tracebackhide__ = True
        if not (window := self.window) or window.request.fixture:
            return
        if not self._tracker.is_on:
            window.unmeasured["step_growth"] = _NO_TRACKER
            return
        if taken == _steps.UNCOUNTED:
            window.lower_bounds.setdefault("step_growth", _LEFT_OPEN)
            window.unmeasured.setdefault("step_growth", _LEFT_OPEN)
            return
        for reasons in (window.lower_bounds, window.unmeasured):
            if taken and reasons.get("step_growth") == _LEFT_OPEN:
                del reasons["step_growth"]
        steps = window.loop and window.loop.steps
        if not steps or steps.take(taken):
            core.unseen(partial(self._enter, partial(self._measure_step, window, is_last=not taken)))

    def _measure_step(self, window: Window, loop: Loop, *, is_last: bool) -> None:
        loop.on_step(partial(self._level, window), window.request.step_growth, is_last=is_last)
        if loop.steps and window.request.step_growth is not None:
            loop.steps.note_files(self._outside.files.kept_alive())
            # The next step would reuse what our code has just freed, and nothing would see that.
            self._tracker.drop_pythons_caches()
            loop.steps.set_aside += self._tracker.take_free_objects()
        self._after_step(window)

    def _enter(self, work: Callable[[Loop], None]) -> None:
        __tracebackhide__ = True
        if not (self.window and system.getpid() == self._pid):
            return
        taken: list[bool] = []
        try:
            # A signal's handler can raise as a call returns. This one has noted by then that the lock is ours.
            taken.extend(map(self._busy.acquire, [True], [_LONGEST_WAIT]))
            if taken[0] and (window := self.window):
                guard = self._faults.step(window.unmeasured, "step_growth")
                with Hold(), guard, contextlib.suppress(RecursionError), system.RealBuiltins(self._older):
                    work(window.loop or self._start(window))
        finally:
            if taken == [True]:
                self._busy.release()

    def _start(self, window: Window) -> Loop:
        slices = Slices(self._tracker, self._roots.ownership, window.epoch)
        window.loop = Loop(slices, self._roots, self._search, self._note)
        self._listen(window.loop)
        return window.loop

    def _note(self, loop: Loop) -> None:
        self.on_piling(so_far(loop.rising(), loop.holders, self._roots.ownership))

    def _level(self, window: Window, step: int) -> StepLevel:
        reading = self._process.read()
        children = (
            None if window.request.step_growth is None else self._outside.children_at_step(window, step)
        )
        return StepLevel(step, reading.host, *window.device.sample(reading.locked), children)
