"""Measures collection and wide fixtures under their own names."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import pytest

from .._capture.request import Leftovers, Request
from .._capture.window import Window
from .._host import system
from .._leaks.holders.owners import USER, owner_of_code
from .._leaks.thresholds import NOTICEABLE
from .._model.edges import Edge, Via
from .._model.records import ScopeRecord, TestRecord
from .._model.sizes import KiB, MiB
from .._recording.publisher import Publisher
from .._storage.entries import Collected, Collecting
from .attempt import Attempt
from .cases import file_of
from .compat import fixture_graph, fixture_name, fixture_result, requesters_of
from .guard import SessionMeter
from .markers import parameters_of

_WORTH_RECORDING = 256 * KiB
# Nearly every file keeps a little, and a search after each would take quadratic time.
_WORTH_A_SEARCH = 24 * MiB


class ScopeHooks:
    def __init__(
        self,
        guard: SessionMeter,
        publisher: Publisher,
        running: Callable[[], Attempt | None],
        before_teardown: Callable[[str], None],
    ) -> None:
        self._guard = guard
        self._publisher = publisher
        self._running = running
        self._before_teardown = before_teardown
        self.has_large_fixture = False  # only then is it worth recording which tests use which

    def _end(self, window: Window | None, name: str) -> TestRecord:
        blank = partial(TestRecord, name, name, "passed", self._publisher.worker)
        return self._guard.end(window, blank, {}, Leftovers())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.File | pytest.Class):
            return (yield)
        guard = self._guard
        guard.ownership.adopt(str(collector.path))
        if isinstance(collector, pytest.File):
            self._publisher.note(
                Collecting(file_of(collector, is_imported=False), system.wall_time(system.now()))
            )
        window, report = guard.begin(Request(ignored_below=_WORTH_A_SEARCH)), None
        try:
            report = yield
            return report
        finally:
            with guard.step():
                guard.roots.extra = partial(_parameter_roots, getattr(report, "result", None) or [])
                figures = self._end(window, file_of(collector, is_imported=bool(report and report.passed)))
                guard.roots.extra = list
                if record := _scope_record(figures, "collection"):
                    self._publisher.send(record)
            guard.resume()
            if report is not None:
                guard.interruptions.add_to(report, collector)

    def pytest_collection_finish(self) -> None:
        self._publisher.note(Collected())
        self._guard.publish_facts(always=True)
        self._guard.start_afresh()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, Any, Any]:
        guard, attempt = self._guard, self._running()
        if attempt is None or request.scope == "function":
            guard.resume()
            return (yield)
        guard.roots.add_fixture(fixturedef)
        window = guard.begin(attempt.request_for_fixture(fixture_name(fixturedef.argname)))
        try:
            return (yield)
        finally:
            with guard.step():
                figures = self._end(window, fixture_name(fixturedef.argname))
                record = _scope_record(figures, request.scope, *_who_requested(request, attempt.item))
                if record and (result := fixture_result(fixturedef)) and not result.has_raised:
                    self._publisher.send(record)
                    size = max(record.retained or 0, record.gpu_peak or 0, record.children)
                    self.has_large_fixture |= size >= NOTICEABLE
                if figures.retained or figures.warmup or figures.gpu_peak:
                    guard.start_afresh()
                is_users = owner_of_code(fixturedef.func, guard.ownership) == USER
                name = fixturedef.argname if is_users else ""
                _call_first(partial(self._teardown_begins, figures.retained or 0, name), fixturedef, request)
            guard.resume()
            guard.interruptions.raise_kept()

    def _teardown_begins(self, retained: int, name: str) -> None:
        if attempt := self._running():
            attempt.ended_fixtures.append(retained)
        self._before_teardown(name)


def _call_first(function: Callable[[], None], fixturedef: pytest.FixtureDef[Any], request: Any) -> None:
    """Has the fixture's teardown begin with this call. Finalizers run last in, first out, and a factory adds more."""
    once = functools.cache(function)

    def addfinalizer(finalizer: Callable[[], object]) -> None:
        fixturedef.addfinalizer(finalizer)
        fixturedef.addfinalizer(once)

    fixturedef.addfinalizer(once)
    request.addfinalizer = addfinalizer


def _scope_record(
    figures: TestRecord, scope: str, requested_by: tuple[str, ...] = (), autouse: str | None = None
) -> ScopeRecord | None:
    children = max(figures.kept.children, 0) if figures.kept else 0
    sizes = (figures.peak, figures.retained, figures.warmup, figures.pinned_peak, figures.gpu_peak, children)
    is_part_of_a_row = scope != "collection" and figures.retained  # however little, it may add up
    if max(size or 0 for size in sizes) < _WORTH_RECORDING and not is_part_of_a_row:
        return None
    holder = figures.holders[0] if figures.holders else None
    return ScopeRecord(
        name=figures.nodeid,
        scope=scope,
        worker=figures.worker,
        peak=figures.peak,
        retained=figures.retained,
        warmup=figures.warmup,
        pinned_peak=figures.pinned_peak,
        gpu_peak=figures.gpu_peak,
        sites=figures.sites,
        holder=holder.group if holder else None,
        requested_by=requested_by,
        autouse=autouse,
        started=figures.started,
        epoch=figures.epoch,
        host_start=figures.host_start,
        duration=figures.duration,
        children=children,
        accumulations=figures.accumulations,
    )


def _parameter_roots(collected: list[Any]) -> list[tuple[Edge, object]]:
    values: dict[Edge, list[object]] = collections.defaultdict(list)
    for item in collected:
        if parameters := parameters_of(item):
            values[Edge(Via.PARAMETERS, within=item.originalname)] += parameters.values()
    return list(values.items())


def _who_requested(request: Any, item: pytest.Item) -> tuple[tuple[str, ...], str | None]:
    """The fixtures between this one and the test, then the test; and the autouse fixture that began it, if any."""
    graph = fixture_graph(item)
    asked = {*graph.arguments, *(used for mark in item.iter_markers("usefixtures") for used in mark.args)}
    asked.update(item.config.getini("usefixtures"))
    chains = collections.deque([root] for root in sorted(graph.roots, key=lambda root: root not in asked))
    seen = set()
    while chains:
        chain = chains.popleft()
        if chain[0] == request.fixturename:
            is_autouse = chain[-1] not in asked and not chain[-1].startswith("_")
            return (*chain[1:], item.nodeid), chain[-1] if is_autouse else None
        if chain[0] not in seen:
            seen.add(chain[0])
            chains.extend([needed, *chain] for needed in graph.needs.get(chain[0], ()))
    return (*requesters_of(request), item.nodeid), None  # through `getfixturevalue`
