"""Keeps wide fixtures for the rerun of a test that has broken its budget.

pytest-rerunfailures keeps them if a test has failed before its teardown, but a budget's verdict comes after that.
So where they would end with a test that the verdict may yet fail, their teardown waits until it is known to be due.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import pytest

from . import compat
from .attempt import Attempt
from .interruptions import ENDS_THE_RUN


@dataclass
class _PutOff:
    attempt: Attempt
    next_item: pytest.Item | None
    scopes: compat.OpenScopes
    report: pytest.TestReport | None = None  # of the test's own teardown

    @property
    def has_failed(self) -> bool:
        return self.attempt.call_report is not None and self.attempt.call_report.failed

    @property
    def is_run_again(self) -> bool:
        reports = (self.attempt.call_report, self.report)
        return any(report and str(report.outcome) == "rerun" for report in reports)


class LateTeardown:
    def __init__(
        self,
        running: Callable[[], Attempt | None],
        as_part_of: Callable[[Attempt], AbstractContextManager[None]],
    ) -> None:
        self._running = running
        self._as_part_of = as_part_of
        self._put_off: _PutOff | None = None

    def prepare(self, item: pytest.Item) -> None:
        """Called for each test that could fail. It registers last, so that its wrapper is outside the verdict's."""
        plugins = item.config.pluginmanager
        if compat.may_be_rerun(item) and not plugins.is_registered(self):
            plugins.register(self)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._put_off, attempt = None, self._running()
        if attempt and attempt.is_judged and attempt.outcome == "passed" and compat.may_be_rerun(item):
            compat.add_last_finalizer(item, partial(self._hide_scopes, attempt, nextitem))
        try:
            return (yield)
        finally:
            if self._put_off:
                compat.open_scopes(item).update(self._put_off.scopes)

    def _hide_scopes(self, attempt: Attempt, next_item: pytest.Item | None) -> None:
        """Takes the open scopes away from pytest, which then finds nothing more to tear down."""
        if compat.ends_wide_fixtures(attempt.item, next_item):
            scopes = compat.open_scopes(attempt.item)
            self._put_off = _PutOff(attempt, next_item, scopes.copy())
            scopes.clear()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._put_off and report.when == "teardown":
            self._put_off.report = report
            if not self._put_off.has_failed:  # now, so that an error in the teardown can bring a rerun
                self._finish(self._put_off, report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, object, object]:
        if self._put_off and report is self._put_off.report and not self._put_off.is_run_again:
            self._finish(self._put_off, report)
        return (yield)

    def _finish(self, put_off: _PutOff, report: pytest.TestReport) -> None:
        self._put_off, item = None, put_off.attempt.item
        with self._as_part_of(put_off.attempt), compat.teardown_resumed(item, report):
            tear_down = partial(compat.tear_down, item, put_off.next_item)
            call = pytest.CallInfo.from_call(tear_down, "teardown", reraise=ENDS_THE_RUN)
        report.stop, report.duration = call.stop, report.duration + call.duration
        if call.excinfo is not None:
            late = pytest.TestReport.from_item_and_call(item, call)
            if report.failed:
                report.sections.append(("Another error in the teardown", late.longreprtext))
            else:
                report.outcome, report.longrepr = late.outcome, late.longrepr
