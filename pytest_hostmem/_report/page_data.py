"""The run as the page's scripts read it: the records' own fields, thinned and packed."""

from __future__ import annotations

import base64
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from .._model.records import CAUSES, Run, TestRecord
from .._model.sizes import KiB
from .._verdicts.checks import unchecked
from . import view
from .checks import checks
from .text import printable
from .thinning import thin
from .wording.baseline import FIGURES

# Shared among all the tests, so that the size of a report has a bound however long they ran.
_STRETCHES_IN_ALL = 60_000
_MOST_STRETCHES = 400
_FEWEST_STRETCHES = 1
_TESTS_IN_FULL_DETAIL = 100

# The page opens with these fields of every test. It unpacks the details a block at a time, on demand.
_OVERVIEW = (
    *("outcome", "peak", "retained", "warmup", "expected", "allowed", "lower_bound"),
    *("pinned_peak", "gpu_peak", "children_peak", "started", "duration", "host_start"),
)
_DETAILS = (
    *("sites", "kept", "kept_sites", "holders", "regrowths", "segments", "device", "stack"),
    *("rss_start", "rss_end", "rss_parts", "attribution", "unmeasured"),
)
_DEVICE = ("pinned_retained", "pinned_released", "gpu_retained", "gpu_released")
_BLOCK_LENGTH = 200


def packed_data(run: Run) -> list[str]:
    """The overview, then the blocks of details."""
    blocks = (run.tests[start : start + _BLOCK_LENGTH] for start in range(0, len(run.tests), _BLOCK_LENGTH))
    return [_pack(_overview(run)), *(_pack([_details(test) for test in block]) for block in blocks)]


def _pack(data: object) -> str:
    """Deflated JSON in base64: a fifth of the size, and nothing in it can end a script element."""
    text = json.dumps(data, default=_fields, separators=(",", ":"), check_circular=False)
    return base64.b64encode(zlib.compress(text.encode("ascii"), 5)).decode("ascii")


def _overview(run: Run) -> dict[str, Any]:
    lines = sum(1 for test in run.tests if test.timeline for value in test.timeline[-1][1:] if value)
    stretches = max(_FEWEST_STRETCHES, min(_MOST_STRETCHES, _STRETCHES_IN_ALL // max(1, lines)))
    detailed = {topic.finding.subject for topic in view.topics(run)[:_TESTS_IN_FULL_DETAIL]}
    changes = defaultdict(list)
    for change in run.baseline.changes if run.baseline else ():
        row = {"before": change.before, "after": change.after, "verdict": change.verdict}
        changes[change.nodeid, change.worker].append(row | {"figure": change.figure})
    return {
        "tests": [
            _test(test, _MOST_STRETCHES if test.nodeid in detailed else stretches)
            | {"changes": changes.get((test.nodeid, test.worker), [])}
            for test in run.tests
        ],
        "findings": [
            _fields(finding, ("kind", "message", "remedy", "failed", "memory"))
            | {
                "subject": printable(finding.subject),
                "worker": finding.worker and printable(finding.worker),
                "title": view.title(finding),
            }
            for finding in run.findings
        ],
        "models": [
            _fields(model)
            | {
                "sweep": printable(model.sweep),
                "sizes": {printable(nodeid): n for nodeid, n in model.sizes.items() if math.isfinite(n)},
            }
            for model in run.models
            if math.isfinite(model.slope + model.intercept)
        ],
        "blockLength": _BLOCK_LENGTH,
        "sources": run.sources,
        "unmeasured": run.unmeasured,
        "figureNames": FIGURES,
        "hasBaseline": run.baseline is not None,
    }


def _test(test: TestRecord, stretches: int) -> dict[str, Any]:
    columns = list(zip(*test.timeline, strict=True))
    categories: Counter[str] = Counter()
    for site in test.sites:
        categories[site.category] += site.bytes
    return (
        _fields(test, _OVERVIEW)
        | {
            "nodeid": printable(test.nodeid),  # as in the template's links
            "sweep": printable(test.sweep),
            "worker": test.worker and printable(test.worker),
            "categories": categories,
            "causes": test.kept and _fields(test.kept, (*CAUSES, "freed")),
            "deviceKept": test.device and _fields(test.device, _DEVICE),
            "unchecked": bool(unchecked(test, {})),
            "timeline": [_line(columns[0], values, stretches) for values in columns[1:]],
        }
    )


def _details(test: TestRecord) -> dict[str, Any]:
    params = [[name, str(value)] for name, value in test.params.items()]
    return _fields(test, _DETAILS) | {"params": params, "checks": checks(test)}


def _line(times: Sequence[float], values: Sequence[Any], stretches: int) -> list[int]:
    """One series, thinned: milliseconds and KiB in turn."""
    if None in values:
        times = [time for time, value in zip(times, values, strict=True) if value is not None]
        values = [value for value in values if value is not None]
    line: list[int] = []
    for index in thin(values, stretches):
        line += round(times[index] * 1000), values[index] // KiB
    return line


def _fields(record: Any, names: Sequence[str] = ()) -> dict[str, Any]:
    names = names or record.__dataclass_fields__
    return {name: value for name in names if (value := getattr(record, name)) is not None}
