"""The folder in which descendants leave their records, and the variable that tells them of it."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import struct
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping, Set
from pathlib import Path

from .._host import cgroup, procfs, system
from .._host.children import maps_file
from .._model.children import CardLevels, ChildLog
from . import files, inside

_MOST_ENDED = 32  # records that are kept of one turn, besides those of running children


@functools.cache
def _follow_forks() -> None:
    """Registers the hook only once, since it cannot be taken back. It does nothing while the variable is not set."""
    inside.Follower()


class Following:
    """Time is cut into turns, one for each stretch of a window. A child starts a new record in each."""

    def __init__(self, home: Path | None) -> None:
        """`home` is the journal's folder, which is cleared away after a killed run too."""
        self._home = home
        self._folder = ""
        self._owner = 0
        self._outer: str | None = None  # the variable of a run around this one
        self._oom_counter: str | None = None
        self._oom_kills = 0
        self._largest_dropped = 0
        self._found: list[int] = []  # by `running`; they have no record while they take nothing

    @property
    def is_on(self) -> bool:
        return bool(self._folder)

    def start(self) -> None:
        """Makes the folder, and tells descendants of it. If that fails, they have only their polled total."""
        if self._owner:  # as under pytest-forked, where each test's process takes over the folder
            return
        self._owner, self._outer = system.getpid(), os.environ.get(inside.VARIABLE)
        try:
            self._folder = os.path.abspath(tempfile.mkdtemp(prefix="hostmem-children-", dir=self._home))
            Path(self._folder, "turn").write_bytes(files.TURN.pack(1))
            Path(self._folder, inside.INTERPRETER).write_bytes(inside.interpreter())
        except OSError:
            return
        self._oom_counter = cgroup.oom_counter()
        self.count_oom_kills()
        os.environ[inside.VARIABLE] = f"{inside.__file__}{os.pathsep}{self._folder}"
        _follow_forks()

    def stop(self) -> None:
        if not self._folder or self._owner != system.getpid():
            return
        self.next_turn()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = ""
        if self._outer is None:
            os.environ.pop(inside.VARIABLE, None)
        else:
            os.environ[inside.VARIABLE] = self._outer

    def next_turn(self) -> int:
        """Starts a turn, and returns the one that has ended, or 0 if a test has removed the folder."""
        with contextlib.suppress(OSError, struct.error):
            if self._folder:
                (turn,) = files.TURN.unpack(system.read_bytes(f"{self._folder}/turn"))
                descriptor = system.open_aside(f"{self._folder}/turn", os.O_WRONLY)
                try:
                    system.write(descriptor, files.TURN.pack(turn + 1))
                finally:
                    system.close(descriptor)
                return int(turn)
        return 0

    def _names(self) -> list[str]:
        try:
            return [name for name in procfs.listdir(self._folder) if "." in name] if self._folder else []
        except OSError:
            return []

    def has_records(self) -> bool:
        return bool(self._names())

    def running(self, known: Container[int]) -> list[int]:
        """The followed processes other than `known`."""
        pids = {*self._found, *map(files.pid_of, files.stems(self._names()))} - {system.getpid()}
        self._found = found = [pid for pid in pids if pid not in known and self.follows(pid)]
        return found

    def follows(self, pid: int) -> bool:
        """Each followed process maps our file, so no stranger with a reused pid passes."""
        return self.is_on and maps_file(pid, f"{self._folder.rpartition('/')[2]}/turn")

    def take(self, running: Set[int], spared: Set[int]) -> tuple[list[ChildLog], int]:
        """Ends the turn. Returns its records, and the largest allocation of any child whose record was dropped."""
        turn = self.next_turn()
        self.prune(running | spared, slack=0)
        names = self._names()
        stems = [f"{self._folder}/{stem}" for stem in files.stems(names) if files.turn_of(stem) == turn]
        logs = [log for stem in stems if (log := files.read(stem, running))]
        self._remove(name for name in names if 0 < files.turn_of(name) <= turn)
        dropped, self._largest_dropped = self._largest_dropped, 0
        return logs, dropped

    def peek(self, running: Container[int], known: Mapping[int, float]) -> Iterator[tuple[float, ChildLog]]:
        """The latest record of each running child, with when it was written, unless `known` has that time."""
        for pid, stem in {files.pid_of(stem): stem for stem in sorted(files.stems(self._names()))}.items():
            with contextlib.suppress(OSError):
                written = system.stat(f"{self._folder}/{stem}{files.LEDGER}").st_mtime
                if pid in running and written != known.get(pid):
                    yield from (
                        (written, log) for log in [files.read(f"{self._folder}/{stem}", running)] if log
                    )

    def cards(self, running: Container[int]) -> dict[int, CardLevels | None]:
        """The levels of the children that have started CUDA, by pid. One that has ended is given only once."""
        stems = files.stems(self._names(), files.CARD)
        found = {files.pid_of(stem): files.card_levels(f"{self._folder}/{stem}") for stem in stems}
        self._remove(files.card_name(pid) for pid in found if pid not in running)
        return found

    def prune(self, spared: Container[int], slack: int = _MOST_ENDED) -> None:
        """Drops the smallest records, so that any number of short children takes bounded room."""
        ended = [stem for stem in files.stems(self._names()) if files.pid_of(stem) not in spared]
        if len(ended) > _MOST_ENDED + slack:
            sized = sorted((files.most_requested(f"{self._folder}/{stem}"), stem) for stem in ended)
            for size, stem in sized[:-_MOST_ENDED]:
                self._remove([stem + files.NOTES])
                self._largest_dropped = max(self._largest_dropped, size)
                self._remove([stem + files.LEDGER, stem + files.STACKS, files.card_name(files.pid_of(stem))])

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                system.unlink(f"{self._folder}/{name}")

    def count_oom_kills(self) -> int:
        """The OOM kills in our cgroup since the last call."""
        before = self._oom_kills
        self._oom_kills = (self._oom_counter and cgroup.oom_kills(self._oom_counter)) or before
        return self._oom_kills - before
