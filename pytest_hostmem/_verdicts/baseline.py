"""Judges single tests against a baseline."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._model.baseline import Change, Comparison, SavedCase, SavedSuite
from .._model.kinds import Kind
from .._model.place import Site, first_place
from .._model.records import Run, TestRecord
from .checks import allowance, lower_bound
from .matching import CaseIndex
from .peaks import by_code, site_key
from .rounding import step_of
from .saved import (
    FIGURES,
    figures_of,
    holders_of,
    is_same,
    largest,
    main_holder,
    ran_to_its_end,
    rank_of,
    saved_suite,
)
from .thresholds import FRAGMENTED_RATIO, GROWN_SITE_SHARE, MOST_GROWN_SITES, SAME_BYTES, UNCHANGED_WITHIN
from .verdict import Regression, Verdict


class Baseline:
    def __init__(self, saved: SavedSuite | Run) -> None:
        self.saved = saved_suite([saved]) if isinstance(saved, Run) else saved
        self._run = saved if isinstance(saved, Run) else None
        self._index = CaseIndex(self.saved.cases)
        self._keepers: dict[tuple[str, ...], list[SavedCase]] = {}  # by their main holder, if one is known
        for case in self.saved.cases:
            if "host" in case.growth:
                self._keepers.setdefault(main_holder(case.holders), []).append(case)

    def saved_peak(self, nodeid: str, sweep: str, params: Mapping[str, Any]) -> int | None:
        """The host memory that this case needed, on the rank where that was most. `params` as in a record."""
        peaks = map(_most_needed, self._index.find(nodeid, sweep, params))
        return max((peak for peak in peaks if peak is not None), default=None)

    def as_run(self) -> Run:
        """The run that was saved. Of the small file, one whose tests have only their peaks."""
        tests = (
            TestRecord(case.nodeid, case.sweep, "passed", case.rank, _most_needed(case), params=case.params)
            for case in self.saved.cases
        )
        return self._run or Run(tests=tuple(tests))

    def counterpart(self, test: TestRecord) -> SavedCase | None:
        """`None` for a new test, and for one that stopped early in the baseline."""
        cases = self._index.find(test.nodeid, test.sweep, test.params)
        if rank := rank_of(test):
            cases = [case for case in cases if case.rank == rank] or cases
        return largest(cases) if any(case.figures for case in cases) else None

    def regression(self, test: TestRecord) -> Verdict | None:
        saved = self.counterpart(test)
        if saved is None:
            return None
        regressed = tuple(pair for pair in self._changes(test, saved) if pair[0].verdict == "regressed")
        if not regressed:
            return None
        first = regressed[0][0]
        rise = first.after - first.before
        grown = _grown_sites(saved.sites, test.sites, rise) if first.figure == "peak" else []
        suspects = {"peak": grown, "retained": list(test.kept_sites)}.get(first.figure, [])
        holder = test.holders[0] if first.figure == "retained" and test.holders else None
        return Verdict(
            Kind.REGRESSION,
            test.nodeid,
            rise,
            Regression(test, regressed, tuple(grown)),
            failed=True,
            holder=holder.path if holder else None,
            stored_at=holder.stored_at if holder else None,
            site=first_place(suspects),
            worker=test.worker,
            memory=FIGURES[first.figure],
        )

    def changes(self, test: TestRecord) -> list[Change]:
        saved = self.counterpart(test)
        return [change for change, _ in self._changes(test, saved)] if saved else []

    def compare(self, run: Run) -> Comparison:
        """Without its warnings, which are the wording's."""
        found = {test.nodeid: self._index.find(test.nodeid, test.sweep, test.params) for test in run.tests}
        met = {case.nodeid for cases in found.values() for case in cases}
        changes = [change for test in run.tests for change in self.changes(test)]
        compared = {change.nodeid for change in changes if change.figure == "peak"}
        measured = dict.fromkeys(test.nodeid for test in run.tests if test.outcome != "skipped")
        return Comparison(
            new=tuple(nodeid for nodeid, cases in found.items() if not cases),
            missing=tuple(dict.fromkeys(case.nodeid for case in self.saved.cases if case.nodeid not in met)),
            changes=tuple(each for each in changes if each.figure == "peak" or each.verdict != "same"),
            uncompared=tuple(nodeid for nodeid in measured if found[nodeid] and nodeid not in compared),
        )

    def _changes(self, test: TestRecord, saved: SavedCase) -> Iterator[tuple[Change, int]]:
        """Each with what was allowed."""
        # A test that was killed or stopped needs at least what it had reached, so it can only have grown.
        cut_off = test.outcome == "killed" or test.reached is not None
        if not (cut_off or ran_to_its_end(test)):
            return
        now = figures_of(test)
        for figure in FIGURES:
            name, saved_name = _compared(figure, now, saved.figures)
            if name not in now or saved_name not in saved.figures:
                continue
            before, after = saved.figures[saved_name], now[name]
            # Beside a live peak, a resident one has the heap's holes as well.
            usual = before if name == saved_name else FRAGMENTED_RATIO * before
            allowed = self._allowed(test, usual) + saved.noise.get(saved_name, 0)
            if after > allowed and FIGURES[figure] == "host":
                allowed = max(allowed, self._allowed(test, self._with_a_cache(test, saved, saved_name)))
            verdict = "regressed" if after > allowed else _movement(before, after)
            if cut_off and verdict != "regressed":
                continue
            if verdict == "regressed" and figure in saved.lower_bounds and not lower_bound(test, figure):
                continue  # part of the saved figure was hidden, so the test itself may be unchanged
            has_stacks = figure == "peak" and verdict != "same" and not self.saved.rounded
            sites = saved.sites if has_stacks else None
            live = name == "live_peak"
            yield Change(test.nodeid, test.worker, figure, before, after, verdict, live, sites), allowed

    def _allowed(self, test: TestRecord, before: int) -> int:
        return max(allowance(test.budgets, before) or 0, before + step_of(before) * self.saved.rounded)

    def _with_a_cache(self, test: TestRecord, saved: SavedCase, figure: str) -> int:
        """The saved figure, if this test has now filled a cache that another one filled in the baseline.

        Whichever test runs first pays for it. Where both keep that much, the run's sum tells.
        """
        kept = test.retained or 0
        if saved.figures.get("retained", 0) >= SAME_BYTES * kept:
            return 0
        holder = main_holder(holders_of(test))
        fillers = self._keepers.get(holder, [])
        alike = [case for case in fillers if _is_about(case.growth["host"], kept)]
        if not alike and holder and _is_about(sum(case.growth["host"] for case in fillers), kept):
            alike = fillers  # it has filled at once what they filled between them
        if not alike:
            return 0
        return saved.figures[figure] + max(kept, *(case.figures.get(figure, 0) for case in alike))


