"""What the C allocator and Python's small-object allocator have handed out.

RSS cannot tell a leak from free heap: a clean sweep moves it by a MiB a case, and these figures by a few KiB.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import re
import sys
from typing import NamedTuple, Protocol


class HeapUse(NamedTuple):
    used: int
    free: int  # owned by the allocator and not handed out


class Heap(Protocol):
    name: str

    def trim(self) -> None:
        """Give free pages back to the system."""

    def use(self) -> HeapUse | None: ...


_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


class Glibc:
    name = "glibc"

    def __init__(self, libc: ctypes.CDLL) -> None:
        self._trim = libc.malloc_trim
        self._info = getattr(libc, "mallinfo2", None)  # since glibc 2.33
        if self._info is not None:
            self._info.restype = _Mallinfo2

    def trim(self) -> None:
        self._trim(ctypes.c_size_t(0))

    def use(self) -> HeapUse | None:
        if self._info is None:
            return None
        info = self._info()
        return HeapUse(info.uordblks + info.hblkhd, info.fordblks)


class Jemalloc:
    name = "jemalloc"

    def __init__(self, libc: ctypes.CDLL) -> None:
        self._control = libc.mallctl
        self._control.argtypes = (ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)

    def trim(self) -> None:
        self._control(b"thread.tcache.flush", None, None, None, 0)
        self._control(b"arena.4096.purge", None, None, None, 0)  # 4096 stands for every arena

    def use(self) -> HeapUse | None:
        epoch = ctypes.c_uint64(1)  # writing it refreshes the statistics
        self._control(b"epoch", None, None, ctypes.byref(epoch), ctypes.sizeof(epoch))
        used, mapped, retained = map(self._statistic, (b"allocated", b"mapped", b"retained"))
        return HeapUse(used, mapped + retained - used) if used else None

    def _statistic(self, name: bytes) -> int:
        value = ctypes.c_size_t()
        size = ctypes.c_size_t(ctypes.sizeof(value))
        self._control(b"stats." + name, ctypes.byref(value), ctypes.byref(size), None, 0)
        return value.value


class UnknownHeap:
    name = "unknown"

    def trim(self) -> None:
        """This allocator offers no way to."""

    def use(self) -> HeapUse | None:
        return None


def open_heap() -> Heap:
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "mallctl"):
            return Jemalloc(libc)
        if hasattr(libc, "malloc_trim"):
            return Glibc(libc)
    return UnknownHeap()


class SmallObjects:
    """Python keeps objects of up to 512 bytes in arenas of its own, which malloc never sees.

    Only the text behind `sys._debugmallocstats` gives their bytes. We have it printed to memory, not to stderr.
    """

    _FIGURES = re.compile(rb"bytes/arena *= *([\d,]+)\s+# bytes in allocated blocks *= *([\d,]+)")

    def __init__(self) -> None:
        self._text = ctypes.create_string_buffer(16384)
        self._print = getattr(ctypes.pythonapi, "_PyObject_DebugMallocStats", None)
        self._libc = _libc() if sys.platform == "linux" else None
        if self._libc is not None:
            self._libc.fmemopen.restype = ctypes.c_void_p

    def use(self) -> HeapUse:
        """Zeros where Python does not say: the arenas then count as plain mappings."""
        if self._print is None or self._libc is None:
            return HeapUse(0, 0)
        stream = ctypes.c_void_p(self._libc.fmemopen(self._text, ctypes.c_size_t(len(self._text)), b"w"))
        if not stream:
            return HeapUse(0, 0)
        self._print(stream)
        self._libc.fclose(stream)
        match = self._FIGURES.search(self._text.value)
        if match is None:
            return HeapUse(0, 0)
        arenas, used = (int(figure.replace(b",", b"")) for figure in match.groups())
        return HeapUse(used, arenas - used)


def touched_bytes(address: int, size: int) -> int:
    """How much of a buffer is resident, or all of it where the system does not say."""
    if sys.platform != "linux":
        return size
    first, pages = address // mmap.PAGESIZE * mmap.PAGESIZE, size // mmap.PAGESIZE
    flags = ctypes.create_string_buffer(pages)
    if _libc().mincore(ctypes.c_void_p(first), ctypes.c_size_t(pages * mmap.PAGESIZE), flags):
        return size
    return size - flags.raw.count(0) * mmap.PAGESIZE


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)
