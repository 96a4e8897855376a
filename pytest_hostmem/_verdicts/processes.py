"""Verdicts on whole processes: one that was killed or reached the limit, and a rank that is out of line."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .._model.records import Finding, Holder, Run, ScopeRecord, TestRecord
from .._model.sizes import MiB, format_size
from .wording import advice, at, holder_remedy, plural, site_table

_WORTH_NAMING = 4 * MiB
_MOST_NAMED = 6


def killed_findings(run: Run) -> Iterator[Finding]:
    for index, test in enumerate(run.tests):
        if test.outcome == "killed":
            yield _killed(
                test, [earlier for earlier in run.tests[:index] if earlier.worker == test.worker], run
            )


def _killed(test: TestRecord, earlier: Sequence[TestRecord], run: Run) -> Finding:
    headline = "the process died during this test"
    if test.reached is not None:
        headline += f", at {format_size(test.reached)} or more"
        headline += f", of which the test had taken {format_size(test.peak)}" if test.peak else ""
    lines = [headline]
    if test.oom_kills:
        lines.append(f"  the cgroup has counted {plural(test.oom_kills, 'OOM kill')} since the run began")
    elif test.oom_kills == 0:
        lines.append("  the cgroup has counted no OOM kill, so it was a crash or another killer")
    lines += [
        f"  {'called from' if depth else 'memory last rose at'} {at(p)}"
        for depth, p in enumerate(test.stack[:3])
    ]

    held, holder, evidence = _held_earlier(
        earlier, [scope for scope in run.scopes if scope.worker == test.worker]
    )
    lines += evidence
    if held > (test.peak or 0):
        remedy = f"The test that died is not the one that held the most. {holder_remedy(holder)}"
    else:
        remedy = "Run with --hostmem-limit=90% to fail such a test, with its sites, and go on."
    return Finding(
        "killed", test.nodeid, test.reached, "\n".join(lines), remedy, failed=not run.policy.report_only,
        holder=holder.path if holder else None, site=test.stack[0] if test.stack else None, worker=test.worker,
    )  # fmt: skip


def with_earlier_holders(finding: Finding, test: TestRecord, earlier: Sequence[TestRecord]) -> Finding:
    """The test that reaches the limit is often not the one that filled the process."""
    if finding.kind != "limit":
        return finding
    held, holder, evidence = _held_earlier(earlier, ())
    finding = replace(finding, message="\n".join([finding.message, *evidence]))
    if held <= (test.peak or 0):
        return finding
    remedy = f"Earlier tests hold more than this one took. {holder_remedy(holder)}"
    return replace(finding, remedy=remedy, holder=holder.path if holder else None)


def weighs_on_later_tests(test: TestRecord) -> bool:
    return _still_held(test) >= _WORTH_NAMING or bool(test.kept and test.kept.freed)


def _held_earlier(
    earlier: Sequence[TestRecord], scopes: Sequence[ScopeRecord]
) -> tuple[int, Holder | None, list[str]]:
    """The bytes, their main holder, and the lines that say so."""
    keepers = [(_still_held(case), case.nodeid, next(iter(case.holders), None)) for case in earlier]
    lasting = [scope for scope in scopes if scope.scope in ("collection", "session")]
    keepers += [(scope.retained or 0, f"{scope.scope}: {scope.name}", None) for scope in lasting]
    keepers = sorted((each for each in keepers if each[0] >= _WORTH_NAMING), key=lambda each: -each[0])
    held = sum(size for size, _, _ in keepers) - sum(case.kept.freed for case in earlier if case.kept)
    lines = [f"  what ran earlier still held {format_size(held)}:"]
    lines += [
        f"  {format_size(size):>10}  {name}" + (f"  in {found.path}" if found else "")
        for size, name, found in keepers[:_MOST_NAMED]
    ]
    holder = next((holder for _, _, holder in keepers if holder), None)
    return held, holder, lines if held >= _WORTH_NAMING else []


def _still_held(case: TestRecord) -> int:
    return case.kept.live + case.kept.native + case.kept.output if case.kept else 0


def rank_findings(tests: Sequence[TestRecord]) -> Iterator[Finding]:
    """One finding for each sweep and rank: its worst case."""
    by_test: dict[str, dict[str, TestRecord]] = {}
    for test in tests:
        rank = test.worker and re.search(r"rank\d+", test.worker)
        if rank and test.peak is not None and test.outcome != "skipped":
            by_test.setdefault(test.nodeid, {})[rank[0]] = test
    worst: dict[tuple[str, str], tuple[float, TestRecord, float]] = {}
    for ranks in by_test.values():
        for name, test in ranks.items() if len(ranks) > 1 else ():
            usual = statistics.median(other.peak or 0 for other in ranks.values() if other is not test)
            excess = (test.peak or 0) - usual
            if excess > max(usual / 2, 24 * MiB) and excess > worst.get((test.sweep, name), (0,))[0]:
                worst[test.sweep, name] = (excess, test, usual)
    for (_, name), (_, test, usual) in worst.items():
        peak = test.peak or 0
        headline = f"{name} is out of line: host peak {format_size(peak)}, where the others need {format_size(usual)}"
        site = test.sites[0] if test.sites else None
        yield Finding(
            "outlier", test.nodeid, peak, "\n".join([headline, *site_table(test.sites[:3], peak)]),
            advice(site.category, test.sites) if site else None, site=site.place if site else None, worker=test.worker,
        )  # fmt: skip
