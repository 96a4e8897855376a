""".hostmem/: a folder of journals for each of the latest runs."""

from __future__ import annotations

import contextlib
import re
import shutil
import time
from pathlib import Path

from .._model.records import Run, TestRecord
from .files import UnreadableRun
from .journal import STARTING, entries_with_deaths, journal_path, read_opening
from .liveness import RUNNING, Life, is_local, life_of, silent_for

FOLDER = ".hostmem"
_KEPT_RUNS = 5
_LOCK_RECOVERY = 90  # seconds that an NFS server which restarts gives its clients to take their locks again


def make_run_folder(root: Path, name: str, rank: str | None = None) -> Path:
    """The ranks of a launch give the same name, and get the same folder."""
    home = root / FOLDER
    home.mkdir(parents=True, exist_ok=True)
    if not (home / ".gitignore").exists():
        (home / ".gitignore").write_text("*\n")
    folder = _claim_next_folder(home, name, rank) if rank else home / name
    folder.mkdir(exist_ok=True)
    for old in _run_folders(home)[:-_KEPT_RUNS]:
        if old != folder and not _is_starting(old) and all(map(_has_died, _unfinished(old))):
            shutil.rmtree(old, ignore_errors=True)
    return folder


def _is_starting(folder: Path) -> bool:
    """Whether another run has made the folder, and has yet to open its journal."""
    with contextlib.suppress(OSError):
        return not any(folder.glob("*.jsonl")) and time.time() - folder.stat().st_mtime < _LOCK_RECOVERY
    return False


def _claim_next_folder(home: Path, name: str, rank: str) -> Path:
    """Claims a rank's next folder.

    A launched script may run pytest several times, and its nth run gets the nth folder.
    """
    claim = journal_path(home, rank).with_suffix(".claimed").name
    earlier = (re.fullmatch(r".*\.(\d+)", file.parent.name) for file in home.glob(f"{name}.*/{claim}"))
    number = max((int(match[1]) for match in earlier if match), default=0)
    while True:
        number += 1
        folder = home / f"{name}.{number}"
        folder.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):  # two runs of this rank began at once
            (folder / claim).touch(exist_ok=False)
            return folder


def latest_journal(start: Path) -> Path | None:
    for folder in (start, *start.parents):
        if runs := [run for run in _run_folders(folder / FOLDER) if any(run.glob("*.jsonl"))]:
            return runs[-1]
    return None


def journal_of(run: Run) -> Path | None:
    """The run's folder, or for a rank its own file."""
    for folder in _run_folders(Path(run.root or "", FOLDER)):
        for file in folder.glob("*.jsonl"):
            with contextlib.suppress(UnreadableRun):
                if (opening := read_opening(file)) and opening.run.started == run.started:
                    return file if file.name.startswith("rank") else folder
    return None


def false_start(latest: Path) -> float | None:
    """When a run began that came after the one in this folder, and has opened no journal."""
    try:
        return latest.with_name(STARTING).stat().st_mtime
    except OSError:
        return None


def take_deaths(root: Path) -> list[tuple[Path, str | None]]:
    """The runs that died and have not been mentioned yet, each with the test or file that it died in."""
    deaths: dict[Path, str | None] = {}
    for folder in _run_folders(root / FOLDER):
        for file in filter(_has_died, _unfinished(folder)):
            with contextlib.suppress(OSError, UnreadableRun):
                # This fails if the run has just ended in order, or if another run saw the death first.
                file.with_suffix(RUNNING).unlink()
                deaths.setdefault(folder, None)
                for entry in entries_with_deaths(file, is_dead=True):
                    if isinstance(entry, TestRecord) and entry.outcome == "killed":
                        deaths[folder] = entry.nodeid
    return list(deaths.items())


def _has_died(file: Path) -> bool:
    """Whether the journal's process has died beyond doubt, since files are deleted on this answer."""
    try:
        opening = read_opening(file)
    except UnreadableRun:
        opening = None
    if life_of(file, opening) is not Life.ENDED:
        return False
    return (opening is not None and is_local(opening)) or silent_for(file) > _LOCK_RECOVERY


def _unfinished(folder: Path) -> list[Path]:
    return [flag.with_suffix(".jsonl") for flag in folder.glob(f"*{RUNNING}")]


def _run_folders(home: Path) -> list[Path]:
    """The runs' folders, the oldest first. Other runs may be pruning them at the same time."""
    dated = []
    with contextlib.suppress(OSError):
        for folder in home.glob("run-*"):
            with contextlib.suppress(OSError):
                files = list(folder.glob("*.jsonl")) or [folder]
                dated.append((max(file.stat().st_mtime_ns for file in files), folder))
    return [folder for _, folder in sorted(dated)]
