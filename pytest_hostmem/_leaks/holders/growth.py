"""Finds the holders of memory that has no blocks to start from, as the places that grew between two censuses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..._inspection import is_a, module_of
from ..._model.edges import Edge, Via
from ..._model.holder import Holder, OtherHolder
from ..._model.sizes import KiB
from ..thresholds import MOST_OF_IT
from .buffers import Buffer, can_read_graphs
from .census import Tally, Trail, Walk
from .describe import Chain, Described, Describer
from .owners import PYTEST
from .roots import Root, Roots, globals_of, modules
from .started import Started
from .walker import MOST_SHARERS

_SMALLEST_HOLDER = 16 * KiB
_MOST_HOLDERS = 5

# The most objects that a census enters. The first takes a tenth of a second at most, and the second is enough
# beside torch.
_NEAR_WORK = 60_000
_FULL_WORK = 1_500_000


class _Count(NamedTuple):
    bytes: dict[str, float]
    buffers: frozenset[tuple[int, int]]


class Census(NamedTuple):
    """The bytes under each place at one moment. It holds none of the user's objects."""

    places: dict[str, _Count]
    modules: frozenset[str]
    complete: bool


class _Rise(NamedTuple):
    """The growth of one place, in one kind of memory."""

    tally: Tally
    memory: str
    bytes: int
    new: list[tuple[Buffer, Trail]]


_NOTHING = _Count({}, frozenset())


class CensusSearch:
    def __init__(self, roots: Roots, started: Started) -> None:
        self.is_complete = False  # whether the last two censuses of all modules both finished
        self._roots = roots
        self._describer = Describer(roots.ownership, started)
        self._near: Census | None = None
        self._latest: tuple[int, list[Holder] | None] = (0, None)  # an epoch, and what had grown by its end
        self._full: tuple[str | None, Census] | None = None  # and the sweep that it is for
        self._suspects: set[str] = set()  # library modules that were found to hold something

    def forget(self) -> None:
        """Drops the last census: something has changed unobserved, so the next one must not be compared with it."""
        self._near = None

    def prepare(self) -> None:
        self._near = self._near or self._take(everywhere=False)[0]

    def grown_nearby(self, epoch: int) -> list[Holder] | None:
        """The holders that grew since the last census.

        Without an earlier census it returns `None`, unless something is held on a device, which must then be new.
        """
        if self._latest[0] != epoch:
            census, walk = self._take(everywhere=False)
            earlier, self._near = self._near, census
            rises = _grown(earlier or Census({}, census.modules, True), census, walk)
            holders = self._holders(rises, walk, epoch)
            self._latest = epoch, holders if earlier else [h for h in holders if h.memory != "host"] or None
        return self._latest[1]

    def grown_anywhere(self, epoch: int, sweep: str) -> list[Holder] | None:
        """The holders that grew in any module, or `None` for a sweep's first census."""
        census, walk = self._take(everywhere=True)
        earlier, self._full = (
            self._full[1] if self._full and self._full[0] == sweep else None,
            (sweep, census),
        )
        if earlier is None:
            return None
        self._full, self.is_complete = None, earlier.complete and census.complete
        near = self._near.places if self._near else {}
        rises = [rise for rise in _grown(earlier, census, walk) if rise.tally.name not in near]
        for rise in rises:  # from now on the quick census covers their modules as well
            self._suspects.update(
                sorted((name for name in modules() if rise.tally.name.startswith(f"{name}.")), key=len)[-1:]
            )
            self.forget()
        return self._holders(rises, walk, epoch)

    def _holders(self, rises: list[_Rise], walk: Walk, epoch: int) -> list[Holder]:
        self._describer.begin_look(epoch)
        return [self._holder(rise, walk, epoch, is_main=rise is rises[0]) for rise in rises]

    def _holder(self, rise: _Rise, walk: Walk, epoch: int, *, is_main: bool) -> Holder:
        tally, memory, grown, new = rise
        if walk.roots[id(_objects_of(tally.trail)[0])].start.via == Via.REQUEST:
            # An array there is the user's doing.
            new = [entry for entry in new if type(entry[1][0]) is not str]
            if not new:
                return Holder("pytest", "pytest", grown, memory, owner=PYTEST)
            grown = min(grown, _size_of(new))
        size, trail = 0, tally.newest or tally.trail
        if _size_of(new) >= grown / 2:
            buffer, trail = max(reversed(new), key=lambda entry: entry[0].size)
            size = buffer.size
        described = self._describe(walk, trail, size, epoch)
        also = tuple(self._others(tally, described.keeper, epoch)) if is_main and size else ()
        return replace(described.holder, bytes=grown, memory=memory, also=also)

    def _describe(self, walk: Walk, trail: Trail, size: int, epoch: int) -> Described:
        objects = _objects_of(trail)
        return self._describer.describe(Chain(walk.roots[id(objects[0])], objects, size, size, epoch))

    def _others(self, first: Tally, keeper: object, epoch: int) -> Iterator[OtherHolder]:
        """The places that still have some of its buffers when a census may not pass the holders found so far."""
        blocked: list[object] = []
        while keeper is not None and len(blocked) < MOST_SHARERS:
            blocked.append(keeper)
            walk = self._take(everywhere=False, blocked=blocked)[1]
            others = (tally for tally in walk.tallies.values() if tally.name != first.name)
            shared = (
                [entry for key, entry in each.buffers.items() if key in first.buffers] for each in others
            )
            most = max(shared, key=_size_of, default=[])
            # A variable with the latest value alone keeps nothing from piling up.
            if len(most) < 2 or _size_of(most) <= (1 - MOST_OF_IT) * _size_of(first.buffers.values()):
                return
            buffer, trail = most[-1]
            described = self._describe(walk, trail, buffer.size, epoch)
            yield described.holder.as_other()
            keeper = described.keeper

    def _take(self, *, everywhere: bool, blocked: Iterable[object] = ()) -> tuple[Census, Walk]:
        loaded = modules()
        near = {*self._roots.user_modules(), *self._suspects}
        walk = Walk(
            is_followed=lambda value: everywhere or _defined_in(value) in near,
            fences=map(id, (*map(globals_of, loaded.values()), *blocked)),
            work=_FULL_WORK if everywhere else _NEAR_WORK,
        )
        walk.visit([*self._roots.of_tests(), *_variables(self._roots.of_modules(sorted(near)))])
        if everywhere:
            libraries = (name for name in self._roots.library_modules() if name not in near)
            walk.visit(_variables(self._roots.of_modules(libraries)))
            walk.visit(self._roots.of_pytest, through_pytest=True)
        places = {
            name: _Count(tally.bytes, frozenset(tally.buffers))
            for name, tally in walk.tallies.items()
            if sum(tally.bytes.values()) >= KiB
        }
        return Census(places, frozenset(loaded), walk.complete and can_read_graphs()), walk


