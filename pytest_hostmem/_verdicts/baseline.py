"""Judges tests against a saved run."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from .._model.baseline import Change, Comparison
from .._model.place import Site
from .._model.records import Finding, Run, TestRecord
from .._model.sizes import MiB, format_size
from .budgets import SLACK, TOLERANCE
from .wording import advice

# Children's memory is left out: it is sampled, so one run can miss a child that the next one sees.
FIGURES = {"peak": "host peak", "retained": "retained", "pinned_peak": "pinned peak", "gpu_peak": "GPU peak"}
_MEMORY = {"pinned_peak": "pinned", "gpu_peak": "gpu"}
_REMEDY = "If the rise is intended, save a new baseline with --hostmem-json."


class Baseline:
    def __init__(self, saved: Run) -> None:
        self._saved = saved
        self._records: dict[str, list[TestRecord]] = defaultdict(list)
        for test in saved.tests:
            self._records[test.nodeid].append(test)

    def regression(self, test: TestRecord) -> Finding | None:
        regressed = [change for change in self._changes(test) if change.verdict == "regressed"]
        if not regressed:
            return None
        first = regressed[0]
        lines = [_describe(change, test) for change in regressed]
        grown = self._grown_sites(test) if first.figure == "peak" else []
        lines += [_describe_site(site) for site in grown]
        suspects = {"peak": grown, "retained": list(test.kept_sites)}.get(first.figure, [])
        return Finding(
            kind="regression",
            subject=test.nodeid,
            bytes=first.after - first.before,
            message="\n".join(lines),
            remedy=f"{advice(grown[0].category, grown).rstrip('.')}. {_REMEDY}" if grown else _REMEDY,
            failed=True,
            holder=test.holders[0].path if first.figure == "retained" and test.holders else None,
            site=next((site.place for site in suspects if site.place), None),
            worker=test.worker,
            memory=_MEMORY.get(first.figure, "host"),
        )

    def compare(self, run: Run) -> Comparison:
        ran = dict.fromkeys(test.nodeid for test in run.tests)
        changes = [change for test in run.tests for change in self._changes(test)]
        compared = {change.nodeid for change in changes if change.figure == "peak"}
        measured = dict.fromkeys(test.nodeid for test in run.tests if test.outcome != "skipped")
        uncompared = tuple(
            nodeid for nodeid in measured if nodeid in self._records and nodeid not in compared
        )
        warnings = _differences(self._saved, run)
        if not self._saved.finished:
            warnings.append("the baseline's run did not finish")
        if ran and not ran.keys() & self._records.keys():
            warnings.append("no test of this run is in the baseline: was it saved from another root folder?")
        if uncompared:
            warnings.append(
                f"{len(uncompared)} of {len(ran)} tests could not be compared with the baseline, such as "
                f"{uncompared[0]}: in one of the runs it stopped early or had no exact peak"
            )
        return Comparison(
            new=tuple(nodeid for nodeid in ran if nodeid not in self._records),
            missing=tuple(nodeid for nodeid in self._records if nodeid not in ran),
            warnings=tuple(warnings),
            changes=tuple(
                change for change in changes if change.figure == "peak" or change.verdict != "same"
            ),
            uncompared=uncompared,
        )

    def applied_to(self, run: Run) -> Run:
        """A finished run as if it had been given this baseline, in place of any that it had."""
        regressions = [finding for test in run.tests if (finding := self.regression(test))]
        others = [finding for finding in run.findings if finding.kind != "regression"]
        return replace(run, findings=(*regressions, *others), baseline=self.compare(run))

    def _counterparts(self, test: TestRecord) -> list[TestRecord]:
        """Ranks do different work, so each meets its own figures. xdist deals tests out anew in every run."""
        saved = self._records.get(test.nodeid, [])
        if (test.worker or "").startswith("rank"):
            saved = [other for other in saved if other.worker == test.worker] or saved
        return [other for other in saved if _ran_to_its_end(other)]

    def _changes(self, test: TestRecord) -> list[Change]:
        # A test that was killed or stopped needs at least what it had reached, so it can only have grown.
        cut_off = test.outcome == "killed" or test.reached is not None
        if not (cut_off or _ran_to_its_end(test)):
            return []
        counterparts = self._counterparts(test)
        changes = []
        for figure in FIGURES:
            saved = [
                (value, other) for other in counterparts if (value := _figure(other, figure)) is not None
            ]
            after = _figure(test, figure)
            if after is None or not saved:
                continue
            before, other = max(saved, key=lambda pair: pair[0])
            verdict = _verdict(before, after, test)
            if cut_off and verdict != "regressed":
                continue
            if figure == "peak" and verdict == "regressed" and other.lower_bound and not test.lower_bound:
                continue  # older memory hid part of the saved peak, so the test itself may be unchanged
            changes.append(Change(test.nodeid, test.worker, figure, before, after, verdict))
        return changes

    def _grown_sites(self, test: TestRecord) -> list[Site]:
        """The sites that hold more of the peak than they did, each with its rise as `bytes`."""
        before = max(self._counterparts(test), key=lambda other: other.peak or 0)
        rises: Counter[tuple[object, ...]] = Counter()
        for sign, record in ((1, test), (-1, before)):
            for site in record.sites:
                rises[_identity(site)] += sign * site.bytes
        sites = {_identity(site): site for site in reversed(test.sites)}
        worth_naming = max(1, ((test.peak or 0) - (before.peak or 0)) // 10)
        return [replace(sites[key], bytes=rise) for key, rise in rises.most_common(3) if rise >= worth_naming]


def _ran_to_its_end(test: TestRecord) -> bool:
    """A test that skipped or failed on its own did other work than one that passes."""
    return (test.outcome in ("passed", "xpassed") or test.over_budget) and test.reached is None


def _figure(test: TestRecord, figure: str) -> int | None:
    value: int | None = getattr(test, figure)
    return None if value is None else max(0, value)


def _identity(site: Site) -> tuple[object, ...]:
    """Lines move between two versions of a test, so the code identifies a site where it is known."""
    return site.category, site.file, site.code or site.line


def _allowance(before: int, test: TestRecord) -> float:
    return before * (1 + test.budgets.get("tolerance", TOLERANCE)) + test.budgets.get("slack", SLACK)


def _verdict(before: int, after: int, test: TestRecord) -> str:
    if after > _allowance(before, test):
        return "regressed"
    if abs(after - before) <= max(4 * MiB, 0.05 * before):  # the accuracy of a peak
        return "same"
    return "grew" if after > before else "shrank"


def _describe(change: Change, test: TestRecord) -> str:
    return (
        f"{FIGURES[change.figure]} {format_size(change.after)}, up from {format_size(change.before)} "
        f"in the baseline (allowed: {format_size(_allowance(change.before, test))})"
    )


def _describe_site(site: Site) -> str:
    parts = [f"{site.category:<12}{'+' + format_size(site.bytes):>10}", site.place, site.code]
    return "  " + "  ".join(str(part) for part in parts if part)


def _differences(saved: Run, run: Run) -> list[str]:
    """Only what both runs recorded: which libraries are imported depends on which tests were chosen."""
    warnings = []
    for what, then, now in (
        ("on a different machine", saved.machine, run.machine),
        ("with different libraries", saved.libraries, run.libraries),
    ):
        changed = [
            f"{key} was {then[key]}, is {now[key]}" for key in now if then.get(key, now[key]) != now[key]
        ]
        if changed:
            warnings.append(f"the baseline was measured {what}: {'; '.join(changed)}")
    return warnings
