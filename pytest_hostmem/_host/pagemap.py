"""Which pages of this process are in RAM."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys

from . import descriptors, system

_ENTRY = 8  # bytes for each page
_FLAGS = _ENTRY - 1 if sys.byteorder == "little" else 0  # the byte that is zero for a page never touched


class PageMap:
    """Its descriptor stays open, or a test that counts its own could see it come and go."""

    def __init__(self) -> None:
        self._descriptor = -1
        with contextlib.suppress(OSError):
            self._descriptor = descriptors.keep_open("/proc/self/pagemap", os.O_RDONLY)

    @property
    def is_readable(self) -> bool:
        try:
            return len(system.pread(self._descriptor, _ENTRY, 0)) == _ENTRY
        except OSError:
            return False

    def resident(self, start: int, end: int) -> int:
        """In bytes."""
        first, count = start // mmap.PAGESIZE, (end - start) // mmap.PAGESIZE
        flags = system.pread(self._descriptor, count * _ENTRY, first * _ENTRY)[_FLAGS::_ENTRY]
        return (len(flags) - flags.count(0)) * mmap.PAGESIZE

    def close(self) -> None:
        descriptors.close(self._descriptor)
        self._descriptor = -1
