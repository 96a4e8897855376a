"""Our descriptors, which a test may close. The number may then go to a file of the test's own."""

from __future__ import annotations

import errno
import functools
import os
import sys

from . import system

if sys.platform != "win32":
    import fcntl

_fstat = functools.partial(os.fstat)
_open = functools.partial(os.open)


def file_behind(number: int) -> tuple[int, int] | None:
    """Its device and inode, or `None` if it is closed."""
    try:
        about = _fstat(number)
    except OSError:
        return None
    return about.st_dev, about.st_ino


class Descriptor:
    """One whose number the C extension knows, so that it must come back under the same one. Linux only."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._file = file_behind(number)
        self._path = os.readlink(f"/proc/self/fd/{number}")
        self._flags = fcntl.fcntl(number, fcntl.F_GETFL)

    def reopen(self) -> None:
        if file_behind(self._number) == self._file:
            return
        try:
            opened = _open(self._path, self._flags)
        except FileNotFoundError:  # the number must be ours all the same, since its owner will close it
            opened = _open(os.devnull, self._flags)
        if opened != self._number:
            copy = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, self._number)  # unlike dup2, it closes nothing
            system.close(opened)
            if copy != self._number:
                system.close(copy)
                raise OSError(errno.EBADF, "a test has closed one of our descriptors, and taken its number")
        self._file = file_behind(self._number)
