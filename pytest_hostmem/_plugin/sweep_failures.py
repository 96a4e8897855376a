"""Reports a failed sweep to pytest as one more test, so that the exit code and every reporter agree."""

from __future__ import annotations

import collections
import hashlib
import uuid
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Literal

import pytest

from .._host import system
from .._model.records import Finding
from .._report.terminal import describe
from .._report.text import printable
from .._verdicts.sweeps import WHOLE_RUN, Group, subject_of
from .cases import case_of
from .compat import tell_last_failed, tell_stepwise


class SweepEnds:
    """With -x or --sw a sweep is judged as soon as its last case has run, so that its failure stops the run."""

    def __init__(self, items: Iterable[pytest.Item], on_end: Callable[[str], None]) -> None:
        self._to_come = collections.Counter(map(_subject, items))
        self._on_end = on_end

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        subject = _subject(item)
        self._to_come[subject] -= 1
        if not self._to_come[subject]:
            self._on_end(subject)
        return result


def _subject(item: pytest.Item) -> str:
    case = case_of(item)
    return subject_of(case.nodeid, case.sweep)


def log_failure(
    session: pytest.Session, group: Group, findings: Sequence[Finding], cases: Sequence[str]
) -> None:
    nodeid = f"{group.subject}::[file]" if group.is_file else f"{group.subject}[sweep]"
    if group.subject == WHOLE_RUN:
        nodeid = "hostmem::[run]"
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
    was_stopping = bool(session.shouldstop)
    session.testscollected += 1  # without this, the progress would pass 100%
    hooks.pytest_runtest_logstart(nodeid=nodeid, location=reports[0].location)
    for report in reports:
        hooks.pytest_runtest_logreport(report=report)
    hooks.pytest_runtest_logfinish(nodeid=nodeid, location=reports[0].location)
    if session.config.pluginmanager.has_plugin("allure_listener"):
        _tell_allure(nodeid, "\n".join(lines))

    as_pytest_has_it = {
        case_of(item).nodeid: item.nodeid for item in session.items if item.nodeid.startswith("::")
    }
    cases = [as_pytest_has_it.get(case, case) for case in cases]
    # --lf must rerun the cases, and not look for a test that does not exist.
    tell_last_failed(session.config, _report(nodeid, "call"))
    for case in cases:
        tell_last_failed(session.config, _report(case, "call", "its sweep failed"))
    # Likewise --sw must go on from the first case, unless it was told to skip this failure.
    if cases and session.shouldstop and not was_stopping:
        tell_stepwise(session.config, _report(cases[0], "call", "its sweep failed"))


def _tell_allure(nodeid: str, message: str) -> None:
    """Reports the failure to Allure directly, since it listens only to items, and a sweep is not one."""
    from allure_commons import model2, plugin_manager

    file, *_, name = nodeid.split("::")
    *folders, module = file.removesuffix(".py").split("/")
    labels = {"parentSuite": ".".join(folders), "suite": module, "framework": "pytest"}
    identity = hashlib.md5(nodeid.encode(errors="replace"), usedforsecurity=False).hexdigest()
    now = round(1000 * system.wall_time(system.now()))
    result = model2.TestResult(
        uuid=str(uuid.uuid4()),
        name=name,
        fullName=f"{'.'.join([*folders, module])}#{name}",
        historyId=identity,
        testCaseId=identity,
        status=model2.Status.FAILED,
        statusDetails=model2.StatusDetails(message=message),
        labels=[model2.Label(key, value) for key, value in labels.items() if value],
        start=now,
        stop=now,
    )
    plugin_manager.hook.report_result(result=result)


def _report(
    nodeid: str, when: Literal["setup", "call", "teardown"], failure: str | None = None
) -> pytest.TestReport:
    file, _, name = nodeid.partition("::")
    location = (file, None, name.replace("::", "."))
    return pytest.TestReport(nodeid, location, {}, "failed" if failure else "passed", failure, when)
