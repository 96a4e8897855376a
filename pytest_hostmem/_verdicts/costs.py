"""What a process pays outside its tests' own figures, each under a name that does not depend on who paid it.

A cost has the shape of a saved test. Its id is its kind, and then what it is for: `fixture model`, `import torch`.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum

from .._leaks.history import Process
from .._leaks.retained import origins_of
from .._leaks.warmup import IMPORTS, may_warm_up
from .._model.baseline import SavedCase
from .._model.lifetimes import Cohort
from .._model.machine import WorkerRecord
from .._model.place import Site, free_heap_in
from .._model.placeholders import unnumbered
from .._model.records import Run, ScopeRecord, TestRecord
from .._model.retained import Share
from .sweeps import lane_of


class Cost(StrEnum):
    STARTUP = "startup"  # Python, plugins and the first conftest.py files
    IMPORT = "import"  # of a package
    MODULE = "module"  # the user's lines in one file, during collection
    LOADED = "loaded"  # those three together
    WARMUP = "warm-up"  # of a library
    FIXTURE = "fixture"
    RUN = "run"  # its peak, with so many workers


LOADING = (Cost.STARTUP, Cost.IMPORT, Cost.MODULE)


def kind_of(cost: SavedCase) -> str:
    return cost.nodeid.partition(" ")[0]


def _cost(kind: Cost, name: str, figures: dict[str, int], sites: Iterable[Site] = ()) -> SavedCase:
    nodeid = f"{kind} {name}".strip()
    return SavedCase(nodeid, nodeid, figures=figures, sites=tuple(sites))


def one_time_costs(
    worker: WorkerRecord, run: Run, process: Process, *, generous: bool, without: Container[int] = ()
) -> dict[str, SavedCase]:
    """The costs of loading and warm-up, except those paid in the epochs in `without`.

    Whether a library's memory is warm-up depends on the tests that follow. `generous` counts all that could be.
    """
    scopes = [scope for scope in run.scopes if scope.worker == worker.worker]
    windows: list[TestRecord | ScopeRecord] = [test for test in run.tests if test.worker == worker.worker]
    windows += (scope for scope in scopes if scope.scope != "collection")
    first = min((window.epoch for window in windows if window.epoch), default=math.inf)
    cohorts: dict[tuple[Cost, str], list[Cohort]] = defaultdict(list)
    for cohort in process.lifetimes.cohorts:
        site = process.sites[cohort.site]
        if site.memory != "host" or cohort.born_in in without:
            continue
        if process.warmup.covers(site, cohort) or (generous and may_warm_up(site)):
            package = (site.origin and site.origin.function) or "of other modules"
            is_import = site.library == IMPORTS
            cohorts[(Cost.IMPORT, package) if is_import else (Cost.WARMUP, f"of {site.library}")].append(
                cohort
            )
        elif cohort.born_in < first and site.origin and site.origin.file:
            cohorts[Cost.MODULE, site.origin.file].append(cohort)
    found = [_cost(Cost.STARTUP, "", {"retained": worker.startup - worker.plugin})]
    for (kind, name), own in cohorts.items():
        lines = origins_of(Share(process.sites[each.site], each.bytes) for each in own)
        found.append(_cost(kind, name, {"retained": _most_alive(own, process)}, lines))
    costs = {cost.nodeid: cost for cost in found}
    for module in _at_collections_peaks(
        s for s in scopes if s.scope == "collection" and s.epoch not in without
    ):
        kept = costs.get(module.nodeid, replace(module, figures={"retained": 0}))
        if module.figures["peak"] >= max(kept.figures.values()):
            costs[module.nodeid] = replace(module, figures=kept.figures | module.figures)
    for cost in costs.values():
        if kind_of(cost) == Cost.MODULE:
            cost.figures.setdefault("peak", cost.figures["retained"])
    return costs


def _most_alive(cohorts: Sequence[Cohort], process: Process) -> int:
    changes = Counter[int]()
    for cohort in cohorts:
        changes[cohort.born_in] += cohort.bytes
    for key in {(cohort.site, cohort.born_in) for cohort in cohorts}:
        for death in process.deaths_of.get(key, ()):
            changes[death.died_in] -= death.bytes
    return max(0, *itertools.accumulate(changes[epoch] for epoch in sorted(changes)))


def _at_collections_peaks(scopes: Iterable[ScopeRecord]) -> Iterator[SavedCase]:
    """Each module's peak during collection.

    A helper is charged for its own lines, whichever file imported it first.
    """
    for scope in scopes:
        for file in dict.fromkeys(site.file for site in scope.sites if site.file):
            own = [site for site in scope.sites if site.file == file]
            yield _cost(Cost.MODULE, file, {"peak": sum(site.bytes for site in own)}, own)


def loaded(costs: Iterable[SavedCase]) -> SavedCase:
    total = sum(cost.figures.get("retained", 0) for cost in costs if kind_of(cost) in LOADING)
    return _cost(Cost.LOADED, "in all", {"retained": total})


def fixture_cost(scope: ScopeRecord) -> SavedCase:
    """The cost of one setup. A narrower fixture's name includes its file, since two files may use the same name."""
    is_local = scope.scope in ("module", "class") and scope.requested_by
    where = f" in {scope.requested_by[-1].partition('::')[0]}" if is_local else ""
    holes = free_heap_in(scope.sites)
    sizes = {
        "peak": scope.peak and scope.peak - holes,
        "retained": scope.retained,
        "pinned_peak": scope.pinned_peak,
        "gpu_peak": scope.gpu_peak,
    }
    figures = {name: max(size, 0) for name, size in sizes.items() if size is not None}
    cost = _cost(Cost.FIXTURE, scope.name + where, figures, scope.sites)
    return replace(cost, holders=(unnumbered(scope.holder),) if scope.holder else ())


