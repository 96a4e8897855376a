"""What piled up inside a sweep's cases, a file's tests, or the setup of a wide fixture."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from .._leaks.caches import is_known_cache
from .._leaks.known import known_of
from .._leaks.thresholds import WORTH_SAYING_UNHELD
from .._model.accumulation import Accumulation
from .._model.kinds import Cause, Kind
from .._model.records import ScopeRecord, TestRecord
from .._model.retained import Share
from .diagnosis import are_lost_on_one_line, diagnose, located
from .verdict import Diagnosis, PiledUp, Verdict

SETUP = "setup"  # in place of an outcome, where a wide fixture is judged as a case


def accumulation_verdicts(
    cases: Sequence[TestRecord], growth: Sequence[Verdict], *, strict: bool
) -> Iterator[Verdict]:
    """One verdict for each cause, about its worst case. Causes that `growth` already reports are left out."""
    alike: dict[Hashable, list[Verdict]] = {}
    for case in cases:
        told = [*growth, *(verdict_on(case, each) for each in (case.steps.kept if case.steps else ()))]
        for pile in case.accumulations if case.outcome != "rerun" else ():
            verdict = verdict_on(case, pile)
            is_a_leak = pile.stays >= WORTH_SAYING_UNHELD and not any(map(is_known_cache, pile.sites[:1]))
            is_a_leak &= {"growth", "step_growth"}.isdisjoint((*case.waived, *case.budgets))
            if not any(_is_the_same(verdict, other) for other in told):
                alike.setdefault(cause_key(case, pile), []).append(
                    replace(verdict, failed=strict and is_a_leak)
                )
    for verdicts in alike.values():
        worst = max(verdicts, key=lambda each: (each.failed, each.bytes))
        yield replace(worst, count=len({each.subject for each in verdicts}))


def fixture_accumulations(scopes: Sequence[ScopeRecord]) -> Iterator[Verdict]:
    """They fail no strict run, since the memory goes with the fixture."""
    return accumulation_verdicts(
        [_as_a_case(each) for each in scopes if each.accumulations], (), strict=False
    )


def kept_by_accident(scope: ScopeRecord) -> PiledUp | None:
    """The accumulation that is most of what the fixture keeps, if there is one."""
    case = _as_a_case(scope)
    most = (pile for pile in case.accumulations if 2 * pile.stays > (scope.retained or 0))
    return next((PiledUp(case, pile, diagnosis_of(case, pile)) for pile in most), None)


def _as_a_case(scope: ScopeRecord) -> TestRecord:
    """A fixture is there to keep what it builds, so only its garbage, views, graphs and tracebacks count."""
    piles = (
        pile
        for pile in scope.accumulations
        if pile.cause == Cause.CYCLE or (pile.holder and known_of(pile.holder).holds_more_than_it_shows)
    )
    return TestRecord(scope.name, scope.name, SETUP, scope.worker, accumulations=tuple(piles))


def cause_key(case: TestRecord, pile: Accumulation) -> Hashable:
    return case.sweep, pile.memory, pile.cause, pile.holder.group if pile.holder else pile.place


def _is_the_same(verdict: Verdict, other: Verdict) -> bool:
    """Whether two verdicts have one cause.

    Holders decide before lines, since one helper's line can allocate for several. Growth in children has no cause.
    """
    if are_lost_on_one_line(verdict, other):
        return True
    own, others = (getattr(each.evidence, "diagnosis", None) for each in (verdict, other))
    if not (own and others) or verdict.memory != other.memory or other.cause not in (verdict.cause, None):
        return False
    if own.holders and others.holders:
        return own.holders[0].group in (each.group for each in others.holders)
    return own.site == others.site and (own.cycle is None or own.cycle == others.cycle)


def diagnosis_of(case: TestRecord, pile: Accumulation) -> Diagnosis:
    sizes = [max(site.origin.bytes if site.origin else 0, 1) for site in pile.sites]
    shares = (
        Share(site, pile.bytes * size // sum(sizes)) for site, size in zip(pile.sites, sizes, strict=True)
    )
    return diagnose(list(shares), [case])


def verdict_on(case: TestRecord, pile: Accumulation) -> Verdict:
    diagnosis = diagnosis_of(case, pile)
    verdict = Verdict(
        Kind.ACCUMULATION,
        case.nodeid,
        pile.bytes,
        PiledUp(case, pile, diagnosis),
        cause=Cause(pile.cause),
        worker=case.worker,
        memory=pile.memory,
    )
    return located(verdict, diagnosis)
