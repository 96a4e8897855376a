"""What the HTML and Markdown reports say about a run, before either gives it a form."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from datetime import UTC, datetime

from .._model.baseline import Change, Comparison
from .._model.frozen import frozen
from .._model.kinds import Kind
from .._model.records import Finding, Run, ScopeRecord, TestRecord, urgency
from .._model.sizes import format_size
from .._verdicts.checks import unchecked
from .._verdicts.sweeps import group_of
from .memories import MEMORIES
from .wording.fit import fit_troubles

_TITLES = {
    "budget": "Over budget",
    "growth": "Memory builds up from case to case",
    "accumulation": "Memory piles up in a loop",
    "outlier": "Far above its siblings",
    "scaling": "Memory grows faster than the size",
    "churn": "A buffer is regrown again and again",
    "fragmentation": "Freed memory stays resident",
    "resident": "Much is held outside any test",
    "pinned_allocations": "Pinned memory is allocated again and again",
    "pageable_readback": "The device copies to pageable memory",
    "gpu_unreleased": "Freed GPU memory was not given back",
    "shared_memory": "Shared memory was left behind",
    "regression": "Needs more than in the baseline",
    "limit": "Stopped at the memory limit",
    "killed": "The process was killed",
    "out_of_memory": "Ran out of memory",
}


@frozen
class Topic:
    """Findings that say the same of several cases of one sweep, or of one subject on several workers."""

    finding: Finding  # the largest
    others: tuple[Finding, ...]
    sweep: str | None  # where the subjects are tests

    @property
    def count(self) -> int:
        return 1 + len(self.others)


def title(finding: Finding) -> str:
    return _TITLES.get(finding.kind, finding.kind.replace("_", " ").capitalize())


def memory_name(key: str) -> str:
    return f"{next((memory.name for memory in MEMORIES if memory.key == key), key)} memory"


def size(value: float | None) -> str:
    return "not measured" if value is None else format_size(value)


def signed_size(value: float) -> str:
    return ("+" if value > 0 else "") + format_size(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def topics(run: Run) -> list[Topic]:
    """The findings grouped into topics, the most urgent first."""
    sweeps = {test.nodeid: test.sweep for test in run.tests}
    groups: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for finding in sorted(run.findings, key=urgency):
        about = sweeps.get(finding.subject, finding.subject), finding.subject in sweeps
        what = finding.kind, finding.budget, finding.cause, finding.memory
        groups[about, what, finding.failed, finding.accepted].append(finding)
    return [Topic(first, tuple(others), sweeps.get(first.subject)) for first, *others in groups.values()]


def failures(run: Run) -> list[Finding]:
    """The findings that fail the run, the most urgent first."""
    return sorted((finding for finding in run.findings if finding.failed), key=urgency)


def wider_regressions(run: Run) -> list[Finding]:
    """The regressions of a sweep or of the whole run, which the changes of single tests do not show."""
    tests = {test.nodeid for test in run.tests}
    return [
        f for f in run.findings if f.kind == Kind.REGRESSION and not f.accepted and f.subject not in tests
    ]


def verdict(run: Run) -> str:
    """The run's verdict in one or two sentences, which never sound like a pass if something went unchecked."""
    failed = sum(finding.failed for finding in run.findings)
    accepted = sum(finding.accepted and not finding.failed for finding in run.findings)
    noted = len(run.findings) - failed - accepted
    broken = _failed_by_themselves(run)
    if failed:
        rest = f", and {noted:,} more {'is' if noted == 1 else 'are'} worth a look" if noted else ""
        sentences = [f"{counted(failed, 'finding')} {'fails' if failed == 1 else 'fail'} the run{rest}."]
    elif noted:
        sentences = [f"{counted(noted, 'finding')} {'is' if noted == 1 else 'are'} worth a look."]
    elif accepted:
        sentences = [f"No findings but {accepted:,} accepted."]
    elif broken:
        sentences = ["No findings about memory."]
    else:
        sentences = ["No findings." if run.tests else "No tests were measured."]
    if broken and failed:
        sentences.append(
            f"{counted(broken, 'test')} failed for {'other reasons' if broken > 1 else 'another reason'}."
        )
    elif broken:
        sentences.insert(0, f"{counted(broken, 'test')} failed.")
    sentences += [f"{trouble[0].upper()}{trouble[1:]}." for trouble in fit_troubles(run)]
    if not run.finished:
        sentences.insert(0, "The run did not finish.")
    if budgets := sum(len(unchecked(test, {})) for test in run.tests):
        sentences.append(f"{counted(budgets, 'budget')} could not be checked.")
    elif not run.findings and warnings(run):
        sentences.append(f"See the {counted(len(warnings(run)), 'warning').removeprefix('1 ')}.")
    return " ".join(sentences)


