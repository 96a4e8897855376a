"""Replays a log's moments, to find the most that a set of its allocations held."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .._model.allocations import AllocationLog
from .._model.stack import Stack

Key = TypeVar("Key", bound=Hashable)


class Highest(NamedTuple):
    bytes: int = 0
    moment: int = -1


class Held(NamedTuple):
    row: int
    blocks: int
    bytes: int


def totals_by(log: AllocationLog, keys: Sequence[Sequence[Key]]) -> Iterator[Mapping[Key, int]]:
    """The total of each set after each moment, in one table that is changed as it goes.

    `keys` gives, for each allocation, the sets that it belongs to.
    """
    held = [0] * len(keys)
    totals: dict[Key, int] = collections.defaultdict(int)
    for moment in log.moments:
        for row, _, size in moment:
            change, held[row] = size - held[row], size
            for key in keys[row]:
                totals[key] += change
        yield totals


def highest_by(log: AllocationLog, keys: Sequence[Sequence[Key]]) -> dict[Key, Highest]:
    """The highest of each set's `totals_by`."""
    highest: dict[Key, int] = collections.defaultdict(lambda: -1)
    moments: dict[Key, int] = {}
    for index, totals in enumerate(totals_by(log, keys)):
        for key, size in totals.items():
            if size > highest[key]:
                highest[key], moments[key] = size, index
    return {key: Highest(size, moments[key]) for key, size in highest.items()}


def live_by_stack(log: AllocationLog) -> dict[Stack, tuple[int, int]]:
    """The bytes and the blocks that each stack had at the end. Offsets go, since Python moves them as it runs."""
    found: dict[Stack, tuple[int, int]] = {}
    for held in live_at(log, len(log.moments)):
        own = log.allocations[held.row].stack
        stack = Stack(tuple(frame._replace(offset=-1) for frame in own.frames), running=own.running)
        size, blocks = found.get(stack, (0, 0))
        found[stack] = size + held.bytes, blocks + held.blocks
    return found


def live_at(log: AllocationLog, moment: int) -> list[Held]:
    rows = {change[0]: change for changes in log.moments[: moment + 1] for change in changes}
    return [Held(*change) for change in rows.values() if change[2] > 0]
