"""How much of a library's own allocator is in use, where it counts that."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._model.pools import ARROWS, Pool
from .._model.sizes import MiB
from . import system
from .symbols import Library

Counter = Callable[[], int | None]

_Mallctl = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)

# Of a 64-bit ELF file.
_HEADER = struct.Struct("=4s36xQ12xH2x")  # its magic, where its sections are listed, and how many
_SECTION = struct.Struct("=4xI16xQQI20x")  # its type, offset, size and linked section
_SYMBOL = struct.Struct("=IBxHQ8x")  # its name's offset, type, section and address
_TABLES, _FUNCTION = (2, 11), 2


def counter_for(pool: Pool, library: Library) -> Counter | None:
    if pool is ARROWS:
        return _in_arrows_pool
    address = _function_in(library, pool.mallctl) if pool.mallctl else None
    return functools.partial(_in_jemalloc, _Mallctl(address)) if address else None


def empty_arrows_pool(resident: Callable[[], int]) -> int:
    """Releases the pool's free pages, which would hide the next test's peak, and returns their bytes."""
    if not (default_pool := _of_arrow("default_memory_pool")):
        return 0
    before = resident()
    default_pool().release_unused()
    return max(before - resident(), 0)


def _in_arrows_pool() -> int | None:
    total = _of_arrow("total_allocated_bytes")
    return total() if total else None


def _of_arrow(name: str) -> Callable[[], Any] | None:
    arrow = sys.modules.get("pyarrow.lib")
    return vars(arrow).get(name) if arrow else None


def _in_jemalloc(mallctl: Callable[..., int]) -> int | None:
    """The bytes in jemalloc's active pages, which it counts even if it was built without statistics."""
    epoch, pages, page = ctypes.c_uint64(1), ctypes.c_size_t(), ctypes.c_size_t()
    size = ctypes.byref(ctypes.c_size_t(ctypes.sizeof(pages)))
    has_failed = (
        mallctl(b"epoch", None, None, ctypes.byref(epoch), ctypes.sizeof(epoch))  # refreshes the counters
        or mallctl(b"stats.arenas.4096.pactive", ctypes.byref(pages), size, None, 0)  # of every arena
        or mallctl(b"arenas.page", ctypes.byref(page), size, None, 0)
    )
    return None if has_failed else pages.value * page.value


def _function_in(library: Library, name: str) -> int | None:
    """The function's address, even if it is not exported.

    A file that was replaced after it was loaded is refused, since it would give a wrong address.
    """
    with contextlib.suppress(OSError, struct.error):
        if b"%b (deleted)" % os.fsencode(os.path.realpath(library.path)) in system.read_bytes(
            "/proc/self/maps"
        ):
            return None
        file = system.open_aside(library.path, os.O_RDONLY)
        try:
            return next((library.base + each for each in _addresses(file, name.encode())), None)
        finally:
            system.close(file)
    return None


def _addresses(file: int, name: bytes) -> Iterator[int]:
    magic, start, count = _HEADER.unpack(os.pread(file, _HEADER.size, 0))
    sections = (
        list(_SECTION.iter_unpack(os.pread(file, count * _SECTION.size, start)))
        if magic == b"\x7fELF"
        else []
    )
    for kind, offset, size, link in sections:
        for text in _find(file, name + b"\0", *sections[link][1:3]) if kind in _TABLES else ():
            for at in _find(file, struct.pack("=I", text), offset, size):
                if at % _SYMBOL.size == 0:
                    _, info, section, address = _SYMBOL.unpack(os.pread(file, _SYMBOL.size, offset + at))
                    if info & 0xF == _FUNCTION and section:
                        yield address


def _find(file: int, wanted: bytes, offset: int, size: int) -> Iterator[int]:
    """The offsets of `wanted`. It reads piece by piece, since Polars' table of names has tens of megabytes."""
    for done in range(0, size, MiB):
        piece = os.pread(file, min(MiB + len(wanted) - 1, size - done), offset + done)
        at = -1
        while (at := piece.find(wanted, at + 1)) >= 0:
            yield done + at
