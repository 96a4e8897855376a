"""Tests' peaks in the file format of speedscope, a viewer of profiles."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .._model.records import Run
from .._storage.files import write_atomically
from .memories import MEMORIES
from .stacks import FrameTable, stacks_of
from .text import printable

# Viewers know the format by this name. Nothing fetches it.
HEADER = {"$schema": "https://www.speedscope.app/file-format-schema.json", "exporter": "pytest-hostmem"}


def write_speedscope(run: Run, path: Path) -> None:
    write_atomically(path, json.dumps(speedscope(run), separators=(",", ":")))


def speedscope(run: Run) -> dict[str, Any]:
    """A profile for each peak that has sites, the largest first."""
    table = FrameTable()
    profiles: list[dict[str, Any]] = []
    for test in run.tests:
        for memory in MEMORIES:
            if stacks := stacks_of(memory.sites(test)):
                worker = f" on {test.worker}" if test.worker else ""
                profiles.append(
                    {
                        "type": "sampled",
                        "name": printable(f"{memory.name} peak of {test.nodeid}{worker}"),
                        "unit": "bytes",
                        "startValue": 0,
                        "endValue": sum(stack.bytes for stack in stacks),
                        "samples": [table.numbers(stack.frames) for stack in stacks],
                        "weights": [stack.bytes for stack in stacks],
                    }
                )
    profiles.sort(key=lambda profile: -profile["endValue"])
    frames = [{"name": printable(str(frame))} for frame in table]
    return HEADER | {"shared": {"frames": frames}, "profiles": profiles}
