"""The cohorts that are alive in this process, and the births and deaths that have not been published."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from ..._model.accuracy import SMALLEST_STEP
from ..._model.allocations import LARGE, Block, BlockKind, Change
from ..._model.lifetimes import Cohort, Death, Release
from ..._model.readings import HeldChange
from ..._model.stack import Stack
from ..caches import BLAS
from .pools import Pools
from .sites import LiveSite, Sites

Action = Callable[[], object]
Measure = Callable[[Action], HeldChange]  # does something, and says how the allocators' counts moved

LEVEL = "level"  # the key under which rises that no block explains are kept
MOST_COHORTS = 200_000  # some 30 MiB with their deaths; after them only large ones are kept


class BlockSource(Protocol):
    """The tracker, or something that shows its blocks with other epochs."""

    is_on: bool

    def take_changes(self) -> list[Change]: ...

    def blocks_born_at(self, stacks: Iterable[int]) -> Iterator[tuple[int, int, Block]]: ...


def without_measuring(action: Action) -> HeldChange:
    action()
    return HeldChange(0, 0)


@dataclass(slots=True)
class Births:
    """A cohort whose epoch is not over."""

    bytes: int = 0
    blocks: int = 0
    first_use: int = 0  # the part of `allocated` that came from new stacks
    allocated: int = 0  # with what has been freed since
    keys: set[int] = field(default_factory=set)

    def as_cohort(self, site: LiveSite, epoch: int) -> Cohort:
        return Cohort(site.record.id, epoch, self.bytes, self.blocks, 2 * self.first_use > self.allocated)


@dataclass(slots=True, eq=False, repr=False)
class Dying:
    site: LiveSite
    born_in: int
    bytes: int
    is_objects: bool


class Cohorts:
    def __init__(self, tracker: BlockSource, sites: Sites, measure: Measure) -> None:
        """`measure` is used only without the tracker."""
        self._measure = measure
        self.births: dict[int, dict[LiveSite, Births]] = {}  # by epoch
        self.deaths: list[Death] = []
        self.pytests = 0
        self.pytests_in: dict[int, int] = {}  # of the open windows' epochs
        self.teardowns: set[int] = set()  # the epochs between windows in which wide fixtures ended
        self.dropped = 0
        self.pools = Pools(sites.symbols)
        self.pool_used_in: int | None = None  # the latest epoch in which any pool took or returned pages
        self.sweep = ""  # the running sweep
        self.running = Stack()  # where its test was when memory without blocks rose
        self._tracker = tracker
        self._sites = sites
        self._count = 0
        # The epoch in which each path through a library first kept something.
        self._first_seen: dict[int, int] = {}
        # For each level or site, the cohorts that its rises went into, the latest last.
        self._rises: dict[Hashable, list[tuple[LiveSite, int]]] = {}

    def update(self, *, died_in: int | None = None) -> None:
        """Takes in the tracker's changes. `died_in` dates what is freed during our own work, which is in no window."""
        for change in self._tracker.take_changes():
            by = Release.TEARDOWN if change.at in self.teardowns and not died_in else Release.PROGRAM
            for dying in self._apply(change):
                self.note_death(dying, died_in or change.at, by)

    def dying_in(self, epoch: int, action: Action) -> list[Dying]:
        """Runs the action, and returns what it freed. The caller notes the cause of death."""
        self.update(died_in=epoch)
        without_blocks: list[Dying] = []
        if self._tracker.is_on:
            action()
        elif (moved := self._measure(action)).bytes <= -SMALLEST_STEP:
            objects = self.fall(LEVEL, min(-moved.objects, -moved.bytes))
            without_blocks = [replace(each, is_objects=True) for each in objects]
            without_blocks += self.fall(LEVEL, -moved.bytes - sum(each.bytes for each in objects))
        in_blocks = [each for change in self._tracker.take_changes() for each in self._apply(change)]
        return without_blocks + in_blocks + self._counted(epoch)

    def _apply(self, change: Change) -> list[Dying]:
        site, way = self._sites.of(change.stack, change.kind, change.born_in)
        if site is None:
            self.pytests += change.bytes
            if change.born_in in self.pytests_in:
                self.pytests_in[change.born_in] += change.bytes
            return []
        if change.kind == BlockKind.POOL:
            self.pool_used_in = change.at
            is_new = self._first_seen.get(way, change.at) == change.at
            if self.pools.take(site, change.bytes, is_first=is_new):
                self._first_seen.setdefault(way, change.at)
                return []
        if change.bytes < 0:
            return self._take_off(site, change.born_in, -change.bytes, change.kind == BlockKind.OBJECT)
        site.keys[change.stack] += change.bytes
        is_first = self._first_seen.setdefault(way, change.at) == change.at
        if change.kind == BlockKind.POOL:
            self._rise_in_pool(site, site, change.at, change.bytes, is_first=is_first)
        elif change.at == change.born_in:
            self._add(site, change.at, change.bytes, change.blocks, is_first=is_first).keys.add(change.stack)
        else:
            # A BLAS writes more of its buffers as the matrices grow, but it allocated them once.
            is_first = not change.made and self._sites.is_made_by(BLAS, site.stack)
            self.rise(site, site, change.at, change.bytes, min(change.made, 1), is_first=is_first)
        return []

    def count_pools(self, epoch: int) -> None:
        """Reads the pools' counters.

        What they handed out since last time is born in this epoch, and what came back dies.
        """
        if self.pools:
            self.update()
            for dying in self._counted(epoch):
                self.note_death(
                    dying, epoch, Release.TEARDOWN if epoch in self.teardowns else Release.PROGRAM
                )

    def _counted(self, epoch: int) -> list[Dying]:
        dying = []
        for pool, step in self.pools.steps():
            if step > 0:
                self._rise_in_pool(pool, pool.site, epoch, step, is_first=pool.is_first)
            dying += self.fall(pool, -step)
        return dying

    def _rise_in_pool(self, key: Hashable, pool: LiveSite, epoch: int, size: int, *, is_first: bool) -> None:
        """Charges the running sweep's own site: the line or the import that mapped a pool is not what fills it."""
        stack = Stack(native=pool.stack.native, running=self.running.running or pool.stack.frames)
        path, library = pool.record.path, None if pool.is_import and not is_first else pool.record.library
        site = self._sites.without_blocks((path, self.sweep, library), stack, path=path, library=library)
        self.rise(key, site, epoch, size, is_first=is_first)

    def rise(
        self, key: Hashable, site: LiveSite, epoch: int, size: int, blocks: int = 0, *, is_first: bool
    ) -> None:
        """Notes a rise of a level, or of an older block. A `fall` with the same key takes back the latest rises."""
        if size > 0:
            self._add(site, epoch, size, blocks, is_first=is_first)
            own = self._rises.setdefault(key, [])
            own += [(site, epoch)] * (own[-1:] != [(site, epoch)])

    def fall(self, key: Hashable, size: int) -> list[Dying]:
        dying, own = [], self._rises.get(key, [])
        while own and size > 0:
            site, epoch = own[-1]
            dying.append(self._take(site, epoch, size))
            size -= dying[-1].bytes
            if epoch not in site.alive:
                own.pop()
        return dying

    def _add(self, site: LiveSite, epoch: int, size: int, blocks: int, *, is_first: bool) -> Births:
        births = self.births.setdefault(epoch, {}).setdefault(site, Births())
        births.bytes += size
        births.blocks += max(blocks, 0)
        births.allocated += size
        births.first_use += size * is_first
        if size:
            site.alive[epoch] = site.alive.get(epoch, 0) + size
            site.bytes += size
            site.first_use += size * is_first
            site.has_grown, site.sweep = True, self.sweep
        return births

    def _take_off(self, site: LiveSite, born_in: int, size: int, is_objects: bool) -> list[Dying]:
        own = self._take(site, born_in, size)
        own.is_objects = is_objects
        return [own, *self.fall(site, size - own.bytes)]

    def _take(self, site: LiveSite, epoch: int, most: int) -> Dying:
        size = min(site.alive.get(epoch, 0), most)
        site.bytes -= size
        site.first_use = min(site.first_use, site.bytes)
        if size and (left := site.alive.pop(epoch) - size):
            site.alive[epoch] = left
        return Dying(site, epoch, size, False)

    def note_death(self, dying: Dying, died_in: int, by: Release) -> None:
        births = self.births.get(dying.born_in, {}).get(dying.site)
        if births and by is Release.PROGRAM:
            births.bytes -= dying.bytes
        elif dying.bytes:
            self.deaths.append(Death(dying.site.record.id, dying.born_in, died_in, dying.bytes, by.value))

    def leave_out(self, site: LiveSite, epoch: int, most: int) -> int:
        """Removes up to `most` bytes from an open cohort, because they are only a pool's free cache.

        Returns how many.
        """
        dying = self._take(site, epoch, most)
        self.note_death(dying, epoch, Release.PROGRAM)
        return dying.bytes

    def forget_all(self, epoch: int) -> None:
        """Ends every host cohort. The tracker has been off, so the fate of their blocks is unknown."""
        for site in self._sites:
            for born_in, size in list(site.alive.items()) if site.record.memory == "host" else ():
                self.note_death(self._take(site, born_in, size), epoch, Release.TEARDOWN)

    def of_epoch(self, epoch: int) -> list[Cohort]:
        births = self.births.get(epoch, {})
        return [each.as_cohort(site, epoch) for site, each in births.items() if each.bytes or each.blocks]

    def finish(self, open_epochs: Container[int]) -> tuple[list[Cohort], list[Death]]:
        """Removes the cohorts and deaths of the epochs that are over, and returns them for publishing."""
        cohorts = []
        for epoch in [epoch for epoch in self.births if epoch not in open_epochs]:
            for cohort in self.of_epoch(epoch):
                if self._count < MOST_COHORTS or cohort.bytes > LARGE:
                    cohorts.append(cohort)
                    self._count += 1
                else:
                    self._take(self._sites.by_id[cohort.site], epoch, cohort.bytes)
                    self.dropped += 1
            del self.births[epoch]
        deaths = [death for death in self.deaths if death.born_in not in open_epochs]
        self.deaths = [death for death in self.deaths if death.born_in in open_epochs]
        return cohorts, deaths

    def blocks_of(self, sites: Iterable[LiveSite]) -> dict[LiveSite, list[Block]]:
        found: dict[LiveSite, list[Block]] = {site: [] for site in sites if site.record.has_blocks}
        keys = {key for site in found for key in site.keys}
        for key, _, block in self._tracker.blocks_born_at(keys) if keys else ():
            if (site := self._sites.of(key, block.kind, block.epoch)[0]) in found:
                found[site].append(block)
        return found
