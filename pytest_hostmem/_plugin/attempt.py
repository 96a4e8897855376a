"""One run of one test, from its setup to its teardown."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any

import pytest

from .._capture.request import Request
from .._capture.window import Window
from .._devices.backend import DeviceNeeds
from .._model.accuracy import PEAK_ACCURACY
from .._model.frozen import EMPTY
from .._model.sizes import parse_size
from .._peaks.source import read_text
from .._verdicts.checks import allowance
from .._verdicts.sweeps import subject_of
from .cases import Case
from .compat import is_strict_xpass
from .exhaustion import Exhaustion, exhaustion_of
from .watch import Watch

_DRIVER_KEYS = {"pinned_allocations", "pageable_readback"}
_TRACED_KEYS = re.compile("pinned_allocations|pageable_readback|gpu_retained")
_PEER_MARKERS = ("limit_memory", "limit_leaks", "limit_leaked_objects")
_OWN_TRACING = re.compile(r"\b(import|from)\b.*\b(memray|tracemalloc|cProfile)\b|\b[gs]etprofile\b")


@dataclass(slots=True, eq=False, repr=False)
class Attempt:
    item: pytest.Item
    case: Case
    sections: int  # how many sections of captured output earlier attempts left
    described: tuple[dict[str, Any], dict[str, float]] = (EMPTY, EMPTY)  # its parameters and their factors
    request: Request | None = None
    watch: Watch | None = None
    window: Window | None = None
    budgets: dict[str, float | None] = field(default_factory=dict)
    accepts: tuple[str, ...] = ()
    markers: tuple[pytest.Mark, ...] = ()  # the item's own, after setup
    outcome: str = "passed"
    call_report: pytest.TestReport | None = None
    is_judged: bool = False  # a verdict can fail it
    raised: bool = False
    exhaustion: Exhaustion | None = None
    tracebacks: list[TracebackType] = field(default_factory=list)
    # What each wide fixture that ended here had retained.
    ended_fixtures: list[int] = field(default_factory=list)

    def note(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        """Takes in a phase's report. Subtests bring more `call` reports, and the test's own is the last."""
        if report.when == "call":
            self.call_report = report
        if (
            call.excinfo is None
            and report.outcome == self.outcome == "passed"
            and not hasattr(report, "wasxfail")
        ):
            return
        if call.excinfo is not None:
            self.raised = True
            if report.failed:
                self.exhaustion = self.exhaustion or exhaustion_of(call.excinfo.value)
            # A wide fixture's traceback is shown again for later tests, but must not hold us over the limit.
            if report.when == "call" or (self.watch and self.watch.interrupted):
                # pytest raises its own exception for unittest's SkipTest, which has the test's frames.
                errors = (call.excinfo.value, call.excinfo.value.__context__)
                self.tracebacks += filter(None, (each.__traceback__ for each in errors if each is not None))
        if self.outcome in ("failed", "error") or is_strict_xpass(report):
            return
        if report.failed:
            self.outcome = "failed" if report.when == "call" else "error"
        elif hasattr(report, "wasxfail"):
            self.outcome = "xfailed" if report.skipped else "xpassed"
        elif report.skipped or report.when == "call":
            self.outcome = report.outcome

    def interrupt(self, traceback: TracebackType) -> None:
        """Ctrl-C or `pytest.exit` has ended it. No budget is judged on a part of a test."""
        self.outcome, self.raised, self.budgets, self.call_report = "interrupted", True, {}, None
        self.tracebacks.append(traceback)

    @property
    def may_be_failed(self) -> bool:
        """Whether a verdict may fail the test. Its own failure always wins."""
        if self.call_report is None:
            return False
        return self.outcome in ("passed", "xpassed") or bool(self.watch and self.watch.interrupted)

    def request_for_fixture(self, name: str) -> Request:
        """The request for a wide fixture that is set up for this test."""
        own = self.request or Request()
        return Request(
            name=own.name,
            growth=own.growth,
            fixture=name,
            ignored_below=PEAK_ACCURACY,
            rival=own.rival,
            listener=own.listener,
        )

    def about(self, worker: str | None) -> dict[str, Any]:
        """The fields of its record that are not figures. Most of those at their default are left out."""
        (nodeid, sweep, _), (params, factors) = self.case, self.described
        about: dict[str, Any] = {
            "nodeid": nodeid,
            "sweep": sweep,
            "outcome": self.outcome,
            "worker": worker,
            "params": params,
            "factors": factors or EMPTY,
            "budgets": EMPTY,
        }
        if self.budgets or self.accepts:
            about |= of_budgets(tuple(self.budgets.items()), self.accepts)
        if self.watch:
            about |= {"reached": self.watch.reached, "stack": self.watch.stack}
        return about


@functools.lru_cache(maxsize=1)
def of_budgets(stated: tuple[tuple[str, float | None], ...], accepts: tuple[str, ...]) -> dict[str, Any]:
    budgets = {key: value for key, value in stated if value is not None} or EMPTY
    expected = budgets.get("expected")
    return {
        "budgets": budgets,
        "expected": None if expected is None else round(expected),
        "allowed": allowance(budgets),
        "waived": tuple(key for key, value in stated if value is None),
        "accepts": accepts,
    }


def request_for(attempt: Attempt, declared: Mapping[str, object]) -> Request:
    item, (nodeid, sweep, _) = attempt.item, attempt.case
    request = Request(subject_of(nodeid, sweep), nodeid, listener=attempt.watch)
    from_body = "hostmem" in getattr(item, "fixturenames", ())
    keys = {key for key, value in declared.items() if value is not None} if declared else set()
    if keys or from_body:
        request.is_careful = True
        request.growth, request.retained = (
            _at_first(declared.get("growth")),
            _at_first(declared.get("retained")),
        )
        request.device = device_needs(item.path, frozenset(keys), from_body)
    return request


def _at_first(stated: object) -> float | None:
    """A budget's size before the fixtures are set up, or `None` for a formula, which has to wait for them."""
    try:
        return parse_size(stated)
    except ValueError:
        return None


