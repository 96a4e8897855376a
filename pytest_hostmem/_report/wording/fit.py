"""The run's peak, and what --hostmem-fit did."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..._fit.history import Prediction, need_of
from ..._fit.policy import HEADROOM
from ..._model.machine import Admission, MachinePeak
from ..._model.records import Run, ScopeRecord, TestRecord
from ..._model.sizes import format_size
from ..text import plural
from .words import some_of

OPTIONS = {"host": "--hostmem-fit", "gpu": "--hostmem-fit-gpu"}
_SOURCES = {
    "expected": "its `expected`",
    "peak": "its `peak` budget",
    "gpu": "its `gpu` budget",
    "ran_out": "the run in which it ran out",
    "baseline": "the baseline",
    "journal": "the latest journal",
    "model": "its sweep's earlier cases",
}
_MOST_ROWS = 3  # without -v


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def below_idle(cap: int, idle: int) -> str:
    return f"{format_size(cap)} is less than the {format_size(idle)} that an idle worker holds"


def fewer_workers(workers: int, wanted: int, cap: int, held: int, largest: int, of: str = "") -> str:
    """The line for pytest's header."""
    taken = plural(workers, "worker") if workers else "a single process"
    text = f"hostmem: {taken} in place of {wanted} workers, to fit {format_size(cap)}{of}: "
    text += f"each holds {format_size(held)}"
    return text + f", and the largest case needs {format_size(largest)}" * (largest > HEADROOM)


def cannot_fit(case: Admission, cap: int) -> str:
    """The reason of the skip, or under --hostmem-strict the failure."""
    return (
        f"hostmem: not started, since it needs {format_size(case.predicted)} by {_SOURCES[case.source]}, and "
        f"{OPTIONS[case.memory]} of {format_size(cap)} leaves {format_size(case.room or 0)} beside the run's processes"
    )


def outgrew_its_room(case: Admission, cap: int) -> str:
    return (
        f"hostmem: stopped, since it needs more than the {format_size(case.room or 0)} that {OPTIONS[case.memory]} of "
        f"{format_size(cap)} leaves it alone. By {_SOURCES[case.source]} it needs {format_size(case.predicted)}"
    ) + " or more" * (case.source == "ran_out")


def card_overrun(in_use: int, cap: int, test: TestRecord, prediction: Prediction | None) -> str:
    return (
        f"the run held {format_size(in_use)} of a card, over --hostmem-fit-gpu of {format_size(cap)}: "
        f"{test.nodeid} took {format_size(test.peak or 0)}, and {_foreseen(prediction)}"
    )


def _foreseen(prediction: Prediction | None) -> str:
    if prediction is None:
        return "had no prediction"
    return f"{_SOURCES.get(prediction.source, prediction.source)} predicted {format_size(prediction.bytes)}"


def machine_name(peak: MachinePeak, run: Run) -> str | None:
    """The machine's name. Merged shards go by their own names if they ran on machines of one name."""
    if sum(other.host == peak.host for other in run.peaks) > 1 and peak.workers and peak.workers[0]:
        return peak.workers[0].partition("/")[0]
    return peak.host


def peak_sentence(peak: MachinePeak, machine: str | None, scopes: Sequence[ScopeRecord] = ()) -> str:
    where = f" on {machine}" if machine else ""
    text = f"the run's host peak{where} was {format_size(peak.bytes)}"
    text += f" of the {format_size(peak.cap)} allowed" if peak.cap else ""
    if len(peak.workers) > 1 or peak.controller:
        text += f", in {plural(len(peak.workers), 'worker')}" + " and the controller" * bool(peak.controller)
    setups = {
        each.worker: f"the setup of the fixture {each.name}"
        for each in scopes
        if each.scope != "collection" and each.started < peak.at < each.started + each.duration
    }
    workers = itertools.zip_longest(peak.workers, peak.running)
    running = [setups.get(worker) or nodeid for worker, nodeid in workers if nodeid]
    return f"{text}, during {some_of(running, _MOST_ROWS)}" if running else f"{text}, outside any test"


def run_lines(run: Run, everything: bool) -> list[str]:
    """The lines on the run as a whole, for the summary and the page."""
    most = None if everything else _MOST_ROWS
    over = [peak for peak in run.peaks if peak.cap and peak.bytes > peak.cap]
    lines = []
    for peak in [*over, *(peak for peak in run.peaks if peak not in over)][:most]:
        lines.append(peak_sentence(peak, machine_name(peak, run) if len(run.peaks) > 1 else None, run.scopes))
        if peak in over:
            lines += overrun(run, peak)[: most and most + 1]
    if waits := [case.waited for case in run.admissions if case.waited]:
        lines.append(f"{plural(len(waits), 'case')} waited for memory, {duration(sum(waits))} in all")
    return lines + _refusals(run, most)


def fit_troubles(run: Run) -> list[str]:
    """What went wrong, for a report's first line, which must not sound calm if cases never ran."""
    refused, excess = _refused(run), max((peak.bytes - peak.cap for peak in run.peaks if peak.cap), default=0)
    troubles = [f"{plural(len(refused), 'case')} cannot fit"] * bool(refused)
    return troubles + [f"the run went {format_size(excess)} over --hostmem-fit"] * (excess > 0)


def _refused(run: Run) -> list[Admission]:
    """The cases that could not fit, the largest first."""
    cases = {case.nodeid: case for case in run.admissions if case.room is not None}
    return sorted(cases.values(), key=lambda case: -case.predicted)


def _refusals(run: Run, most: int | None) -> list[str]:
    refused = _refused(run)
    if not refused:
        return []
    fate = "ran all the same" if run.policy.report_only else "failed" if run.policy.strict else "skipped"
    lines = [f"{plural(len(refused), 'case')} cannot fit ({fate}):"]
    lines += [
        f"{format_size(case.predicted):>9}  {case.nodeid}, by {_SOURCES.get(case.source, case.source)}; "
        f"room for {format_size(case.room or 0)}" + " on the GPU" * (case.memory == "gpu")
        for case in refused[:most]
    ]
    if most and refused[most:]:
        lines.append(f"  ... and {len(refused) - most} more: -v shows all")
    workers = {each.worker: each for each in run.workers}
    alone = sum(
        each.cap is not None and each.idle + case.predicted + HEADROOM <= each.cap
        for case in refused
        if case.worker and case.memory == "host" and (each := workers.get(case.worker))
    )
    return lines + [f"  {alone} of them would fit with fewer workers: see hostmem plan"] * bool(alone)


def overrun(run: Run, peak: MachinePeak) -> list[str]:
    """Which prediction was wrong, the worst first."""
    running = set(zip(peak.workers, peak.running, strict=False))
    predictions = {(case.worker, case.nodeid): case for case in run.admissions if case.memory == "host"}
    misses = {}
    for test in run.tests:
        if (test.worker, test.nodeid) not in running:
            continue
        took, case = need_of(test) or 0, predictions.get((test.worker, test.nodeid))
        said = _foreseen(Prediction(case.predicted, case.source) if case else None)
        if (miss := took - (case.predicted if case else 0)) > HEADROOM:
            misses[f"  {test.nodeid} took {format_size(took)}, and {said}"] = miss
    headline = f"warning: that is {format_size(peak.bytes - (peak.cap or 0))} over --hostmem-fit"
    if misses:
        return [headline, *sorted(misses, key=lambda line: -misses[line])]
    if run.policy.report_only:
        return [f"{headline}, since nothing waits under --hostmem-report-only"]
    return [
        f"{headline}, although no case took more than predicted: "
        "the workers' imports, wide fixtures and leftovers took the room. See hostmem plan"
    ]
