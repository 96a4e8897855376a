"""In a process that runs tests, each case waits for its turn, or is not started."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from dataclasses import replace

import pytest

from ..._fit.history import History, Prediction, need_of
from ..._fit.learning import Learner, lesson
from ..._fit.ledger import Ledger, living
from ..._fit.policy import HEADROOM, State, most_room
from ..._fit.waiting import Turn, wait_for_turn
from ..._host import neighbours, privacy
from ..._host.signals import is_from_handler
from ..._model.machine import Admission
from ..._model.records import Policy, TestRecord
from ..._recording.publisher import Publisher
from ..._report.wording.fit import OPTIONS, below_idle, cannot_fit, outgrew_its_room
from ..._storage.entries import from_line, to_line
from ..cases import case_of
from .predictions import Predictor
from .trial import Trial

USAGE_ERROR = "hostmem_usage_error"  # in xdist's `workeroutput`


class Gate:
    """The gate for host memory."""

    memory = "host"

    def __init__(
        self, policy: Policy, cap: int, ledger: Ledger, history: History, publisher: Publisher
    ) -> None:
        self._policy = policy
        self._cap = cap
        self._ledger = ledger
        self._publisher = publisher
        self._learner = Learner()
        self.predictor = Predictor(history, self._learned, self.memory)
        self._records: list[TestRecord] = []  # of the case under way
        self._is_broken = False
        publisher.listeners.append(self._records.append)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        idle = neighbours.own_memory()
        if idle > self._cap and not self._policy.report_only:
            message = f"--hostmem-fit: {below_idle(self._cap, idle)} after collection"
            getattr(session.config, "workeroutput", {})[USAGE_ERROR] = message
            raise pytest.UsageError(message)
        try:
            self._ledger.settle_in()
        except OSError as error:
            self._give_up(error)

    # This is the outermost wrapper, so the wait counts toward no timeout and no duration.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if self._is_broken:
            return (yield)
        prediction = None
        with contextlib.ExitStack() as arrangements:
            try:
                prediction = self.predictor.predict(item)
                self._admit(item, prediction, arrangements)
            except Exception as error:
                self._give_up(error)
            try:
                return (yield)
            finally:
                try:
                    arrangements.close()
                    self._release(prediction)
                except Exception as error:
                    self._give_up(error)

    def _admit(
        self, item: pytest.Item, prediction: Prediction | None, arrangements: contextlib.ExitStack
    ) -> None:
        if prediction is None or prediction.bytes <= HEADROOM:
            self._ledger.mark(State.RUNNING)
            return
        policy, plugins = self._policy, item.config.pluginmanager
        turn = self._unhindered(prediction.bytes) if policy.report_only else self._turn(prediction)
        case = self._admission(case_of(item).nodeid, prediction, turn)
        if turn.room is None or policy.report_only:
            self._publisher.send(case)
            return
        plugin: Trial | _Refusal
        if self._may_need_less(prediction) and (alone := self._with_all_the_room(case)):
            plugin = trial = Trial(outgrew_its_room(alone, self._cap), fails=policy.strict)
            arrangements.callback(
                lambda: self._publisher.send(alone if trial.was_stopped else replace(alone, room=None))
            )
            arrangements.enter_context(self._capped(trial, item, prediction.bytes, alone.room or 0))
        else:
            self._publisher.send(case)
            plugin = _Refusal(cannot_fit(case, self._cap), fails=policy.strict)
        plugins.register(plugin)
        arrangements.callback(plugins.unregister, plugin)

    def _admission(self, nodeid: str, prediction: Prediction, turn: Turn) -> Admission:
        waited = round(turn.waited, 4)
        return Admission(nodeid, self._publisher.worker, *prediction, waited, turn.room, self.memory)

    def _turn(self, prediction: Prediction) -> Turn:
        return wait_for_turn(self._ledger, prediction.bytes, self._cap)

    def _may_need_less(self, prediction: Prediction) -> bool:
        return prediction.source in ("journal", "baseline")

    def _capped(
        self, trial: Trial, item: pytest.Item, need: int, room: int
    ) -> contextlib.AbstractContextManager[None]:
        trial.set_limit(item, room, self._policy.limit)
        return trial.capped(need, self._cap - room)

    def _with_all_the_room(self, case: Admission) -> Admission | None:
        """Waits until the case has all the room.

        That shrinks when another worker keeps more, so it may take several turns.
        """
        while case.room:
            turn = wait_for_turn(self._ledger, case.room, self._cap)
            case = replace(case, waited=round(case.waited + turn.waited, 4))
            if turn.room is None:
                return case
            if turn.room >= (case.room or 0):  # a case that will never end has the room
                break
            case = replace(case, room=turn.room)
        return None

    def _unhindered(self, need: int) -> Turn:
        with self._ledger.rows() as rows:
            shares, own = living(rows), self._ledger.own(rows)
            own.state = State.RUNNING  # or what the case takes would count as held between cases
            room = most_room(shares, shares.index(own), self._cap)
        return Turn(0.0, max(room, 0) if need > room else None)

    def _release(self, prediction: Prediction | None) -> None:
        records = self._records.copy()
        self._records.clear()
        self._after(records, prediction)
        for test in map(self._as_measured, records):
            if (need_of(test) or 0) <= HEADROOM:
                continue
            if prediction and prediction.bytes <= HEADROOM:  # too small to record, had it been right
                self._publisher.send(self._admission(test.nodeid, prediction, Turn(0.0)))
            if test.expected is None and (case := lesson(test)):
                self._ledger.tell(to_line(case))
        self._ledger.mark(State.IDLE)

    def _after(self, records: list[TestRecord], prediction: Prediction | None) -> None:
        for test in records:
            self._ledger.unseen = max(self._ledger.unseen + (test.kept.children if test.kept else 0), 0)

    def _as_measured(self, test: TestRecord) -> TestRecord:
        return test

    def _learned(self, sweep: str, as_recorded: Callable[[], TestRecord]) -> int | None:
        for note in self._ledger.new_notes():
            if isinstance(case := from_line(note), TestRecord):
                self._learner.add(case)
        if not self._learner.knows(sweep):
            return None
        return self._learner.predict(as_recorded())

    def _give_up(self, error: Exception) -> None:
        """An error of ours must neither stop the run nor keep the other workers waiting."""
        if is_from_handler(error):
            raise error
        self._is_broken = True
        with contextlib.suppress(ValueError):
            self._publisher.listeners.remove(self._records.append)
        self._publisher.warn(
            f"{OPTIONS[self.memory]} no longer holds cases back: {privacy.error_text(error)}"
        )
        with contextlib.suppress(OSError):
            self._ledger.mark(State.FINISHED)


class _Refusal:
    """Registered only while its case is reported."""

    def __init__(self, message: str, *, fails: bool) -> None:
        self._message = message
        self._fails = fails

    def pytest_runtest_setup(self) -> None:
        """Runs before pytest's own hook, which sets up the fixtures."""
        if self._fails:
            pytest.fail(self._message, pytrace=False)
        raise pytest.skip.Exception(self._message, _use_item_location=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        was_expected = self._fails and vars(report).pop("wasxfail", None) is not None
        # An xfail mark expects another failure.
        if report.when == "setup" and (report.failed or was_expected):
            # Report it as a failure of the test, and not as an error in a fixture.
            report.when, report.outcome = "call", "failed"
        return report