def run_cost(run: Run) -> SavedCase | None:
    """The most that its tests could need in any order, and however they are dealt out to as many workers."""
    if len(run.peaks) != 1 or not run.workers or any(lane_of(each.worker) for each in run.workers):
        return None
    setups: dict[tuple[str | None, tuple[str, ...]], list[ScopeRecord]] = defaultdict(list)
    for scope in run.scopes:
        setups[scope.worker, scope.requested_by[-1:]].append(scope)
    idle = max(worker.idle for worker in run.workers)
    gains, children, needs = Counter[str | None](), 0, []
    for test in run.tests:
        own = setups.get((test.worker, (test.nodeid,)), [])
        held = (test.host_start or 0) + _stays(test) + sum(map(_stays, own))
        gains[test.worker] = max(gains[test.worker], held - idle)
        children += max(test.kept.children, 0) if test.kept else 0
        passing = [(scope.peak or 0) - (scope.retained or 0) for scope in own]
        need = (test.peak or 0) + (test.children_peak or 0)
        needs.append(max([need, *passing]) + sum(_stays(scope) for scope in own if scope.scope != "session"))
    count = len(run.workers)
    most = count * (idle + gains.total() + children) + sum(sorted(needs)[-count:]) + run.peaks[0].controller
    name = "in one process" if run.workers[0].worker is None else f"with -n {count}"
    return _cost(Cost.RUN, name, {"peak": max(most, run.peaks[0].bytes) - plugins_share(run)})


def plugins_share(run: Run) -> int:
    """The plugin's own part of the run's peak.

    A large baseline takes room in every process, xdist's controller too.
    """
    shares = [worker.plugin for worker in run.workers]
    return sum(shares) + max(shares, default=0) * bool(run.peaks and run.peaks[0].controller)


def _stays(window: TestRecord | ScopeRecord) -> int:
    return max(window.retained or 0, 0) + (window.warmup or 0)
