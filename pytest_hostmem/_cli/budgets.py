"""The budgets and the limit of `hostmem run`. The plugin's code imports pytest, so it is loaded only for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._capture.request import Listener, Request
from .._model.records import Policy, TestRecord
from .._model.sizes import format_size
from .._recording.guard import GuardedMeter
from .._recording.publisher import Publisher
from .._verdicts.judge import judge_test
from .errors import WrongCall

if TYPE_CHECKING:
    from .._plugin.watch import Watch


class Budgets:
    def __init__(self, settings: list[str], limit: str | None) -> None:
        self.limit = None if limit is None else _limit(limit)
        self._stated = _budgets(settings) if settings else {}
        self._watch: Watch | None = None

    @property
    def retained(self) -> float | None:
        return min(
            (self._stated[key] for key in ("retained", "gpu_retained") if key in self._stated), default=None
        )

    def watch(self, publisher: Publisher, guard: GuardedMeter) -> Watch | None:
        if self.limit is not None and guard.meter:
            from .._plugin.watch import Watch

            self._watch = Watch(publisher, guard.ownership, guard.meter, self.limit, may_interrupt=True)
        return self._watch

    def request(self, name: str, listener: Listener) -> Request:
        request = Request(name, name, is_careful=True, listener=listener)
        if self._stated:
            from .._plugin.attempt import device_needs

            request.retained, request.step_growth = (
                self._stated.get("retained"),
                self._stated.get("step_growth"),
            )
            request.device = device_needs(Path(name), frozenset(self._stated), False)
        return request

    def about(self) -> dict[str, Any]:
        """The fields that they give the program's record."""
        about = {"reached": self._watch.reached, "stack": self._watch.stack} if self._watch else {}
        if not self._stated:
            return about
        from .._plugin.attempt import of_budgets

        return about | of_budgets(tuple(self._stated.items()), ())

    def judged(self, record: TestRecord, unmeasured: Mapping[str, str]) -> TestRecord:
        """The record, failed if it broke a budget. The program's own failure wins."""
        if self._watch:
            record = replace(record, reached=self._watch.reached)
        may_fail = record.outcome == "passed" or bool(self._watch and self._watch.interrupted)
        is_over = may_fail and judge_test(record, Policy(limit=self.limit), unmeasured, ()).verdicts
        return replace(record, outcome="failed", over_budget=True) if is_over else record


def _budgets(settings: list[str]) -> dict[str, float]:
    import pytest

    from .._plugin.settings import parse_budgets

    try:
        budgets = {
            key: value for key, value in parse_budgets(settings, "--budget").items() if value is not None
        }
    except pytest.UsageError as error:
        raise WrongCall(str(error)) from None
    if "growth" in budgets:
        raise WrongCall(
            "--budget: `growth` is for the cases of a sweep. For a loop, use step_growth with steps()"
        )
    return budgets


def _limit(text: str) -> int:
    from .._fit.cap import parse_memory
    from .._plugin.settings import SMALLEST_LIMIT

    try:
        limit = parse_memory(text)
    except ValueError as error:
        raise WrongCall(f"--limit: {error}") from None
    if limit < SMALLEST_LIMIT and not text.endswith("%"):
        raise WrongCall(
            f"--limit: {format_size(limit)} is less than Python itself needs: is a unit or a % missing?"
        )
    return limit
