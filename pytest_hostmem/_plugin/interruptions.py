"""Gives the user the exception of a signal handler that had to wait for our work.

Without us it would have landed in a test, a fixture or an import, and failed that. From most hooks it would end the
run with an internal error, so it is kept until pytest can take it.
"""

from __future__ import annotations

import pytest

ENDS_THE_RUN = (KeyboardInterrupt, pytest.exit.Exception)


class Interruptions:
    def __init__(self) -> None:
        self._kept: list[BaseException] = []

    def keep(self, error: BaseException) -> bool:
        if isinstance(error, ENDS_THE_RUN):
            return False
        self._kept.append(error)
        return True

    def raise_kept(self) -> None:
        __tracebackhide__ = True
        if self._kept:
            raise self._kept.pop(0)

    def add_to(
        self, report: pytest.TestReport | pytest.CollectReport, node: pytest.Item | pytest.Collector
    ) -> None:
        """Fails the report with a kept exception.

        If the report has an error of its own, the exception waits for the next.
        """
        if self._kept and report.passed:
            call = pytest.CallInfo.from_call(self.raise_kept, "teardown")
            assert call.excinfo is not None
            report.outcome, report.longrepr = "failed", node.repr_failure(call.excinfo)