def _failed_by_themselves(run: Run) -> int:
    explained = {finding.subject for finding in run.findings if finding.failed}
    failed = (test for test in run.tests if test.outcome in ("failed", "error"))
    return sum(not test.over_budget and test.nodeid not in explained for test in failed)


def has_failed(run: Run) -> bool:
    return not run.finished or any(f.failed for f in run.findings) or _failed_by_themselves(run) > 0


def started(run: Run) -> str | None:
    try:
        return f"{datetime.fromtimestamp(run.started, UTC):%Y-%m-%d %H:%M} UTC" if run.started else None
    except (OverflowError, OSError, ValueError):
        return None


def outcomes(run: Run) -> str:
    """The outcomes as on pytest's last line.

    A rerun is not another test there, and a failed sweep is one more failure.
    """
    counts = Counter(test.outcome for test in run.tests)
    listed = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
    text = counted(len(run.tests) - counts["rerun"], "test") + (f": {listed}" if listed else "")
    sweeps = _failed_sweeps(run)
    return f"{text}; {counted(sweeps, 'sweep')} failed" if sweeps else text


def _failed_sweeps(run: Run) -> int:
    """Counts the failed sweeps. Outliers and regrown buffers name a case, but it is the sweep that fails for them."""
    failures = [finding for finding in run.findings if finding.failed]
    sweeps = {test.nodeid: group_of(test).subject for test in run.tests} if failures else {}
    named = {finding.subject for finding in failures} & set(sweeps.values())
    cases = {f.subject for f in failures if f.kind in ("outlier", "churn") and not f.budget} & set(sweeps)
    return len(named | {sweeps[nodeid] for nodeid in cases})


def warnings(run: Run) -> list[str]:
    return list(dict.fromkeys(run.warnings + (run.baseline.warnings if run.baseline else ())))


def largest_tests(run: Run, count: int) -> list[TestRecord]:
    return heapq.nlargest(
        count, (test for test in run.tests if test.peak is not None), key=lambda t: t.peak or 0
    )


def largest_scopes(run: Run, count: int) -> list[ScopeRecord]:
    def weight(scope: ScopeRecord) -> int:
        return max(figure or 0 for figure in (scope.peak, scope.retained, scope.pinned_peak, scope.gpu_peak))

    return heapq.nlargest(count, run.scopes, key=weight)


def moved(comparison: Comparison) -> list[Change]:
    """The changes that are not "same": regressions first, then by the size of the change."""
    changes = (change for change in comparison.changes if change.verdict != "same")
    return sorted(
        changes, key=lambda change: (change.verdict != "regressed", -abs(change.after - change.before))
    )


def tally(comparison: Comparison) -> str:
    """Counts each test once, under the worst that happened to any of its figures."""
    order = ["regressed", "grew", "shrank", "same"]
    tests = {name: {(c.nodeid, c.worker) for c in comparison.changes if c.verdict == name} for name in order}
    seen: set[tuple[str, str | None]] = set()
    parts = []
    for name in order:
        if count := len(tests[name] - seen):
            parts.append(f"{count:,} {'unchanged' if name == 'same' else name}")
        seen |= tests[name]
    listed = {"new": comparison.new, "missing": comparison.missing, "not compared": comparison.uncompared}
    parts += [f"{len(nodeids):,} {name}" for name, nodeids in listed.items() if nodeids]
    return ", ".join(parts) or "no tests to compare"
