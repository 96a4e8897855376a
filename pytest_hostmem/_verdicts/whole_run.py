"""Judges against a baseline what belongs to no single test: loading, warm-up, wide fixtures and the run's peak.

As a new test fails nothing, neither does what only a new test or a new file has paid for.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from .._leaks.growth import Evidence
from .._model.baseline import SavedCase
from .._model.kinds import Kind
from .._model.machine import WorkerRecord
from .._model.place import first_place
from .._model.records import Run, ScopeRecord
from . import thresholds
from .baseline import Baseline
from .checks import allowance
from .costs import LOADING, Cost, fixture_cost, kind_of, loaded, one_time_costs, plugins_share, run_cost
from .peaks import by_code, grown_sites
from .saved import FIGURES, is_same
from .sweeps import WHOLE_RUN
from .verdict import CostsMore, NoMatch, Verdict


def unmatched(baseline: Baseline, run: Run, is_whole: Callable[[], bool]) -> Iterator[Verdict]:
    """Fails a run that matched nothing in the baseline, unless only new tests were asked for."""
    if not run.tests or any(map(baseline.knows, run.tests)):
        return
    selections = [worker.selection for worker in run.workers if worker.selection]
    cases = baseline.saved.cases
    if any(all(each.covers(case.nodeid) for case in cases) for each in selections) or is_whole():
        evidence = NoMatch(run.tests[0].nodeid, cases[0].nodeid if cases else None)
        yield Verdict(Kind.REGRESSION, WHOLE_RUN, None, evidence, failed=True)


class RunGate:
    def __init__(self, baseline: Baseline, run: Run, evidence: Evidence) -> None:
        self._baseline, self._run, self._evidence = baseline, run, evidence
        self._saved = {cost.nodeid: cost for cost in baseline.saved.costs or ()}
        self._tests = {test.nodeid: test for test in run.tests}
        self._new = {nodeid for nodeid, test in self._tests.items() if not baseline.counterpart(test)}
        self._files = {case.nodeid.partition("::")[0] for case in baseline.saved.cases}
        self._measured = {figure for case in baseline.saved.cases for figure in case.figures}
        # The run's costs are shared, so they get the margins that most tests have.
        self._margins = {
            key: statistics.median_high([test.budgets.get(key, usual) for test in run.tests] or [usual])
            for key, usual in (("tolerance", thresholds.TOLERANCE), ("slack", thresholds.SLACK))
        }

    def regressions(self) -> list[Verdict]:
        """The costs that rose. Each worker pays its own, and the one that paid most stands for all."""
        if self._baseline.saved.costs is None:
            return []
        found = [verdict for worker in self._run.workers for verdict in self._of_process(worker)]
        found += filter(
            None, (self._of_setup(scope) for scope in self._run.scopes if scope.scope != "collection")
        )
        return list({each.subject: each for each in sorted(found, key=lambda each: each.bytes or 0)}.values())

    def _over(self, now: SavedCase, saved: SavedCase | None) -> Verdict | None:
        saved = saved or replace(now, figures={}, sites=())
        for figure in filter(now.figures.__contains__, FIGURES):
            before, after = saved.figures.get(figure, 0), now.figures[figure]
            allowed = self._baseline.allowed(self._margins, before) + saved.noise.get(figure, 0)
            is_known = FIGURES[figure] == "host" or figure in self._measured
            if is_known and after > allowed and not is_same(before, after):
                grown = (
                    grown_sites(saved.sites, now.sites, after - before) if FIGURES[figure] == "host" else []
                )
                evidence = CostsMore(kind_of(now), figure, before, after, allowed, tuple(grown))
                verdict = Verdict(Kind.REGRESSION, now.nodeid, after - before, evidence, failed=True)
                return replace(verdict, site=first_place(grown), memory=FIGURES[figure])
        return None

    # Loading and warm-up

    def _of_process(self, worker: WorkerRecord) -> Iterator[Verdict]:
        process = self._evidence.process(worker.worker)
        costs = one_time_costs(worker, self._run, process, generous=False, without=self._new_epochs(worker))
        over = {name: v for name, cost in costs.items() if (v := self._over(cost, self._saved.get(name)))}
        loading = [name for name in over if kind_of(costs[name]) in LOADING]
        yield from (verdict for name, verdict in over.items() if name not in loading)
        if loading:
            yield from self._beyond_what_moved([over[name] for name in loading], costs, worker)

    def _new_epochs(self, worker: WorkerRecord) -> set[int]:
        epochs = {t.epoch for t in self._run.tests if t.worker == worker.worker and t.nodeid in self._new}
        for scope in self._run.scopes:
            is_new_file = scope.scope == "collection" and scope.name and scope.name not in self._files
            if scope.worker == worker.worker and (is_new_file or self._new & set(scope.requested_by[-1:])):
                epochs.add(scope.epoch)
        return epochs

    def _beyond_what_moved(
        self, over: Sequence[Verdict], costs: Mapping[str, SavedCase], worker: WorkerRecord
    ) -> Iterator[Verdict]:
        """The loading costs that rose by more than the others fell.

        The first import to need a package pays for it, so a cost can move without growing.
        """
        process = self._evidence.process(worker.worker)
        paid = one_time_costs(worker, self._run, process, generous=False)
        names = {verdict.subject for verdict in over}
        total = self._saved.get(loaded(()).nodeid)
        others = (_kept(total) - sum(_kept(self._saved.get(name)) for name in names)) - sum(
            max(_kept(costs.get(name)), min(_kept(cost), _kept(self._saved.get(name))))
            for name, cost in paid.items()
            if kind_of(cost) in LOADING and name not in names
        )
        modules = [verdict for verdict in over if kind_of(costs[verdict.subject]) == Cost.MODULE]
        # A part of the suite loads less, which says nothing of a module's own lines. Only a conftest.py's can move.
        if modules and not self._files <= {nodeid.partition("::")[0] for nodeid in self._tests}:
            if _excess(modules) > _kept(self._saved.get(Cost.STARTUP)) - _kept(costs[Cost.STARTUP]):
                yield from modules
            over = [verdict for verdict in over if verdict not in modules]
        if _excess(over) > others:
            yield from over

    # Wide fixtures

    def _of_setup(self, scope: ScopeRecord) -> Verdict | None:
        now = fixture_cost(scope)
        saved = self._saved.get(now.nodeid) or self._before_its_renaming(now)
        asker = self._tests.get(scope.requested_by[-1]) if scope.requested_by else None
        # A new case may have asked for the fixture with a new parameter.
        if asker is None or (asker.nodeid in self._new and (saved is None or asker.params)):
            return None
        own = saved or replace(now, figures={}, sites=())
        if cache := self._baseline.cache_filled(own, now.holders, _kept(now), now.sites):
            more = {"retained": _kept(own) + _kept(now), "peak": own.figures.get("peak", 0) + cache}
            saved = replace(own, figures=own.figures | more)
        return self._over(now, saved)

    def _before_its_renaming(self, now: SavedCase) -> SavedCase | None:
        lines = [line for line, _ in by_code(now.sites).most_common(1)]
        fixtures = (cost for cost in self._saved.values() if kind_of(cost) == Cost.FIXTURE)
        alike = [cost for cost in fixtures if any(line in by_code(cost.sites) for line in lines)]
        if not alike:
            return None
        present = {fixture_cost(scope).nodeid for scope in self._run.scopes}
        return next((cost for cost in alike if cost.nodeid not in present), None)

    # The peak

    def peak_regression(self) -> Verdict | None:
        """Catches rises that are each too small to fail.

        A part of the suite can be judged too: it needs no more than all.
        """
        run, cost = self._run, run_cost(self._run)
        saved = cost and self._saved.get(cost.nodeid)
        if not saved or any(self._tests[nodeid].outcome != "skipped" for nodeid in self._new):
            return None
        before, after = saved.figures.get("peak", 0), run.peaks[0].bytes - plugins_share(run)
        # A test whose line was raised by hand may need what that says.
        peaks = (
            case.figures.get(name, 0) for case in self._baseline.saved.cases for name in ("peak", "live_peak")
        )
        largest = max(peaks, default=0)
        before = max(before, _kept(self._saved.get(loaded(()).nodeid)) + largest)
        left_to_budgets = sum(
            max(t.retained or 0, 0) for t in run.tests if "growth" in (*t.budgets, *t.waived)
        )
        widest = max((allowance(test.budgets, before) or 0 for test in run.tests), default=0)
        allowed = max(widest, self._baseline.allowed(self._margins, before)) + left_to_budgets
        if after <= allowed or any(map(self._baseline.regression, run.tests)):
            return None
        evidence = CostsMore(Cost.RUN, "peak", before, after, allowed, running=run.peaks[0].running)
        return Verdict(Kind.REGRESSION, saved.nodeid, after - before, evidence, failed=True)


def _kept(cost: SavedCase | None) -> int:
    return cost.figures.get("retained", 0) if cost else 0


def _excess(verdicts: Sequence[Verdict]) -> int:
    return sum(v.evidence.after - v.evidence.allowed for v in verdicts if isinstance(v.evidence, CostsMore))
