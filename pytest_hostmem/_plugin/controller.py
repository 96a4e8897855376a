"""The hooks of the process that gathers records, judges the run and writes the reports."""

from __future__ import annotations

import contextlib
import dataclasses
import platform
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from .._fit.peak import with_peak
from .._host import privacy, segments
from .._host.signals import is_from_handler
from .._host.system import collector_paused
from .._model.lifetimes import Lifetimes
from .._model.machine import Admission, WorkerRecord
from .._model.records import Run, TestRecord
from .._recording.publisher import ATTRIBUTE
from .._report.judging import failed_sweeps, judge
from .._report.terminal import summary
from .._report.text import printable
from .._storage.entries import Notice, RunBuilder, from_line
from .._storage.files import save_run
from .._storage.journal import entries_with_deaths, forget_death, journal_path
from .._storage.outputs import BadOutput, Form, Output, save_as_begun
from .._storage.sources import with_code_of_savings, with_sources
from .._verdicts.sweeps import WHOLE_RUN, Group, group_of
from .fit.peak import ControllerSampler
from .selection import is_whole_suite
from .settings import Settings
from .sweep_failures import SweepEnds, log_failure


class Controller:
    def __init__(self, session: pytest.Session, settings: Settings, run: Run, folder: Path | None) -> None:
        self._session = session
        self._settings = settings
        self._folder = folder
        self._builder = RunBuilder(run)
        self._as_it_began = run
        self._has_begun = False
        self.add = self._builder.add
        self._judged: Run | None = None
        self._failed: set[Group] = set()
        self._written: list[str] = []
        self._sampler = ControllerSampler()
        if session.config.pluginmanager.has_plugin("dsession"):
            session.config.pluginmanager.register(self._sampler)

    @contextlib.contextmanager
    def _harmless(self, failed_to: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_from_handler(error):
                raise
            cause = isinstance(error, OSError) and error.strerror
            warning = f"could not {failed_to}: {cause or privacy.error_text(error)}"
            self.add(Notice(warning))
            if self._judged is not None:
                self._judged = dataclasses.replace(self._judged, warnings=(*self._judged.warnings, warning))

    # Entries from other processes

    def _receive(self, lines: Iterable[str]) -> None:
        with self._harmless("read a worker's figures"):
            for line in lines:
                self.add(from_line(line))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, ATTRIBUTE):
            self._receive(vars(report).pop(ATTRIBUTE, ()))
        elif report.when not in ("setup", "call", "teardown") and not hasattr(report, "node"):
            self._recover(self._settings.rank)  # pytest-forked's child died

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._receive(getattr(node, "workeroutput", {}).pop(ATTRIBUTE, ()))
        if error:
            self._recover("/".join(filter(None, (self._settings.rank, node.gateway.id))))

    def _recover(self, worker: str | None) -> None:
        """Takes from a dead process's journal the tests that it had no time to send."""
        if self._folder is None:
            return
        with self._harmless("read a dead worker's journal"):
            file = journal_path(self._folder, worker)
            known = {(test.nodeid, test.started) for test in self._builder.tests if test.worker == worker}
            self._builder.forget_lifetimes(worker)  # its journal has them all
            for entry in entries_with_deaths(file, is_dead=True):
                is_new = isinstance(entry, TestRecord) and (entry.nodeid, entry.started) not in known
                if is_new or isinstance(entry, WorkerRecord | Admission | Lifetimes):
                    self.add(entry)
            if worker != self._settings.rank:
                forget_death(file)

    # Sweeps that fail

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if session.config.getoption("maxfail", 0) or session.config.getoption("stepwise", False):
            session.config.pluginmanager.register(SweepEnds(session.items, self._judge_now))

    def _judge_now(self, subject: str) -> None:
        if self._can_fail(self._builder.tests[-1:]):
            with self._harmless("judge a sweep"):
                cases = tuple(self._cases_of(Group(subject, self._settings.rank)))
                lifetimes = (
                    self._builder.lifetimes()
                    if any(t.retained or t.warmup or t.device for t in cases)
                    else ()
                )
                self._fail_sweeps(Run(tests=cases, lifetimes=lifetimes), is_final=False)

    def _can_fail(self, tests: Sequence[TestRecord]) -> bool:
        return bool(self._settings.policy.strict or self._settings.baseline or any(t.budgets for t in tests))

    def _cases_of(self, group: Group) -> list[TestRecord]:
        if group.subject == WHOLE_RUN:
            return [test for test in self._builder.tests if test.retained]
        start = group.subject.removesuffix(".")
        return [t for t in self._builder.tests if t.sweep.startswith(start) and group_of(t) == group]

    def _fail_sweeps(self, run: Run, *, is_final: bool) -> None:
        for group, failures in failed_sweeps(
            dataclasses.replace(run, policy=self._settings.policy),
            self._settings.baseline,
            is_whole=lambda: is_final and is_whole_suite(self._session.config),
        ).items():
            if group not in self._failed and (is_final or group.subject != WHOLE_RUN):
                self._failed.add(group)
                with self._harmless("report a failed sweep"):
                    log_failure(
                        self._session, group, failures, [case.nodeid for case in self._cases_of(group)]
                    )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        with self._harmless("judge the run"):
            if self._can_fail(self._builder.tests):
                run = self._builder.build(finished=True)
                tests = tuple(map(_without_removed_segments, run.tests))
                if self._settings.baseline:
                    with self._harmless("work out the run's peak"), collector_paused():
                        run = with_peak(run, self._sampler.samples, platform.node())
                self._fail_sweeps(dataclasses.replace(run, tests=tests), is_final=True)
        return result

    # The reports

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self._replace_earlier_run()

    def pytest_runtest_logstart(self) -> None:
        self._replace_earlier_run()  # xdist's controller collects nothing

    def _replace_earlier_run(self) -> None:
        """Called once the paths of the tests are known to exist."""
        if not self._has_begun:
            self._has_begun = True
            save_as_begun(self._as_it_began, self._settings.outputs)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        settings = self._settings
        stopped = session.shouldfail or session.shouldstop or exitstatus == pytest.ExitCode.INTERRUPTED
        self._builder.tests[:] = map(_without_removed_segments, self._builder.tests)
        self._judged = self._builder.build(finished=not stopped)
        with self._harmless("work out the run's peak"), collector_paused():
            self._judged = with_peak(self._judged, self._sampler.samples, platform.node())
        with self._harmless("judge the run"), collector_paused():
            self._judged = judge(
                self._judged, settings.baseline, is_whole=lambda: is_whole_suite(session.config)
            )
            self._judged = (with_sources if settings.outputs else with_code_of_savings)(self._judged)
        # A mistyped path must not cost the run that was saved before.
        if self._has_begun or exitstatus != pytest.ExitCode.USAGE_ERROR:
            for output in settings.outputs:
                self._write(output)

    def _write(self, output: Output) -> None:
        assert self._judged is not None
        try:
            with output.writing():
                if output.form is Form.HTML:
                    from .._report.html import write_html

                    write_html(self._judged, output.path)
                else:
                    save_run(self._judged, output.path)
        except BadOutput as error:
            self._fail_output(str(error))
        except Exception as error:
            self._fail_output(f"{output.option}: cannot write {output.path}: {privacy.error_text(error)}")
        else:
            self._written.append(
                f"{'HTML report' if output.form is Form.HTML else 'saved run'}: {output.path}"
            )

    def _fail_output(self, cause: str) -> None:
        """Fails the run, or a later step of the user's would go on with the file of an earlier run."""
        session, line = self._session, f"error: {printable(cause)}"
        session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR
        if session.config.getoption("no_summary", True):  # the default is for a run without a terminal
            print(line, file=sys.stderr)
        else:
            self._written.append(line)

    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter, config: pytest.Config
    ) -> None:
        run = self._judged
        if run is None or not (run.tests or run.findings or run.warnings or self._written):
            return
        terminalreporter.ensure_newline()
        terminalreporter.section("hostmem")
        width = config.get_terminal_writer().fullwidth
        # After Ctrl-C no sweep is reported as a test.
        shown_above = run.finished and config.option.tbstyle not in ("no", "line")
        lines = [f"{len(run.tests)} tests measured, but an error in pytest-hostmem prevents their summary"]
        with contextlib.suppress(Exception):
            lines = summary(run, verbosity=config.get_verbosity(), width=width, shown_above=shown_above)
        for line in (*lines, *self._written):
            fails = line.startswith("error: ") or (" (fails): " in line and not line.startswith(" "))
            terminalreporter.write_line(line, red=fails, yellow=line.startswith("warning: "))


def _without_removed_segments(test: TestRecord) -> TestRecord:
    """Drops the segments that a wider fixture has removed since.

    An xdist worker's are gone either way, so they stay.
    """
    if not test.segments or "gw" in (test.worker or ""):
        return test
    existing = segments.inodes().values()
    return dataclasses.replace(test, segments=tuple(s for s in test.segments if s.inode in existing))
