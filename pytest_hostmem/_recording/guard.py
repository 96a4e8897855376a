"""This process's meter, behind a guard: a fault of ours gives one warning, and the tests go on."""

from __future__ import annotations

import contextlib
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from .._capture.faults import Faults
from .._capture.meter import Meter, MeterOptions
from .._capture.request import Leftovers, Request
from .._capture.window import Window
from .._children.following import Following
from .._devices.meter import DeviceMeter
from .._host import machine, system
from .._host.generations import uncounted_by_collector
from .._host.tmpfs import tmpfs_folders
from .._leaks.holders.roots import Roots
from .._model.capture import QuietCapture
from .._model.lifetimes import Lifetimes
from .._model.records import TestRecord
from .._peaks.attributor import Attributor
from .._peaks.rules import Rules
from .._peaks.sites import SiteMaker
from .._storage.entries import Facts, Piling
from .child_piles import ChildPiles
from .clock import Clock, GuardedStep
from .options import Measuring
from .publisher import Publisher
from .record import analyse


@contextlib.contextmanager
def _only_our_collections() -> Iterator[None]:
    """Holds off automatic collections, or garbage that goes after it was counted is reported as unknown.

    Another thread could see or inherit a paused collector, so beside one this lasts only until our first collection.
    """
    pause = system.collector_paused() if threading.active_count() == 1 else contextlib.nullcontext()
    with pause, uncounted_by_collector():
        yield


class GuardedMeter:
    def __init__(self, measuring: Measuring, roots: Roots, publisher: Publisher, scratch: Path | str) -> None:
        """`scratch` is where the user's code writes its files, besides the system's temporary folders."""
        self.ownership = roots.ownership
        self.faults = Faults(publisher.warn)
        self.clock = Clock()
        self._plain_step = GuardedStep(self.clock, self.faults.step())
        self.meter: Meter | None = None
        self.unmeasured: dict[str, str] = {}
        self._measuring = measuring
        self._roots = roots
        self._scratch = scratch
        self._publisher = publisher
        self._attributor = Attributor(self.ownership, Rules(measuring.names))
        self._open: list[Window] = []  # the innermost last
        self._following = Following(publisher.folder)
        self._pid = 0
        self._modules = 0
        self._facts = Facts(publisher.worker)
        self._machine = machine.describe_machine()
        self.ensure_started()

    def step(self, reasons: dict[str, str] | None = None, *figures: str) -> GuardedStep:
        """A `with` block for any work of ours. It is off the test's clock, and an error costs only the figures."""
        return (
            self._plain_step
            if reasons is None
            else GuardedStep(self.clock, self.faults.step(reasons, *figures))
        )

    def ensure_started(self) -> None:
        """Starts a meter unless this process has one. A forked child, as under pytest-forked, needs its own."""
        if self._pid == system.getpid():
            return
        self._pid, self.meter = system.getpid(), None
        measuring, publisher = self._measuring, self._publisher
        with self.step():
            folders = ["/dev/shm", tempfile.gettempdir(), self._scratch]
            options = MeterOptions(
                trace=measuring.trace,
                may_settle=measuring.settle,
                folder=str(publisher.folder) if publisher.folder else None,
                captures=str(measuring.captures) if measuring.captures else None,
                last_words=publisher.blocks_path,
                tmpfs_folders=tmpfs_folders(map(str, folders)),
                warn=publisher.warn,
                following=self._following,
            )
            self.meter = Meter(
                options, self._attributor, self._roots, DeviceMeter(trace_driver=measuring.cuda), self.faults
            )
            if measuring.follows_children and self.meter.tracker.is_on:
                self._following.start()
            self.meter.loops.on_piling = lambda piles: publisher.note(Piling(tuple(piles)))

    def begin(self, request: Request) -> Window | None:
        """Opens a window. Windows nest, so the one that is open is paused until the new one ends."""
        with self.step():
            if self.meter:
                self.pause()
                self._open.append(self.meter.open(request))
                return self._open[-1]
        return None

    def end_if_quiet(self, window: Window, leftovers: Leftovers) -> QuietCapture | None:
        """Closes the window if it was quiet. After `None` the caller must call `end`."""
        with self.step():
            if self.meter and (capture := self.meter.close_if_quiet(window, leftovers)):
                self._open.remove(window)
                return capture
        return None

    def end(
        self,
        window: Window | None,
        blank: partial[TestRecord],
        parameters: Mapping[str, object],
        leftovers: Leftovers,
    ) -> TestRecord:
        if self.meter and window:
            self._open.remove(window)
            self._attributor.begin_case(parameters)
            with self.step(), _only_our_collections():
                capture = self.meter.close(window, leftovers)
                is_read = self._measuring.has_files or window.request.is_careful
                record = analyse(
                    capture, blank, self._attributor, self.meter.symbols, self.step, is_read=is_read
                )
                if capture.outside.evidence and window.request.group:
                    with self.step():
                        maker = SiteMaker(self.meter.symbols, {})
                        piles = ChildPiles(
                            self._attributor, maker, self.meter.retention.stores, window.request.sweep
                        )
                        record = piles.added_to(
                            record, capture.outside.evidence, was_stopped=leftovers.was_stopped
                        )
                self._attributor.begin_case({})
                self._publish(self.meter.retention.take_lifetimes(self._publisher.worker))
                return record
        return blank(
            unmeasured=dict.fromkeys(("peak", "retained"), self.faults.latest or "there is no meter")
        )

    def before_teardown(self, leftovers: Leftovers) -> None:
        """Looks for holders before a wide fixture's teardown frees them. The open window stays paused."""
        self.pause()
        if self.meter:
            with self.step(), _only_our_collections():
                self.meter.retention.before_teardown(self._open[-1] if self._open else None, leftovers)

    def end_run(self) -> None:
        if self.meter and not self._open:
            with self.step(), _only_our_collections():
                self._publish(self.meter.retention.end_run(self._publisher.worker))

    def _publish(self, lifetimes: Lifetimes | None) -> None:
        if lifetimes and not self._publisher.is_forked:  # what a forked child keeps dies with it
            self._publisher.send(lifetimes)

    def pause(self) -> None:
        if self._open and self.meter:
            with self.step(self._open[-1].unmeasured, "peak"):
                self.meter.pause(self._open[-1])

    def resume(self) -> None:
        if self._open and self._open[-1].paused_at and self.meter:
            with self.step(self._open[-1].unmeasured, "peak"):
                self.meter.resume(self._open[-1])

    def start_afresh(self, *, collect: bool = False) -> None:
        if self.meter:
            with self.step():
                self.meter.start_afresh(collect=collect)

    def abandon_all(self) -> None:
        while self._open and self.meter:
            with self.step():
                self.meter.abandon(self._open.pop())

    def publish_facts(self, *, always: bool = False) -> None:
        """Publishes the facts about the machine and the libraries. Only an import can change them."""
        if not always and len(sys.modules) == self._modules:
            return
        self._modules = len(sys.modules)
        with self.step():
            cards = self.meter.device.machine() if self.meter else {}
            self.unmeasured = (
                self.meter.unmeasured() if self.meter else {"peak": self.faults.latest or "no meter"}
            )
            facts = Facts(
                self._publisher.worker, self.unmeasured, self._machine | cards, machine.imported_libraries()
            )
            if facts != self._facts:
                self._facts = facts
                self._publisher.send(facts)

    def shut_down(self) -> None:
        meter, self.meter = self.meter, None
        if meter is not None:
            with self.step():
                meter.device.close()
            with self.step():
                meter.shut_down()
            with self.step():
                self._following.stop()
