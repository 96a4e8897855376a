"""The figures of a run's records once all its lifetimes are known.

A test's own are published as it ends. By the end of the run its holders may have been found, and what looked like
warm-up may have gone on.
"""

from __future__ import annotations

from dataclasses import replace

from .._model.records import Run, ScopeRecord, TestRecord
from .._model.retained import RetainedMemory, Share
from .history import Process
from .retained import figures_of, holders_of, retained_in


def with_final_figures(run: Run) -> Run:
    processes = {each.worker: Process(each) for each in run.lifetimes}
    return replace(
        run,
        tests=tuple(_test(each, processes.get(each.worker)) for each in run.tests),
        scopes=tuple(_scope(each, processes.get(each.worker)) for each in run.scopes),
    )


def _test(test: TestRecord, process: Process | None) -> TestRecord:
    """The record with its final figures. A test that failed on its figures keeps those."""
    if not (process and test.kept and test.epoch in process.born_in) or test.over_budget:
        return test
    with_blocks = {process.sites[each.site].memory for each in process.born_in[test.epoch]}
    rest = RetainedMemory(
        device_holders=tuple(h for h in test.holders if h.memory not in {"host", *with_blocks})
    )
    cohorts, deaths = process.born_in[test.epoch], process.died_in.get(test.epoch, ())
    retained = retained_in(test.epoch, cohorts, deaths, process.sites, process.warmup, rest)
    return replace(test, **figures_of(retained, test.kept))


def _scope(scope: ScopeRecord, process: Process | None) -> ScopeRecord:
    if process is None or scope.scope == "collection":
        return scope
    shares = [
        Share(process.sites[each.site], size)
        for each in process.born_in.get(scope.epoch, ())
        if (size := each.bytes - sum(d.bytes for d in process.deaths_of.get((each.site, each.born_in), ())))
        > 0
    ]
    return replace(scope, outlived=tuple(holders_of(shares))) if shares else scope
