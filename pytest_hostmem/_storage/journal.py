"""The journal: a folder for each run under .hostmem/, with a file of entries for each process.

Each entry is one line and one `write`, so a kill can cut at most the last one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

from .._host import machine, system
from .._model.place import Site
from .._model.records import FORMAT, Run, TestRecord
from .entries import Closing, Entry, Notice, Opening, Rise, RunBuilder, Start, from_line, to_line
from .files import UnreadableRun
from .sources import with_code, with_sources

FOLDER = ".hostmem"
RUNNING = (
    ".running"  # an empty file beside a journal, until its process ends in order or its death is mentioned
)
_KEPT_RUNS = 5


def make_run_folder(root: Path, name: str) -> Path:
    home = root / FOLDER
    folder = home / name
    folder.mkdir(parents=True, exist_ok=True)
    if not (home / ".gitignore").exists():
        (home / ".gitignore").write_text("*\n")
    for old in _run_folders(home)[:-_KEPT_RUNS]:
        if old != folder and not any(_is_alive(_opening(file)) for file in _unfinished(old)):
            shutil.rmtree(old, ignore_errors=True)
    return folder


def journal_path(folder: Path, worker: str | None) -> Path:
    return folder / f"{(worker or 'main').replace('/', '-')}.jsonl"


class Journal:
    def __init__(self, folder: Path, worker: str | None, run: Run) -> None:
        path = journal_path(folder, worker)
        self._flag = str(path.with_suffix(RUNNING))
        self._descriptor = system.open_aside(str(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        counter = machine.oom_counter()
        kills = machine.oom_kills(counter) if counter else None
        self.write(to_line(Opening(FORMAT, run, os.getpid(), platform.node(), worker, counter, kills)))
        Path(self._flag).touch()

    def write(self, line: str) -> None:
        data = f"{line}\n".encode()
        if system.write(self._descriptor, data) < len(data):
            raise OSError("no space left on the device")

    def close(self, *, finished: bool) -> None:
        with contextlib.suppress(OSError):
            self.write(to_line(Closing(finished)))
        with contextlib.suppress(OSError):
            system.close(self._descriptor)
            system.unlink(self._flag)


def latest_journal(start: Path) -> Path | None:
    for folder in (start, *start.parents):
        if runs := [run for run in _run_folders(folder / FOLDER) if any(run.glob("*.jsonl"))]:
            return runs[-1]
    return None


def forget_death(file: Path) -> None:
    file.with_suffix(RUNNING).unlink(missing_ok=True)


def take_deaths(root: Path) -> list[tuple[Path, str | None]]:
    """The runs that died and have not been mentioned yet, each with the test that was running."""
    deaths: dict[Path, str | None] = {}
    for folder in _run_folders(root / FOLDER):
        for file in _unfinished(folder):
            if not _is_alive(_opening(file)):
                with contextlib.suppress(OSError, UnreadableRun):
                    forget_death(file)
                    killed = [test.nodeid for test in read_journal(file).tests if test.outcome == "killed"]
                    deaths[folder] = killed[-1] if killed else deaths.get(folder)
    return list(deaths.items())


def read_journal(path: Path) -> Run:
    """The records of one process's file or of a run's folder, not yet judged."""
    files = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
    openings = {file: opening for file in files if (opening := _opening(file))}
    if not openings:
        cause = (
            "no such file" if not path.exists() else "it is not a journal, or its run died before it began"
        )
        raise UnreadableRun(f"{path}: {cause}")
    first = next(iter(openings.values()))
    if first.format > FORMAT:
        raise UnreadableRun(
            f"{path}: format {first.format} is newer than this release reads: upgrade pytest-hostmem"
        )
    builder, finished = RunBuilder(first.run), True
    for file, opening in openings.items():
        closing = None
        for entry in entries_with_deaths(file, is_dead=not _is_alive(opening)):
            builder.add(entry)
            closing = entry if isinstance(entry, Closing) else closing
        finished &= closing is not None and closing.finished
    return with_sources(builder.build(finished=finished))


def entries_with_deaths(file: Path, *, is_dead: bool) -> Iterator[Entry]:
    """The file's entries, with a record made up for each test that began and never ended."""
    opening = _opening(file)
    if opening is None:
        return
    start, rise = None, None
    for entry in _entries(file):
        if isinstance(entry, Start | Closing) and start and (isinstance(entry, Start) or entry.finished):
            yield _killed(opening, start, rise)  # in a forked child, since the journal goes on
        if isinstance(entry, Start):
            start, rise = entry, None
        elif isinstance(entry, Rise):
            rise = entry
        elif isinstance(entry, TestRecord | Closing):
            start = None
        yield entry
    if start and not is_dead:
        yield Notice(f"the run is still going, in {start.nodeid}")
    elif start:
        yield _killed(opening, start, rise)


def _killed(opening: Opening, start: Start, rise: Rise | None) -> TestRecord:
    record = TestRecord(start.nodeid, start.sweep, "killed", opening.worker, started=start.started)
    if opening.oom_counter and opening.oom_kills is not None and opening.host == platform.node():
        kills = machine.oom_kills(opening.oom_counter)
        if kills is not None and kills >= opening.oom_kills:
            record = dataclasses.replace(record, oom_kills=kills - opening.oom_kills)
    if rise is None:
        return dataclasses.replace(
            record, unmeasured={"peak": "the process died before its memory rose much"}
        )
    return dataclasses.replace(
        record,
        peak=rise.height,
        sites=(Site("unattributed", rise.height),),
        lower_bound="the process died before the test ended",
        unmeasured={"retained": "the process died"},
        duration=max(rise.at - start.started, 0.0),
        host_start=rise.host - rise.height,
        reached=rise.host,
        stack=tuple(with_code(place, opening.run.root) for place in rise.stack),
    )


def _entries(file: Path) -> Iterator[Entry]:
    try:
        with file.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # a line that the kill or a full disk cut short
                    if (entry := from_line(line)) is not None:
                        yield entry
    except OSError:
        return


def _opening(file: Path) -> Opening | None:
    first = next(_entries(file), None)
    return first if isinstance(first, Opening) else None


def _run_folders(home: Path) -> list[Path]:
    """The oldest first. Other runs may be pruning them at the same time."""
    dated = []
    with contextlib.suppress(OSError):
        for folder in home.glob("run-*"):
            with contextlib.suppress(OSError):
                dated.append(
                    (
                        max(
                            (f.stat().st_mtime_ns for f in folder.glob("*.jsonl")),
                            default=folder.stat().st_mtime_ns,
                        ),
                        folder,
                    )
                )
    return [folder for _, folder in sorted(dated)]


def _unfinished(folder: Path) -> list[Path]:
    return [flag.with_suffix(".jsonl") for flag in folder.glob(f"*{RUNNING}")]


def _is_alive(opening: Opening | None) -> bool:
    import psutil

    if opening is None or opening.host != platform.node():
        return False
    try:
        process = psutil.Process(opening.pid)
        # A process that began after the run did only has the same number.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= opening.run.started + 2
    except psutil.Error:
        return False
