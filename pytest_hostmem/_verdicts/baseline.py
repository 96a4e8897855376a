"""Judges single tests against a baseline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from .._model.accuracy import PEAK_ACCURACY
from .._model.baseline import Change, Comparison, SavedCase, SavedSuite
from .._model.kinds import Kind
from .._model.place import Site, first_place
from .._model.records import Run, TestRecord
from .checks import allowance
from .matching import CaseIndex
from .peaks import by_code, grown_sites, site_key
from .rounding import step_of
from .saved import (
    FIGURES,
    figures_of,
    holders_of,
    is_a_lower_bound,
    is_same,
    largest,
    main_holder,
    ran_to_its_end,
    rank_of,
    saved_suite,
)
from .thresholds import FRAGMENTED_RATIO, SAME_BYTES, SLACK, TOLERANCE
from .verdict import Regression, Verdict


class Baseline:
    def __init__(self, saved: SavedSuite | Run) -> None:
        self.saved = saved_suite([saved]) if isinstance(saved, Run) else saved
        self._run = saved if isinstance(saved, Run) else None
        self._index = CaseIndex(self.saved.cases)
        # The cases that kept memory, each with its bytes, by their main holder if one is known.
        self._keepers: dict[tuple[str, ...], list[tuple[int, SavedCase]]] = {}
        keepers = [(case.growth.get("host", 0), case) for case in self.saved.cases]
        keepers += (
            (cost.figures.get("retained", 0), cost) for cost in self.saved.costs or () if cost.holders
        )
        for size, case in keepers:
            if size:
                self._keepers.setdefault(main_holder(case.holders), []).append((size, case))

    def knows(self, test: TestRecord) -> bool:
        return bool(self._index.find(test.nodeid, test.sweep, test.params))

    def as_run(self) -> Run:
        """The run that was saved. From the small file, it is one whose tests have only their peaks."""
        tests = (
            TestRecord(
                case.nodeid,
                case.sweep,
                "passed",
                case.rank,
                _most_needed(case),
                gpu_peak=case.figures.get("gpu_peak"),
                params=case.params,
            )
            for case in self.saved.cases
        )
        return self._run or Run(tests=tuple(tests))

    def counterpart(self, test: TestRecord) -> SavedCase | None:
        """The test's saved case, or `None` if it is new or stopped early in the baseline."""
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
        sites = {
            "peak": (saved.sites, test.sites),
            "children_peak": (saved.child_sites, test.child_sites or ()),
        }
        grown = grown_sites(*sites[first.figure], rise) if first.figure in sites else []
        suspects = test.kept_sites if first.figure == "retained" else grown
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
        """Compares the run with the baseline. The warnings are added later, with the wording."""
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
        """The change in each of the test's figures, with the most that was allowed."""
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
            # A resident peak that is compared with a live one also has the heap's holes.
            usual = before if name == saved_name else FRAGMENTED_RATIO * before
            allowed = self.allowed(test.budgets, usual)
            if name == "live_peak":
                allowed = self._for_new_code(test, saved, after, allowed)
            allowed += saved.noise.get(saved_name, 0)
            if after > allowed:
                allowed += self._paid_for_others(test, saved, figure)
            verdict = "regressed" if after > allowed else _movement(before, after)
            if cut_off and verdict != "regressed":
                continue
            if verdict == "regressed" and figure in saved.lower_bounds and not is_a_lower_bound(test, figure):
                continue  # part of the saved figure was hidden, so the test itself may be unchanged
            has_stacks = figure == "peak" and verdict != "same"
            sites = saved.sites if has_stacks else None
            live = name == "live_peak"
            yield Change(test.nodeid, test.worker, figure, before, after, verdict, live, sites), allowed

    def allowed(self, budgets: Mapping[str, float], before: int) -> int:
        return max(allowance(budgets, before) or 0, before + step_of(before) * self.saved.rounded)

    def _for_new_code(self, test: TestRecord, saved: SavedCase, after: int, allowed: int) -> int:
        """Halves the slack where lines that no saved test had double the peak.

        The slack is meant for noise, and new lines are not noise.
        """
        before, budgets = saved.figures["live_peak"], test.budgets
        factor = max(2, 1 + budgets.get("tolerance", TOLERANCE))
        # One step is for the rounding, and one for the sampling of small blocks.
        less = round(max(factor * before, before + budgets.get("slack", SLACK) / 2)) - 2 * step_of(before)
        if self.saved.costs is None or not before + PEAK_ACCURACY < after <= allowed or after <= less:
            return allowed
        # In the baseline another test may have paid for a library's first use, at a line of its own.
        first_uses = set(map(site_key, test.warmup_sites))
        grown = by_code([site for site in grown_sites(saved.sites, test.sites, after - before) if site.file])
        new = sum(size for line, size in grown.items() if line not in self._lines and line not in first_uses)
        return less if new >= (1 - SAME_BYTES) * (after - before) else allowed

    @cached_property
    def _lines(self) -> set[tuple[str | None, str]]:
        return {
            site_key(site) for case in (*self.saved.cases, *(self.saved.costs or ())) for site in case.sites
        }

    def _paid_for_others(self, test: TestRecord, saved: SavedCase, figure: str) -> int:
        """The part of the figure that whichever test comes first must pay.

        If two tests keep it, the run's sum shows that.
        """
        if figure == "children_peak":
            started = (
                test.kept.children if test.kept and saved.growth.get("children", 0) < PEAK_ACCURACY else 0
            )
            rises = {case.nodeid: case.growth.get("children", 0) for case in self.saved.cases}
            # A pool's workers may each have loaded their data in another case of the sweep.
            in_its_sweep = sum(size for nodeid, size in rises.items() if nodeid.startswith(f"{test.sweep}["))
            return max(min(started, max(in_its_sweep, *rises.values())), 0)
        kept = test.retained or 0
        cache = self.cache_filled(saved, holders_of(test), kept, test.sites)
        return {"peak": cache, "retained": min(cache, kept)}.get(figure, 0)

    def cache_filled(self, saved: SavedCase, holders: Sequence[str], kept: int, sites: Sequence[Site]) -> int:
        """The part of a peak that went into filling a cache which another test or fixture filled in the baseline.

        That is what stays, or else what the lines hold that only ever ran while the cache was filled.
        """
        if saved.figures.get("retained", 0) >= SAME_BYTES * kept:
            return 0
        holder = main_holder(holders)
        keepers = self._keepers.get(holder, [])
        fillers = [case for size, case in keepers if _is_about(size, kept)]
        if not fillers and holder and _is_about(sum(size for size, _ in keepers), kept):
            fillers = [case for _, case in keepers]  # it has filled at once what they filled between them
        if not fillers or kept < PEAK_ACCURACY:
            return kept if fillers else 0
        theirs = Counter[tuple[str | None, str]]()
        for filler in fillers:
            theirs |= by_code(filler.sites)
        others = (case for case in (saved, *self.saved.cases) if not any(case is each for each in fillers))
        common = {site_key(site) for case in others for site in case.sites}
        shared = theirs & by_code(sites)
        return max(kept, sum(size for line, size in shared.items() if line[0] and line not in common))


def _most_needed(case: SavedCase) -> int | None:
    return case.figures.get("peak", case.figures.get("live_peak"))


def _is_about(size: int, other: int) -> bool:
    return abs(size - other) <= SAME_BYTES * other


def _compared(figure: str, now: Mapping[str, int], saved: Mapping[str, int]) -> tuple[str, str]:
    """The figure's name in this run and in the baseline. The live peak is preferred: test order does not move it."""
    if figure != "peak" or "live_peak" not in saved:
        return figure, figure
    if "live_peak" in now:
        return "live_peak", "live_peak"
    return "peak", "peak" if "peak" in saved else "live_peak"


def _movement(before: int, after: int) -> str:
    return "same" if is_same(before, after) else "grew" if after > before else "shrank"
