"""The file that the tracker overwrites beside a journal whenever the live blocks are about to rise notably.

It is a row of fields, each ended by a NUL byte: the time, the process's host bytes, and the running test's share
of them. Then come records: a kind, a count, the size of each block, the number of frames, and each frame's file
and line, the innermost first. An empty field in the place of a kind ends it, and stale bytes may follow.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .._model.frozen import frozen
from .._model.place import Place
from .._model.records import BlockGroup
from .._model.sizes import MiB

BLOCKS = ".blocks"
_MOST_READ = 4 * MiB  # the largest blocks come first, and a record takes a few KiB

# Libraries are known by their path alone, since the run may have used another Python on another machine.
_LIBRARY_FILE = re.compile(
    r"^<|/(site|dist)-packages/|/lib(64)?/python\d\.\d+t?/|/pytest_hostmem/|/bin/py\.?test$|\.pyx$"
)
_TEST_FILE = re.compile(r"/(test_\w+|conftest)\.py$")  # the user's, also where a library ships it


@frozen
class LiveSet:
    at: float
    host: int
    taken: int  # by the running test, or the file being collected
    request: BlockGroup | None  # the allocation that was under way
    live: tuple[BlockGroup, ...]  # the largest first
    rise: BlockGroup | None = None  # where the test was at its latest notable rise, whose height is the size


def read_live_set(journal: Path, root: str | None) -> LiveSet | None:
    """Reads as much of the file as is whole, since the kill may have come in the middle of a write."""
    try:
        with journal.with_suffix(BLOCKS).open("rb") as file:
            fields = iter(file.read(_MOST_READ).decode(errors="replace").split("\0")[:-1])
        at, host, taken = float(next(fields)), _count(fields), _count(fields)
    except (OSError, ValueError, StopIteration):
        return None
    groups: dict[str, list[BlockGroup]] = {"request": [], "rise": [], "live": []}
    with contextlib.suppress(ValueError, StopIteration):
        while (kind := next(fields)) in groups:
            count, size, depth = _count(fields), _count(fields), _count(fields)
            frames = [Place(next(fields), _line(fields)) for _ in range(depth)]
            groups[kind].append(BlockGroup(count, size, _shown(frames, root)))
    request, rise = (next(iter(groups[kind]), None) for kind in ("request", "rise"))
    return LiveSet(at, host, taken, request, tuple(groups["live"]), rise) if math.isfinite(at) else None


def _count(fields: Iterator[str]) -> int:
    number = int(next(fields))
    if not 0 <= number < 2**64:
        raise ValueError("not a size")
    return number


def _line(fields: Iterator[str]) -> int:
    return max(int(next(fields)), 0)  # Python gives -1 for an instruction without a line


def _shown(frames: list[Place], root: str | None) -> tuple[Place, ...]:
    users = [
        frame for frame in frames if _TEST_FILE.search(frame.file) or not _LIBRARY_FILE.search(frame.file)
    ]
    prefix = os.path.join(root or "", "")
    return tuple(Place(frame.file.removeprefix(prefix), frame.line) for frame in users or frames[:1])
