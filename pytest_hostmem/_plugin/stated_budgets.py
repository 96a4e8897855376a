"""Gives the running test its budgets, from its markers and from the `hostmem` fixture, whenever they are stated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pytest

from .._host import privacy
from . import markers
from .attempt import Attempt
from .free_lists import EmptyFreeLists, has_a_tiny_budget
from .guard import SessionMeter
from .settings import Settings

_ON_WHAT_STAYS = frozenset({"growth", "retained", "step_growth"})


class StatedBudgets:
    def __init__(
        self,
        settings: Settings,
        guard: SessionMeter,
        running: Callable[[], Attempt | None],
        warn: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._guard = guard
        self._running = running
        self._warn = warn
        self._free_lists: EmptyFreeLists | None = None

    def read_after_setup(self, attempt: Attempt) -> None:
        """A fixture can add a marker. A budget that it gives through the `hostmem` fixture wins over any marker."""
        defaults = self._settings.budgets
        declared = markers.declared(attempt.item, defaults)
        if declared is defaults:  # which were checked at the start
            attempt.budgets = defaults | attempt.budgets
        else:
            from_fixtures, attempt.budgets = attempt.budgets, {}
            self._set(attempt, declared)
            attempt.budgets |= from_fixtures
        attempt.markers = tuple(attempt.item.own_markers)
        self._measure_for(attempt)

    def add(self, attempt: Attempt, keys: Mapping[str, Any]) -> None:
        __tracebackhide__ = True
        self._set(attempt, keys)
        self._measure_for(attempt)

    def read_after_call(self, attempt: Attempt) -> None:
        """Reads the markers that the test has added to itself. It is too late to fail it for a bad one."""
        for mark in attempt.item.own_markers:
            if mark.name == "hostmem" and id(mark) not in map(id, attempt.markers):
                try:
                    self._set(attempt, markers.keys_of(mark), may_fail=False)
                except pytest.fail.Exception as error:  # a model's own
                    self._warn(f"{attempt.case.sweep}: {privacy.error_text(error)}")

    def _set(self, attempt: Attempt, keys: Mapping[str, Any], *, may_fail: bool = True) -> None:
        try:
            attempt.budgets |= markers.resolve(keys, attempt.item)
            attempt.accepts += markers.accepted_kinds(keys)
            return
        except markers.BadBudget as error:
            message, saved = str(error), error.saved
        if may_fail and not self._settings.policy.report_only:
            pytest.fail(f"hostmem: {message}", pytrace=False)
        self._warn(f"{attempt.case.sweep}: hostmem: {saved}")

    def _measure_for(self, attempt: Attempt) -> None:
        """Tells the window, which is already open, how finely it must measure what stays."""
        request, meter, budgets = attempt.request, self._guard.meter, attempt.budgets
        if request and meter and attempt.window and not _ON_WHAT_STAYS.isdisjoint(budgets):
            with self._guard.step():
                request.growth, request.retained = budgets.get("growth"), budgets.get("retained")
                request.step_growth = budgets.get("step_growth")
                meter.retention.sample_for(attempt.window)
                if has_a_tiny_budget(request) and self._free_lists is None:
                    self._free_lists = EmptyFreeLists(self._guard, self._running)
                    attempt.item.config.pluginmanager.register(self._free_lists)
