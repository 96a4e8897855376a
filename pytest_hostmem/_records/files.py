"""Saved runs: JSON format 1."""

from __future__ import annotations

import json
import os
from pathlib import Path

from .codec import Malformed, decode, encode
from .model import FORMAT, Run


class UnreadableRun(Exception):
    """The message is one line that names the file and the cause."""


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save_run(run: Run, path: Path) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **encode(run)}) + "\n")


def load_run(path: Path) -> Run:
    try:
        return decode(Run, json.loads(path.read_bytes()))
    except (OSError, ValueError, Malformed) as error:
        raise UnreadableRun(f"{path}: {error}") from None
