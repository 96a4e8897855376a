"""Several saved runs (shards, ranks) as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from .._model.baseline import Comparison
from .._model.records import Policy, Run


def merge(files: Mapping[Path, Run]) -> Run:
    """The runs as one, not yet judged.

    Every process keeps its own worker name, so that its sweeps are judged apart.
    """
    uses = Counter(worker for run in files.values() for worker in _workers(run))
    runs = [
        _renamed(run, _lanes(label, _workers(run), uses))
        for label, run in zip(_labels(list(files)), files.values(), strict=True)
    ]
    sources: dict[str, dict[str, str]] = {}
    for run in runs:
        for file, lines in run.sources.items():
            sources.setdefault(file, {}).update(lines)
    # Shards may have run anywhere at any time, so each keeps its own peak. Ranks ran together: theirs is yet to sum.
    are_ranks = all((worker or "").startswith("rank") for worker in uses)
    peaks = sorted(
        (peak for run in runs for peak in run.peaks if not are_ranks), key=lambda peak: -peak.bytes
    )
    return Run(
        unmeasured=_all_values(run.unmeasured for run in runs),
        tests=tuple(test for run in runs for test in run.tests),
        findings=tuple(finding for run in runs for finding in run.findings),
        scopes=tuple(scope for run in runs for scope in run.scopes),
        warnings=_once(run.warnings for run in runs),
        policy=Policy(
            strict=any(run.policy.strict for run in runs),
            report_only=all(run.policy.report_only for run in runs),
            limit=min((run.policy.limit for run in runs if run.policy.limit is not None), default=None),
            fails_unmeasured=any(run.policy.fails_unmeasured for run in runs),
            is_toml=any(run.policy.is_toml for run in runs),
            accept=_once(run.policy.accept for run in runs),
        ),
        started=min(run.started for run in runs),
        finished=all(run.finished for run in runs),
        root=runs[0].root,
        arguments=runs[0].arguments,
        redacted=all(run.redacted for run in runs),
        machine=_all_values(run.machine for run in runs),
        libraries=_all_values(run.libraries for run in runs),
        sources=sources,
        baseline=_merged_comparison(runs),
        peak=peaks[0].bytes if peaks else None,
        peaks=tuple(peaks),
        workers=tuple(worker for run in runs for worker in run.workers),
        lifetimes=tuple(own for run in runs for own in run.lifetimes),
        admissions=tuple(case for run in runs for case in run.admissions),
    )


def _labels(paths: Sequence[Path]) -> list[str]:
    """A name for each file. CI jobs either name their files differently, or put the same name in different folders."""
    stems = [path.stem for path in paths]
    folders = [path.absolute().parent.name for path in paths]
    for labels in (stems, folders):
        if len(set(labels)) == len(paths):
            return labels
    return [f"{stem}-{number}" for number, stem in enumerate(stems, start=1)]


def _workers(run: Run) -> set[str | None]:
    return {
        each.worker
        for records in (run.tests, run.scopes, run.workers, run.admissions, run.lifetimes)
        for each in records
    }


def _lanes(label: str, workers: set[str | None], uses: Counter[str | None]) -> dict[str | None, str]:
    prefix = f"{label}/" if any(uses[worker] > 1 for worker in workers if worker) else ""
    return {worker: prefix + worker if worker else label for worker in workers}


def _renamed(run: Run, lanes: Mapping[str | None, str]) -> Run:
    baseline = run.baseline
    if baseline:
        changes = tuple(replace(change, worker=lanes.get(change.worker)) for change in baseline.changes)
        baseline = replace(baseline, changes=changes)
    return replace(
        run,
        tests=tuple(replace(test, worker=lanes[test.worker]) for test in run.tests),
        scopes=tuple(replace(scope, worker=lanes[scope.worker]) for scope in run.scopes),
        findings=tuple(replace(finding, worker=lanes.get(finding.worker)) for finding in run.findings),
        baseline=baseline,
        peaks=tuple(replace(peak, workers=tuple(map(lanes.get, peak.workers))) for peak in run.peaks),
        workers=tuple(replace(each, worker=lanes[each.worker]) for each in run.workers),
        lifetimes=tuple(replace(own, worker=lanes[own.worker]) for own in run.lifetimes),
        admissions=tuple(replace(case, worker=lanes[case.worker]) for case in run.admissions),
    )


def _once(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))


def _all_values(tables: Iterable[Mapping[str, str]]) -> dict[str, str]:
    values: dict[str, set[str]] = {}
    for table in tables:
        for key, value in table.items():
            values.setdefault(key, set()).add(value)
    return {key: " / ".join(sorted(found)) for key, found in values.items()}


def _merged_comparison(runs: Sequence[Run]) -> Comparison | None:
    comparisons = [run.baseline for run in runs if run.baseline]
    if not comparisons:
        return None
    ran = {test.nodeid for run in runs for test in run.tests}
    return Comparison(
        new=_once(comparison.new for comparison in comparisons),
        # Each shard misses the tests of all the others.
        missing=_once((nodeid for nodeid in each.missing if nodeid not in ran) for each in comparisons),
        warnings=_once(comparison.warnings for comparison in comparisons),
        changes=tuple(change for comparison in comparisons for change in comparison.changes),
        uncompared=_once(comparison.uncompared for comparison in comparisons),
    )
