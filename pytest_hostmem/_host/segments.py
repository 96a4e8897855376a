"""Named shared memory, which outlives its process and leaves RSS as soon as it is unmapped."""

from __future__ import annotations

import contextlib

from . import system

_FOLDER = "/dev/shm"


class Segments:
    def __init__(self) -> None:
        self._stamp = self._read_stamp()
        self._names = self._list()

    def _read_stamp(self) -> tuple[int, int] | None:
        try:
            folder = system.stat(_FOLDER)
        except OSError:
            return None
        return folder.st_mtime_ns, folder.st_size

    def _list(self) -> frozenset[str]:
        try:
            return frozenset(system.listdir(_FOLDER))
        except OSError:
            return frozenset()

    def new(self) -> dict[str, int]:
        """The paths that appeared since the last call, whoever made them, and the bytes that each occupies."""
        stamp, self._stamp = self._stamp, self._read_stamp()
        if stamp == self._stamp:
            return {}
        before, self._names = self._names, self._list()
        sizes = {}
        for name in self._names - before:
            with contextlib.suppress(OSError):
                sizes[f"{_FOLDER}/{name}"] = system.stat(f"{_FOLDER}/{name}").st_blocks * 512
        return sizes


def inodes() -> dict[str, int]:
    """The inodes of the segments that exist now, by path."""
    with contextlib.suppress(OSError), system.scandir(_FOLDER) as entries:
        return {entry.path: entry.inode() for entry in entries}
    return {}


def mappers(path: str) -> set[int]:
    """The processes that have the segment mapped."""
    found = set()
    for entry in filter(str.isdigit, system.listdir("/proc")):
        with contextlib.suppress(OSError):
            if path.encode(errors="surrogateescape") + b"\n" in system.read_bytes(f"/proc/{entry}/maps"):
                found.add(int(entry))
    return found
