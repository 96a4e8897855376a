"""The run as the page's scripts read it.

The page opens with the overview alone. It unpacks every other block when something in it is first shown.
"""

from __future__ import annotations

import base64
import json
import operator
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .._leaks.growth import Evidence
from .._model.baseline import Change
from .._model.budgets import BUDGETS, Unit
from .._model.place import CATEGORIES, Site
from .._model.records import Finding, Run, TestRecord
from .._storage.codec import changed_fields
from .._verdicts.balance import balances
from .._verdicts.checks import unchecked
from .._verdicts.sweeps import subject_of
from .._verdicts.verdict import isolated
from . import speedscope, view
from .checks import checks
from .held import held_stacks
from .memories import MEMORIES
from .page_sweeps import case_labels, sweep_charts
from .page_timeline import TICKS_A_SECOND, Timeline, machine_charts
from .stacks import CallPath, FrameTable, aligned, frames_of, frames_to, parts_of, restored, stacks_of
from .text import printable
from .wording.balance import equation
from .wording.baseline import FIGURES

_BLOCK_LENGTHS = {"tests": 200, "sweeps": 10}  # long enough to compress well, and unpacked in a blink
_TESTS_IN_FULL_DETAIL = 100

_BLOCKS_ROW = operator.attrgetter("count", "size", "explained")
_CHANGE_ROW = operator.attrgetter("figure", "before", "after", "verdict", "live")
_COLUMNS = ("outcome", "retained", "expected", *(memory.peak_field for memory in MEMORIES))
_DETAILS = (
    *("warmup", "warmup_parts", "live_peak", "allowed", "budgets", "holders", "regrowths", "segments"),
    *("device", "stack", "rss_start", "rss_end", "rss_parts", "attribution", "unmeasured", "dropped"),
    "warmup_sites",
)


def packed_data(run: Run, card: Callable[[Finding], str]) -> Iterator[tuple[str, str]]:
    """Each block's name, and its packed JSON."""
    for name, data in _Page(run, card).blocks():
        text = json.dumps(data, default=_fields, separators=(",", ":"), check_circular=False)
        del data  # or it would stay while the next block is made
        yield name, packed(text.encode())


def packed(content: bytes) -> str:
    """Deflated, and in base64, in which nothing can end a script element."""
    return base64.b64encode(zlib.compress(content, 5)).decode("ascii")


