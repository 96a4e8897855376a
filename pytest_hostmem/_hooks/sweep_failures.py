"""Reports a failed sweep to pytest as one more test, so that the terminal, JUnit XML and the exit code agree."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import pytest

from .._records.model import Finding
from .._report.terminal import describe
from .._report.text import printable
from .._verdicts.sweeps import Group


def log_failure(
    session: pytest.Session, group: Group, findings: Sequence[Finding], cases: Iterable[str]
) -> None:
    nodeid = f"{group.subject}::[file]" if group.is_file else f"{group.subject}[sweep]"
    lines = []
    for finding in findings:
        headline, *rest = describe(finding)
        about = "" if finding.subject == group.subject else f"{printable(finding.subject)}: "
        lines += [about + headline, *rest]
    hooks = session.config.hook
    reports = [
        _report(nodeid, "setup"),
        _report(nodeid, "call", "\n".join(lines)),
        _report(nodeid, "teardown"),
    ]
    session.testscollected += 1  # or the progress would pass 100%
    hooks.pytest_runtest_logstart(nodeid=nodeid, location=reports[0].location)
    for report in reports:
        hooks.pytest_runtest_logreport(report=report)
    hooks.pytest_runtest_logfinish(nodeid=nodeid, location=reports[0].location)

    # --lf must rerun the cases, and not look for a test that does not exist.
    last_failed: Any = session.config.pluginmanager.get_plugin("lfplugin")
    if last_failed is not None:
        last_failed.pytest_runtest_logreport(_report(nodeid, "call"))
        for case in cases:
            last_failed.pytest_runtest_logreport(_report(case, "call", "its sweep failed"))


def _report(
    nodeid: str, when: Literal["setup", "call", "teardown"], failure: str | None = None
) -> pytest.TestReport:
    file, _, name = nodeid.partition("::")
    location = (file, None, name.replace("::", "."))
    return pytest.TestReport(nodeid, location, {}, "failed" if failure else "passed", failure, when)
