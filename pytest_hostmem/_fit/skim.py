"""Reads a journal for its sizes alone. The workers wait for that, and reading sites is nine tenths of the work."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from .._model.machine import Admission
from .._model.records import Run, ScopeRecord, TestRecord
from .._storage.codec import decode
from .._storage.entries import Entry, RunBuilder, from_line
from .._storage.files import UnreadableRun
from .._storage.journal import entries_with_deaths, read_opening

_SIZES = ("peak", "peak_warmup", "children_peak", "retained", "warmup", "host_start", "gpu_peak")
_FIELDS = {"nodeid", "sweep", "outcome", "worker", "started", "params", "ran_out_of", "full_card", *_SIZES}


def skim_journal(folder: Path) -> Run:
    """What cannot be read is left out: that only means no prediction."""
    builder = None
    for file in sorted(folder.glob("*.jsonl")):
        with contextlib.suppress(OSError, UnreadableRun):
            if opening := read_opening(file):
                builder = builder or RunBuilder(opening.run)
                for entry in _entries(file):
                    builder.add(entry)
    return builder.build(finished=True) if builder else Run()


def _entries(file: Path) -> list[Entry | None]:
    entries, unfinished = [], 0
    with file.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, LookupError, AttributeError, RecursionError):
                if line.startswith(b'{"start"'):
                    unfinished += 1
                elif line.startswith(b'{"test"'):
                    entries.append(_test(json.loads(line)["test"]))
                    unfinished -= 1
                elif line.startswith(b'{"scope"') or (line.startswith(b'{"admission"') and b'"room"' in line):
                    entries.append(from_line(line))
    if not unfinished:
        return entries
    # A test died, and only the full reader can tell what it had reached.
    whole = entries_with_deaths(file, is_dead=True)
    return [entry for entry in whole if isinstance(entry, TestRecord | ScopeRecord | Admission)]


def _test(fields: dict[str, object]) -> Entry | None:
    wanted = _FIELDS | {"timeline", "kept"} if fields.get("children_peak") else _FIELDS
    kept = {name: value for name, value in fields.items() if name in wanted}
    if isinstance(device := fields.get("device"), dict):
        kept["device"] = {"gpu_live_peak": device.get("gpu_live_peak", 0)}
    return decode(TestRecord, kept)
