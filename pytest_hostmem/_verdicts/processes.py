"""Verdicts on whole processes: one that was killed, ran out or reached the limit, and a rank that is out of line."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from .._model.accuracy import SMALLEST_PEAK
from .._model.kinds import Kind
from .._model.place import first_place
from .._model.records import Run, ScopeRecord, TestRecord
from .full_card import to_blame
from .thresholds import OUTLIER_BYTES, RANK_RATIO, WORTH_NAMING
from .verdict import Earlier, Keeper, Killed, OutOfMemory, OverLimit, RankOutlier, Verdict


def killed_verdicts(run: Run) -> Iterator[Verdict]:
    for index, test in enumerate(run.tests):
        if test.outcome == "killed":
            before = [other for other in run.tests[:index] if other.worker == test.worker]
            earlier = _earlier(test, before, [scope for scope in run.scopes if scope.worker == test.worker])
            yield Verdict(
                Kind.KILLED,
                test.nodeid,
                test.reached,
                Killed(test, earlier),
                failed=not run.policy.report_only,
                holder=earlier.holder.path if earlier.holder else None,
                site=test.stack[0] if test.stack else None,
                worker=test.worker,
            )


def out_of_memory_verdicts(run: Run) -> Iterator[Verdict]:
    keepers: dict[str | None, list[TestRecord]] = {}
    for test in run.tests:
        before = keepers.setdefault(test.worker, [])
        if test.ran_out_of and test.outcome in ("failed", "error"):
            on_gpu = test.ran_out_of == "gpu"
            scopes = [
                s for s in run.scopes if s.worker == test.worker and s.started <= test.started + test.duration
            ]
            earlier = _earlier_on_gpu(test, before) if on_gpu else _earlier(test, before, scopes)
            holder = earlier.holder if earlier.outweighs else None
            if test.full_card:
                holder = blamed.holder if (blamed := to_blame(test.full_card)) else None
            yield Verdict(
                Kind.OUT_OF_MEMORY,
                test.nodeid,
                test.gpu_peak if on_gpu else test.peak,
                OutOfMemory(test, earlier),
                failed=not run.policy.report_only,
                holder=holder.path if holder else None,
                site=test.stack[0] if test.stack else None,
                worker=test.worker,
                memory=test.ran_out_of,
            )
        if weighs_on_later_tests(test) or (
            test.device and (test.device.gpu_retained or test.device.gpu_released)
        ):
            before.append(test)


def _earlier_on_gpu(test: TestRecord, before: Sequence[TestRecord]) -> Earlier:
    keepers, held = [], 0
    for case in before:
        if usage := case.device:
            holder = next((each for each in case.holders if each.memory == "gpu"), None)
            keepers.append(Keeper(usage.gpu_retained or 0, case.nodeid, holder=holder))
            held += (usage.gpu_retained or 0) - usage.gpu_released
    keepers = sorted((each for each in keepers if each.bytes >= WORTH_NAMING), key=lambda each: -each.bytes)
    holder = next((keeper.holder for keeper in keepers if keeper.holder), None)
    return Earlier(held, tuple(keepers) if held >= WORTH_NAMING else (), holder, held > (test.gpu_peak or 0))


def over_limit(test: TestRecord, limit: int | None, before: Sequence[TestRecord]) -> Iterator[Verdict]:
    """The verdict on a test that reached the limit. That is often not the test that filled the process."""
    if limit is None or test.reached is None or test.reached < limit or test.outcome == "killed":
        return
    taken, sites = max(
        ((test.peak or 0, test.sites), (test.children_peak or 0, test.child_sites)), key=lambda pair: pair[0]
    )
    in_fixture = bool(test.stack) and taken < SMALLEST_PEAK
    earlier = _earlier(test, before, ())
    yield Verdict(
        Kind.LIMIT,
        test.nodeid,
        test.reached if in_fixture else taken,
        OverLimit(test, limit, in_fixture, earlier),
        holder=earlier.holder.path if earlier.holder and earlier.outweighs else None,
        site=test.stack[0] if in_fixture else first_place(sites or ()),
    )


def weighs_on_later_tests(test: TestRecord) -> bool:
    return _still_held(test) >= WORTH_NAMING or bool(test.holders or (test.kept and test.kept.freed))


def _earlier(test: TestRecord, before: Sequence[TestRecord], scopes: Sequence[ScopeRecord]) -> Earlier:
    keepers = [
        Keeper(_still_held(case), case.nodeid, holder=next(iter(case.holders), None)) for case in before
    ]
    setups = {scope.name: scope for scope in scopes if scope.scope != "collection"}  # the latest of each
    lasting = [
        s for s in scopes if s.scope == "collection" or (s is setups[s.name] and s.lasts_through(test))
    ]
    keepers += [Keeper(scope.retained or 0, scope.name, scope.scope) for scope in lasting]
    totals = Counter[object]()
    for each in keepers:
        totals[_owner(each)] += each.bytes
    keepers = [each for each in keepers if each.bytes and totals[_owner(each)] >= WORTH_NAMING]
    keepers.sort(key=lambda each: (-totals[_owner(each)], -each.bytes))
    held = sum(keeper.bytes for keeper in keepers) - sum(case.kept.freed for case in before if case.kept)
    holder = next((keeper.holder for keeper in keepers if keeper.holder), None)
    own = max(test.peak or 0, test.children_peak or 0, test.last_request.size if test.last_request else 0)
    return Earlier(held, tuple(keepers) if held >= WORTH_NAMING else (), holder, held > own)


def _owner(keeper: Keeper) -> object:
    """The tests of one holder count together, however little each has added."""
    return keeper.holder.group if keeper.holder else id(keeper)


def _still_held(case: TestRecord) -> int:
    kept = case.kept
    return kept.live + kept.native + kept.unknown + kept.output if kept else 0


def rank_verdicts(tests: Sequence[TestRecord]) -> Iterator[Verdict]:
    """One verdict for each sweep and rank that is out of line, about its worst case."""
    by_test: dict[str, dict[str, TestRecord]] = {}
    for test in tests:
        rank = test.worker and re.search(r"rank\d+", test.worker)
        if rank and test.peak is not None and test.outcome != "skipped":
            by_test.setdefault(test.nodeid, {})[rank[0]] = test
    worst: dict[tuple[str, str], tuple[float, RankOutlier]] = {}
    for ranks in by_test.values():
        for name, test in ranks.items() if len(ranks) > 1 else ():
            usual = statistics.median(other.peak or 0 for other in ranks.values() if other is not test)
            excess = (test.peak or 0) - usual
            if excess > max((RANK_RATIO - 1) * usual, OUTLIER_BYTES, worst.get((test.sweep, name), (0,))[0]):
                worst[test.sweep, name] = (excess, RankOutlier(test, name, usual))
    for _, outlier in worst.values():
        test = outlier.test
        yield Verdict(
            Kind.OUTLIER, test.nodeid, test.peak, outlier, site=first_place(test.sites), worker=test.worker
        )
