"""Growth that no single sweep shows: of a wide fixture's setups, and of a whole run's tests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from .._leaks.growth import NO_LEAK, Evidence, Trend, owner_of, still_rising
from .._leaks.rule import Shape
from .._leaks.thresholds import FEWEST_EPOCHS, NOTICEABLE
from .._model.records import ScopeRecord, TestRecord
from .growth import Cases, fails_a_strict_run, growth_verdicts, over_budget
from .sweeps import WHOLE_RUN, Group, group_of, lane_of
from .verdict import Growth, Verdict


def fixture_growth(
    scopes: Iterable[ScopeRecord], groups: Mapping[Group, Cases], evidence: Evidence, *, strict: bool
) -> Iterator[tuple[Group, Verdict]]:
    """The growth over each wide fixture's setups, with the group that fails for it.

    The setups of `setUpClass` and its kin are one row, whatever their class.
    """
    rows: dict[tuple[str, str | None], list[ScopeRecord]] = {}
    for scope in scopes:
        if scope.scope != "collection":
            rows.setdefault((scope.name.rpartition(".")[2], lane_of(scope.worker)), []).append(scope)
    askers = {case.nodeid: case for cases in groups.values() for case in cases} if rows else {}
    for (name, lane), setups in rows.items():
        trends = [trend for trend in evidence.of_setups(setups) if len(trend.kept) > 1 or len(setups) > 1]
        if not any(trend.kept for trend in trends):
            continue
        budgets = _budgets_of_users(name, lane, groups)
        repeated = [trend for trend in trends if len(trend.kept) > 1]
        broken = [
            (group, _of_fixture(verdict, name))
            for group, limit in budgets.items()
            for verdict in over_budget(group.subject, repeated, limit, len(setups))[0]
        ]
        yield from broken
        asker = askers.get(setups[-1].requested_by[-1]) if setups[-1].requested_by else None
        may_fail = strict and not budgets and not (asker and "growth" in asker.waived)
        for verdict in () if broken else growth_verdicts(name, trends):
            failed = may_fail and fails_a_strict_run(verdict)
            yield (
                group_of(asker) if asker else Group(WHOLE_RUN, lane),
                _of_fixture(replace(verdict, failed=failed), name),
            )


def _budgets_of_users(fixture: str, lane: str | None, groups: Mapping[Group, Cases]) -> dict[Group, float]:
    return {
        group: case.budgets["growth"]
        for group, cases in groups.items()
        for case in cases
        if group.lane == lane and "growth" in case.budgets
        if any(name.rpartition(".")[2] == fixture for name in case.fixtures)
    }


def _of_fixture(verdict: Verdict, name: str) -> Verdict:
    assert isinstance(verdict.evidence, Growth)
    return replace(verdict, evidence=replace(verdict.evidence, fixture=name))


def growth_of_the_run(
    groups: Mapping[Group, Cases], evidence: Evidence, *, strict: bool
) -> Iterator[tuple[Group, Verdict]]:
    """The growth of the owners to which many small sweeps or files each add a little."""
    lanes: dict[str | None, list[Cases]] = {}
    for group, cases in groups.items():
        lanes.setdefault(group.lane, []).append(cases)
    for lane, own in lanes.items():
        if len(own) < FEWEST_EPOCHS:
            continue
        told = {owner_of(trend.site) for cases in own for trend in _worth_telling(evidence.of_cases(cases))}
        tests = [case for cases in own for case in cases if "growth" not in (*case.waived, *case.accepts)]
        trends = (each for each in evidence.of_cases(tests) if each.site.cause not in NO_LEAK)
        spread = [
            each
            for each in trends
            if each.kept and owner_of(each.site) not in told and each.shape is Shape.PILING_UP
        ]
        is_budgeted = all("growth" in case.budgets for case in tests if case.outcome != "skipped")
        for verdict in growth_verdicts(WHOLE_RUN, _widespread(spread), NOTICEABLE):
            if fails_a_strict_run(verdict):
                yield Group(WHOLE_RUN, lane), replace(verdict, failed=strict and not is_budgeted, worker=lane)


def _worth_telling(trends: Sequence[Trend]) -> list[Trend]:
    rising = still_rising(trends)
    told = {(each.memory, each.cause or "") for each in growth_verdicts("", rising)} if rising else set()
    return [trend for trend in rising if (trend.site.memory, trend.site.cause) in told]


def _widespread(trends: Sequence[Trend]) -> list[Trend]:
    """The trends that gain in most sweeps or files, as a leak does. A cache gains only when something new is used."""
    owners: dict[object, list[Trend]] = {}
    for trend in trends:
        owners.setdefault((owner_of(trend.site), trend.row[0].worker), []).append(trend)
    return [trend for own in owners.values() if _is_in_most(own) for trend in own]


def _is_in_most(trends: Sequence[Trend]) -> bool:
    positions, row = {position for trend in trends for position in trend.kept}, trends[0].row
    tests = {
        at: each
        for at in range(min(positions), max(positions) + 1)
        if isinstance(each := row[at], TestRecord)
    }
    for part_of in (lambda test: group_of(test).subject, lambda test: test.nodeid.partition("::")[0]):
        adding = {part_of(tests[at]) for at in positions}
        if len(adding) >= FEWEST_EPOCHS and 2 * len(adding) >= len(set(map(part_of, tests.values()))):
            return True
    return False