class _Page:
    def __init__(self, run: Run, card: Callable[[Finding], str]) -> None:
        self._run = run
        self._evidence = Evidence(run)
        self._card = card
        self._findings: dict[str, list[Finding]] = defaultdict(list)
        for finding in run.findings:
            if finding.kind != "resident":  # its subject can be a file, but it is not about the file's tests
                for subject in (finding.subject, *finding.also):
                    self._findings[subject].append(finding)
        self._changes: dict[tuple[str, str | None], list[Change]] = defaultdict(list)
        for change in run.baseline.changes if run.baseline else ():
            self._changes[change.nodeid, change.worker].append(change)
        self._sweeps: dict[str, list[int]] = defaultdict(list)
        for order, test in enumerate(run.tests):
            self._sweeps[subject_of(test.nodeid, test.sweep)].append(order)
        self._models = {model.sweep: model for model in run.models}

    def blocks(self) -> Iterator[tuple[str, object]]:
        urgent = {topic.finding.subject for topic in view.topics(self._run)[:_TESTS_IN_FULL_DETAIL]}
        timeline = Timeline(self._run.tests, urgent, self._run.scopes)
        yield "overview", self._overview(timeline)
        yield "curves", [[curve.packed() for curve in lane] for lane in timeline.lanes.values()]
        del timeline
        yield "sources", self._run.sources
        for name, names in _in_blocks("sweeps", list(self._sweeps)):
            yield name, [self._sweep_details(each) for each in names]
        for name, tests in _in_blocks("tests", self._run.tests):
            frames = FrameTable()
            details = [self._test_details(test, frames) for test in tests]
            yield name, {"tests": details, "frames": list(frames)}

    def _overview(self, timeline: Timeline) -> dict[str, Any]:
        run = self._run
        lanes = {worker: number for number, worker in enumerate(timeline.lanes)}
        return {
            "tests": {name: [getattr(test, name) for test in run.tests] for name in _COLUMNS}
            | {
                "nodeid": [printable(test.nodeid) for test in run.tests],  # as in the template's links
                "laneNumber": [lanes[test.worker] for test in run.tests],
                "span": timeline.spans,
                "crests": timeline.crests,
                "atLeast": [tuple(_lower_bounds(test)) for test in run.tests],
                "findings": [_labels(self._findings_of(test)) for test in run.tests],
                "unchecked": [bool(unchecked(test, {})) for test in run.tests],
            },
            "sweeps": [
                {
                    "name": printable(name),
                    "orders": orders,
                    "labels": case_labels([run.tests[order] for order in orders]),
                    "findings": _labels(self._findings.get(name, ())),
                }
                for name, orders in self._sweeps.items()
            ],
            "lanes": [
                {
                    "worker": worker and printable(worker),
                    "outline": [curve.outline().packed() for curve in lane],
                }
                for worker, lane in timeline.lanes.items()
            ],
            "setups": timeline.setups,
            "changes": self._change_rows() if run.baseline else None,
            "held": _held(run),
            "machines": machine_charts(run),
            "memories": MEMORIES,
            "budgets": {
                key: {"memory": budget.memory, "isCount": budget.unit is Unit.COUNT}
                for key, budget in BUDGETS.items()
            },
            "figureNames": FIGURES,
            "unmeasured": run.unmeasured,
            "blockLengths": _BLOCK_LENGTHS,
            "ticksASecond": TICKS_A_SECOND,
            "speedscopeHeader": speedscope.HEADER,
        }

    def _change_rows(self) -> list[tuple[object, ...]]:
        """The changes against the baseline. Those that moved come first, the most urgent leading."""
        assert self._run.baseline
        orders = {(test.nodeid, test.worker): order for order, test in enumerate(self._run.tests)}
        same = [change for change in self._run.baseline.changes if change.verdict == "same"]
        return [
            (orders[change.nodeid, change.worker], *_CHANGE_ROW(change))
            for change in (*view.moved(self._run.baseline), *same)
            if (change.nodeid, change.worker) in orders
        ]

    def _findings_of(self, test: TestRecord) -> list[Finding]:
        """The test's findings. A finding's worker can be a shard, such as "unit", whose tests ran on "unit/gw0"."""
        about = () if test.outcome == "rerun" else self._findings.get(test.nodeid, ())
        return [f for f in about if f.worker is None or f"{test.worker}/".startswith(f"{f.worker}/")]

    def _sweep_details(self, name: str) -> dict[str, Any]:
        cases = [self._run.tests[order] for order in self._sweeps[name]]
        sites = (site for case in cases for memory in MEMORIES for site in memory.sites(case))
        findings = self._findings.get(name, ())
        return sweep_charts(cases, self._evidence, self._models.get(name)) | {
            "regions": list(
                dict.fromkeys(site.category for site in sites if site.category not in CATEGORIES)
            ),
            "cards": list(map(self._card, findings)),
        }

    def _test_details(self, test: TestRecord, frames: FrameTable) -> dict[str, Any]:
        groups = {memory.peak_field: memory.sites(test) for memory in MEMORIES} | {
            "retained": test.kept_sites
        }
        groups |= {f"child {index}": child.sites for index, child in enumerate(test.child_processes)}
        changes = () if test.outcome == "rerun" else self._changes.get((test.nodeid, test.worker), ())
        return _fields(test, _DETAILS) | {
            "kept": test.kept and changed_fields(test.kept),
            "params": [[name, str(value)] for name, value in test.params.items()],
            "checks": checks(test),
            "steps": test.steps and _fields(test.steps, ("count", "warmup", "growth", "levels")),
            "children": [
                _fields(child, ("role", "peak", "gpu_peak", "pinned_peak", "cut_short_at"))
                for child in test.child_processes
            ],
            "sampled": bool(test.timeline),
            "lowerBounds": _lower_bounds(test),
            "cards": list(map(self._card, self._findings_of(test))),
            "sites": {
                name: [_site(site, frames) for site in sites] for name, sites in groups.items() if sites
            },
            "baselineStacks": {
                change.figure: _numbered(_before(change, groups[change.figure]), frames)
                for change in changes
                if change.figure in groups and change.before_sites is not None
            },
        }


def _before(change: Change, now: Sequence[Site]) -> list[CallPath]:
    return aligned(stacks_of(restored(change.before_sites or (), now, change.before)), stacks_of(now))


def _in_blocks(kind: str, items: Sequence[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    length = _BLOCK_LENGTHS[kind]
    for start in range(0, len(items), length):
        yield f"{kind}-{start // length}", items[start : start + length]


def _labels(findings: Iterable[Finding]) -> tuple[dict[str, Any], ...]:
    return tuple(_fields(finding, ("kind", "memory", "failed", "accepted")) for finding in findings)


def _lower_bounds(test: TestRecord) -> dict[str, str]:
    """The reasons for the test's lower bounds, with a peak's under the name of its field."""
    fields = {memory.budget: memory.peak_field for memory in MEMORIES}
    reasons = {"peak": test.lower_bound} if test.lower_bound else {}
    return reasons | {fields.get(figure, figure): reason for figure, reason in test.lower_bounds.items()}


def _site(site: Site, frames: FrameTable) -> tuple[object, ...]:
    """A site as a bare row, since sites are the largest part of a report.

    Its frames stand for its line and callers.
    """
    parts = [
        (
            part.bytes,
            None if part.callers is None else frames.numbers(frames_to(site, part)),
            frames.numbers(frames_of(part)),
            *map(_BLOCKS_ROW, part.blocks),
        )
        for part in parts_of(site)
    ]
    return site.category, site.region, site.bytes, frames.numbers(frames_to(site)), parts


def _held(run: Run) -> dict[str, Any]:
    frames, stacks, equations = FrameTable(), [], []
    with isolated([], "still held", "the run"):  # judging the run has warned of the same error
        found = run.balances or tuple(balances(run, Evidence(run)))  # the first release saved none
        stacks, equations = _numbered(held_stacks(found), frames), list(map(equation, found))
    return {"stacks": stacks, "frames": list(frames), "equations": equations}


def _numbered(stacks: Iterable[CallPath], frames: FrameTable) -> list[tuple[list[int], int]]:
    return [(frames.numbers(stack.frames), stack.bytes) for stack in stacks]


def _fields(record: Any, names: Sequence[str] = ()) -> dict[str, Any]:
    names = names or record.__dataclass_fields__
    return {name: value for name in names if (value := getattr(record, name)) is not None}
