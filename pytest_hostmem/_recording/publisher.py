"""Where a test process's entries go: into its journal, and to whoever gathers them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path

from .._host import launcher, system
from .._model.records import Run, TestRecord
from .._storage.entries import Entry, Notice, to_line
from .._storage.journal import Journal

ATTRIBUTE = "hostmem_entries"  # on a report, or in a worker's output


def run_name(rank: str | None) -> str:
    """The name of the journal's folder. The ranks of one launch share it."""
    if rank:
        return f"run-{launcher.launch_id()}"
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


class Publisher:
    def __init__(
        self, gather: Callable[[Entry], None] | None, folder: Path | None, worker: str | None, run: Run
    ) -> None:
        """`gather` is `None` in an xdist worker."""
        self.worker = worker
        self.folder = folder
        self.listeners: list[Callable[[TestRecord], None]] = []
        self._gather = gather
        self._pid = system.getpid()
        self._undelivered: list[str] = []
        self._said: set[str] = set()
        self._journal: Journal | None = None
        try:
            self._journal = Journal(folder, worker, run) if folder else None
        except OSError as error:
            self._lose_journal(error)

    @property
    def blocks_path(self) -> str | None:
        return str(self._journal.blocks_path) if self._journal else None

    @property
    def is_forked(self) -> bool:
        return system.getpid() != self._pid

    def note(self, entry: Entry) -> None:
        """Writes the entry to the journal without delivering it."""
        self.write(to_line(entry))

    def write(self, line: str) -> None:
        if self._journal is not None:
            try:
                self._journal.write(line)
            except OSError as error:
                self._lose_journal(error)

    def send(self, entry: Entry, line: str | None = None) -> None:
        """Journals and delivers the entry. `line` is its JSON, if the caller already has that."""
        self.write(line := line or to_line(entry))
        if isinstance(entry, TestRecord):
            for listener in self.listeners:
                listener(entry)
        if self._gather is None or self.is_forked:
            self._undelivered.append(line)
        else:
            self._gather(entry)

    def warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.send(Notice(text))

    def take_undelivered(self) -> list[str]:
        lines, self._undelivered = self._undelivered, []
        return lines

    def close(self, *, finished: bool) -> None:
        journal, self._journal = self._journal, None
        if journal is not None:
            journal.close(finished=finished)

    def _lose_journal(self, error: OSError) -> None:
        self.close(finished=False)
        self.warn(
            f"the journal cannot be written, so a killed run would leave no record: {error.strerror or error}"
        )
