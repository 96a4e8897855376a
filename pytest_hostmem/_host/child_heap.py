"""The free part of another process's main heap, read from the headers that glibc gives its chunks."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
from collections.abc import Iterator

from . import procfs, system

_HEAP = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) .* \[heap\]$", re.MULTILINE)
_WORD = 8  # a chunk's second word is its size, and a page has one word in the page map
_SMALLEST_CHUNK = 32
_SIZE_BITS, _PREVIOUS_IN_USE = ~15, 1
_STRIDE = 64 << 10  # bytes read at a time
_MOST_CHUNKS = 2_000_000  # a few tenths of a second
_FLAGS = _WORD - 1 if sys.byteorder == "little" else 0
_PRESENT_AND_UNSHARED = 0x81


def free_heap(pid: int) -> int | None:
    """The bytes in free chunks that this process alone keeps in RAM.

    `None` where we may not read it, or its chunks do not add up: it has another allocator, or is busy allocating.
    """
    try:
        parts = _HEAP.findall(procfs.read_bytes(f"/proc/{pid}/maps"))
        if not parts:
            return None
        with _opened(f"/proc/{pid}/mem") as memory, _opened(f"/proc/{pid}/pagemap") as pagemap:
            chunks = _free_chunks(memory, int(parts[0][0], 16), int(parts[-1][1], 16))
            return None if chunks is None else sum(_unshared(pagemap, *chunk) for chunk in chunks)
    except OSError:
        return None


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = system.open_aside(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        system.close(descriptor)


def _free_chunks(memory: int, start: int, end: int) -> list[tuple[int, int]] | None:
    """The ranges of the free chunks of a page or more. Each chunk says whether the one before it is in use."""
    free, previous, chunk = [], start, start
    words, first, last = memoryview(b"").cast("Q"), 0, 0
    for _ in range(_MOST_CHUNKS):
        if chunk >= last:
            first, last = chunk, min(chunk + _STRIDE, end)
            stretch = system.pread(memory, last - first, first)
            if len(stretch) < last - first:
                return None
            words = memoryview(stretch).cast("Q")
        header = words[(chunk - first) // _WORD + 1]
        if not header & _PREVIOUS_IN_USE and chunk - previous >= mmap.PAGESIZE:
            free.append((previous, chunk))
        previous, chunk = chunk, chunk + (header & _SIZE_BITS)
        if chunk == end:
            return [*free, (previous, end)]  # the top one is always free
        if chunk > end or chunk - previous < _SMALLEST_CHUNK:
            return None
    return None


def _unshared(pagemap: int, start: int, end: int) -> int:
    first, last = -(-start // mmap.PAGESIZE), end // mmap.PAGESIZE
    entries = system.pread(pagemap, max(last - first, 0) * _WORD, first * _WORD)
    return entries[_FLAGS::_WORD].count(_PRESENT_AND_UNSHARED) * mmap.PAGESIZE
