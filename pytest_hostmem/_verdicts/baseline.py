"""Judges tests against a saved run."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from .._model.accuracy import PEAK_ACCURACY
from .._model.baseline import Change, Comparison
from .._model.kinds import Kind
from .._model.place import Site, first_place
from .._model.records import Run, TestRecord
from .checks import allowance, lower_bound
from .thresholds import GROWN_SITE_SHARE, UNCHANGED_WITHIN
from .verdict import Regression, Verdict

# Each with its memory. Children's is left out: it is sampled, so one run can miss a child that the next one sees.
_FIGURES = {"peak": "host", "retained": "host", "pinned_peak": "pinned", "gpu_peak": "gpu"}


class Baseline:
    def __init__(self, saved: Run) -> None:
        self.saved = saved
        self._records: dict[str, list[TestRecord]] = defaultdict(list)
        for test in saved.tests:
            self._records[test.nodeid].append(test)

    def regression(self, test: TestRecord) -> Verdict | None:
        regressed = [change for change in self._changes(test) if change.verdict == "regressed"]
        if not regressed:
            return None
        first = regressed[0]
        grown = self._grown_sites(test) if first.figure == "peak" else []
        suspects = {"peak": grown, "retained": list(test.kept_sites)}.get(first.figure, [])
        allowed = tuple((change, _allowance(change.before, test)) for change in regressed)
        return Verdict(
            Kind.REGRESSION,
            test.nodeid,
            first.after - first.before,
            Regression(test, allowed, tuple(grown)),
            failed=True,
            holder=test.holders[0].path if first.figure == "retained" and test.holders else None,
            site=first_place(suspects),
            worker=test.worker,
            memory=_FIGURES[first.figure],
        )

    def compare(self, run: Run) -> Comparison:
        """Without its warnings, which are the wording's."""
        ran = dict.fromkeys(test.nodeid for test in run.tests)
        changes = [change for test in run.tests for change in self._changes(test)]
        compared = {change.nodeid for change in changes if change.figure == "peak"}
        measured = dict.fromkeys(test.nodeid for test in run.tests if test.outcome != "skipped")
        uncompared = tuple(
            nodeid for nodeid in measured if nodeid in self._records and nodeid not in compared
        )
        return Comparison(
            new=tuple(nodeid for nodeid in ran if nodeid not in self._records),
            missing=tuple(nodeid for nodeid in self._records if nodeid not in ran),
            changes=tuple(
                change for change in changes if change.figure == "peak" or change.verdict != "same"
            ),
            uncompared=uncompared,
        )

    def _counterparts(self, test: TestRecord) -> list[TestRecord]:
        """Ranks do different work, so each meets its own figures. xdist deals tests out anew in every run."""
        saved = self._records.get(test.nodeid, [])
        if (test.worker or "").startswith("rank"):
            saved = [other for other in saved if other.worker == test.worker] or saved
        return [other for other in saved if _ran_to_its_end(other)]

    def _changes(self, test: TestRecord) -> list[Change]:
        # A test that was killed or stopped needs at least what it had reached, so it can only have grown.
        cut_off = test.outcome == "killed" or test.reached is not None
        if not (cut_off or _ran_to_its_end(test)):
            return []
        counterparts = self._counterparts(test)
        changes = []
        for figure in _FIGURES:
            saved = [
                (value, other) for other in counterparts if (value := _figure(other, figure)) is not None
            ]
            after = _figure(test, figure)
            if after is None or not saved:
                continue
            before, other = max(saved, key=lambda pair: pair[0])
            verdict = _verdict(before, after, test)
            if cut_off and verdict != "regressed":
                continue
            if verdict == "regressed" and lower_bound(other, figure) and not lower_bound(test, figure):
                continue  # part of the saved figure was hidden, so the test itself may be unchanged
            changes.append(Change(test.nodeid, test.worker, figure, before, after, verdict))
        return changes

    def _grown_sites(self, test: TestRecord) -> list[Site]:
        """The sites that hold more of the peak than they did, each with its rise as `bytes`."""
        before = max(self._counterparts(test), key=lambda other: other.peak or 0)
        rises: Counter[tuple[object, ...]] = Counter()
        for sign, record in ((1, test), (-1, before)):
            for site in record.sites:
                rises[_identity(site)] += sign * site.bytes
        sites = {_identity(site): site for site in reversed(test.sites)}
        worth_naming = max(1, GROWN_SITE_SHARE * ((test.peak or 0) - (before.peak or 0)))
        return [replace(sites[key], bytes=rise) for key, rise in rises.most_common(3) if rise >= worth_naming]


def _ran_to_its_end(test: TestRecord) -> bool:
    """A test that skipped or failed on its own did other work than one that passes."""
    return (test.outcome in ("passed", "xpassed") or test.over_budget) and test.reached is None


def _figure(test: TestRecord, figure: str) -> int | None:
    value: int | None = getattr(test, figure)
    return None if value is None else max(0, value)


def _identity(site: Site) -> tuple[object, ...]:
    """Lines move between two versions of a test, so the code identifies a site where it is known."""
    return site.category, site.file, site.code or site.line


def _allowance(before: int, test: TestRecord) -> float:
    return allowance(test.budgets, before) or 0


def _verdict(before: int, after: int, test: TestRecord) -> str:
    if after > _allowance(before, test):
        return "regressed"
    if abs(after - before) <= max(PEAK_ACCURACY, UNCHANGED_WITHIN * before):
        return "same"
    return "grew" if after > before else "shrank"
