"""The total of each machine's processes over time, for the page."""

from __future__ import annotations

from typing import Any

from .._model.records import Run
from .text import printable
from .wording.fit import machine_name

_MOST_CHARTS = 4  # the fullest machines, of a run that merges many shards


def machine_charts(run: Run) -> list[dict[str, Any]]:
    """A chart for each machine.

    A lone process with no cap or children that peaks in a test gets none, since its lane shows the same.
    """
    charts, has_children = [], any(test.children_peak for test in run.tests)
    for peak in run.peaks[:_MOST_CHARTS]:
        is_in_a_lane = len(peak.workers) == 1 and any(peak.running) and not (peak.controller or has_children)
        if peak.timeline and (peak.cap or not is_in_a_lane):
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