def _most_needed(case: SavedCase) -> int | None:
    return case.figures.get("peak", case.figures.get("live_peak"))


def _is_about(size: int, other: int) -> bool:
    return abs(size - other) <= SAME_BYTES * other


def _compared(figure: str, now: Mapping[str, int], saved: Mapping[str, int]) -> tuple[str, str]:
    """Its names in this run and in the baseline. The live peak does not depend on which tests ran before."""
    if figure != "peak" or "live_peak" not in saved:
        return figure, figure
    if "live_peak" in now:
        return "live_peak", "live_peak"
    return "peak", "peak" if "peak" in saved else "live_peak"


def _movement(before: int, after: int) -> str:
    return "same" if is_same(before, after) else "grew" if after > before else "shrank"


def _grown_sites(before: Sequence[Site], now: Sequence[Site], rise: int) -> list[Site]:
    """The sites that hold more of the peak than they did, each with its rise as `bytes`."""
    then, rises = by_code(before), by_code(now)
    gone = [size for key, size in then.items() if key not in rises]
    for key, size in rises.items():
        # A line that was reworded holds what the old one held.
        reworded = next((old for old in gone if abs(old - size) <= UNCHANGED_WITHIN * size), 0)
        if reworded and key not in then:
            gone.remove(reworded)
        rises[key] -= then.get(key, reworded)
    sites = {site_key(site): site for site in reversed(now)}
    worth_naming = max(1, GROWN_SITE_SHARE * rise)
    grown = [replace(sites[key], bytes=size) for key, size in rises.most_common() if size >= worth_naming]
    return ([site for site in grown if site.place] or grown)[:MOST_GROWN_SITES]
