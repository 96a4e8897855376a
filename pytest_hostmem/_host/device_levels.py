"""The levels of the ledger in _native/devices.c, and how far they rise during one window."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._native import core

_HEAD, _LEVEL = struct.Struct("4q"), struct.Struct("9q")


class Level(NamedTuple):
    """The counters of one kind of memory, or of one card."""

    in_use: int = 0  # the pools' blocks, and those of the driver's that are no pool's segments
    pooled: int = 0  # the part of that which is the pools'
    rounding: int = 0  # the part of that which nobody asked for
    held: int = 0  # all that the driver has given, with the pools' free cache
    aside: int = 0  # not part of `held`: libraries' scratch space, and what JAX takes ahead of any use
    most_in_use: int = 0
    most_held: int = 0
    most_pooled: int = 0
    rounding_at_most: int = 0

    @property
    def taken(self) -> int:
        return self.held + self.aside


class Levels(NamedTuple):
    has_driver_events: bool
    has_unseen_pool: bool
    charged: int  # what NVML counts for the driver's blocks, apart from those of its own pools
    segments: int  # how many there have ever been
    gpu: Level
    pinned: Level
    cards: bytes

    def by_card(self) -> Iterator[tuple[int, Level]]:
        levels = enumerate(_LEVEL.iter_unpack(self.cards))
        return ((index, Level._make(fields)) for index, fields in levels if any(fields))


def levels_from(table: bytes) -> Levels:
    has_driver_events, has_unseen_pool, charged, segments = _HEAD.unpack_from(table)
    gpu, pinned = (Level._make(_LEVEL.unpack_from(table, _HEAD.size + n * _LEVEL.size)) for n in range(2))
    cards = table[_HEAD.size + 2 * _LEVEL.size :]
    return Levels(bool(has_driver_events), bool(has_unseen_pool), charged, segments, gpu, pinned, cards)


def read_levels(*, restart: bool = False) -> Levels:
    """With `restart`, the highest levels go on from the present ones."""
    return levels_from(core.device_levels(restart))


@dataclass(slots=True)
class Rise:
    """One level's course over the stretches of a window."""

    change: Level = Level()  # noqa: RUF009 (a named tuple)
    in_use: int = 0  # these are the most that each rose
    held: int = 0
    pooled: int = 0
    rounding: int = 0  # when the most was pooled

    def add(self, start: Level, end: Level) -> None:
        before = self.change
        self.in_use = max(self.in_use, before.in_use + end.most_in_use - start.in_use)
        self.held = max(self.held, before.held + end.most_held - start.held)
        if (pooled := before.pooled + end.most_pooled - start.pooled) > self.pooled:
            self.pooled, self.rounding = pooled, before.rounding + end.rounding_at_most - start.rounding
        self.change = Level._make(own + now - then for own, now, then in zip(before, end, start, strict=True))
