"""The journal: a file of entries for each process of a run.

Each entry is one line and one `write`, so a kill can cut at most the last one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import platform
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .._host import cgroup, descriptors, locks, system
from .._model.records import FORMAT, Run, TestRecord
from .._model.sizes import format_size
from . import limits
from .blocks import BLOCKS
from .entries import (
    Closing,
    Collected,
    Collecting,
    Entry,
    Notice,
    Opening,
    Piling,
    Rise,
    RunBuilder,
    Start,
    from_line,
    to_line,
)
from .files import UnreadableRun
from .killed import killed_record
from .liveness import RUNNING, Life, life_of
from .sources import with_sources
from .upgrade import with_lifetimes

# An empty file beside the runs' folders, from before pytest loads the conftest.py files until a journal is open.
STARTING = "starting"


def journal_path(folder: Path, worker: str | None) -> Path:
    return folder / f"{(worker or 'main').replace('/', '-')}.jsonl"


class Journal:
    def __init__(self, folder: Path, worker: str | None, run: Run) -> None:
        path = journal_path(folder, worker)
        self.blocks_path = path.with_suffix(BLOCKS)  # for the tracker to write
        self._flag = path.with_suffix(RUNNING)
        lock = partial(locks.hold, path=path)
        self._descriptor = descriptors.keep_open(str(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND, lock)
        locked = lock(self._descriptor)
        counter = cgroup.oom_counter()
        kills = cgroup.oom_kills(counter) if counter else None
        self.write(
            to_line(Opening(FORMAT, run, os.getpid(), platform.node(), worker, counter, kills, locked))
        )
        self._flag.touch()
        with contextlib.suppress(OSError):
            folder.with_name(STARTING).unlink()

    def write(self, line: str) -> None:
        data = f"{line}\n".encode()
        if descriptors.write(self._descriptor, data) < len(data):
            raise OSError("no space left on the device")

    def close(self, *, finished: bool) -> None:
        with contextlib.suppress(OSError):
            self.write(to_line(Closing(finished)))
        for file in (self._flag, self.blocks_path):
            with contextlib.suppress(OSError):
                system.unlink(file)
        with contextlib.suppress(OSError):
            # This comes last, since a flag without the lock means that the process died.
            descriptors.close(self._descriptor)


def forget_death(file: Path) -> None:
    file.with_suffix(RUNNING).unlink(missing_ok=True)


def read_journal(path: Path) -> Run:
    """The records of one process's file or of a run's folder, not yet judged."""
    files = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
    openings = {file: opening for file in files if (opening := read_opening(file))}
    if not openings:
        raise UnreadableRun(f"{path}: {_why_no_journal(path, files)}")
    first = next(iter(openings.values()))
    if first.format > FORMAT:
        raise UnreadableRun(
            f"{path}: format {first.format} is newer than this release reads: upgrade pytest-hostmem"
        )
    builder, finished = RunBuilder(first.run), True
    for file, opening in openings.items():
        closing = None
        for entry in _replay(file, opening, life_of(file, opening)):
            builder.add(entry)
            closing = entry if isinstance(entry, Closing) else closing
        finished &= closing is not None and closing.finished
    return with_sources(with_lifetimes(builder.build(finished=finished)))


def _why_no_journal(path: Path, files: list[Path]) -> str:
    if not path.exists():
        return "no such file"
    if not files:
        return "the folder holds no journal: name one of the run-* folders under .hostmem/"
    try:
        from_line(next(_lines(files[0])))
    except StopIteration:
        return "the journal is empty: its run died before it began"
    except ValueError as error:
        return f"it is not a journal, or its first line is damaged: {error}"
    return "it is not a journal, or has lost its first line"


def read_opening(file: Path) -> Opening | None:
    first = next(_entries(file), None)
    return first if isinstance(first, Opening) else None


def entries_with_deaths(file: Path, *, is_dead: bool) -> Iterator[Entry]:
    """The file's entries, with a record made up for each test or collection that began and never ended."""
    if opening := read_opening(file):
        yield from _replay(file, opening, Life.ENDED if is_dead else Life.RUNNING)


def _replay(file: Path, opening: Opening, life: Life) -> Iterator[Entry]:
    begun: Start | Collecting | None = None
    rise, piling = None, Piling()

    def killed(begun: Start | Collecting, until: float) -> TestRecord:
        record = killed_record(file, opening, begun, rise, until)
        return dataclasses.replace(record, accumulations=piling.accumulations)

    for entry in _entries(file):
        # Where the journal goes on without the test's record, the test died in a forked child.
        if isinstance(begun, Start) and isinstance(entry, Start):
            yield killed(begun, until=entry.started)
        elif isinstance(begun, Start) and isinstance(entry, Closing) and entry.finished:
            yield killed(begun, until=math.inf)
        if isinstance(entry, Start | Collecting):
            begun, rise, piling = entry, None, Piling()
        elif isinstance(entry, Piling):
            piling = entry
        elif isinstance(entry, Rise):
            rise = entry
        elif isinstance(entry, TestRecord | Collected | Closing):
            begun = None
        yield entry
    if begun is None:
        return
    if life is Life.ENDED:
        yield killed(begun, until=math.inf)
    elif life is Life.RUNNING:
        yield Notice(f"the run is still going, in {begun.subject}")
    else:
        size = f", at {format_size(rise.host)}" if rise else ""
        yield Notice(
            f"the run on {opening.host} was last in {begun.subject}{size}, and may still be going. "
            f"If it has ended, delete {file.with_suffix(RUNNING)} to see how it died"
        )


def _entries(file: Path) -> Iterator[Entry]:
    try:
        for number, line in enumerate(_lines(file), start=1):
            try:
                if line.strip() and (entry := from_line(line)) is not None:
                    yield entry
            except ValueError as error:
                if line.endswith(b"\n"):  # otherwise the kill or a full disk cut it short
                    yield Notice(f"line {number} of {file} is damaged, and was left out: {error}")
    except limits.OverLimit as error:
        raise UnreadableRun(f"{file}: {error}") from None
    except FileNotFoundError:  # another run has pruned it
        return
    except OSError as error:
        raise UnreadableRun(f"{file}: {error.strerror or error}") from None


def _lines(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        limits.check_size(size)
        limits.check_memory(size)
        for line in iter(partial(stream.readline, limits.LONGEST_ENTRY + 1), b""):
            if len(line) > limits.LONGEST_ENTRY:
                raise limits.OverLimit(f"it has a line of more than {format_size(limits.LONGEST_ENTRY)}")
            limits.check_memory(limits.memory_to_parse(line))
            yield line
