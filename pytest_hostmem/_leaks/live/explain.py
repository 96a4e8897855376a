"""Finds why some sites' memory is still there, with the cheap steps first.

No step depends on the clock, so the same run gives the same causes.
"""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ..._devices.pool_blocks import blocks_in_use
from ..._host import system
from ..._host.allocators import open_heap
from ..._host.stacks import stack_with
from ..._host.symbols import Symbols
from ..._model.allocations import Block
from ..._model.holder import Blame, Cycle, Holder, OtherHolder
from ..._model.kinds import Cause
from ..._model.lifetimes import DRIVERS_FIRST_USE, first_use_of
from ..._model.place import native_function
from ..._model.stack import Frames
from ..._native import core
from ..._peaks.attributor import Attributor
from ..._peaks.beneath import beyond_the_allocator
from ..._peaks.sites import SiteMaker, allocating
from ..caches import is_a_runtimes_own, state_on_a_device
from ..holders.garbage import NO_CYCLE, FoundCycle
from ..holders.growth import CensusSearch
from ..holders.naming import Found
from ..holders.native import Whereabouts, blame_for, whereabouts
from ..holders.roots import Roots
from ..holders.search import BlockSearch
from ..holders.started import Started
from ..stores.finder import StoreFinder
from ..thresholds import FEWEST_EPOCHS, MOST_OF_IT, WORTH_SAYING
from .cohorts import BlockSource, Cohorts, Measure, without_measuring
from .endings import Endings
from .garbage import Collector
from .schedule import size_of
from .sites import LiveSite, Sites, unexplained
from .storing import Watches

_MOST_SITES = 256  # in one look
_MOST_STACKS = 8  # the largest stacks of a site, whose native functions are named
_NOT_SEARCHED = "no holder is within reach of the tests, and it was too little for a wider search"


