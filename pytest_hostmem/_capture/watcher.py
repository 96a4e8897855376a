"""The one thread of ours that runs Python for the host. It sleeps until the poller has something that cannot wait."""

from __future__ import annotations

from _thread import RLock

from .._host import system
from .._host.poller import NEVER, Poller
from .._host.threads import BackgroundThread
from .._model.readings import Poll
from .._model.stack import NOWHERE
from .blind_spots import SpikeCheck
from .faults import Faults
from .outside import CHILDREN_PERIOD, OutsideWatch
from .window import Window

_UNTIL_WOKEN = 3600.0
# The interval in seconds beside idle children. Waking for each new window would slow short tests.
_NEW_WINDOW_NOTICED_IN = 0.02
_DAEMON_NOTICED_IN = 0.1  # under a limit; nothing wakes us for a process that is not our child


class Watcher:
    def __init__(self, poller: Poller, spikes: SpikeCheck, outside: OutsideWatch, faults: Faults) -> None:
        self.death: str | None = None
        self._poller = poller
        self._spikes = spikes
        self._outside = outside
        self._faults = faults
        self.lock = RLock()  # held while the window's curve is read or changed
        self.window: Window | None = None
        self.has_children = False
        self._thread = BackgroundThread(self._step, poller.wake, self._note_death)
        self._thread.start()

    def _note_death(self, error: Exception) -> None:
        self.death = self._faults.note(error)

    def stop(self) -> None:
        self._thread.stop()
        self._poller.stop()

    def attach(self, window: Window) -> None:
        with self.lock:
            if window.start.tracked is None:
                self._spikes.refresh(if_stale=True)
            self._poller.begin(window.curve.last, window.curve.floor)
            self.window = window
            self._ask_to_be_woken(window)
        if window.reuse or (
            self.has_children and (window.request.is_careful or self._outside.children_are_active)
        ):
            self._poller.wake()

    def detach(self, window: Window) -> None:
        """Takes a last reading, and stops watching the window."""
        with self.lock:
            self.window = None
            window.unpack()
            reading = self._poller.end()
            self._take_polls(window)
            if reading != window.curve.last:
                now = system.now()
                self._add(window, Poll(now, now, reading))

    def forget_window(self) -> None:
        with self.lock:
            self.window = None

    def _take_polls(self, window: Window) -> None:
        for poll in self._poller.take():
            self._add(window, poll)

    def _add(self, window: Window, poll: Poll) -> None:
        curve, reading = window.curve, poll.reading
        before, is_tracked = curve.last.host, window.start.tracked is not None
        top = curve.add(poll, None if is_tracked else self._spikes)
        if not is_tracked and before - reading.host > reading.host / 100:
            self._spikes.refresh()
        device, children = window.device.sample(reading.locked), self._outside.children_now
        if top > reading.host:
            window.timeline.add(poll.time, poll.still_until, top, device, children)
        window.timeline.add(poll.time, poll.still_until, reading.host, device, children)
        if (top > before or children) and window.request.listener:
            window.request.listener.hear(top, top - curve.floor, poll.stack or NOWHERE)

    def _ask_to_be_woken(self, window: Window) -> None:
        listener = window.request.listener
        self._poller.wake_at(
            listener.next_level(window.curve.floor) if listener else NEVER,
            for_children=not (self.has_children or self._outside.children_unavailable),
            for_spikes=window.start.tracked is None,
        )

    def _step(self) -> None:
        window, waits = self.window, [_UNTIL_WOKEN]
        if self._outside.has_limit:
            waits.append(_DAEMON_NOTICED_IN)
            with self._faults.step():
                self._outside.find_daemons()
        self.has_children = self._outside.has_children()
        noticed_in = _NEW_WINDOW_NOTICED_IN if self.has_children else _UNTIL_WOKEN
        # This is outside the lock, since it can take 25 ms a process.
        if window and (self.has_children or self._outside.children_now):
            with self._faults.step(window.lower_bounds, "children"):
                waits.append(self._outside.poll_children_if_due(window))
                if self._outside.children_are_active:  # so `attach` wakes us
                    noticed_in = _UNTIL_WOKEN
        waits.append(noticed_in)
        for_children = len(waits)
        with self.lock:
            if window := self.window:
                window.unpack()
                self._take_polls(window)
                now = system.now()
                if window.reuse:
                    window.curve.floor -= window.reuse.count(
                        window.curve.last.host - window.start.reading.host
                    )
                    waits.append(window.reuse.pause)
                self._add(window, Poll(now, now, window.curve.last))  # the device's and the children's levels
                self._ask_to_be_woken(window)
                if window.request.listener and (wait := window.request.listener.seconds_to_wait()):
                    waits.append(wait)
        # Another step would take the open window off the fast path, so sleep on while the children are idle.
        wait, is_for_children = min(waits), len(waits) == for_children
        while self._poller.sleep(wait) and is_for_children and self._outside.children_are_idle():
            wait = max(wait, CHILDREN_PERIOD)
