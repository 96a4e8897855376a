"""Makes a broken budget an ordinary failure of the test's call.

Retained memory and warm-up are known only after teardown, when pytest has long made and logged the call's report.
A second report would count the test twice. So the first is kept from `pytest_runtest_logreport` until the verdict
is in, and if it must fail, it goes through `pytest_runtest_makereport` once more, now with an exception.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Generator

import pytest

from .compat import is_strict_xpass


class Failed(AssertionError, pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """A broken budget. `xfail(raises=...)` may name either base."""

    __module__ = "builtins"  # so that pytest shows the bare name

    def __init__(self, message: str) -> None:
        pytest.fail.Exception.__init__(self, message, pytrace=False)


class _NotYet(Exception):
    """Ends a call of `pytest_runtest_logreport` before any reporter has heard it."""


class _Backstop:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except _NotYet:
            return []


class VerdictDelivery:
    def __init__(
        self,
        config: pytest.Config,
        may_fail: Callable[[pytest.TestReport], bool],
        warn: Callable[[str], None],
    ) -> None:
        self._plugins = config.pluginmanager
        self._may_fail = may_fail
        self._warn = warn
        self._is_registered = False
        self._held: pytest.TestReport | None = None
        self._failing: pytest.TestReport | None = None

    def prepare(self) -> None:
        """Called for each test that could fail. A run without one does not pay for these hooks."""
        if not self._is_registered:
            self._is_registered = True
            self._plugins.register(self)
            self._plugins.register(_Backstop())  # the later wrapper is the outer one

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, object, object]:
        if self._may_fail(report):
            self._held = report
            raise _NotYet
        return (yield)

    def release(self, item: pytest.Item) -> None:
        """Nothing is held under plugins that log a test's reports only after its teardown."""
        report, self._held = self._held, None
        if report is not None:
            item.ihook.pytest_runtest_logreport(report=report)

    def fail(self, item: pytest.Item, report: pytest.TestReport, message: str) -> None:
        """Changes the call's report, as if the test had ended with `pytest.fail(message)`."""

        def end() -> None:
            raise Failed(message)

        call = pytest.CallInfo.from_call(end, "call")
        call.start, call.stop, call.duration = report.start, report.stop, report.duration
        assert call.excinfo is not None
        is_known_to_fail = report.failed and not is_strict_xpass(report)  # --hostmem-limit stopped it
        report.outcome, report.longrepr = "failed", item.repr_failure(call.excinfo)
        vars(report).pop("wasxfail", None)
        if not is_known_to_fail:
            self._make_again(item, call, report)
        traceback.clear_frames(call.excinfo.tb)  # a cycle, which leads back through this test's whole run

    def _make_again(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """The hook's wrappers apply `xfail`, and tell reporters such as Allure."""
        self._failing = report
        try:
            item.ihook.pytest_runtest_makereport(item=item, call=call)
        except Exception as error:  # such as one that takes a screenshot through a fixture
            self._warn(
                f"a pytest_runtest_makereport hook raised {type(error).__name__} on a broken budget, "
                "which is known only once the test's fixtures are gone"
            )
        finally:
            self._failing = None

    def pytest_runtest_makereport(self) -> pytest.TestReport | None:
        return self._failing
