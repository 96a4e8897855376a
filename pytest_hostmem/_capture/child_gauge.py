"""The children's memory, from their own counts, and from their page tables where those leave too much open."""

from __future__ import annotations

from collections.abc import Mapping

from .._host import system
from .._host.children import Activity, Children, Counts, Pages
from .._model.accuracy import PEAK_ACCURACY
from .._model.children import ProcessMemory
from .._model.frozen import EMPTY
from .._model.sizes import MiB
from .child_estimate import ChildReading, Estimate
from .window import Window

_READ_UNASKED = 384 * MiB  # a second, when nothing calls for a reading: about 1% of a core
_MOST_SPOILED = 40  # readings; each lengthens the pause before the next


class ChildGauge:
    """Two threads call this, so each table is replaced and not changed."""

    def __init__(self, children: Children) -> None:
        self.held = 0
        self.shares: Mapping[int, ProcessMemory] = EMPTY  # by pid
        self.activity: Activity = EMPTY
        self.changed_at = 0.0
        self.read_in: Activity | None = None  # the activity for which the latest reading holds
        self.room: int | None = None  # what the limit leaves the children
        self._children = children
        self._reading = ChildReading()

    def measure(self) -> None:
        """For the edges of a window. It estimates only if the reading is spoiled."""
        counts = self._children.counts()
        self._note(counts.activity, self._read(counts) or self._estimate(counts))

    def poll(self, window: Window, *, may_recall: bool) -> None:
        counts = self._children.counts(may_recall=may_recall)
        is_known = not counts.activity or counts.activity == self.read_in
        self._note(
            counts.activity, (is_known and self._read(counts)) or self._estimate_or_read(window, counts)
        )

    def _estimate_or_read(self, window: Window, counts: Counts) -> Estimate:
        estimate, began = self._estimate(counts), system.now()
        if began < window.reading_due or not self._needs_reading(window, estimate, counts.ours):
            return estimate
        exact = self._read(counts)
        window.spoiled_readings += exact is None
        pauses = 1 if exact else min(window.spoiled_readings, _MOST_SPOILED)
        window.reading_due = system.now() + pauses * (system.now() - began) / 2
        return exact or estimate

    def end_turn(self) -> None:
        """The next test gives the children other work, and has its own room."""
        self._reading, self.room = self._reading._replace(copying=EMPTY), None

    def _needs_reading(self, window: Window, estimate: Estimate, ours: Pages) -> bool:
        if window.request.is_careful:
            return True
        peak = max(window.most_children, estimate.least)
        # While children come and go, the next one would spoil the reading.
        is_settled = estimate.shares.keys() == self.activity.keys()
        resident = ours.anonymous + sum(share.anonymous for share in estimate.shares.values())
        return estimate.most > estimate.least and (
            (is_settled and estimate.likely > peak + max(PEAK_ACCURACY, (peak - window.children) // 20))
            or (self.room is not None and estimate.most > self.room)
            or system.now() > self._reading.time + resident / _READ_UNASKED
        )

    def _estimate(self, counts: Counts) -> Estimate:
        # What we did before they started is nothing to them.
        if counts.activity.keys().isdisjoint(self.activity):
            self._reading, self.read_in = ChildReading(ours=counts.ours, time=system.now()), None
        return self._reading.estimate(counts, self.activity)

    def _read(self, counts: Counts) -> Estimate | None:
        """The exact figure, or `None` if a process that came or went has spoiled it."""
        reading, activity = self._reading, counts.activity
        if not activity:
            reading = ChildReading()
        elif activity != self.read_in:
            found = self._children.held(activity)
            if found is None or not found[1].keys() <= activity.keys():
                self.read_in = None
                return None
            held, shares = found
            reading = ChildReading(held, shares, *counts, system.now()).after(reading)
        self._reading, self.read_in = reading, activity
        return Estimate(reading.held, reading.held, reading.held, reading.shares)

    def _note(self, activity: Activity, estimate: Estimate) -> None:
        if activity != self.activity:
            self.changed_at = system.now()
        self.activity, self.held, self.shares = activity, estimate.least, estimate.shares
