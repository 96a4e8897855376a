"""A run in one screen: the findings, then the largest tests and sweeps."""

from __future__ import annotations

import collections
import heapq
import textwrap

from .._model.records import Finding, Run, TestRecord
from .._model.sizes import MiB, format_size
from .._verdicts.checks import lower_bound
from .._verdicts.sweeps import subject_of
from .text import plural, printable, shortened
from .wording import balance
from .wording.acceptance import accepted_line
from .wording.fit import run_lines
from .wording.sites import BENEATH

_SCREEN = 22
_FINDING_LINES = 13
_WORTH_A_LINE = 16 * MiB  # of what is still held at the end, without -v


def describe(finding: Finding) -> list[str]:
    """A finding without its subject, as a test's failure shows it."""
    return [printable(line) for line in f"{finding.message}\n{finding.remedy or ''}".rstrip().split("\n")]


def summary(run: Run, *, verbosity: int = 0, width: int = 100, shown_above: bool = False) -> list[str]:
    """`shown_above`: pytest has just printed the failures in full."""
    width = max(width, 60)
    everything = verbosity > 0
    lines = [_headline(run), *_findings(run, everything, shown_above, width)]
    notes = [*run_lines(run, everything), *_notes(run, everything)]
    rows = 1_000_000 if verbosity > 1 else 20 if everything else 5
    room = 4 * rows if everything else _SCREEN - len(lines) - len(notes)
    held = _still_held(run, rows if everything else min(3, room // 3 - 1), everything)
    room -= len(held)
    models = _models(run, rows if everything else 1)
    sweeps = _largest_sweeps(run, min(rows if everything else 3, room // 3 - 1))
    tests = _largest_tests(run, min(rows, room - len(sweeps) - 1), width)
    extras = (
        _scopes(run, rows) + models + _unmodelled(run, rows)
        if everything
        else models * (len(models) <= room - len(sweeps) - len(tests))
    )
    lines = [printable(line) for line in (*lines, *tests, *sweeps, *held, *extras, *notes)]
    return (
        lines
        if everything
        else [line if line in models else shortened(line, max(width, 200)) for line in lines]
    )


def _headline(run: Run) -> str:
    measured = sum(test.peak is not None and not test.collecting for test in run.tests)
    failed = sum(finding.failed for finding in run.findings)
    count = sum(not finding.accepted for finding in run.findings)
    findings = plural(count, "finding") if count else "no new findings" if run.findings else "no findings"
    parts = [f"{plural(measured, 'test')} measured, {findings}" + (f" ({failed} failing)" if failed else "")]
    if not run.finished:
        parts.append("the run did not finish")
    if run.policy.report_only:
        parts.append("report only")
    return "; ".join(parts)


def _findings(run: Run, everything: bool, shown_above: bool, width: int) -> list[str]:
    lines: list[str] = []
    sweeps = {test.nodeid: test.sweep for test in run.tests} if run.findings else {}
    alike: dict[object, list[Finding]] = collections.defaultdict(list)
    shown = [finding for finding in run.findings if everything or not finding.accepted]
    for index, finding in enumerate(shown):
        key = (
            sweeps.get(finding.subject, finding.subject),
            finding.kind,
            finding.budget,
            finding.cause,
            finding.memory,
            finding.failed,
        )
        alike[index if everything else key].append(finding)
    left = len(shown)
    for first, *others in alike.values():
        # A failure that is in full above is one line here, and a kill is worth the whole screen.
        block = _block(
            first, len(others), width, brief=shown_above and first.failed and first.kind != "killed"
        )
        if not everything and len(lines) + len(block) > _FINDING_LINES:
            block = [line for line in block if not line.startswith(f"  {BENEATH}")]
        if lines and not everything and len(lines) + len(block) > _FINDING_LINES:
            block = _block(first, len(others), width, brief=True)
            if len(lines) + len(block) > _FINDING_LINES:
                return [*lines, f"... and {plural(left, 'more finding')}: -v shows all"]
        lines += block
        left -= 1 + len(others)
    return lines


def _block(finding: Finding, others: int, width: int, *, brief: bool) -> list[str]:
    worker = f" on {finding.worker}" if finding.worker else ""
    more = f" (and {plural(others, 'more case')})" if others else ""
    status = " (fails)" if finding.failed else " (accepted)" * finding.accepted
    title = f"{finding.kind}{status}: {printable(finding.subject)}{worker}{more}"
    headline, *rest = describe(finding)
    if brief:
        return [title, f"  {headline}"]
    wrapped = [
        part
        for line in rest
        for part in ([line] if line.startswith("  ") or "@pytest" in line else textwrap.wrap(line, width - 2))
    ]
    return [title, *(f"  {line}" for line in (headline, *wrapped))]


def _size(size: int | None) -> str:
    return f"{'-' if size is None else format_size(size):>9}"


def _largest_tests(run: Run, rows: int, width: int) -> list[str]:
    def weight(test: TestRecord) -> int:
        return max(figure or 0 for figure in (test.peak, test.gpu_peak, test.pinned_peak, test.children_peak))

    largest = [
        test
        for test in heapq.nlargest(max(rows, 0), run.tests, key=weight)
        if weight(test) >= MiB or rows > 5
    ]
    columns = {"peak": "peak", "retained": "retained"}
    optional = {"pinned_peak": "pinned", "gpu_peak": "GPU", "children_peak": "children"}
    columns |= {name: title for name, title in optional.items() if any(getattr(t, name) for t in largest)}
    lines = [" ".join(f"{title:>9}" for title in columns.values()) + "  largest tests"] * bool(largest)
    for test in largest:
        figures = " ".join(_size(getattr(test, name)) for name in columns)
        site = test.sites[0] if test.sites and test.sites[0].place else None
        note = f"  {site.category} at {site.place}" if site else ""
        note += " (at least)" * bool(lower_bound(test, "peak")) + " (was rerun)" * (test.outcome == "rerun")
        name = printable(test.nodeid) + (
            f" on {test.worker}" if (test.worker or "").startswith("rank") else ""
        )
        room = width - len(figures) - 2
        lines.append(f"{figures}  {shortened(name, room)}{note if len(name + note) <= room else ''}")
    return lines


def _largest_sweeps(run: Run, rows: int) -> list[str]:
    sweeps: dict[str, list[TestRecord]] = collections.defaultdict(list)
    for test in run.tests:
        if test.nodeid != test.sweep and test.peak is not None:
            sweeps[test.sweep].append(test)
    totals = [
        (
            max(case.peak or 0 for case in cases),
            sum(case.retained or 0 for case in cases),
            sweep,
            _count(cases),
        )
        for sweep, cases in sweeps.items()
    ]
    largest = heapq.nlargest(max(rows, 0), (total for total in totals if total[0] + total[1] >= MiB))
    lines = [
        f"{_size(peak)} {_size(kept)}  {sweep} ({plural(count, 'case')})"
        for peak, kept, sweep, count in largest
    ]
    return [f"{'peak':>9} {'retained':>9}  largest sweeps", *lines] if lines else []


def _count(cases: list[TestRecord]) -> int:
    """A rerun, or another rank, is not another case."""
    return len({case.nodeid for case in cases})


def _still_held(run: Run, rows: int, everything: bool) -> list[str]:
    """The short summary leaves out what a finding has named already."""
    fullest = balance.fullest(run)
    if fullest is None:
        return []
    holdings = list(fullest.holdings)
    if not everything:
        told = {
            name for f in run.findings if f.kind in ("growth", "resident") for name in (f.subject, *f.also)
        }
        holdings = [
            each
            for each in holdings
            if each.bytes >= _WORTH_A_LINE
            and subject_of(each.brought_by, each.brought_by.partition("[")[0]) not in told
        ]
    lines = [
        f"{_size(each.bytes)}  {balance.who_holds(each)}, from {balance.who_brought(each)}"
        for each in holdings[: max(rows, 0)]
    ]
    return [f"{'held':>9}  at the end; {balance.equation(fullest)}", *lines] if lines else []


def _scopes(run: Run, rows: int) -> list[str]:
    largest = heapq.nlargest(rows, run.scopes, key=lambda scope: scope.peak or 0)
    lines = [f"{_size(s.peak)} {_size(s.retained)} {_size(s.warmup)}  {s.name} ({s.scope})" for s in largest]
    return (
        [f"{'peak':>9} {'retained':>9} {'warm-up':>9}  collection and wide fixtures", *lines] if lines else []
    )


def _models(run: Run, rows: int) -> list[str]:
    faulty = {finding.subject for finding in run.findings if finding.kind == "scaling"}
    sound = [model for model in run.models if model.sweep not in faulty]  # a marker would accept the blow-up
    largest = heapq.nlargest(rows, sound, key=lambda model: model.slope * max(model.sizes.values()))
    return [line for model in largest for line in (f"a marker that fits {model.sweep}:", f"  {model.marker}")]


def _unmodelled(run: Run, rows: int) -> list[str]:
    peaks: dict[str, int] = dict.fromkeys(run.unmodelled, 0)
    for test in run.tests:
        if test.sweep in peaks:
            peaks[test.sweep] = max(peaks[test.sweep], test.peak or 0)
    largest = heapq.nlargest(rows, peaks, key=peaks.__getitem__)
    return [f"no marker for {sweep}: {run.unmodelled[sweep]}" for sweep in largest]


def _notes(run: Run, everything: bool) -> list[str]:
    warnings = [*run.warnings, *(run.baseline.warnings if run.baseline else ())]
    notes = [f"warning: {warning}" for warning in (warnings if everything else warnings[:3])]
    if len(notes) < len(warnings):
        notes[-1] += f" (and {len(warnings) - len(notes)} more: -v)"
    notes += filter(None, [accepted_line(run.findings)])
    if run.baseline:
        for word, nodeids in (("new since", run.baseline.new), ("missing since", run.baseline.missing)):
            shown = nodeids if everything else nodeids[:3]
            rest = f" and {len(nodeids) - len(shown)} more" if len(shown) < len(nodeids) else ""
            notes += [f"{word} the baseline: {', '.join(shown)}{rest}"] * bool(nodeids)
    by_reason: dict[str, list[str]] = collections.defaultdict(list)
    for figure, reason in run.unmeasured.items():
        by_reason[reason].append(figure)
    reasons = [f"{', '.join(figures)} ({reason})" for reason, figures in by_reason.items()]
    if everything:
        return notes + [f"not measured: {reason}" for reason in reasons]
    return notes + [f"not measured: {'; '.join(reasons)}"] * bool(reasons)