def _size_of(entries: Iterable[tuple[Buffer, Trail]]) -> int:
    return sum(buffer.size for buffer, _ in entries)


def _variables(roots: Iterable[Root]) -> Iterator[Root]:
    for root in roots:
        assert isinstance(root.value, dict)
        for variable, value in list(root.value.items()):
            if type(variable) is str and not variable.startswith(("__", "@")):
                yield Root(Edge(Via.GLOBAL, variable, root.start.name), value, root.owner)


def _defined_in(code: object) -> object:
    return module_of(code) if is_a(code, type) else code.__module__


def _grown(earlier: Census, census: Census, walk: Walk) -> list[_Rise]:
    tallies = walk.tallies
    imported = tuple(f"{name}." for name in census.modules - earlier.modules)
    old_buffers = {key for count in earlier.places.values() for key in count.buffers}
    rises = []
    for name, count in census.places.items():
        before = earlier.places.get(name, _NOTHING)
        for memory, size in count.bytes.items():
            grown = size - before.bytes.get(memory, 0)
            if grown < _SMALLEST_HOLDER:
                continue
            arrived = {
                key: entry
                for key, entry in tallies[name].buffers.items()
                if entry[0].memory == memory and key not in before.buffers
            }
            new = [entry for key, entry in arrived.items() if key not in old_buffers]
            moved_here = arrived.keys() & old_buffers
            grown -= sum(arrived[key][0].resident() for key in moved_here)
            if name.startswith(imported):  # a new module's code and constants are warm-up
                grown = sum(buffer.resident() for buffer, _ in new)
            if grown >= _SMALLEST_HOLDER:
                rises.append(_Rise(tallies[name], memory, round(grown), new))
    return sorted(rises, key=lambda rise: -rise.bytes)[:_MOST_HOLDERS]


def _objects_of(trail: Trail | None) -> list[object]:
    chain = []
    while trail is not None:
        value, trail = trail
        chain.append(value)
    return chain[::-1]
