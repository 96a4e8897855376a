"""From the runs of a suite to what a baseline keeps of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from .._leaks.growth import Evidence
from .._leaks.history import Process
from .._leaks.retained import retained_in
from .._model.accuracy import PEAK_ACCURACY, SMALLEST_STEP
from .._model.baseline import SavedCase, SavedSuite
from .._model.kinds import RETAINED, Kind
from .._model.placeholders import unnumbered, without_text
from .._model.records import Run, TestRecord
from .._model.retained import RetainedMemory
from .checks import lower_bound
from .costs import Cost, fixture_cost, kind_of, loaded, one_time_costs, run_cost
from .growth import steps_of
from .matching import hashable
from .peaks import steady_peak
from .sweeps import grouped
from .thresholds import UNCHANGED_WITHIN

# The figures that a baseline compares, each with its memory.
FIGURES = {
    "peak": "host",
    "retained": "host",
    "pinned_peak": "pinned",
    "gpu_peak": "gpu",
    "children_peak": "children",
}


def saved_suite(runs: Sequence[Run]) -> SavedSuite:
    """One baseline from several runs, which may be repeats of one suite, its shards, or both."""
    repeats: dict[Hashable, list[SavedCase]] = {}
    churn: Counter[str] = Counter()
    costs: dict[str, list[SavedCase]] = {}
    ids = {test.nodeid for run in runs for test in run.tests}
    for run in runs:
        evidence = Evidence(run)
        for cases in grouped(run.tests).values():
            for case, steps in zip(cases, steps_of(cases, evidence), strict=True):
                saved = _saved_case(case, steps, evidence.process(case.worker))
                repeats.setdefault(identity(saved), []).append(saved)
        for cost in _costs(run, evidence, has_every_test=ids <= {test.nodeid for test in run.tests}):
            costs.setdefault(cost.nodeid, []).append(cost)
        for finding in run.findings:
            if finding.kind == Kind.CHURN:
                churn |= Counter({finding.subject: finding.total or 0})
    selections = [[each.selection for each in run.workers if each.selection] for run in runs]
    return SavedSuite(
        cases=tuple(map(largest, repeats.values())),
        churn=dict(churn),
        machine={key: value for run in runs for key, value in run.machine.items()},
        libraries={key: value for run in runs for key, value in run.libraries.items()},
        finished=all(run.finished for run in runs),
        costs=tuple(map(_largest_cost, costs.values())) if all(selections) else None,
        selections=tuple(dict.fromkeys(each for own in selections for each in own)),
    )


def _largest_cost(repeats: Sequence[SavedCase]) -> SavedCase:
    """The largest of a cost's repeats. They differ by payer, worker and a fixture's parameters, which is not noise."""
    return replace(largest(repeats), noise={})


def _costs(run: Run, evidence: Evidence, *, has_every_test: bool) -> Iterator[SavedCase]:
    for worker in run.workers:
        process = evidence.process(worker.worker)
        yield loaded(one_time_costs(worker, run, process, generous=False).values())
        for cost in one_time_costs(worker, run, process, generous=True).values():
            # The line that asked for a library first is no part of that library's cost.
            yield cost if kind_of(cost) == Cost.MODULE else replace(cost, sites=())
    yield from (fixture_cost(scope) for scope in run.scopes if scope.scope != "collection")
    if has_every_test and run.finished and (peak := run_cost(run)):
        yield peak


def identity(case: SavedCase) -> Hashable:
    return case.nodeid, case.rank, hashable(case.params)


def _saved_case(test: TestRecord, steps: Mapping[str, int], process: Process) -> SavedCase:
    case = SavedCase(test.nodeid, test.sweep, unnumbered(test.params), rank_of(test))
    if not ran_to_its_end(test):
        return case
    return replace(
        case,
        figures=figures_of(test),
        lower_bounds=tuple(figure for figure in FIGURES if is_a_lower_bound(test, figure)),
        noise={"retained": size} if (size := _replaced_by(test, process)) >= PEAK_ACCURACY else {},
        growth={memory: step for memory, step in steps.items() if step >= SMALLEST_STEP},
        holders=holders_of(test),
        sites=test.sites,
        child_sites=test.child_sites or (),
    )


def _replaced_by(test: TestRecord, process: Process) -> int:
    """What the test freed of values that its own lines had left before. In another order it retains that much more."""
    cohorts, deaths = process.born_in.get(test.epoch, ()), process.died_in.get(test.epoch, ())
    own = [death for death in deaths if death.born_in == test.epoch]
    if not cohorts or len(own) == len(deaths):
        return 0
    whole, net = (
        retained_in(test.epoch, cohorts, each, process.sites, process.warmup, RetainedMemory())
        for each in (own, deaths)
    )
    return whole.on_host(*RETAINED) - net.on_host(*RETAINED)


def largest(repeats: Sequence[SavedCase]) -> SavedCase:
    whole = [case for case in repeats if case.figures]
    if len(whole) < 2:
        return (whole or repeats)[0]
    figures = _most(case.figures for case in whole)
    least = {name: min(case.figures.get(name, most) for case in whole) for name, most in figures.items()}
    spread = {name: most - least[name] for name, most in figures.items() if not is_same(most, least[name])}
    return replace(
        max(whole, key=lambda case: case.figures.get("live_peak", case.figures.get("peak", 0))),
        figures=figures,
        noise=_most([spread, *(case.noise for case in whole)]),
        growth=_most(case.growth for case in whole),
        holders=max(whole, key=lambda case: case.figures.get("retained", 0)).holders,
    )


def _most(tables: Iterable[Mapping[str, int]]) -> dict[str, int]:
    most: dict[str, int] = {}
    for table in tables:
        most |= {name: max(size, most.get(name, 0)) for name, size in table.items()}
    return most


def is_a_lower_bound(test: TestRecord, figure: str) -> bool:
    return lower_bound(test, "children" if figure == "children_peak" else figure) is not None


def is_same(before: int, after: int) -> bool:
    return abs(after - before) <= max(PEAK_ACCURACY, UNCHANGED_WITHIN * before)


def ran_to_its_end(test: TestRecord) -> bool:
    """Whether the test did all its work.

    One that skipped or failed on its own is not comparable with one that passed.
    """
    return (test.outcome in ("passed", "xpassed") or test.over_budget) and test.reached is None


def rank_of(test: TestRecord) -> str | None:
    """The test's rank.

    Ranks do different work, so each has its own baseline; xdist's workers get new tests each run.
    """
    return next((part for part in (test.worker or "").split("/") if part.startswith("rank")), None)


def figures_of(test: TestRecord) -> dict[str, int]:
    figures = {name: getattr(test, name) for name in FIGURES} | {"live_peak": steady_peak(test)}
    return {name: max(size, 0) for name, size in figures.items() if size is not None}


def holders_of(test: TestRecord) -> tuple[str, ...]:
    sizes: Counter[str] = Counter()
    for holder in test.holders:
        sizes[unnumbered(holder.group)] += holder.bytes
    return tuple(group for group, size in sizes.most_common() if size >= SMALLEST_STEP)


def main_holder(holders: Sequence[str]) -> tuple[str, ...]:
    """A lookup key for the largest holder. It has no text, which one run may show and another hide."""
    return tuple(map(without_text, holders[:1]))
