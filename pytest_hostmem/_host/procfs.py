"""Files of /proc, read so that a test which counts its descriptors never sees one of our threads' among them."""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Sequence

from .._native import core
from . import system, threads

_ENTRY = struct.Struct("16xHx")  # getdents64's: its length, and then its name
_A_FILE, _A_FOLDER, _SEVERAL_FILES = range(3)  # as in _native/poller.h


def _unseen(path: str, kind: int) -> bytes | None:
    """Has the poller read the file. Returns `None` on the test's own thread, and if there is no poller."""
    if core is None or not threads.is_ours():
        return None
    try:
        return core.read_unseen(os.fsencode(path), kind)
    except OSError as error:
        if error.errno == errno.ECANCELED:
            return None
        raise


def read_bytes(path: str) -> bytes:
    content = _unseen(path, _A_FILE)
    return system.read_bytes(path) if content is None else content


def read_texts(paths: Sequence[str]) -> list[bytes]:
    """Each file's text, which is empty if it cannot be read. One request costs far less than one for each."""
    content = _unseen("".join(f"{path}\0" for path in paths), _SEVERAL_FILES)
    return list(map(_text_or_nothing, paths)) if content is None else content.split(b"\0")[:-1]


def _text_or_nothing(path: str) -> bytes:
    try:
        return system.read_bytes(path)
    except OSError:
        return b""


def listdir(path: str) -> list[str]:
    entries = _unseen(path, _A_FOLDER)
    if entries is None:
        return system.listdir(path)
    names, start = [], 0
    while start < len(entries):
        names.append(os.fsdecode(entries[start + _ENTRY.size : entries.index(0, start + _ENTRY.size)]))
        start += _ENTRY.unpack_from(entries, start)[0]
    return [name for name in names if name not in (".", "..")]
