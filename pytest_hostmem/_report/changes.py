"""What `hostmem compare` prints."""

from __future__ import annotations

from collections.abc import Sequence

from .._model.baseline import Change, Comparison
from .._model.kinds import Kind
from .._model.records import Finding
from . import view
from .text import printable
from .wording.baseline import figure_name

_MOST_OF_A_KIND = 10


def changes(comparison: Comparison, findings: Sequence[Finding], *, everything: bool = False) -> list[str]:
    moved = view.moved(comparison)
    sections = {
        "regressed": [_regression(finding) for finding in _largest_first(findings)],
        "grew": [[_change(change)] for change in moved if change.verdict == "grew"],
        "shrank": [[_change(change)] for change in moved if change.verdict == "shrank"],
        "new": [[nodeid] for nodeid in comparison.new],
        "missing": [[nodeid] for nodeid in comparison.missing],
    }
    lines = []
    for heading, entries in sections.items():
        shown = entries if everything else entries[:_MOST_OF_A_KIND]
        if shown:
            lines += [f"{heading}:", *(f"  {line}" for entry in shown for line in entry)]
        if len(shown) < len(entries):
            lines.append(f"  and {len(entries) - len(shown):,} more (-v lists them)")
    lines += [f"warning: {warning}" for warning in comparison.warnings]
    return [printable(line) for line in (*lines, tally(comparison, findings))]


def regressions(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.kind == Kind.REGRESSION and not finding.accepted]


def tally(comparison: Comparison, findings: Sequence[Finding]) -> str:
    """The tally, with the regressions that belong to no single test. Every test may be unchanged beside those."""
    tests = {change.nodeid for change in comparison.changes}
    shared = [finding for finding in regressions(findings) if finding.subject not in tests]
    growing = sum(finding.total is not None for finding in shared)
    counts = {"in growth": growing, "of a sweep or the run": len(shared) - growing}
    parts = (f"{view.counted(count, 'regression')} {what}" for what, count in counts.items() if count)
    return "; ".join([view.tally(comparison), *parts])


def _largest_first(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(regressions(findings), key=lambda finding: -(finding.total or finding.bytes or 0))


def _regression(finding: Finding) -> list[str]:
    return [_name(finding.subject, finding.worker), *(f"  {line}" for line in finding.message.split("\n"))]


def _change(change: Change) -> str:
    return (
        f"{view.signed_size(change.after - change.before):>10}  {_name(change.nodeid, change.worker)}  "
        f"{figure_name(change)} {view.size(change.before)} -> {view.size(change.after)}"
    )


def _name(nodeid: str, worker: str | None) -> str:
    return f"{nodeid} on {worker}" if worker else nodeid
