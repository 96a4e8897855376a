"""The hooks of a process that runs tests."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Generator, Iterator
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
from .._storage.entries import quiet_line, start_line
from .._verdicts.sweeps import subject_of
from . import compat, markers
from .attempt import Attempt, note_other_tracers, request_for
from .cases import case_of
from .describer import Describer
from .guard import SessionMeter
from .outcomes import Outcomes
from .references import drop_frames
from .reruns import LateTeardown
from .scopes import ScopeHooks
from .settings import Settings
from .stated_budgets import StatedBudgets
from .verdict_delivery import VerdictDelivery
from .watch import OWN_LIMIT, Watch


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
        self._budgets = StatedBudgets(settings, self._guard, lambda: self._attempt, publisher.warn)
        self._outcomes = Outcomes(settings, self._guard, publisher, self._delivery)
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
        self._may_meet_memray = settings.measuring.trace == "all" or session.config.pluginmanager.has_plugin(
            "memray"
        )
        session.config.add_cleanup(self._guard.shut_down)

    # What the fixture calls

    def snapshot(self) -> Snapshot:
        meter = self._guard.meter
        return take_snapshot(meter.device if meter else None)

    def add_budgets(self, keys: dict[str, Any]) -> None:
        __tracebackhide__ = True
        if self._attempt is not None:
            self._budgets.add(self._attempt, keys)

    # Tests

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        guard = self._guard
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
        self._budgets.read_after_setup(attempt)
        self._prepare_to_fail(attempt)

    def _prepare_to_fail(self, attempt: Attempt) -> None:
        if self._outcomes.could_fail(attempt):
            attempt.is_judged = True
            self._delivery.prepare()
            self._late_teardown.prepare(attempt.item)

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
            self._budgets.read_after_call(attempt)
            self._prepare_to_fail(attempt)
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
        judged = self._outcomes.settled(attempt, record)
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
