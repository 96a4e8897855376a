"""What a case will need, worked out before its setup."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import pytest

from ..._fit.history import History, Prediction
from ..._fit.policy import HEADROOM
from ..._model.records import Run
from ..._storage.files import UnreadableRun
from ..._storage.folders import latest_journal
from ..._storage.journal import read_journal
from .. import compat, markers
from ..cases import case_of
from ..parameters import factors, plain
from ..settings import Settings

Model = Callable[[str, dict[str, float]], int | None]  # from a sweep's name and a case's factors


def earlier_runs(config: pytest.Config, settings: Settings) -> dict[str, Run]:
    """By source, the one that counts most last. Call it before this run has a journal of its own."""
    runs = {}
    journal = latest_journal(config.rootpath)
    if journal and journal.is_relative_to(config.rootpath):  # one further up is another project's
        with contextlib.suppress(UnreadableRun):
            runs["journal"] = read_journal(journal)
    if settings.baseline:
        runs["baseline"] = settings.baseline.as_run()
    return runs


class Predictor:
    """A plugin where the history has large fixtures: it must then know which are set up."""

    def __init__(self, history: History, model: Model) -> None:
        self._history = history
        self._model = model
        self._set_up: set[str] = set()

    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        self._set_up.add(fixturedef.argname)

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._set_up.discard(fixturedef.argname)

    def predict(self, item: pytest.Item) -> Prediction | None:
        """With the wide fixtures that it will be the first to ask for. The source is that of the largest part."""
        parts = [own] if (own := self.own_need(item)) else []
        if self._history.has_fixtures:
            file = item.nodeid.partition("::")[0]
            to_come = (name for name in getattr(item, "fixturenames", ()) if name not in self._set_up)
            parts += filter(None, (self._history.fixture(name, file) for name in to_come))
        total = sum(part.bytes for part in parts)
        if not parts or (total > HEADROOM and will_be_skipped(item)):
            return None
        return Prediction(total, max(parts).source)

    def own_need(self, item: pytest.Item) -> Prediction | None:
        return _from_marker(item) or self._from_experience(item)

    def _from_experience(self, item: pytest.Item) -> Prediction | None:
        nodeid, sweep, parameters = case_of(item)
        if self._history.knows(sweep):
            values = {name: plain(value) for name, value in parameters.items()}
            if earlier := self._history.case(sweep, nodeid, values):
                return earlier
        learned = self._model(sweep, factors(parameters)) if parameters else None
        return None if learned is None else Prediction(learned, "model")


def _from_marker(item: pytest.Item) -> Prediction | None:
    """Not from --hostmem-budget: a ceiling for every test says nothing about this one."""
    declared = markers.declared(item, {})
    for key in ("expected", "peak"):
        if key in declared and (size := _resolved(key, declared[key], item)) is not None:
            return Prediction(size + (_resolved("children", declared.get("children"), item) or 0), key)
    return None


def _resolved(key: str, value: object, item: pytest.Item) -> int | None:
    try:
        size = markers.resolve({key: value}, item)[key]
    except (markers.BadBudget, pytest.skip.Exception, pytest.fail.Exception):
        return None  # it asks for a fixture, or is wrong: the test itself will say so
    return None if size is None else round(size)


def will_be_skipped(item: pytest.Item) -> bool:
    try:
        return compat.is_marked_to_skip(item)
    except (Exception, pytest.fail.Exception):
        return True  # or fail in its setup, which takes no memory either
