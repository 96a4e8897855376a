"""Memory that belongs to no single test's peak: collection, wide fixtures, and shared memory left behind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .._model.records import Finding, ScopeRecord, TestRecord
from .._model.sizes import MiB, format_size
from .wording import plural, site_table

_MUCH = 64 * MiB


def resident_findings(scopes: Sequence[ScopeRecord]) -> Iterator[Finding]:
    """A file's classes are collected one by one and add up. A fixture's setups take each other's place."""
    held: dict[tuple[str, str, str | None], tuple[int, ScopeRecord]] = {}
    for scope in scopes:
        key = (scope.name, scope.scope, scope.worker)
        total, largest = held.get(key, (0, scope))
        retained = scope.retained or 0
        total = total + retained if scope.scope == "collection" else max(total, retained)
        held[key] = (total, scope if retained > (largest.retained or 0) else largest)
    said = set()
    for total, scope in sorted(held.values(), key=lambda pair: -pair[0]):
        if total >= 0.97 * _MUCH and (scope.name, scope.scope) not in said:
            said.add((scope.name, scope.scope))
            yield _resident(scope, total)


def _resident(scope: ScopeRecord, total: int) -> Finding:
    if scope.scope == "collection":
        lines = [
            f"collecting this file keeps {format_size(total)} for the whole run, whichever tests are selected"
        ]
        lines += [f"  held by {scope.holder}"] * bool(scope.holder)
        remedy = "Parametrize with shapes or seeds, and build the data in the test or in a fixture."
    else:
        lines = [f"the {scope.scope}-scoped fixture `{scope.name}` keeps {format_size(total)}"]
        chain = [f"{name} (autouse)" if name == scope.autouse else name for name in scope.requested_by]
        if scope.autouse == scope.name:
            lines.append("  it is autouse, so every test in its reach pulls it in")
        lines += [f"  pulled in by {', for '.join(chain)}"] * bool(chain)
        remedy = "If the tests do not all need it, narrow its scope or request it only where it is used."
        if "." in scope.name:
            remedy = "If the tests do not all need it, build it in a fixture that only they request."
        if scope.autouse:
            remedy = f"Drop autouse from `{scope.autouse}`, so that only the tests that need the memory ask for it."
    lines += site_table([site for site in scope.sites if site.place][:2], scope.peak or total)
    site = next((site.place for site in scope.sites if site.place), None)
    return Finding(
        "resident",
        scope.name,
        total,
        "\n".join(lines),
        remedy,
        holder=scope.holder,
        site=site,
        worker=scope.worker,
    )


def segment_findings(tests: Sequence[TestRecord]) -> Iterator[Finding]:
    by_sweep: dict[str, list[TestRecord]] = {}
    for test in tests:
        if test.segments:
            by_sweep.setdefault(test.sweep, []).append(test)
    for sweep, cases in by_sweep.items():
        sizes = {segment.path: segment.bytes for case in cases for segment in case.segments}
        total, largest = sum(sizes.values()), max(sizes, key=lambda path: sizes[path])
        yield Finding(
            kind="shared_memory",
            subject=sweep if len(cases) > 1 else cases[0].nodeid,
            bytes=total,
            message=f"left {format_size(total)} of shared memory behind in {plural(len(sizes), 'segment')}\n"
            f"  such as {largest}, which RSS does not show once it is closed",
            remedy="Call unlink() on the segment in teardown: close() alone frees nothing.",
            holder=largest,
            count=len(sizes),
        )
