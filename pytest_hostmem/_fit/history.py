"""What cases and wide fixtures needed in earlier runs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._model.records import Run, ScopeRecord, TestRecord
from .policy import HEADROOM


class Prediction(NamedTuple):
    bytes: int
    source: str  # expected, peak, baseline, journal or model


def need_of(test: TestRecord) -> int | None:
    """The most that it added to its machine: warm-up too, and its children's memory."""
    if test.peak is None or test.outcome == "skipped" or test.collecting:
        return None
    own, children = test.peak + test.peak_warmup, test.children_peak or 0
    if not children or not any(sample[4] for sample in test.timeline):
        return own + children
    together = max(sample[1] + (sample[4] or 0) for sample in test.timeline) - test.timeline[0][1]
    return max(own, children, min(together, own + children))  # they may have taken turns


class History:
    """Plain data, which xdist's controller reads once and sends to every worker."""

    def __init__(self, data: Mapping[str, Any] | None = None) -> None:
        # Each need is [bytes, source]. By sweep, then by the parameters' values, then by node id.
        self._cases: dict[str, dict[str, dict[str, list[Any]]]] = data["cases"] if data else {}
        self._fixtures: dict[str, dict[str, list[Any]]] = data["fixtures"] if data else {}  # by name and file

    @classmethod
    def of(cls, runs: Mapping[str, Run]) -> History:
        """By source. Each replaces what those before it say about the same cases."""
        history = cls()
        for source, run in runs.items():
            history._add(run, source)
        return history

    def as_data(self) -> dict[str, Any]:
        return {"cases": self._cases, "fixtures": self._fixtures}

    def _add(self, run: Run, source: str) -> None:
        refused = {each.nodeid: each for each in run.admissions if each.room is not None}
        needs: list[tuple[TestRecord, int]] = []
        for test in run.tests:
            # A case that an earlier journal kept from starting was not measured again, and must not start now.
            if (refusal := refused.get(test.nodeid)) is None:
                need = need_of(test)
            else:
                need = refusal.predicted if refusal.source == "journal" else None
            needs += [] if need is None else [(test, need)]
        large = {test.sweep for test, need in needs if need > HEADROOM} | self._cases.keys()
        for test, need in sorted(needs, key=lambda pair: pair[1]):
            if test.sweep in large:
                alike = self._cases.setdefault(test.sweep, {}).setdefault(_key(test.params), {})
                alike[test.nodeid] = [need, source]
        for scope in sorted(run.scopes, key=lambda scope: scope.peak or 0):
            if scope.scope != "collection" and (scope.peak or 0) > HEADROOM:
                self._fixtures.setdefault(scope.name, {})[_reach(scope)] = [scope.peak, source]

    def knows(self, sweep: str) -> bool:
        return sweep in self._cases

    def case(self, sweep: str, nodeid: str, params: Mapping[str, Any]) -> Prediction | None:
        """Ids such as `shape0` move when a list is edited, so the parameters' values decide."""
        by_values = self._cases.get(sweep, {})
        alike = by_values.get(_key(params), {})
        found = alike.get(nodeid) or by_values.get(_key({}), {}).get(nodeid)
        if found is None and params and len(alike) == 1:
            (found,) = alike.values()
        return Prediction(*found) if found else None

    @property
    def has_fixtures(self) -> bool:
        return bool(self._fixtures)

    def fixture(self, name: str, file: str) -> Prediction | None:
        by_file = self._fixtures.get(name, {})
        found = by_file.get(file) or by_file.get("")
        return Prediction(*found) if found else None


def _key(params: Mapping[str, Any]) -> str:
    return json.dumps(params, sort_keys=True)


def _reach(scope: ScopeRecord) -> str:
    """Two files may each have a fixture of one name. Empty for one that serves every file."""
    is_local = scope.scope in ("module", "class") and scope.requested_by
    return scope.requested_by[-1].partition("::")[0] if is_local else ""
