"""This process's meter, behind a guard: a fault of ours gives one warning, and the tests go on."""

from __future__ import annotations

import os
import sys
import traceback
from functools import partial
from types import TracebackType

import pytest

from .._attribution.ownership import Ownership
from .._attribution.rules import Rules
from .._capture.aftermath import Leftovers
from .._capture.meter import Meter
from .._capture.request import Measuring, Request
from .._capture.tracers import Tracers
from .._capture.tracing import TracingPolicy
from .._devices.meter import DeviceMeter
from .._holders.search import HolderSearch
from .._host import machine, system
from .._model.records import TestRecord
from .._storage.entries import Facts
from .markers import parameters_of
from .publisher import Publisher
from .references import Roots
from .settings import Settings


class GuardedMeter:
    """As a context manager it swallows our own errors, and warns about the first."""

    def __init__(self, session: pytest.Session, settings: Settings, publisher: Publisher) -> None:
        self.ownership = Ownership(str(session.config.rootpath))
        self.roots = Roots()
        self.meter: Meter | None = None
        self.unmeasured: dict[str, str] = {}
        self.fault: str | None = None  # the latest
        self._session = session
        self._settings = settings
        self._publisher = publisher
        self._open: list[Measuring] = []  # the innermost last
        self._pid = 0
        self._modules = 0
        self._facts = Facts(publisher.worker)
        self._machine = machine.describe_machine()
        self.ensure_started()

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self._on_fault(error)
        return isinstance(error, Exception)

    def _on_fault(self, error: Exception) -> None:
        first, self.fault = self.fault is None, f"{type(error).__name__}: {error}"
        if first:
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            where = f"{os.path.basename(frame.f_code.co_filename)}:{line}"
            self._publisher.warn(
                f"some figures are not measured, after an error in pytest-hostmem ({where}): {self.fault}"
            )

    def ensure_started(self) -> None:
        """A forked child, as under pytest-forked, needs a meter of its own."""
        if self._pid == system.getpid():
            return
        self._pid, self.meter = system.getpid(), None
        settings, folder = self._settings, self._publisher.folder
        with self:
            search = HolderSearch(
                self.ownership,
                self.roots,
                {"request.session": self._session, "request.config": self._session.config},
            )
            self.meter = Meter(
                self.ownership,
                Rules(settings.names),
                search,
                TracingPolicy(
                    settings.trace,
                    Tracers(str(folder) if folder else None, self._publisher.warn),
                    self.ownership,
                ),
                DeviceMeter(trace_driver=settings.cuda),
                may_settle=settings.settle,
                on_fault=self._on_fault,
            )
            self.meter.recount()

    def begin(self, request: Request) -> Measuring | None:
        """Windows nest: the one that is open waits for the new one."""
        with self:
            if self.meter:
                self.pause()
                self._open.append(self.meter.open(request))
                return self._open[-1]
        return None

    def end(
        self,
        measuring: Measuring | None,
        blank: partial[TestRecord],
        item: pytest.Item | None,
        leftovers: Leftovers,
    ) -> TestRecord:
        if self.meter and measuring:
            self._open.remove(measuring)
            with self:
                return self.meter.close(measuring, blank, parameters_of(item) if item else {}, leftovers)
            with self:
                self.meter.abandon(measuring)
        return blank(
            unmeasured=dict.fromkeys(("peak", "retained"), f"an error in pytest-hostmem: {self.fault}")
        )

    def pause(self) -> None:
        if self._open and self.meter:
            with self:
                self.meter.pause(self._open[-1])

    def resume(self) -> None:
        if self._open and self._open[-1].paused_at and self.meter:
            with self:
                self.meter.resume(self._open[-1])

    def recount(self, *, collect: bool = False) -> None:
        if self.meter:
            with self:
                self.meter.recount(collect=collect)

    def abandon_all(self) -> None:
        while self._open and self.meter:
            with self:
                self.meter.abandon(self._open.pop())

    def publish_facts(self, *, always: bool = False) -> None:
        """They change with imports, if at all."""
        if not always and len(sys.modules) == self._modules:
            return
        self._modules = len(sys.modules)
        with self:
            cards = self.meter.device.machine() if self.meter else {}
            self.unmeasured = self.meter.unmeasured() if self.meter else {"peak": self.fault or "no meter"}
            facts = Facts(
                self._publisher.worker, self.unmeasured, self._machine | cards, machine.imported_libraries()
            )
            if facts != self._facts:
                self._facts = facts
                self._publisher.send(facts)

    def shut_down(self) -> None:
        meter, self.meter = self.meter, None
        if meter is not None:
            with self:
                meter.shut_down()
                meter.device.close()
