"""What a case will need, worked out before its setup."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pytest

from ..._fit.history import History, Prediction, with_fixtures
from ..._fit.policy import HEADROOM
from ..._fit.skim import skim_journal
from ..._host.privacy import PublicText
from ..._model.records import Run, TestRecord
from ..._storage.folders import latest_journal
from .. import compat, markers
from ..cases import case_of
from ..parameters import factors, plain
from ..settings import Settings

# A model predicts from a sweep's name, and from a case if it asks for one.
Model = Callable[[str, Callable[[], TestRecord]], int | None]


def earlier_runs(config: pytest.Config, settings: Settings) -> dict[str, Run]:
    """The earlier runs by source, the most trusted last. Call it before this run has a journal of its own."""
    runs = {}
    journal = latest_journal(config.rootpath)
    if journal and journal.is_relative_to(config.rootpath):  # one further up is another project's
        runs["journal"] = skim_journal(journal)
    if settings.baseline:
        runs["baseline"] = settings.baseline.as_run()
    return runs


class Predictor:
    """Predicts needs. If the history has large fixtures, it is registered as a plugin, to know which are set up."""

    def __init__(self, history: History, model: Model, memory: str = "host") -> None:
        self._memory = memory
        self._history = history
        self._model = model
        self._set_up: set[str] = set()
        self.watches_fixtures = history.has_fixtures

    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        self._set_up.add(fixturedef.argname)

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._set_up.discard(fixturedef.argname)

    def predict(self, item: pytest.Item) -> Prediction | None:
        """The case's need, including the wide fixtures that it will be the first to ask for."""
        prediction = self.own_need(item)
        if self.watches_fixtures:
            file = item.nodeid.partition("::")[0]
            to_come = (name for name in getattr(item, "fixturenames", ()) if name not in self._set_up)
            known = (self._history.fixture(name, file) for name in to_come)
            prediction = with_fixtures(prediction, list(filter(None, known)))
        return None if prediction and prediction.bytes > HEADROOM and will_be_skipped(item) else prediction

    def own_need(self, item: pytest.Item) -> Prediction | None:
        return _from_marker(item, self._memory) or self._from_experience(item)

    def _from_experience(self, item: pytest.Item) -> Prediction | None:
        nodeid, sweep, parameters = case_of(item)

        def as_recorded() -> TestRecord:
            public = PublicText(nodeid, item.path)
            params = {name: plain(value, public) for name, value in parameters.items()}
            return TestRecord("", sweep, "", params=params, factors=factors(parameters, public))

        if self._history.knows(sweep) and (
            earlier := self._history.case(nodeid, sweep, as_recorded().params)
        ):
            return earlier
        learned = self._model(sweep, as_recorded) if parameters else None
        return None if learned is None else Prediction(learned, "model")


def _from_marker(item: pytest.Item, memory: str) -> Prediction | None:
    """The need that the marker states. --hostmem-budget is ignored: a ceiling for all tests says nothing about one."""
    declared = markers.declared(item, {})
    if memory == "gpu":
        size = _resolved("gpu", declared, item)
        return None if size is None else Prediction(size, "gpu")
    for key in ("expected", "peak"):
        if (size := _resolved(key, declared, item)) is not None:
            return Prediction(size + (_resolved("children", declared, item) or 0), key)
    return None


def _resolved(key: str, declared: Mapping[str, object], item: pytest.Item) -> int | None:
    if key not in declared:
        return None
    try:
        size = markers.resolve({key: declared[key]}, item)[key]
    except (markers.BadBudget, pytest.skip.Exception, pytest.fail.Exception):
        return None  # it asks for a fixture, or is wrong: the test itself will say so
    return None if size is None else round(size)


def will_be_skipped(item: pytest.Item) -> bool:
    try:
        return compat.is_marked_to_skip(item)
    except (Exception, pytest.fail.Exception):
        return True  # or fail in its setup, which takes no memory either
