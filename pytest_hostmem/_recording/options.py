"""How a process measures."""

from __future__ import annotations

from dataclasses import field
from pathlib import Path

from .._model.frozen import frozen

TRACE_MODES = ["auto", "all", "off"]


@frozen
class Measuring:
    trace: str = "auto"
    cuda: bool = False  # trace the driver all the time
    settle: bool = True
    names: dict[str, list[str]] = field(default_factory=dict)  # globs of functions, by category
    captures: Path | None = None  # the folder in which memray's captures are kept
    follows_children: bool = True
    has_files: bool = True  # the run is written to a report or compared with a baseline
