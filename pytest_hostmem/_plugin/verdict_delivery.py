"""Makes a broken budget an ordinary failure of the test's call.

Retained memory and warm-up are known only after teardown, when pytest has already logged the call as passed.
Failing then would count the test twice, so the call's report is held back until the verdict is in.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from _pytest.skipping import xfailed_key


class _Relay:
    """pytest's hook proxy, with one hook diverted."""

    def __init__(self, hooks: Any, log: Callable[..., None]) -> None:
        self._hooks = hooks
        self.pytest_runtest_logreport = log

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)


class HeldReport:
    def __init__(self, item: pytest.Item, should_hold: Callable[[pytest.TestReport], bool]) -> None:
        """Made at the end of setup. From then on, the hooks that pytest takes from the session are ours."""
        self._session = item.session
        self._hooks = item.ihook
        self._should_hold = should_hold
        self._held: pytest.TestReport | None = None
        self._theirs = vars(self._session).get("gethookproxy")
        real = self._session.gethookproxy

        def diverted(path: Path) -> Any:
            return _Relay(real(path), self._log)

        self._diverted = vars(self._session)["gethookproxy"] = diverted

    def _restore_session(self) -> None:
        if vars(self._session).get("gethookproxy") is self._diverted:
            del vars(self._session)["gethookproxy"]
            if self._theirs is not None:
                vars(self._session)["gethookproxy"] = self._theirs

    def _log(self, report: pytest.TestReport) -> None:
        if self._should_hold(report):
            self._held = report
        else:
            self._hooks.pytest_runtest_logreport(report=report)

    def release(self) -> None:
        self._restore_session()
        report, self._held = self._held, None
        if report is not None:
            self._hooks.pytest_runtest_logreport(report=report)


def is_strict_xpass(report: pytest.TestReport) -> bool:
    return isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]")


def fail(item: pytest.Item, report: pytest.TestReport, message: str) -> None:
    """Changes the report as if the test had ended with `pytest.fail(message)`."""
    call = pytest.CallInfo.from_call(lambda: pytest.fail(message, pytrace=False), "call")
    assert call.excinfo is not None
    report.longrepr = item.repr_failure(call.excinfo)
    call.excinfo.value.__traceback__ = None  # it leads back through every frame of this test's run
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)
    xfail = item.stash.get(xfailed_key, None)
    if xfail is not None and not item.config.option.runxfail and _covers_a_budget(xfail.raises):
        report.outcome = "skipped"
        report.wasxfail = xfail.reason


def _covers_a_budget(raises: object) -> bool:
    if not isinstance(raises, type | tuple):
        return raises is None
    return issubclass(AssertionError, raises) or issubclass(pytest.fail.Exception, raises)
