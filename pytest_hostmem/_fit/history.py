"""What cases and wide fixtures needed in earlier runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._model.baseline import SavedCase
from .._model.records import Run, ScopeRecord, TestRecord
from .._verdicts.matching import CaseIndex
from .curves import stays
from .policy import HEADROOM


class Prediction(NamedTuple):
    bytes: int
    source: str  # a marker's key, baseline, journal, ran_out or model


def need_of(test: TestRecord) -> int | None:
    """The most that the test added to its machine, including warm-up and its children's memory."""
    if test.peak is None or test.outcome == "skipped" or test.collecting:
        return None
    own, children = test.peak + test.peak_warmup, test.children_peak or 0
    if not children or not any(sample[4] for sample in test.timeline):
        return own + children
    together = max(sample[1] + (sample[4] or 0) for sample in test.timeline) - test.timeline[0][1]
    return max(own, children, min(together, own + children))  # they may have taken turns


class Fixture(NamedTuple):
    peak: int
    stays: int
    source: str


class History:
    """What earlier runs needed.

    It is built from plain data, which xdist's controller gathers once for every worker.
    """

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._cases: dict[str, dict[str, list[Any]]] = data["cases"]  # by sweep, then by source
        self._fixtures: dict[str, dict[str, list[Any]]] = data["fixtures"]  # by name, then by `_reach`
        self._indexes: dict[str, list[tuple[str, CaseIndex]]] = {}

    def knows(self, sweep: str) -> bool:
        return sweep in self._cases

    def case(self, nodeid: str, sweep: str, params: Mapping[str, Any]) -> Prediction | None:
        if sweep not in self._indexes:
            self._indexes[sweep] = [
                (
                    source,
                    CaseIndex(
                        SavedCase(name, sweep, params=own, figures={"peak": need}) for name, own, need in rows
                    ),
                )
                for source, rows in self._cases.get(sweep, {}).items()
            ]
        for source, index in reversed(self._indexes[sweep]):
            if found := index.find(nodeid, sweep, params):
                return Prediction(max(case.figures["peak"] for case in found), source)
        return None

    @property
    def has_fixtures(self) -> bool:
        return bool(self._fixtures)

    def fixture(self, name: str, file: str) -> Fixture | None:
        by_file = self._fixtures.get(name, {})
        found = by_file.get(file) or by_file.get("")
        return Fixture(*found) if found else None


def history_data(runs: Mapping[str, Run]) -> dict[str, Any]:
    """The data for a `History`.

    `runs` are by source, the most trusted last. Sweeps with only small cases are left out.
    """
    needs = {source: list(_needs(run)) for source, run in runs.items()}
    large = {test.sweep for pairs in needs.values() for test, need in pairs if need > HEADROOM}
    cases: dict[str, dict[str, list[Any]]] = {}
    fixtures: dict[str, dict[str, list[Any]]] = {}
    for source, run in runs.items():
        for test, need in needs[source]:
            if test.sweep in large:
                cases.setdefault(test.sweep, {}).setdefault(source, []).append(
                    [test.nodeid, test.params, need]
                )
        for scope in sorted(run.scopes, key=lambda scope: scope.peak or 0):
            peak = (scope.peak or 0) + (scope.warmup or 0)
            if scope.scope != "collection" and peak > HEADROOM:
                fixtures.setdefault(scope.name, {})[_reach(scope)] = [peak, max(stays(scope), 0), source]
    return {"cases": cases, "fixtures": fixtures}


def with_fixtures(own: Prediction | None, fixtures: Sequence[Fixture]) -> Prediction | None:
    """Adds the fixtures to a prediction, whose source is then that of its largest part.

    What they keep adds up, and what each needs only for its setup does not.
    """
    if not fixtures:
        return own
    passing = max(own.bytes if own else 0, *(each.peak - each.stays for each in fixtures))
    parts = [*filter(None, [own]), *(Prediction(each.peak, each.source) for each in fixtures)]
    return Prediction(sum(each.stays for each in fixtures) + passing, max(parts).source)


def _needs(run: Run) -> Iterator[tuple[TestRecord, int]]:
    refused = {
        each.nodeid: each for each in run.admissions if each.room is not None and each.memory == "host"
    }
    for test in run.tests:
        refusal = None if run.policy.report_only else refused.get(test.nodeid)
        if refusal is None and (need := need_of(test)) is not None:
            yield test, need
        elif refusal and refusal.source == "journal":  # it was not measured again, and must not start now
            yield test, refusal.predicted


def _reach(scope: ScopeRecord) -> str:
    """The file that a fixture serves, since two files may use the same name. It is empty if it serves every file."""
    is_local = scope.scope in ("module", "class") and scope.requested_by
    return scope.requested_by[-1].partition("::")[0] if is_local else ""
