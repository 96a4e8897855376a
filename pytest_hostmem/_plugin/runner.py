"""The hooks of a process that runs tests."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import pytest

from .._capture.request import Leftovers
from .._fixture import Snapshot, take_snapshot
from .._host import privacy, system
from .._model.accuracy import PEAK_ACCURACY
from .._model.records import TestRecord
from .._model.sizes import format_size
from .._peaks.quiet import quiet_record
from .._recording.publisher import ATTRIBUTE, Publisher
from .._recording.rises import RiseNotes
from .._report.judging import judge_test
from .._report.terminal import describe
from .._storage.entries import quiet_line, start_line
from .._verdicts.checks import with_possible_reuse
from .._verdicts.processes import weighs_on_later_tests
from .._verdicts.sweeps import subject_of
from . import compat, markers
from .attempt import Attempt, note_other_tracers, request_for
from .cases import case_of
from .describer import Describer
from .exhaustion import FULL_CARD
from .free_lists import EmptyFreeLists, has_a_tiny_budget
from .guard import SessionMeter
from .references import drop_frames
from .reruns import LateTeardown
from .scopes import ScopeHooks
from .settings import Settings
from .verdict_delivery import VerdictDelivery
from .watch import OWN_LIMIT, Watch

_ON_WHAT_STAYS = frozenset({"growth", "retained", "step_growth"})


class _InterruptibleCalls:
    """Registered only with a limit: every hook costs every test."""

    def __init__(self, running: Callable[[], Attempt | None]) -> None:
        self._running = running

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        attempt = self._running()
        with (attempt and attempt.watch) or contextlib.nullcontext():
            return (yield)


class Runner:
    def __init__(self, session: pytest.Session, settings: Settings, publisher: Publisher) -> None:
        self._settings = settings
        self._publisher = publisher
        self._guard = SessionMeter(session, settings, publisher)
        self._attempt: Attempt | None = None
        self._describer = Describer()
        self._scopes = ScopeHooks(self._guard, publisher, lambda: self._attempt, self._before_teardown)
        session.config.pluginmanager.register(self._scopes)
        self._delivery = VerdictDelivery(session.config, self._may_fail, publisher.warn)
        self._late_teardown = LateTeardown(lambda: self._attempt, self._still_running)
        self._has_limit = settings.policy.limit is not None
        if self._has_limit and self._guard.meter:
            with self._guard.step():
                self._guard.meter.polling.dump  # noqa: B018 (opened now, and not under a test's eyes)
        if self._has_limit or settings.fit is not None:
            session.config.pluginmanager.register(_InterruptibleCalls(lambda: self._attempt))
        self._to_release: int | None = None  # what pytest let go of only after the last test
        self._session = session
        self._has_ended = False
        self._last_cases: dict[str, pytest.Item] | None = None
        self._free_lists: EmptyFreeLists | None = None
        self._keepers: list[TestRecord] = []
        self._left = 0  # what the tests so far have retained, if there is no tracker
        self._may_meet_memray = settings.measuring.trace == "all" or session.config.pluginmanager.has_plugin(
            "memray"
        )
        self._judges_all = settings.baseline is not None or settings.policy.limit is not None
        session.config.add_cleanup(self._guard.shut_down)

    # What the fixture calls

    def snapshot(self) -> Snapshot:
        meter = self._guard.meter
        return take_snapshot(meter.device if meter else None)

    def add_budgets(self, keys: dict[str, Any]) -> None:
        __tracebackhide__ = True
        if self._attempt is not None:
            self._set_budgets(self._attempt, keys)
            self._follow_late_budgets(self._attempt)

    def _follow_late_budgets(self, attempt: Attempt) -> None:
        """A fixture or the test itself can state a budget on what stays after the window has opened."""
        request, meter, budgets = attempt.request, self._guard.meter, attempt.budgets
        if request and meter and attempt.window and not _ON_WHAT_STAYS.isdisjoint(budgets):
            with self._guard.step():
                request.growth, request.retained = budgets.get("growth"), budgets.get("retained")
                request.step_growth = budgets.get("step_growth")
                meter.retention.sample_for(attempt.window)
                if has_a_tiny_budget(request) and self._free_lists is None:
                    self._free_lists = EmptyFreeLists(self._guard, lambda: self._attempt)
                    attempt.item.config.pluginmanager.register(self._free_lists)

    def _set_budgets(self, attempt: Attempt, keys: Mapping[str, Any], *, may_fail: bool = True) -> None:
        try:
            attempt.budgets |= markers.resolve(keys, attempt.item)
            attempt.accepts += markers.accepted_kinds(keys)
            return
        except markers.BadBudget as error:
            message, saved = str(error), error.saved
        if may_fail and not self._settings.policy.report_only:
            pytest.fail(f"hostmem: {message}", pytrace=False)
        self._publisher.warn(f"{attempt.case.sweep}: hostmem: {saved}")

    # Tests

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        guard, settings = self._guard, self._settings
        self._abandon_attempt()
        guard.ensure_started()
        attempt = self._attempt = Attempt(item, case_of(item), compat.sections_of(item))
        if self._to_release is not None:
            guard.start_afresh(collect=self._to_release >= PEAK_ACCURACY)
            self._to_release = None
        guard.roots.current = item
        privacy.begin_test(attempt.case.nodeid, item.path)
        with guard.step():
            self._begin(attempt)
        if attempt.watch:
            with attempt.watch:
                yield
        else:
            yield
        guard.resume()  # the end of a wider fixture may have paused it
        guard.interruptions.raise_kept()
        declared = markers.declared(item, settings.budgets)  # again: a fixture can add a marker
        if declared is settings.budgets:  # which were checked at the start
            attempt.budgets = settings.budgets | attempt.budgets
        else:
            from_fixtures, attempt.budgets = attempt.budgets, {}
            self._set_budgets(attempt, declared)
            attempt.budgets |= from_fixtures
        attempt.markers = tuple(item.own_markers)
        self._follow_late_budgets(attempt)
        self._prepare_to_fail(attempt)

    def _prepare_to_fail(self, attempt: Attempt) -> None:
        could_fail = (
            attempt.budgets or self._judges_all or "hostmem" in getattr(attempt.item, "fixturenames", ())
        )
        if could_fail and not self._settings.policy.report_only:
            attempt.is_judged = True
            self._delivery.prepare()
            self._late_teardown.prepare(attempt.item)

    def _read_markers_of_the_body(self, attempt: Attempt) -> None:
        """The test is over, so it is too late to fail it for a bad one."""
        for mark in attempt.item.own_markers:
            if mark.name == "hostmem" and id(mark) not in map(id, attempt.markers):
                try:
                    self._set_budgets(attempt, markers.keys_of(mark), may_fail=False)
                except pytest.fail.Exception as error:  # a model's own
                    self._publisher.warn(f"{attempt.case.sweep}: {privacy.error_text(error)}")
        self._prepare_to_fail(attempt)

    def _begin(self, attempt: Attempt) -> None:
        guard, publisher, (nodeid, sweep, _) = self._guard, self._publisher, attempt.case
        publisher.write(start_line(nodeid, sweep, system.wall_time(system.now())))
        policy = self._settings.policy
        limits = [
            each for each in (policy.limit, attempt.item.stash.get(OWN_LIMIT, None)) if each is not None
        ]
        if limits and guard.meter:
            attempt.watch = Watch(
                publisher, guard.ownership, guard.meter, min(limits), may_interrupt=not policy.report_only
            )
        declared = markers.declared(attempt.item, self._settings.budgets)
        request = attempt.request = request_for(attempt, declared)
        if self._may_meet_memray:
            note_other_tracers(request, attempt.item)
        # Each forked child overwrites what the poller has noted for the last one.
        if request.rival or publisher.is_forked or not (guard.meter and guard.meter.polling.notes_rises):
            request.listener = attempt.watch or RiseNotes(publisher, guard.ownership)
        if attempt.case.parameters:  # before the window, so that it adds nothing to the test's peak
            describer, readings = self._describer, self._describer.readings
            attempt.described = describer.describe(attempt.item, attempt.case)
            if describer.readings > readings:
                guard.start_afresh()
        attempt.window = guard.begin(request)

    def _may_fail(self, report: pytest.TestReport) -> bool:
        attempt = self._attempt
        return bool(attempt and attempt.is_judged and report is attempt.call_report and attempt.may_be_failed)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        attempt = self._attempt
        if attempt is None or attempt.item is not item:
            return (yield)
        if call.when == "call" and len(item.own_markers) > len(attempt.markers):
            self._read_markers_of_the_body(attempt)
        if call.when == "call" and call.excinfo is not None and attempt.tracebacks:
            self._drop_earlier_subtests(attempt, call.excinfo)
        if call.excinfo is not None and not call.excinfo.errisinstance(pytest.skip.Exception):
            self._guard.pause()  # formatting a traceback is pytest's memory, not the test's
        report = yield
        attempt.note(report, call)
        if call.when == "teardown":
            self._attempt = None
            try:
                with self._guard.step():
                    self._conclude(attempt, call.excinfo)
            finally:  # the call counts after Ctrl-C too
                if attempt.is_judged:
                    self._delivery.release(item)
            self._guard.interruptions.add_to(report, item)
            if lines := self._publisher.take_undelivered():
                setattr(report, ATTRIBUTE, lines)
        elif call.excinfo is not None:
            self._guard.resume()
        return report

    def _drop_earlier_subtests(self, attempt: Attempt, latest: pytest.ExceptionInfo[BaseException]) -> None:
        """pytest has reported them. Their frames would otherwise pile up here until the test ends."""
        if self._settings.measuring.settle:
            with self._guard.step():
                drop_frames(attempt.tracebacks, spared=latest.value.__traceback__)
        attempt.tracebacks.clear()

    def _conclude(self, attempt: Attempt, excinfo: object) -> None:
        """`excinfo`: of the teardown, if that raised."""
        guard, publisher, window = self._guard, self._publisher, attempt.window
        guard.resume()
        if attempt.watch:
            attempt.watch.end_children()
        indirect = markers.indirect(attempt.item, attempt.case.parameters)
        guard.roots.drop_own_values(attempt.item)
        leftovers = self._leftovers(attempt)
        quiet = window and excinfo is None and guard.end_if_quiet(window, leftovers)
        about = attempt.about(publisher.worker)
        if attempt.budgets.get("growth") is not None or self._scopes.has_large_fixture:
            about["fixtures"] = guard.roots.wide_fixtures_of(attempt.item)
        if quiet:
            record, line = quiet_record(quiet, about), quiet_line(quiet, about)
            if attempt.raised and self._settings.measuring.settle:
                drop_frames(attempt.tracebacks)
        else:
            record, line = (
                self._record_in_full(attempt, about | {"indirect": indirect}, leftovers, excinfo),
                None,
            )
        attempt.tracebacks.clear()
        guard.publish_facts(always=bool(record.budgets and record.device))
        judged = self._judged(attempt, record)
        publisher.send(judged, line if judged is record else None)
        guard.roots.current = guard.roots.teardown_error = None
        if self._has_limit:
            self._stop_if_still_over(attempt.item.session)

    def _leftovers(self, attempt: Attempt) -> Leftovers:
        budgets = attempt.budgets
        stated = (budgets[key] for key in ("retained", "gpu_retained") if key in budgets)
        return Leftovers(
            drop_frames=functools.partial(drop_frames, attempt.tracebacks) if attempt.raised else None,
            retained_budget=min((each for each in stated if each is not None), default=None)
            if budgets
            else None,
            was_stopped=attempt.outcome == "interrupted" or bool(attempt.watch and attempt.watch.interrupted),
            is_last_case=functools.partial(self._is_last_case, attempt),
        )

    def _is_last_case(self, attempt: Attempt) -> bool:
        """Under xdist only one worker gets it, and the others look as their fixtures or their runs end."""
        if self._last_cases is None:
            self._last_cases = {subject_of(*case_of(item)[:2]): item for item in self._session.items}
        return self._last_cases.get(subject_of(*attempt.case[:2])) is attempt.item

    def _before_teardown(self, fixture: str) -> None:
        attempt, leftovers = self._attempt, Leftovers()
        with self._guard.step():
            if attempt and attempt.call_report:  # or a fixture takes another value as this test is set up
                self._guard.roots.drop_own_values(attempt.item)
                leftovers = self._leftovers(attempt)
        leftovers.ending = fixture
        self._guard.before_teardown(leftovers)

    def _record_in_full(
        self, attempt: Attempt, about: dict[str, Any], leftovers: Leftovers, excinfo: object
    ) -> TestRecord:
        item, roots = attempt.item, self._guard.roots
        leftovers.output = sum(map(sys.getsizeof, compat.captured_output(item, attempt.sections)))
        roots.teardown_error = excinfo
        blank = functools.partial(TestRecord, **about)
        record = self._guard.end(attempt.window, blank, attempt.case.parameters, leftovers)
        if attempt.watch and attempt.watch.reached != record.reached:
            record = dataclasses.replace(record, reached=attempt.watch.reached)
        if record.retained or record.warmup or record.holders:
            roots.add_keeper(item)
        if attempt.ended_fixtures or excinfo:
            roots.forget_finished_fixtures()
            self._to_release = max([record.kept.pytest if record.kept else 0, *attempt.ended_fixtures])
        return record

    def _judged(self, attempt: Attempt, record: TestRecord) -> TestRecord:
        settings, report = self._settings, attempt.call_report
        if self._publisher.is_forked:  # what it kept dies with this process, so nothing can build up
            record = dataclasses.replace(record, kept=None)
        if record.outcome == "interrupted":
            unmeasured = record.unmeasured | {"retained": "the test was not torn down"}
            record = dataclasses.replace(record, kept=None, retained=None, holders=(), unmeasured=unmeasured)
        if "exact_sites" in self._guard.unmeasured:
            record = with_possible_reuse(record, self._left)
            self._left += max(record.retained or 0, 0)
        if attempt.exhaustion and record.reached is None:
            stack = attempt.exhaustion.stack(self._guard.ownership)
            card = attempt.item.stash.get(FULL_CARD, None)
            record = dataclasses.replace(
                record, ran_out_of=attempt.exhaustion.memory, stack=stack, full_card=card
            )
        if record.budgets or self._judges_all:
            findings = judge_test(
                record,
                settings.policy,
                self._guard.unmeasured,
                earlier=self._keepers,
                baseline=settings.baseline,
            )
            if self._has_limit and weighs_on_later_tests(record):
                self._keepers.append(record)
            fails = attempt.may_be_failed and record.outcome != "skipped" and not settings.policy.report_only
            regression = next((each for each in findings if each.kind == "regression"), None)
            findings = [each for each in findings if not each.accepted]
            if findings and fails and report is not None:
                message = "\n".join(line for each in findings for line in describe(each))
                self._delivery.fail(attempt.item, report, message)
                outcome = "failed" if report.failed else "xfailed"
                record = dataclasses.replace(record, outcome=outcome, over_budget=True)
            elif attempt.watch and attempt.watch.interrupted and record.outcome != "skipped":  # during setup
                record = dataclasses.replace(record, over_budget=True)
            if regression:
                self._publisher.send(
                    dataclasses.replace(regression, failed=record.over_budget and record.outcome == "failed")
                )
        if report is not None and report.longrepr and compat.is_strict_xpass(report):
            record = dataclasses.replace(record, outcome="failed")
        return record

    def _stop_if_still_over(self, session: pytest.Session) -> None:
        policy = self._settings.policy
        if policy.limit is None or policy.report_only:
            return
        host = self.snapshot().host or 0
        if host > policy.limit:
            size, limit = format_size(host), format_size(policy.limit)
            message = f"stopping, since {size} stays in use, over --hostmem-limit of {limit}"
            self._publisher.warn(message)
            session.shouldfail = session.shouldfail or f"hostmem: {message}"

    @contextlib.contextmanager
    def _still_running(self, attempt: Attempt) -> Iterator[None]:
        """For wide fixtures that end after their last test was concluded."""
        self._attempt = attempt
        yield
        self._attempt = None
        self._guard.roots.forget_finished_fixtures()
        self._to_release = max([self._to_release or 0, *attempt.ended_fixtures])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_keyboard_interrupt(
        self, excinfo: pytest.ExceptionInfo[BaseException]
    ) -> Generator[None, None, None]:
        """The running test gets a record, since its memory may be why the user has stopped it."""
        self._guard.pause()
        yield
        if (attempt := self._attempt) and attempt.window:
            attempt.interrupt(excinfo.tb)
            with self._guard.step():
                self._conclude(attempt, None)

    def _abandon_attempt(self) -> None:
        """For a test that never reached its teardown."""
        attempt, self._attempt = self._attempt, None
        if attempt:
            self._delivery.release(attempt.item)
        self._guard.abandon_all()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """Before the sweeps are judged."""
        result = yield
        self._end_run()
        return result

    def _end_run(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._guard.roots.forget_finished_fixtures()
            self._guard.end_run()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None, None, None]:
        self._abandon_attempt()
        self._end_run()
        self._guard.publish_facts(always=True)
        self._guard.shut_down()
        self._publisher.close(finished=exitstatus != pytest.ExitCode.INTERRUPTED)
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[ATTRIBUTE] = self._publisher.take_undelivered()
        yield
        self._guard.interruptions.raise_kept()
