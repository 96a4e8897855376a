"""Memory that belongs to no single test's peak: collection, wide fixtures, and shared memory left behind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .._model.kinds import Kind
from .._model.place import first_place
from .._model.records import ScopeRecord, TestRecord
from .accumulation import kept_by_accident
from .thresholds import RESIDENT
from .verdict import LargeScope, LeftSegments, Verdict


def resident_verdicts(scopes: Sequence[ScopeRecord]) -> Iterator[Verdict]:
    """Verdicts on large scopes. A file's classes are collected one by one and add up; a fixture's setups do not."""
    held: dict[tuple[str, str, str | None], tuple[int, ScopeRecord]] = {}
    for scope in scopes:
        key = (scope.name, scope.scope, scope.worker)
        total, largest = held.get(key, (0, scope))
        retained = scope.retained or 0
        total = total + retained if scope.scope == "collection" else max(total, retained)
        held[key] = (total, scope if retained > (largest.retained or 0) else largest)
    said = set()
    for total, scope in sorted(held.values(), key=lambda pair: -pair[0]):
        if total >= RESIDENT and (scope.name, scope.scope) not in said and not kept_by_accident(scope):
            said.add((scope.name, scope.scope))
            site = first_place(scope.sites)
            yield Verdict(
                Kind.RESIDENT,
                scope.name,
                total,
                LargeScope(scope),
                holder=scope.holder,
                site=site,
                worker=scope.worker,
            )


def segment_verdicts(tests: Sequence[TestRecord]) -> Iterator[Verdict]:
    by_sweep: dict[str, list[TestRecord]] = {}
    for test in tests:
        if test.segments:
            by_sweep.setdefault(test.sweep, []).append(test)
    for sweep, cases in by_sweep.items():
        sizes = {segment.path: segment.bytes for case in cases for segment in case.segments}
        total, largest = sum(sizes.values()), max(sizes, key=lambda path: sizes[path])
        subject = sweep if len(cases) > 1 else cases[0].nodeid
        yield Verdict(
            Kind.SHARED_MEMORY, subject, total, LeftSegments(largest), holder=largest, count=len(sizes)
        )
