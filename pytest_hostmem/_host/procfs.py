"""Files of /proc, read so that a test which counts its descriptors never sees one of our threads' among them."""

from __future__ import annotations

import errno
import os
import struct

from .._native import core
from . import system, threads

_ENTRY = struct.Struct("16xHx")  # getdents64's: its length, and then its name


def _unseen(path: str, *, is_folder: bool) -> bytes | None:
    """Has the poller read the file. Returns `None` on the test's own thread, and if there is no poller."""
    if core is None or not threads.is_ours():
        return None
    try:
        return core.read_unseen(os.fsencode(path), is_folder)
    except OSError as error:
        if error.errno == errno.ECANCELED:
            return None
        raise


def read_bytes(path: str) -> bytes:
    content = _unseen(path, is_folder=False)
    return system.read_bytes(path) if content is None else content


def listdir(path: str) -> list[str]:
    entries = _unseen(path, is_folder=True)
    if entries is None:
        return system.listdir(path)
    names, start = [], 0
    while start < len(entries):
        names.append(os.fsdecode(entries[start + _ENTRY.size : entries.index(0, start + _ENTRY.size)]))
        start += _ENTRY.unpack_from(entries, start)[0]
    return [name for name in names if name not in (".", "..")]
