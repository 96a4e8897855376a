"""--hostmem-fit in a process that runs tests: each case waits for its turn, or is not started."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import tempfile
import threading
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ..._fit.history import History, Prediction, history_data, need_of
from ..._fit.learning import Learner, lesson
from ..._fit.ledger import Ledger, living
from ..._fit.policy import HEADROOM, State, most_room
from ..._fit.waiting import Turn, wait_for_turn
from ..._host import neighbours, privacy
from ..._host.signals import is_from_handler
from ..._model.machine import Admission
from ..._model.records import Policy, TestRecord
from ..._recording.publisher import Publisher
from ..._report.wording.fit import below_idle, cannot_fit, outgrew_its_room
from ..._storage.entries import from_line, to_line
from ..cases import case_of
from ..settings import Settings
from .predictions import Predictor, earlier_runs
from .trial import Trial

_INPUT = "hostmem_fit"  # in xdist's `workerinput`
_EARLIER_RUNS = ("journal", "baseline")
_USAGE_ERROR = "hostmem_usage_error"  # in its `workeroutput`


class Membership:
    """Every process of the run is in its machine's ledger, xdist's controller too."""

    def __init__(self, config: pytest.Config, settings: Settings, cap: int) -> None:
        self._config, self._settings, self._cap = config, settings, cap
        self._shared: dict[str, Any] = getattr(config, "workerinput", {}).get(_INPUT) or {
            "run": os.urandom(8).hex(),
            "folder": tempfile.gettempdir(),
        }
        name = f"hostmem-fit-{self._shared['run']}-" + re.sub(r"[^\w.-]", "_", platform.node())
        beside_controller = Path(self._shared["folder"], name)
        self._ledger = Ledger(
            beside_controller if beside_controller.exists() else Path(tempfile.gettempdir(), name)
        )
        if config.pluginmanager.has_plugin("dsession"):
            self._ledger.settle_in(State.FINISHED)
            self._reading = threading.Thread(target=self._read_history, name="hostmem-history")
            self._reading.start()  # while xdist waits for its first worker to start
        elif "history" not in self._shared:
            self._read_history()
        config.pluginmanager.register(self)

    def _read_history(self) -> None:
        self._shared["history"] = history_data({})
        with contextlib.suppress(Exception):  # what cannot be read only means no prediction
            self._shared["history"] = history_data(earlier_runs(self._config, self._settings))

    def open_gate(self, publisher: Publisher) -> None:
        """For a process that runs tests."""
        plugins = self._config.pluginmanager
        gate = Gate(
            self._settings.policy, self._cap, self._ledger, History(self._shared["history"]), publisher
        )
        plugins.register(gate)
        if gate.predictor.watches_fixtures:
            plugins.register(gate.predictor)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self._reading.join()
        node.workerinput[_INPUT] = self._shared

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Before 3.9, xdist turns a worker's usage error into an internal one."""
        if message := getattr(node, "workeroutput", {}).get(_USAGE_ERROR):
            raise pytest.UsageError(message)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        with contextlib.suppress(OSError):
            self._ledger.leave()


class Gate:
    def __init__(
        self, policy: Policy, cap: int, ledger: Ledger, history: History, publisher: Publisher
    ) -> None:
        self._policy = policy
        self._cap = cap
        self._ledger = ledger
        self._publisher = publisher
        self._learner = Learner()
        self.predictor = Predictor(history, self._learned)
        self._records: list[TestRecord] = []  # of the case under way
        self._is_broken = False
        publisher.on_record = self._records.append

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        idle = neighbours.own_memory()
        if idle > self._cap and not self._policy.report_only:
            message = f"--hostmem-fit: {below_idle(self._cap, idle)} after collection"
            getattr(session.config, "workeroutput", {})[_USAGE_ERROR] = message
            raise pytest.UsageError(message)
        try:
            self._ledger.settle_in()
        except OSError as error:
            self._give_up(error)

    # The outermost wrapper, so that no timeout has started yet, and no duration.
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
        if policy.report_only:
            turn = self._unhindered(prediction.bytes)
        else:
            turn = wait_for_turn(self._ledger, prediction.bytes, self._cap)
        case = Admission(
            case_of(item).nodeid, self._publisher.worker, *prediction, round(turn.waited, 4), turn.room
        )
        if turn.room is None or policy.report_only:
            self._publisher.send(case)
            return
        plugin: Trial | _Refusal
        if prediction.source in _EARLIER_RUNS and (alone := self._with_all_the_room(case)):
            room, reason = alone.room or 0, outgrew_its_room(alone, self._cap)
            plugin = trial = Trial(item, room, reason, fails=policy.strict, other_limit=policy.limit)
            arrangements.callback(
                lambda: self._publisher.send(alone if trial.was_stopped else replace(alone, room=None))
            )
            arrangements.enter_context(trial.capped(prediction.bytes, self._cap - room))
        else:
            self._publisher.send(case)
            plugin = _Refusal(cannot_fit(case, self._cap), fails=policy.strict)
        plugins.register(plugin)
        arrangements.callback(plugins.unregister, plugin)

    def _with_all_the_room(self, case: Admission) -> Admission | None:
        """Waits until it has it. The room shrinks whenever another worker keeps more, so it may take several turns."""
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
        for test in records:
            self._ledger.children = max(self._ledger.children + (test.kept.children if test.kept else 0), 0)
            if (need_of(test) or 0) <= HEADROOM:
                continue
            if prediction and prediction.bytes <= HEADROOM:  # too small to record, had it been right
                self._publisher.send(Admission(test.nodeid, test.worker, *prediction))
            if test.expected is None and (case := lesson(test)):
                self._ledger.tell(to_line(case))
        self._ledger.mark(State.IDLE)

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
        self._is_broken, self._publisher.on_record = True, None
        self._publisher.warn(f"--hostmem-fit no longer holds cases back: {privacy.error_text(error)}")
        with contextlib.suppress(OSError):
            self._ledger.mark(State.FINISHED)


class _Refusal:
    """Registered only while its case is reported."""

    def __init__(self, message: str, *, fails: bool) -> None:
        self._message = message
        self._fails = fails

    def pytest_runtest_setup(self) -> None:
        """Comes before pytest's own, which sets up the fixtures."""
        if self._fails:
            pytest.fail(self._message, pytrace=False)
        raise pytest.skip.Exception(self._message, _use_item_location=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        was_expected = self._fails and vars(report).pop("wasxfail", None) is not None
        # An xfail mark expects another failure.
        if report.when == "setup" and (report.failed or was_expected):
            report.when, report.outcome = "call", "failed"  # of the test, and no error in a fixture
        return report