@dataclass(slots=True, eq=False, repr=False)
class Explainer:
    sites: Sites
    cohorts: Cohorts
    collector: Collector | None  # `None` where settling is switched off
    search: BlockSearch
    census: CensusSearch
    stores: StoreFinder
    watches: Watches
    attributor: Attributor
    symbols: Symbols
    is_tracked: Callable[[], bool]
    endings: Endings = field(init=False)
    has_run_ended: bool = field(init=False, default=False)
    # What full searches have found in a library's globals, by the functions that made it.
    _in_globals: dict[Hashable, Whereabouts] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.endings = Endings(self.sites)

    @classmethod
    def of(
        cls,
        tracker: BlockSource,
        roots: Roots,
        attributor: Attributor,
        symbols: Symbols,
        started: Started,
        measure: Measure | None,
    ) -> Explainer:
        """Builds an explainer with all its parts. Without `measure`, it collects no garbage."""
        sites = Sites(attributor, symbols)
        cohorts = Cohorts(tracker, sites, measure or without_measuring)
        search = BlockSearch(roots, started, is_glibc=open_heap().name == "glibc")
        return cls(
            sites,
            cohorts,
            Collector(cohorts) if measure else None,
            search,
            CensusSearch(roots, started),
            StoreFinder(roots.ownership, roots.user_files),
            Watches(search, roots.user_files),
            attributor,
            symbols,
            lambda: tracker.is_on,
        )

    def look(self, sites: Iterable[LiveSite], epoch: int, wants_full_search: Callable[[], bool]) -> None:
        """Finds the sites' causes.

        It tries a near search, then a collection, and then a full search for the sites that `wants_full_search`
        accepts.
        """
        chosen = sorted((site for site in sites if site.bytes), key=lambda site: -site.bytes)[:_MOST_SITES]
        self._describe(*chosen)
        runtimes = [s for s in chosen if is_a_runtimes_own(s.record) and not self._has_pinned_blocks(s)]
        for slab in (site for site in runtimes if self.sites.pins(site.stack, site.kind)):
            self.sites.update(slab, library=DRIVERS_FIRST_USE)
        chosen = [site for site in chosen if site not in runtimes]
        self._mark_as_native(runtimes)
        if (
            runtimes
            and sum(site.bytes for site in chosen if site.has_grown) < WORTH_SAYING
            and not wants_full_search()
        ):
            chosen = []  # only the runtimes' memory has made it seem worth a look
        grown = [site for site in chosen if site.has_grown]  # a census knows nothing of older memory
        for site in (*runtimes, *chosen):
            site.has_grown, site.epochs_seen = False, max(site.epochs_seen, len(site.alive))
        if not chosen:
            return
        self.search.begin_look(epoch)
        held = self._search(chosen, epoch, self.search.near)
        held |= self._take_census(grown, lambda sweep: self.census.grown_nearby(epoch))
        if self.collector and any(s.record.cause != Cause.NATIVE for s in _not_all_held(chosen, held)):
            self._collect(chosen, held, epoch, self.collector.young)
        self._decide(chosen, held)
        # The handles of NVIDIA's libraries are mostly in the C code of a framework, which keeps them for good.
        self._mark_as_native(s for s in unexplained(chosen) if s.is_a_vendors)
        if not (rest := unexplained(chosen)) or not wants_full_search():
            return
        # What the tests keep can itself be too large for a near search, and a full one takes ten times as long.
        held |= self._search(rest, epoch, partial(self.search.near, is_deep=True))
        self._decide(rest, held)
        self._mark_as_native(site for site in rest if _makers_of(site) in self._in_globals)
        if (rest := unexplained(rest)) and self.collector and wants_full_search():
            # Collect first, or blocks held by garbage are reported as native.
            self._collect(rest, held, epoch, gc.collect)
            self._decide(rest, held)
        if (rest := unexplained(rest)) and wants_full_search():
            self._look_everywhere(rest, epoch)

    def _has_pinned_blocks(self, site: LiveSite) -> bool:
        """Whether it is the host's side of pinned blocks in use. Without any, it is a slab of the driver's own."""
        if not self.sites.pins(site.stack, site.kind):
            return False
        mappings = self.cohorts.blocks_of([site]).get(site, [])
        addresses = (block.address for block in blocks_in_use("pinned"))
        return any(0 <= address - each.address < each.size for address in addresses for each in mappings)

    def _mark_as_native(self, sites: Iterable[LiveSite]) -> None:
        """Gives the sites the cause `native` without a search."""
        for site in (site for site in sites if not site.is_explained):
            site.is_searched = True
            blame = self._blame(site, self._in_globals.get(_makers_of(site), Whereabouts()))
            self.sites.update(site, cause=Cause.NATIVE.value, unknown_because=None, blame=blame)

    def _search(
        self, sites: Sequence[LiveSite], epoch: int, how: Callable[[list[list[Block]]], list[Found]]
    ) -> dict[LiveSite, Found]:
        blocks = self.cohorts.blocks_of(sites)
        found = dict(zip(blocks, how(list(blocks.values())), strict=True)) if blocks else {}
        self.cohorts.update(died_in=epoch)  # other threads have gone on meanwhile
        for site, own in found.items():
            # A graph has only torch's own blocks, but one stale pointer in it leads to all that CUDA knows of.
            if site.is_a_vendors and any(holder.mechanism == "graph" for holder in own.holders):
                found[site] = own = Found(obstacle=own.obstacle)
            is_busy = self.search.is_at_work(site.stack, max(site.alive, default=epoch))
            self.sites.update(site, is_in_flight=is_busy and 2 * (own.bytes - own.in_threads) <= site.bytes)
        return found

    def _take_census(
        self, sites: Sequence[LiveSite], how: Callable[[str], list[Holder] | None]
    ) -> dict[LiveSite, Found]:
        """Finds the holders of memory without blocks: a pool's, and all memory without the tracker."""
        levels = [site for site in sites if site.bytes and not site.record.has_blocks]
        holders = how(levels[0].sweep) if levels else None
        if holders is None:
            return {}
        on_host = [holder for holder in holders if holder.memory != "gpu"]
        grown = sum(holder.bytes for holder in on_host)
        # The earlier census may be as recent as the last case, so the latest cohort is all that it must explain.
        return {
            site: Found(tuple(on_host), site.bytes * min(grown, latest) // latest)
            for site in levels
            if (latest := site.alive[max(site.alive)])
        }

    def _collect(
        self, sites: Sequence[LiveSite], held: dict[LiveSite, Found], epoch: int, how: Callable[[], int]
    ) -> None:
        assert self.collector
        unnamed = [site for site in _not_all_held(sites, held) if not site.record.cycle]
        blocks = [block for own in self.cohorts.blocks_of(unnamed).values() for block in own]
        cycle = NO_CYCLE

        def name_and_collect() -> int:
            nonlocal cycle
            cycle = self.search.cycle(blocks, how) if unnamed else NO_CYCLE
            return gc.collect(1) if unnamed and core else how()

        for site, size in self.collector.collect(epoch, name_and_collect, lambda: cycle.is_young).items():
            if site.record.cause == Cause.LIVE and site.epochs_seen >= FEWEST_EPOCHS and site not in sites:
                continue  # it had piled up in its holder, which has ended since
            site.collected += size
            if site.collected >= site.bytes:
                self._describe(site)
                named = site.record.cycle or (self._locate_cycle(cycle, site) if site in sites else None)
                self.sites.update(site, cause=Cause.CYCLE.value, cycle=named, holders=())

    def _locate_cycle(self, cycle: FoundCycle, site: LiveSite) -> Cycle | None:
        closed_at = self.stores.closing(cycle.links, site.stack.frames, site.sweep) if cycle.links else None
        found = Cycle(cycle.types, closed_at, None if closed_at else cycle.library, system.is_collector_off())
        return found if found.types or found.is_collector_off else None

    def _decide(self, sites: Sequence[LiveSite], held: dict[LiveSite, Found]) -> None:
        """Sets each site's cause. A holder needs half of the live bytes, so that one stale pointer cannot name it."""
        for site in sites:
            found = held.get(site)
            if site.collected >= max(site.bytes, 1):
                continue
            if found and found.holders and 2 * found.bytes >= site.bytes > 0:
                self._note_holders(
                    site, found.holders, with_lines=self._may_be_reported(found.holders[0], held)
                )
            elif site.bytes and site.record.cause != Cause.NATIVE and (found or not site.is_explained):
                site.is_searched &= not site.is_explained  # its holder has been lost
                reason = site.record.unknown_because or _NOT_SEARCHED
                self.sites.update(site, cause=Cause.UNKNOWN.value, holders=(), unknown_because=reason)

    def _may_be_reported(self, holder: Holder, held: dict[LiveSite, Found]) -> bool:
        """Whether a finding can name this holder, and so needs its storing line, which can take a second to find.

        At the end of the run, a small amount that a single test left gets no finding.
        """
        if not self.has_run_ended:
            return True
        own = [
            site for site, found in held.items() if any(each.group == holder.group for each in found.holders)
        ]
        return len({epoch for site in own for epoch in site.alive}) > 1 or size_of(own) >= WORTH_SAYING

    def _note_holders(self, site: LiveSite, holders: Sequence[Holder], *, with_lines: bool) -> None:
        main = holders[0]
        if main.owner == "pytest" and main.mechanism is None:
            self.sites.update(site, cause=Cause.PYTEST.value, holders=())
            return
        # Where the test happened to be says nothing about another thread's Python code.
        frames, origin = site.stack.frames or site.stack.running, site.record.origin
        placed = []
        for holder in holders:
            # If another thread allocated it, that thread may have stored it too, so the watched line proves
            # nothing.
            seen = None if site.stack.running else self.watches.line_of(site.sweep, holder.group)
            stored_at = self.stores.find(holder, frames, site.sweep, seen) if with_lines else None
            place = origin.place if origin and not origin.approximate else None
            memory = site.record.memory if site.record.has_blocks else holder.memory
            also = tuple(
                self._with_its_line(each, frames, site) if with_lines else each for each in holder.also
            )
            placed.append(
                dataclasses.replace(holder, also=also, memory=memory, stored_at=stored_at, allocated_at=place)
            )
        is_librarys_table = main.owner == "library" and main.mechanism is None
        library = site.record.library or (first_use_of(main.group) if is_librarys_table else None)
        is_lost = main.mechanism == "lost_reference"
        blame = self._blame(site, Whereabouts(is_lost=True, is_referred_to=True)) if is_lost else None
        self.sites.update(site, cause=Cause.LIVE.value, holders=tuple(placed), library=library, blame=blame)
        if len(site.alive) > 1:
            self.watches.want(site, main.group)

    def _with_its_line(self, other: OtherHolder, frames: Frames, site: LiveSite) -> OtherHolder:
        line = self.stores.find(other.as_holder(), frames, site.sweep)
        return dataclasses.replace(other, stored_at=line)

    def _look_everywhere(self, sites: Sequence[LiveSite], epoch: int) -> None:
        is_collected = self.collector is not None
        held = self._search(
            sites, epoch, lambda blocks: self.search.everywhere(blocks, is_collected=is_collected)
        )
        doubtful = [site for site, found in held.items() if not _is_proven(found, site)]
        where = whereabouts(self.cohorts.blocks_of(doubtful), self.search.walker, self.symbols)
        # If the library's globals have it too, no Python object frees it by letting go.
        held |= {site: Found(obstacle=held[site].obstacle) for site in where if where[site].kept_by}
        held |= self._take_census(sites, lambda sweep: self.census.grown_anywhere(epoch, sweep))
        self._decide(sites, held)
        for site in sites:
            self.endings.follow(site)
            if site not in held:
                continue  # a census says nothing until it is taken again
            site.is_searched = True
            if not site.is_explained:
                obstacle = held[site].obstacle if site.record.has_blocks else self._why_no_census()
                cause = Cause.UNKNOWN if obstacle else Cause.NATIVE
                blame = self._blame(site, where.get(site, Whereabouts()))
                self.sites.update(site, cause=cause.value, unknown_because=obstacle, blame=blame)
                if cause is Cause.NATIVE and blame.kept_by and (makers := _makers_of(site)):
                    self._in_globals[makers] = where[site]
                if site.record.memory == "gpu" and (label := state_on_a_device(site.stack)):
                    self.sites.update(site, library=label)

    def _blame(self, site: LiveSite, where: Whereabouts) -> Blame:
        return blame_for(site.stack, self.symbols, where, self.search.ownership)

    def _why_no_census(self) -> str | None:
        if self.is_tracked():
            return "it is in a library's own pool or globals, where its blocks cannot be followed"
        if not self.census.is_complete:
            return "the search for a holder ran out of work, and there was no tracker to start from"
        return None

    def _describe(self, *sites: LiveSite) -> None:
        """Gives the sites their source text and their native functions."""
        stacks = {
            site: [(stack_with(key), size) for key, size in site.keys.most_common(_MOST_STACKS)]
            or [(site.stack, max(site.bytes, site.collected))]
            for site in sites
            if not (site.record.origin and site.record.origin.bytes)
        }
        natives = (
            beyond_the_allocator(stack.native, self.symbols) for own in stacks.values() for stack, _ in own
        )
        self.symbols.load(address for frames in natives for address, _ in frames)
        for site, own in stacks.items():
            charges = [allocating(stack, size, self.attributor) for stack, size in own]
            self.sites.update(site, origin=SiteMaker(self.symbols, {}).site(charges))


def _makers_of(site: LiveSite) -> Hashable:
    """The library's Python function and its native one, or `None` if that has no name."""
    origin = site.record.origin
    native = native_function(filter(None, [origin]))
    return (origin.function, native) if origin and native and native.function else None


def _not_all_held(sites: Sequence[LiveSite], held: dict[LiveSite, Found]) -> list[LiveSite]:
    return [site for site in sites if site not in held or held[site].bytes < MOST_OF_IT * site.bytes]


def _is_proven(found: Found, site: LiveSite) -> bool:
    """Whether the holder is certain. A library's own table may have only a handle on what its C code keeps."""
    if not found.holders or 2 * found.bytes < site.bytes:
        return False
    return not found.is_guessed or found.holders[0].mechanism not in (None, "lost_reference")
