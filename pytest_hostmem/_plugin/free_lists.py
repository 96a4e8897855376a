"""Empties Python's lists of free objects around a test whose budget is so small that they could hide a leak."""

from __future__ import annotations

from collections.abc import Callable, Generator

import pytest

from .._capture.request import Request
from .._model.accuracy import SMALLEST_STEP
from .attempt import Attempt
from .guard import SessionMeter


def has_a_tiny_budget(request: Request | None) -> bool:
    finest = request.finest_budget if request else None
    return finest is not None and finest < SMALLEST_STEP


class EmptyFreeLists:
    """Registered only once there is such a budget: every hook costs every test."""

    def __init__(self, guard: SessionMeter, running: Callable[[], Attempt | None]) -> None:
        self._guard = guard
        self._running = running

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        taken = self._take()
        try:
            return (yield)
        finally:
            taken += self._take()

    def _take(self) -> list[object]:
        attempt, meter = self._running(), self._guard.meter
        if not (attempt and meter and has_a_tiny_budget(attempt.request)):
            return []
        meter.tracker.drop_pythons_caches()
        return meter.tracker.take_free_objects()