def note_other_tracers(request: Request, item: pytest.Item) -> None:
    """Notes what else traces this test. It is needed only where memray may run: ours, or pytest-memray's."""
    request.rival = _rival(item)
    request.memray_obstacle = functools.partial(_memray_obstacle, item)


@functools.lru_cache(maxsize=1)
def device_needs(path: Path, keys: frozenset[str], from_body: bool) -> DeviceNeeds:
    if from_body:  # `hostmem.budget` comes too late to start tracing
        keys = keys | _traced_keys_in(path)
    return DeviceNeeds(
        calls=not keys.isdisjoint(_DRIVER_KEYS),
        levels=not keys.isdisjoint(("pinned", "gpu", "gpu_retained")),
    )


@functools.lru_cache(maxsize=16)
def _traced_keys_in(path: Path) -> frozenset[str]:
    return frozenset(_TRACED_KEYS.findall(read_text(str(path)) or ""))


def _rival(item: pytest.Item) -> str | None:
    """Why our tracker must stand aside, if pytest-memray traces this test. A process has room for only one."""
    config = item.config
    if not config.pluginmanager.has_plugin("memray"):
        return None
    is_traced = (
        config.option.memray
        or config.getini("memray")
        or any(m.name in _PEER_MARKERS for m in item.iter_markers())
    )
    return "pytest-memray is tracing, and a process has room for one tracker" if is_traced else None


def _memray_obstacle(item: pytest.Item) -> str | None:
    if "benchmark" in getattr(item, "fixturenames", ()):
        return "memray would spoil this benchmark's timings"
    return "this file uses a tracer or a profiler of its own" if _traces_by_itself(str(item.path)) else None


@functools.lru_cache(maxsize=16)
def _traces_by_itself(path: str) -> bool:
    return _OWN_TRACING.search(read_text(path) or "") is not None
