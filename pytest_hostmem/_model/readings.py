"""What the kernel and the allocators count at one moment."""

from __future__ import annotations

from typing import NamedTuple

from .stack import Stack


class Reading(NamedTuple):
    anonymous: int
    shared: int
    file: int
    swapped: int
    high: int  # the most RSS since the last reset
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

    def with_mark_reset(self) -> Reading:
        return self if self.high == self.rss else tuple.__new__(Reading, (*self[:4], self.rss, *self[5:]))


class Poll(NamedTuple):
    """A reading that differs from the one before."""

    time: float
    still_until: float  # when the one before last held
    reading: Reading
    touched: int = 0  # for a rise: all that tracked blocks have ever made resident
    stack: Stack | None = None  # for a rise: where the test was


class HeapUse(NamedTuple):
    used: int
    free: int  # owned by the allocator and not handed out


class Tracked(NamedTuple):
    """The tracker's totals. Only their changes mean something."""

    large: int  # resident bytes of large blocks and mappings
    small: int
    touched: int
    missed_frees: int
    dropped: int
    own: int  # the resident bytes of the current window's blocks
    own_peak: int
