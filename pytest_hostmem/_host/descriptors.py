"""Our descriptors, which a test may close. The number may then go to a file of the test's own."""

from __future__ import annotations

import errno
import functools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from . import system

if sys.platform != "win32":
    import fcntl

_fstat = functools.partial(os.fstat)
_open = functools.partial(os.open)


def file_behind(number: int) -> tuple[int, int] | None:
    """The file's device and inode, or `None` if the descriptor is closed."""
    try:
        about = _fstat(number)
    except OSError:
        return None
    return about.st_dev, about.st_ino


class _Kept(NamedTuple):
    path: str
    flags: int
    file: tuple[int, int] | None
    after_reopening: Callable[[int], object] | None


_kept: dict[int, _Kept] = {}


def keep_open(path: str, flags: int, after_reopening: Callable[[int], object] | None = None) -> int:
    """Opens a descriptor that `restore` brings back under the same number, which the C extension may know."""
    number = system.open_aside(path, flags)
    _kept[number] = _Kept(os.path.abspath(path), flags, file_behind(number), after_reopening)
    return number


def close(number: int) -> None:
    """Closes the descriptor, unless a test has done so."""
    kept = _kept.pop(number, None)
    if kept and file_behind(number) == kept.file:
        system.close(number)


def restore() -> None:
    for number, kept in list(_kept.items()):
        if file_behind(number) == kept.file:
            continue
        if not _reopen(number, kept):
            del _kept[number]
            continue
        _kept[number] = kept._replace(file=file_behind(number))
        if kept.after_reopening:
            kept.after_reopening(number)


def write(number: int, data: bytes) -> int:
    for _ in range(2):
        if number not in _kept:
            break
        try:
            return system.write(number, data)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
        restore()
    raise OSError(errno.EBADF, "a test has closed its descriptor, and taken the number")


def _reopen(number: int, kept: _Kept) -> bool:
    """Reopens the file under its old number. That fails if a file of the test's has taken the number."""
    try:
        opened = _open(kept.path, kept.flags, 0o644)
    except FileNotFoundError:  # the number must be ours all the same, since its owner goes on writing
        opened = _open(os.devnull, kept.flags)
    if opened == number or sys.platform == "win32":
        return opened == number
    copy = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, number)  # unlike dup2, it closes nothing
    system.close(opened)
    if copy != number:
        system.close(copy)
    return copy == number
