"""The total of each machine's processes over time, for the page."""

from __future__ import annotations

from typing import Any

from .._model.records import Run
from .text import printable
from .wording.fit import machine_name

_MOST_CHARTS = 4  # the fullest machines, of a run that merges many shards


def machine_charts(run: Run) -> list[dict[str, Any]]:
    """None for one process without a cap, whose lane shows the same."""
    charts = []
    for peak in run.peaks[:_MOST_CHARTS]:
        if peak.timeline and (len(peak.workers) > 1 or peak.controller or peak.cap):
            began, machine = peak.timeline[0][0], machine_name(peak, run) or "this machine"
            charts.append(
                {
                    "title": f"Host memory of all processes on {printable(machine)}",
                    "times": [round(time - began, 4) for time, _ in peak.timeline],
                    "values": [level for _, level in peak.timeline],
                    "at": round(peak.at - began, 4),
                    "bytes": peak.bytes,
                    "cap": peak.cap,
                }
            )
    return charts
