"""The allocator that is really in use, and Python's allocator for small objects."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
import sys
from collections.abc import Callable
from typing import Protocol

from .._model.readings import HeapUse
from .._native import core
from .libraries import NativeLibrary

_PYTHONMALLOC = "" if sys.flags.ignore_environment else os.environ.get("PYTHONMALLOC", "")

IS_FREE_THREADED = "t" in getattr(sys, "abiflags", "")
# mimalloc then holds Python's objects of every size. It gives freed pages back later, and cannot be asked about
# them.
HAS_MIMALLOC = IS_FREE_THREADED or _PYTHONMALLOC.startswith("mimalloc")


class Heap(Protocol):
    name: str
    can_trim: bool

    def trim(self) -> None:
        """Give free pages back to the system."""

    def use(self) -> HeapUse | None: ...


_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


class Glibc:
    name = "glibc"
    can_trim = True

    # The last totals of malloc_info's XML: free in fast bins and elsewhere, mapped blocks, and all arenas.
    _TOTALS = re.compile(rb'<(?:total|system) type="(fast|rest|mmap|current)"[^>]* size="(\d+)"')

    def __init__(self, libc: NativeLibrary) -> None:
        self._libc = libc
        self._info = getattr(libc, "mallinfo2", None)  # since glibc 2.33
        if self._info is not None:
            self._info.restype = _Mallinfo2

    def trim(self) -> None:
        self._libc.malloc_trim(ctypes.c_size_t(0))

    def use(self) -> HeapUse | None:
        if self._info is not None:
            info = self._info()
            return HeapUse(info.uordblks + info.hblkhd, info.fordblks)
        totals = {name: int(size) for name, size in self._TOTALS.findall(_printed(self._libc.malloc_info, 0))}
        if not totals:
            return None
        free = totals[b"fast"] + totals[b"rest"]
        return HeapUse(totals[b"current"] + totals[b"mmap"] - free, free)


class Jemalloc:
    name = "jemalloc"
    can_trim = True

    def __init__(self, libc: NativeLibrary) -> None:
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


class Tcmalloc:
    name = "tcmalloc"
    can_trim = True

    def __init__(self, libc: NativeLibrary) -> None:
        self._libc = libc

    def trim(self) -> None:
        self._libc.MallocExtension_ReleaseFreeMemory()

    def use(self) -> HeapUse | None:
        used, owned = ctypes.c_size_t(), ctypes.c_size_t()
        self._libc.MallocExtension_GetNumericProperty(b"generic.current_allocated_bytes", ctypes.byref(used))
        self._libc.MallocExtension_GetNumericProperty(b"generic.heap_size", ctypes.byref(owned))
        return HeapUse(used.value, owned.value - used.value) if used.value else None


class Mimalloc:
    name = "mimalloc"
    can_trim = True

    def __init__(self, libc: NativeLibrary) -> None:
        self._libc = libc

    def trim(self) -> None:
        self._libc.mi_collect(True)

    def use(self) -> HeapUse | None:
        return None  # only its debug builds count


class UnknownHeap:
    name = "unknown"
    can_trim = False

    def trim(self) -> None:
        """Does nothing, since this allocator offers no way to trim."""

    def use(self) -> HeapUse | None:
        return None


# Each allocator is known by a function that only it has. glibc has malloc_trim whoever allocates, so the library
# that has malloc decides.
_HEAPS: dict[str, Callable[[NativeLibrary], Heap]] = {
    "mallctl": Jemalloc,
    "MallocExtension_ReleaseFreeMemory": Tcmalloc,
    "mi_collect": Mimalloc,
    "gnu_get_libc_version": Glibc,
}


@functools.cache
def open_heap() -> Heap:
    """Found once, since a forked child can die of a `dlopen` if another thread was in the loader at the fork."""
    if sys.platform == "linux":
        everything = NativeLibrary()
        # A program that is not position independent has its own stub for malloc, but hardly one for this.
        home = _library_with(everything, "posix_memalign")
        for function, heap in _HEAPS.items():
            if home and _library_with(everything, function) == home:
                return heap(everything)
    return UnknownHeap()


def _library_with(libraries: NativeLibrary, function: str) -> int | None:
    found = (ctypes.c_void_p * 4)()  # Dl_info
    is_known = hasattr(libraries, function) and libraries.dladdr(getattr(libraries, function), found)
    base: int | None = found[1] if is_known else None
    return base


def _printed(printer: ctypes._NamedFuncPointer, *arguments: int) -> bytes:
    """What a C function prints to the stream that is its last argument."""
    libc, text, size = _libc(), ctypes.c_void_p(), ctypes.c_size_t()
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    if not stream:
        return b""
    printer(*arguments, stream)
    libc.fclose(stream)
    printed = ctypes.string_at(text, size.value)
    libc.free(text)
    return printed


class SmallObjects:
    """Python keeps objects of up to 512 bytes in arenas of its own, which malloc never sees.

    Only the text behind `sys._debugmallocstats` gives their bytes. We have it printed to memory, not to stderr.
    """

    _FIGURES = re.compile(rb"bytes/arena *= *([\d,]+)\s+# bytes in allocated blocks *= *([\d,]+)")

    def __init__(self) -> None:
        can_ask = sys.platform == "linux" and not HAS_MIMALLOC
        self._print = getattr(ctypes.pythonapi, "_PyObject_DebugMallocStats", None) if can_ask else None
        self._address = ctypes.cast(self._print or 0, ctypes.c_void_p).value or 0

    def use(self) -> HeapUse:
        """Zeros where Python does not say: the arenas then count as plain mappings."""
        if self._print is None:
            return HeapUse(0, 0)
        text = core.print_objects(self._address) if core else _printed(self._print)
        match = self._FIGURES.search(text, max(text.find(b"bytes/arena"), 0))
        if match is None:
            return HeapUse(0, 0)
        arenas, used = (int(figure.replace(b",", b"")) for figure in match.groups())
        return HeapUse(used, arenas - used)


def has_own_objects() -> bool:
    """Whether Python's small objects are out of malloc's sight, as they are unless it was told otherwise."""
    return not _PYTHONMALLOC.startswith("malloc")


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
def _libc() -> NativeLibrary:
    libc = NativeLibrary(keeps_gil=True)
    libc.open_memstream.restype = ctypes.c_void_p
    return libc
