"""The free part of another process's heaps, read from the headers that glibc gives its chunks."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
from collections.abc import Iterator

from . import procfs, system

_HEAP = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) .* \[heap\]$", re.MULTILINE)
# A thread's heap is aligned to its largest size. NumPy's madvise splits it into several mappings.
_LARGEST_HEAP = 64 << 20
_THREADS_HEAP = re.compile(rb"^([0-9a-f]+[048c]000000)-\w+ rw-p 0+ 00:00 0 *$", re.MULTILINE)
_WORD = 8  # a chunk's second word is its size, and a page has one word in the page map
_SMALLEST_CHUNK = 32
_SIZE_BITS, _PREVIOUS_IN_USE = ~15, 1
_STRIDE = 64 << 10  # bytes read at a time
_MOST_CHUNKS = 2_000_000  # of all heaps together, which takes a few tenths of a second
_FLAGS = _WORD - 1 if sys.byteorder == "little" else 0
_PRESENT_AND_UNSHARED = 0x81


def free_heaps(pid: int) -> dict[int, int]:
    """By the start of each heap, the bytes in its free chunks that this process alone keeps in RAM.

    A heap is missing where we may not read it, or its chunks do not add up: it is another allocator's, or is busy.
    """
    found, work = {}, iter(range(_MOST_CHUNKS))
    with contextlib.suppress(OSError):
        maps = procfs.read_bytes(f"/proc/{pid}/maps")
        with _opened(f"/proc/{pid}/mem") as memory, _opened(f"/proc/{pid}/pagemap") as pagemap:
            for starts, end in _heaps(maps, memory):
                for start in starts:
                    if (chunks := _free_chunks(memory, start, end, work)) is not None:
                        found[start] = sum(_unshared(pagemap, *chunk) for chunk in chunks)
                        break
    return found


def _heaps(maps: bytes, memory: int) -> Iterator[tuple[list[int], int]]:
    """For the main heap and for each of the threads': where its first chunk may be, and where its last ends."""
    if parts := _HEAP.findall(maps):
        yield [int(parts[0][0], 16)], int(parts[-1][1], 16)
    for start in (int(each, 16) for each in _THREADS_HEAP.findall(maps)):
        # Its first page has a header, whose length differs between releases. The third word is the heap's size.
        words = memoryview(system.pread(memory, mmap.PAGESIZE, start)).cast("Q")
        if words and words[2] in range(mmap.PAGESIZE, _LARGEST_HEAP + 1, mmap.PAGESIZE):
            sizes = range(3, len(words), 2)
            yield [start + _WORD * (at - 1) for at in sizes if words[at] & _PREVIOUS_IN_USE], start + words[2]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = system.open_aside(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        system.close(descriptor)


def _free_chunks(memory: int, start: int, end: int, work: Iterator[int]) -> list[tuple[int, int]] | None:
    """The ranges of the free chunks of a page or more. Each chunk says whether the one before it is in use."""
    free, previous, chunk = [], start, start
    words, first, last = memoryview(b"").cast("Q"), 0, 0
    for _ in work:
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
