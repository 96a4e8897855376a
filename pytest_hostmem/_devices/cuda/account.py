"""One window's share of the driver's events, by the user's line."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..._model.allocations import Block
from ..._model.device import DriverCalls, Unreleased
from ..._model.place import Place
from ..._model.stack import Frames
from ..backend import Locate
from .events import Event

_MOST_LINES = 40
_REUSED = 4
_PAGE_LOCKING = ("pinned_allocation", "pinned_registration")


class Origin(NamedTuple):
    own: Frames  # of the thread that made the call
    running: Frames = ()  # the test's, if that was another thread

    def place(self, locate: Locate) -> tuple[Place | None, bool]:
        """The user's line, and whether it is approximate."""
        exact = locate(self.own) if self.own else None
        guess = locate(self.running) if self.running and exact is None else None
        return exact or guess, guess is not None


@dataclass(slots=True)
class Handle:
    """Physical memory from cuMemCreate. It lives while a reference, a mapping or a descriptor does."""

    bytes: int
    on_host: bool
    origin: Origin
    owned: bool = True  # its creator has not released it
    mappings: int = 0
    retained_by: list[Origin] = field(default_factory=list)
    descriptors: dict[int, Origin] = field(default_factory=dict)
    reported: bool = False

    def kept_by(self) -> tuple[str, Origin]:
        if self.retained_by:
            return "retained", self.retained_by[0]
        return "exported", next(iter(self.descriptors.values()))


@dataclass(slots=True)
class _Total:
    count: int = 0
    bytes: int = 0
    after_copies: int = 0


_Key = tuple[str, bool | None, Origin]  # kind, pageable


@dataclass(slots=True)
class Account:
    totals: dict[_Key, _Total] = field(default_factory=dict)
    unreleased: list[Handle] = field(default_factory=list)
    gap: str | None = None  # why some or all of the window was not traced
    dropped: int = 0
    scalar_slots: int = 0
    transfers: int = 0  # copies to or from the host so far
    transfers_at_pinning: int = 0

    def count(self, kind: str, event: Event, origin: Origin, *, pageable: bool | None = None) -> _Total:
        total = self.totals.setdefault((kind, pageable, origin), _Total())
        total.count += event.calls
        total.bytes += event.bytes
        return total

    @property
    def pinned_allocations(self) -> int:
        return sum(total.count for (kind, _, _), total in self.totals.items() if kind in _PAGE_LOCKING)

    @property
    def pageable_readback(self) -> int:
        return sum(total.bytes for key, total in self.totals.items() if key[:2] == ("device_to_host", True))

    def readbacks(self) -> frozenset[Frames]:
        """The stacks that read data back.

        Fetching a scalar on the way, as `allclose` or `nonzero` does, is not enough.
        """
        return frozenset(
            stack
            for (kind, _, origin), total in self.totals.items()
            if kind == "device_to_host" and total.bytes >= 4096 * total.count
            for stack in origin
            if stack
        )

    def calls(self, locate: Locate) -> tuple[DriverCalls, ...]:
        """The calls by line.

        Buffers that were filled as they were made, and then used for most of the test, count as setup.
        """
        lines = _by_line(self.totals.items(), locate)
        is_setup = self.transfers >= _REUSED * self.transfers_at_pinning
        return tuple(replace(line, after_copies=0) for line in lines) if is_setup else lines

    def unreleased_by_line(self, locate: Locate) -> tuple[Unreleased, ...]:
        groups: dict[tuple[str, Place | None, Place | None, bool], list[int]] = {}
        for handle in self.unreleased:
            reference, origin = handle.kept_by()
            site, approximate = origin.place(locate)
            key = (reference, site, handle.origin.place(locate)[0], approximate)
            groups.setdefault(key, []).append(handle.bytes)
        found = [Unreleased(key[0], len(sizes), sum(sizes), *key[1:]) for key, sizes in groups.items()]
        return tuple(sorted(found, key=lambda group: -group.bytes))


def kept_calls(blocks: Iterable[Block], locate: Locate) -> tuple[DriverCalls, ...]:
    """The driver's blocks that have stayed, as the calls that made them."""
    kinds = {"gpu": "device_allocation", "pinned": "pinned_allocation"}
    keys = (
        ((kinds[b.memory], None, Origin(b.stack.frames, b.stack.running)), _Total(1, b.resident))
        for b in blocks
    )
    return _by_line(keys, locate)


def _by_line(totals: Iterable[tuple[_Key, _Total]], locate: Locate) -> tuple[DriverCalls, ...]:
    """The calls by line, the largest first. Past a limit for each kind the smallest are merged, so sums stay exact."""
    places: dict[Origin, tuple[Place | None, bool]] = {}
    groups: dict[tuple[str, bool | None], dict[tuple[Place | None, bool], list[_Total]]] = {}
    for (kind, pageable, origin), total in totals:
        if origin not in places:
            places[origin] = origin.place(locate)
        groups.setdefault((kind, pageable), {}).setdefault(places[origin], []).append(total)
    calls = []
    for (kind, pageable), lines in groups.items():
        ranked = sorted(lines.items(), key=lambda line: -sum(total.bytes for total in line[1]))
        if len(ranked) > _MOST_LINES:
            ranked[_MOST_LINES:] = [((None, False), [t for _, parts in ranked[_MOST_LINES:] for t in parts])]
        for (site, approximate), parts in ranked:
            count, size = sum(part.count for part in parts), sum(part.bytes for part in parts)
            after_copies = sum(part.after_copies for part in parts)
            calls.append(DriverCalls(kind, count, size, pageable, site, approximate, after_copies))
    return tuple(sorted(calls, key=lambda line: -line.bytes))
