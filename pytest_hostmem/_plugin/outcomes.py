"""Settles a test's outcome once its record is made: judges it, and fails it if a budget is broken."""

from __future__ import annotations

from dataclasses import replace

from .._model.records import TestRecord
from .._recording.publisher import Publisher
from .._report.judging import judge_test
from .._report.terminal import describe
from .._verdicts.checks import with_possible_reuse
from .._verdicts.processes import weighs_on_later_tests
from .attempt import Attempt
from .compat import is_strict_xpass
from .exhaustion import FULL_CARD
from .guard import SessionMeter
from .settings import Settings
from .verdict_delivery import VerdictDelivery


class Outcomes:
    def __init__(
        self, settings: Settings, guard: SessionMeter, publisher: Publisher, delivery: VerdictDelivery
    ) -> None:
        self._settings = settings
        self._guard = guard
        self._publisher = publisher
        self._delivery = delivery
        self._judges_all = settings.baseline is not None or settings.policy.limit is not None
        self._keepers: list[TestRecord] = []  # the earlier tests whose memory counts toward the limit
        self._left = 0  # what the tests so far have retained, if there is no tracker

    def could_fail(self, attempt: Attempt) -> bool:
        if self._settings.policy.report_only:
            return False
        return bool(
            attempt.budgets or self._judges_all or "hostmem" in getattr(attempt.item, "fixturenames", ())
        )

    def settled(self, attempt: Attempt, record: TestRecord) -> TestRecord:
        """The final record, which is the same object if nothing has changed."""
        record, report = self._completed(attempt, record), attempt.call_report
        if record.budgets or self._judges_all:
            record = self._judged(attempt, record)
        if report is not None and report.longrepr and is_strict_xpass(report):
            record = replace(record, outcome="failed")
        return record

    def _completed(self, attempt: Attempt, record: TestRecord) -> TestRecord:
        """Adds what the meter cannot know, such as how the test ended."""
        if self._publisher.is_forked:  # what it kept dies with this process, so nothing can build up
            record = replace(record, kept=None)
        if record.outcome == "interrupted":
            unmeasured = record.unmeasured | {"retained": "the test was not torn down"}
            record = replace(record, kept=None, retained=None, holders=(), unmeasured=unmeasured)
        if "exact_sites" in self._guard.unmeasured:
            record = with_possible_reuse(record, self._left)
            self._left += max(record.retained or 0, 0)
        if attempt.exhaustion and record.reached is None:
            stack = attempt.exhaustion.stack(self._guard.ownership)
            card = attempt.item.stash.get(FULL_CARD, None)
            record = replace(record, ran_out_of=attempt.exhaustion.memory, stack=stack, full_card=card)
        return record

    def _judged(self, attempt: Attempt, record: TestRecord) -> TestRecord:
        policy, report = self._settings.policy, attempt.call_report
        findings = judge_test(
            record, policy, self._guard.unmeasured, earlier=self._keepers, baseline=self._settings.baseline
        )
        if policy.limit is not None and weighs_on_later_tests(record):
            self._keepers.append(record)
        fails = attempt.may_be_failed and record.outcome != "skipped" and not policy.report_only
        regression = next((each for each in findings if each.kind == "regression"), None)
        findings = [each for each in findings if not each.accepted]
        if findings and fails and report is not None:
            message = "\n".join(line for each in findings for line in describe(each))
            self._delivery.fail(attempt.item, report, message)
            record = replace(record, outcome="failed" if report.failed else "xfailed", over_budget=True)
        elif attempt.watch and attempt.watch.interrupted and record.outcome != "skipped":  # during setup
            record = replace(record, over_budget=True)
        if regression:
            self._publisher.send(
                replace(regression, failed=record.over_budget and record.outcome == "failed")
            )
        return record
