"""What the kernel and the allocators count at one moment."""

from __future__ import annotations

from typing import NamedTuple

from .stack import Stack


class Reading(NamedTuple):
    anonymous: int
    shared: int
    file: int
    swapped: int
    high: int  # the kernel's high-water mark: the most RSS in the process's life
    locked: int
    mapped: int  # private writable address space, touched or not
    threads: int
    host: int  # anonymous, shared and swapped, without the tracker's own tables
    rss: int  # anonymous, shared and file

    @classmethod
    def of(cls, anonymous: int, shared: int, file: int, swapped: int, *rest: int) -> Reading:
        """Works out the two sums."""
        sums = anonymous + shared + swapped, anonymous + shared + file
        return cls._make((anonymous, shared, file, swapped, *rest, *sums))


class Poll(NamedTuple):
    """A reading that differs from the one before."""

    time: float
    still_until: float  # when the one before last held
    reading: Reading
    touched: int = 0  # for a rise: the total that tracked blocks have ever made resident
    stack: Stack | None = None  # for a rise: where the test was
    spike: int = 0  # how much higher host memory has been since the poll before
    faulted: int = 0  # without the tracker: the least that page faults have brought in since then


class HeapUse(NamedTuple):
    used: int
    free: int  # owned by the allocator and not handed out


class HeldChange(NamedTuple):
    """A change in the bytes that are still allocated."""

    bytes: int
    objects: int  # the part in Python's small objects


class Tracked(NamedTuple):
    """The tracker's totals. Only their changes mean something."""

    large: int  # resident bytes of large blocks, mappings and Python's arenas
    small: int
    touched: int
    missed_frees: int
    dropped: int
    own: int  # the resident bytes of the current window's blocks
    own_peak: int
