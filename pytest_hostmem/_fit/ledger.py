"""The shares of one machine's processes, in a file that each reads and changes under a lock.

No process is in charge, so it works alike in every scheduling mode and on a machine without the controller.
The file is open only between tests, and the kernel drops a lock however its holder ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .._host import neighbours, system
from .._model.sizes import GiB
from .policy import HEADROOM, Share, State

# A wide fixture may have patched these between two tests, as `system` explains.
_open = partial(os.open)
_lock = partial(fcntl.flock)
_write_at = partial(os.pwrite)

_TURN = struct.Struct("qqdqq")  # state, need, asked, seen, unseen: all that an ordinary case changes
_ROW = struct.Struct(_TURN.format + "qqq")  # and floor, held, pid
_READ_AT_ONCE = 1 << 16
_ENDED = 0  # in place of a pid


@dataclass(slots=True)
class Row(Share):
    unseen: int = 0  # what only it knows of, such as what its child processes keep between cases
    pid: int = _ENDED


class Ledger:
    """The shares of a machine's host memory."""

    # In bytes a second. It is more than the kernel hands out in fresh pages, on all cores.
    fastest_growth: float = 64 * GiB

    def __init__(self, path: Path) -> None:
        """Joins the ledger, as a process that is still starting."""
        self._path = str(path)
        self._notes_path = f"{path}.notes"
        self._notes_read = 0
        self.unseen = 0
        self.looked = -math.inf  # when this process last read what they all hold
        self._seen_in_all = 0
        held = self._own_memory()
        self.pid = system.getpid()
        file = self._open_locked(os.O_CREAT)
        try:
            self._offset = len(_read_from(file, 0))
            _write_at(file, _packed(Row(held, held, State.RUNNING, pid=self.pid)), self._offset)
        finally:
            _unlock_and_close(file)

    def _own_memory(self) -> int:
        return neighbours.own_memory()

    def _readings(self, rows: Sequence[Row]) -> list[int | None]:
        """Each row's memory, or `None` for a process that has ended."""
        return [neighbours.host_memory(row.pid) for row in rows]

    def _open_locked(self, flags: int = 0) -> int:
        file = _open(self._path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
        try:
            _lock(file, fcntl.LOCK_EX)
        except BaseException:
            system.close(file)
            raise
        return file

    def mark(self, state: State, need: int = 0) -> None:
        """Changes this process's row without looking at the others: every case does so twice."""
        file = self._open_locked()
        try:
            _write_at(file, _TURN.pack(state, need, system.now(), 0, self.unseen), self._offset)
        finally:
            _unlock_and_close(file)

    def start_if_roomy(self, need: int, cap: int) -> bool:
        """Starts the case without new readings, if every case would fit whatever was taken since the last ones."""
        file = self._open_locked()
        try:
            now = system.now()
            needs = sum([row[1] + HEADROOM for row in _ROW.iter_unpack(_read_from(file, 0))], need)
            if is_roomy := self._seen_in_all + (now - self.looked) * self.fastest_growth + needs <= cap:
                _write_at(file, _TURN.pack(State.RUNNING, need, now, 0, self.unseen), self._offset)
            return is_roomy
        finally:
            _unlock_and_close(file)

    @contextlib.contextmanager
    def rows(self) -> Iterator[list[Row]]:
        """Every process that has joined. Changes to them are written back."""
        file = self._open_locked()
        try:
            before = _read_from(file, 0)
            rows = [
                Row(floor, held, State(state), need, asked, seen, unseen, pid)
                for state, need, asked, seen, unseen, floor, held, pid in _ROW.iter_unpack(before)
            ]
            yield rows
            if (after := b"".join(map(_packed, rows))) != before:
                _write_at(file, after, 0)
        finally:
            _unlock_and_close(file)

    def own(self, rows: list[Row]) -> Row:
        return rows[self._offset // _ROW.size]

    def look_at(self, rows: list[Row]) -> None:
        """Brings the rows up to what the processes really hold. One that has died gives its share back here."""
        self.looked = system.now()
        alive = living(rows)
        for row, size in zip(alive, self._readings(alive), strict=True):
            if size is None:
                row.pid = _ENDED
                continue
            row.seen = size + row.unseen
            if row.state is not State.RUNNING:
                row.held = row.seen
        self._seen_in_all = sum([row.seen for row in living(rows)])

    def settle_in(self, state: State = State.IDLE) -> None:
        """Records what this process holds now as the least that it ever will."""
        with self.rows() as rows:
            row = self.own(rows)
            row.floor = row.held = self._own_memory()
            row.state = state

    def leave(self) -> None:
        """Marks this process as finished. The last to leave removes the files."""
        with self.rows() as rows:
            self.own(rows).state = State.FINISHED
            self.look_at(rows)
            if all(row.state is State.FINISHED for row in living(rows)):
                for path in (self._path, self._notes_path):
                    with contextlib.suppress(FileNotFoundError):
                        system.unlink(path)

    def tell(self, line: str) -> None:
        """Leaves a note for every process, this one included."""
        file = _open(self._notes_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        try:
            system.write(file, f"{line}\n".encode())
        finally:
            system.close(file)

    def new_notes(self) -> list[bytes]:
        try:
            file = _open(self._notes_path, os.O_RDONLY | os.O_NOFOLLOW)
        except FileNotFoundError:
            return []
        try:
            *lines, _unfinished = _read_from(file, self._notes_read).split(b"\n")
        finally:
            system.close(file)
        self._notes_read += sum(len(line) + 1 for line in lines)
        return lines


def living(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.pid != _ENDED]


def _packed(row: Row) -> bytes:
    return _ROW.pack(row.state, row.need, row.asked, row.seen, row.unseen, row.floor, row.held, row.pid)


def _read_from(file: int, offset: int) -> bytes:
    data = piece = system.pread(file, _READ_AT_ONCE, offset)
    while len(piece) == _READ_AT_ONCE:
        data += (piece := system.pread(file, _READ_AT_ONCE, offset + len(data)))
    return data


def _unlock_and_close(file: int) -> None:
    """Unlocks before closing, or a child that another thread has forked meanwhile would keep the lock."""
    _lock(file, fcntl.LOCK_UN)
    system.close(file)
