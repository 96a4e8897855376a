"""From the ways that a walk has found to a site's holders, each proven by walking again without it."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..._model.allocations import Block
from ..._model.holder import Holder, OtherHolder
from ..._native import core
from ..thresholds import MOST_OF_IT
from .buffers import info_of
from .chains import Chains
from .describe import Described, Describer
from .graphs import age_of, is_made_from
from .roots import Roots, registries
from .small_caches import stays_small
from .stale import (
    around_stale_tensors,
    credible,
    credible_beside,
    is_unconfirmed,
)
from .started import Started
from .walker import (
    FULL_WORK,
    LIBRARIES_HOPS,
    MOST_BLOCKS,
    MOST_SHARERS,
    NEAR_WORK,
    Reached,
    Tier,
    Walker,
)
from .ways import by_container, bytes_of, epochs_of, grouped, of_the_main_variable, passed_by_most

# Of one site. Also of those that no root leads to, each of which takes passes over every object.
_MOST_HOLDERS = 3


class Found(NamedTuple):
    """Of one site."""

    holders: tuple[Holder, ...] = ()  # the largest first
    bytes: int = 0  # that were reached
    in_threads: int = 0  # the part of those that only the locals of other threads have
    is_guessed: bool = False  # most of them through the native memory of libraries' objects
    obstacle: str | None = None  # why the search did not finish


class Namer:
    def __init__(
        self,
        walker: Walker,
        roots: Roots,
        started: Started,
        on_named: Callable[[list[Reached], Described], None],
    ) -> None:
        self._walker = walker
        self._roots = roots
        self._chains = Chains(walker, started)
        self._describer = Describer(roots.ownership, started)
        self._on_named = on_named
        self._alone: set[str] = set()  # the containers for which all libraries have been searched
        self._graphs: dict[str, Holder] = {}  # by each tensor that has the graph, in this epoch
        self._epoch = 0

    def begin_look(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._graphs, self._epoch = {}, epoch
        self._describer.begin_look(epoch)

    def describe(self, ways: list[Reached], paths: Paths, blocked: Sequence[object] = ()) -> Described:
        """The ways lead through one container."""
        described = self._describer.describe(self._chains.of(ways, paths.tiers[0], paths.all))
        is_checked = described.holder.mechanism == "graph"  # by its own edges
        if described.is_old_entry and ways[0].root and all(each.hops for each in ways) and not is_checked:
            # An old entry may only have a stale pointer into what another object owns.
            blocks = sorted(each.block for each in ways)
            others = self._walker.walk(blocks, paths.tiers[:1], blocked=[*blocked, ways[0].objects[-1]])[0]
            if len(others) == len(ways):
                described, ways = (
                    self._describer.describe(self._chains.of(others, paths.tiers[0], others)),
                    others,
                )
        self._on_named(ways, described)
        return described

    def named(self, ways: list[Reached], paths: Paths, *, with_others: bool) -> Described:
        """The holder that a cure must change, which need not be the nearest."""
        described = self.describe(ways, paths)
        mechanism = described.holder.mechanism
        if mechanism == "graph" and epochs_of(ways) > 1:
            return self._of_a_graph(ways, paths, described, with_others=with_others)
        if mechanism in ("cache", "method_cache") and stays_small(ways[0], paths.all):
            return self._of_a_small_cache(ways, paths, described)
        if mechanism == "view" and (whole := self._beside_the_views(ways, paths)) is not ways:
            ways, paths = whole, Paths(self, whole, paths.tiers)
            described = self.describe(ways, paths)
        return self._proven(ways, paths, described) if with_others else described

    def _of_a_small_cache(self, ways: list[Reached], paths: Paths, cache: Described) -> Described:
        """Its bound is of no use if another holder has the same values."""
        cache = self._proven(ways, paths, cache)
        small = dataclasses.replace(cache.holder, mechanism="small_cache")
        return cache if cache.holder.also else cache._replace(holder=small)

    def _of_a_graph(
        self, ways: list[Reached], paths: Paths, nearest: Described, *, with_others: bool
    ) -> Described:
        """Names the oldest of the tensors that have all the turns, with those that were not computed from it.

        The latest loss has them only through a state that is carried along, which is what to detach. Each tensor
        takes a walk over the whole graph, so the answer is kept for them all.
        """

        def paths_of(own: list[Reached]) -> Paths:
            return paths if own is ways else Paths(self, own, paths.tiers)

        others, known = self._also_carrying(ways, paths), self._graphs.get(nearest.holder.group)
        second = list(itertools.islice(others, 1))
        # A later loop may use one name again for another graph, but hardly two.
        groups = (self.describe(own, paths_of(own)).holder.group for own in second)
        if known and any(self._graphs.get(group) is known for group in groups):
            return nearest._replace(holder=known)
        rivals = sorted([ways, *second, *others], key=lambda own: -age_of(_last_of(own)))
        oldest, *later = (self.describe(own, paths_of(own)) for own in rivals)
        named = [each.holder.group for each in (oldest, *later)]
        if with_others:
            oldest = self._proven(rivals[0], paths_of(rivals[0]), oldest)
        also = {each.group: each for each in oldest.holder.also}
        for described, own in zip(later, rivals[1:], strict=True):
            if not is_made_from(_last_of(own), _last_of(rivals[0])):
                also[described.holder.group] = described.holder.as_other()
        also.pop(oldest.holder.group, None)
        holder = dataclasses.replace(oldest.holder, also=tuple(also.values()))
        self._graphs |= dict.fromkeys(named, holder)
        return oldest._replace(holder=holder)

    def _beside_the_views(self, ways: list[Reached], paths: Paths) -> list[Reached]:
        """The ways through what keeps the same storage whole, if anything does. A view of it then costs nothing."""
        again = self._still_held(ways, paths.tiers, [each.objects[-1] for each in ways])
        whole = [each for each in again if not _ends_in_a_view(each)]
        return whole if 2 * bytes_of(whole) > bytes_of(ways) else ways

    def _also_carrying(self, ways: list[Reached], paths: Paths) -> Iterator[list[Reached]]:
        """The ways through each other tensor that leads to most of the same blocks."""
        rivals = [ways]
        while len(rivals) < MOST_SHARERS and len({id(each.objects[-1]) for each in rivals[-1]}) == 1:
            again = self._still_held(ways, paths.tiers[:2], list(map(_last_of, rivals)))
            if 2 * bytes_of(again) <= bytes_of(ways):
                break
            rivals.append(again)
            yield again

    def _proven(self, ways: list[Reached], paths: Paths, first: Described) -> Described:
        """Adds those that still have some of it when the walk may not pass the ones found so far."""
        if first.keeper is None:
            return first
        blocked, name = [first.keeper], first.holder.group
        also: list[OtherHolder] = []
        for _ in range(MOST_SHARERS):
            tiers = paths.tiers
            again = self._still_held(ways, tiers, blocked)
            if not again and name not in self._alone and _may_be_shared(ways, first.container):
                self._alone.add(name)
                tiers = self._libraries_tiers()
                again = self._still_held(ways, tiers, blocked, FULL_WORK)
            if again and not also and (outer := self._around_both(ways, again, paths, first)):
                return self._proven(ways, paths, outer)
            other = self.describe(again, Paths(self, again, tiers), blocked) if again else None
            if other is None or other.holder.group == name:
                break
            also.append(other.holder.as_other())
            if other.keeper is None:
                break
            blocked.append(other.keeper)
        return first._replace(holder=dataclasses.replace(first.holder, also=tuple(also)))

    def _around_both(
        self, ways: list[Reached], again: list[Reached], paths: Paths, first: Described
    ) -> Described | None:
        """The container that a later epoch has added the second holder to, as one more hook with its own list."""
        if min(each.block.epoch for each in again) == min(each.block.epoch for each in ways):
            return None
        common = passed_by_most(ways) & passed_by_most(again)
        outer = self._describer.describe(
            self._chains.of(ways, paths.tiers[0], paths.all)._replace(common=common)
        )
        is_around = id(outer.container) in common and id(first.container) not in common
        return outer if is_around and outer.keeper is not None else None

    def _still_held(
        self, ways: list[Reached], tiers: list[Tier], blocked: list[object], work: int = NEAR_WORK
    ) -> list[Reached]:
        """The ways through the container that has most of them, if that would spoil the cure."""
        reached = self._walker.walk(sorted(each.block for each in ways), tiers, work, blocked=blocked)[0]
        reached = around_stale_tensors(self._walker, reached, tiers, work, blocked)
        again = max(by_container(credible_beside(ways, reached)).values(), key=bytes_of, default=[])
        # A variable with the latest value alone keeps nothing from piling up.
        is_enough = bytes_of(again) > (1 - MOST_OF_IT) * bytes_of(ways) and epochs_of(again) >= min(
            epochs_of(ways), 2
        )
        return again if is_enough else []

    def _libraries_tiers(self) -> list[Tier]:
        modules = self._roots.of_modules(self._roots.library_modules())
        return [Tier(list(registries()), LIBRARIES_HOPS), Tier(modules, LIBRARIES_HOPS)]


class Paths:
    """The ways that one walk has found, as holders. Sites whose ways lead through one container share its holder."""

    def __init__(self, namer: Namer, reached: list[Reached], tiers: list[Tier]) -> None:
        self.all = reached
        self.tiers = tiers
        self._namer = namer
        self._by_address = {each.block.address: each for each in reached}
        self._holders: dict[tuple[int, int], Holder] = {}  # by the outermost container and the growing one
        self._unrooted: list[Holder] = []

    def found(self, sites: Sequence[Sequence[Block]], obstacle: str | None) -> list[Found]:
        if not core.can_peek():
            obstacle = "this system does not let the search follow native pointers"
        found = [self._of_site(blocks)._replace(obstacle=obstacle) for blocks in sites]
        cycle = next((each for each in self._unrooted if each.mechanism == "grad_cycle"), None)
        return [_as_part_of(cycle, each) for each in found] if cycle else found

    def _of_site(self, blocks: Sequence[Block]) -> Found:
        ways = credible([way for block in blocks if (way := self._by_address.get(block.address))], blocks)
        groups = by_container(ways)
        # A container with the blocks of several epochs is what grows. Where each has its own, the newest will do.
        chosen = [key for key, own in groups.items() if len({each.block.epoch for each in own}) > 1]
        if has_one_each := 2 * sum(bytes_of(groups[key]) for key in chosen) < bytes_of(ways):
            newest = max(each.block.epoch for each in of_the_main_variable(ways))
            chosen = [key for key, own in groups.items() if any(each.block.epoch == newest for each in own)]
        holders: dict[str, Holder] = {}
        for key in sorted(chosen, key=lambda key: -bytes_of(groups[key]))[:_MOST_HOLDERS]:
            holder = self._holder_of(key, groups[key])
            # As `Results.run_3` stands beside `Results.run_4`.
            if has_one_each and len(groups) > len(chosen) and not holder.mechanism:
                holder = dataclasses.replace(holder, group=re.sub(r"(?<=[a-zA-Z_])\d+$", "*", holder.group))
            first = holders.get(holder.group, holder)
            holders[holder.group] = dataclasses.replace(first, bytes=first.bytes + bytes_of(groups[key]))
        in_threads = bytes_of(each for each in ways if each.root and each.root.thread)
        is_guessed = 2 * bytes_of(filter(is_unconfirmed, ways)) > bytes_of(ways)
        # The walk was given only so many of the blocks, and those speak for the rest.
        whole = sum(block.resident for block in blocks)
        size = whole if len(blocks) > len(ways) and len(self.all) >= MOST_BLOCKS // 2 else bytes_of(ways)
        return Found(tuple(holders.values()), size * bool(ways), in_threads, is_guessed)

    def _holder_of(self, key: int, ways: list[Reached]) -> Holder:
        """Two sites may each have a container of their own inside the same outermost one."""
        own = {key} | (passed_by_most(ways) if any(key == outer for outer, _ in self._holders) else set())
        for (outer, inner), holder in self._holders.items():
            if outer == key and inner in own:
                return holder
        inner, holder = self._rooted(ways) if ways[0].root else (key, self._without_a_root(key))
        return self._holders.setdefault((key, inner), holder)

    def _rooted(self, ways: list[Reached]) -> tuple[int, Holder]:
        """The holder, after the id of its container."""
        described = self._namer.named(ways, self, with_others=len(self._holders) < _MOST_HOLDERS)
        return id(described.container), described.holder

    def _without_a_root(self, key: int) -> Holder:
        """Those of a few lines are tried, since one may show what keeps them all."""
        if len(self._unrooted) >= _MOST_HOLDERS:
            return self._unrooted[0]
        lines = grouped(by_container(self.all)[key], lambda each: hash(each.block.stack.frames)).values()
        largest = sorted(lines, key=bytes_of, reverse=True)[:_MOST_HOLDERS]
        tried = (self._namer.describe(ways, self).holder for ways in largest)
        first = next(tried)
        telling = (each for each in itertools.chain([first], tried) if each.mechanism != "lost_reference")
        self._unrooted.append(next(telling, first))
        return self._unrooted[-1]


def _as_part_of(cycle: Holder, found: Found) -> Found:
    """The graph of a .grad has also saved tensors, which by themselves show nothing of why they stay."""
    if not any(each.mechanism == "graph_cycle" for each in found.holders[:1]):
        return found
    return found._replace(holders=(dataclasses.replace(cycle, bytes=found.bytes),))


def _ends_in_a_view(way: Reached) -> bool:
    array = info_of(way.objects[-1])
    return bool(array and array.shown is not None and 2 * array.shown <= way.block.size)


def _may_be_shared(ways: list[Reached], container: object) -> bool:
    """Whether several epochs have, somewhere behind the container, an object with a second reference."""
    shared = (each for each in ways if id(container) in map(id, each.objects[: -each.sole - 1]))
    return epochs_of(shared) > 1


def _last_of(ways: list[Reached]) -> object:
    return ways[0].objects[-1]
