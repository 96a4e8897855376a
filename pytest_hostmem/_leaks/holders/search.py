"""Finds the Python objects that hold the blocks of some sites. It is bounded by work, never by the clock."""

from __future__ import annotations

import dataclasses
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._inspection import file_of
from ..._model.allocations import SAMPLED, Block, BlockKind
from ..._model.holder import Holder, OtherHolder
from ..._model.stack import NOWHERE, Stack
from ..._native import core
from ..thresholds import FEWEST_EPOCHS, MOST_OF_IT
from .chains import Chains
from .classes import newest_entry
from .describe import Described, Describer
from .garbage import FoundCycle, find_cycle
from .graphs import age_of
from .owners import USER
from .python_nodes import through_python_nodes
from .roots import FROM_C, Root, Roots, registries
from .stale import (
    around_stale_tensors,
    around_storages,
    credible,
    credible_beside,
    is_native_alone,
    is_unconfirmed,
    is_users,
    lost_objects,
    to_their_graphs,
    to_their_owners,
    without_bystanders,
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
    by_address,
)
from .ways import by_container, bytes_of, epochs_of, grouped, of_the_main_variable, passed_by_most, unreached

# Of one site. Also of those that no root leads to, each of which takes passes over every object.
_MOST_HOLDERS = 3
_MOST_HINTS = 8
_OWNERS_WORK = FULL_WORK // 4  # each block that is read on the way must be remembered


class Found(NamedTuple):
    """Of one site."""

    holders: tuple[Holder, ...] = ()  # the largest first
    bytes: int = 0  # that were reached
    in_threads: int = 0  # the part of those that only the locals of other threads have
    is_guessed: bool = False  # most of them through the native memory of libraries' objects
    obstacle: str | None = None  # why the search did not finish


class BlockSearch:
    def __init__(self, roots: Roots, started: Started, *, is_glibc: bool) -> None:
        self.ownership = roots.ownership
        self._roots = roots
        self._started = started
        self.walker = Walker(roots.stops, is_glibc)
        self._chains = Chains(self.walker, started)
        self._describer = Describer(roots.ownership, started)
        self._hints: list[str] = []  # the modules and registries that have held something
        self._registered: dict[str, int] = {}  # the id of each registry's newest entry, at the last look
        self._alone: set[str] = set()  # the containers for which all libraries have been searched
        self._growing: dict[str, tuple[Block, int]] = {}  # by a container's name: a block in it, and its id

    def begin_look(self, epoch: int) -> None:
        self._describer.begin_look(epoch)

    def near(
        self, sites: Sequence[Sequence[Block]], *, is_deep: bool = False, blocked: Sequence[object] = ()
    ) -> list[Found]:
        """From the user's own roots, and from the modules that have held something before.

        `is_deep` allows ten times the work.
        """
        blocks = by_address(sites)
        tiers = self._near_tiers(blocks, self._registries_in_use())
        tiers.append(Tier(self._roots.of_reports()))
        work = 10 * NEAR_WORK if is_deep else NEAR_WORK
        reached, is_finished = self.walker.walk(blocks, tiers, work, blocked=blocked)
        reached = to_their_owners(self.walker, without_bystanders(reached, self.ownership), tiers, work)
        reached = through_python_nodes(self.walker, blocks, reached, tiers[0], work, fewest=FEWEST_EPOCHS)
        return _Paths(self, reached, tiers).found(sites, _obstacle(is_finished))

    def everywhere(self, sites: Sequence[Sequence[Block]], *, is_collected: bool) -> list[Found]:
        roots, blocks = self._roots, by_address(sites)
        tiers = [
            Tier(self._of_user(roots.user_modules())),
            Tier(list(registries()), LIBRARIES_HOPS),
            *self._threads_tiers(),
            Tier(roots.of_reports()),
            Tier(roots.of_modules(roots.library_modules()), LIBRARIES_HOPS),
            Tier(roots.of_pytest, LIBRARIES_HOPS, heeds_stops=False),
        ]
        reached, is_finished = self.walker.walk(blocks, tiers, FULL_WORK, also_unrooted=is_collected)
        reached = around_stale_tensors(self.walker, reached, tiers[:1], _OWNERS_WORK)
        reached = to_their_graphs(self.walker, around_storages(self.walker, reached))
        # A library's native pointer may be stale, so these two have a better claim.
        sure = [each for each in reached if not is_unconfirmed(each)]
        sure += self._behind_each_owner(blocks, sure)
        sure += self._behind_the_unrooted(blocks, sure)
        if is_collected and (rest := unreached(blocks, sure)):
            sure += self._behind_what_was_handed_over(rest, tiers)
        reached = list({each.block.address: each for each in (*reached, *sure)}.values())
        reached = without_bystanders(reached, self.ownership)
        reached = through_python_nodes(self.walker, blocks, reached, tiers[0], _OWNERS_WORK, fewest=1)
        obstacle = (
            _obstacle(is_finished) if is_collected else "settling is switched off, so it may be garbage"
        )
        return _Paths(self, reached, tiers[:4]).found(sites, obstacle)

    def cycle(self, blocks: Sequence[Block], collect: Callable[[], int]) -> FoundCycle:
        """The one that holds most of them, in what `collect` would free."""
        blocks = by_address([blocks])
        large = (block.resident for block in blocks if block.kind not in SAMPLED)

        def behind(garbage: list[object]) -> list[Reached]:
            return self.walker.from_objects(blocks, garbage)

        return find_cycle(collect, min(large, default=0) // 2, behind, self._roots.ownership)

    def without_a_name(self, values: list[object]) -> list[object]:
        """Those that none of the user's variables leads to."""
        as_blocks = sorted(Block(id(each), 1, 1, BlockKind.OBJECT, 0, 0, NOWHERE) for each in values)
        ways = self.walker.walk(as_blocks, [Tier(self._of_user(self._roots.user_modules()), 0)])[0]
        named = {each.block.address for each in ways if not each.hops}
        return [each for each in values if id(each) not in named]

    def growing_container(self, name: str) -> object:
        """One that several epochs have added to. It is found again, since we keep none of the user's objects."""
        if name not in self._growing:
            return None
        block, container = self._growing.pop(name)
        reached = self.walker.walk([block], self._near_tiers([block], registries()))[0]
        return next((each for found in reached for each in found.objects if id(each) == container), None)

    def is_at_work(self, stack: Stack, epoch: int) -> bool:
        """Whether a thread that is older than that epoch is still in the function that made this allocation."""
        if not (stack.running and stack.frames):
            return False
        users = (each for each in reversed(stack.frames) if self.ownership.is_users(each.file))
        outermost = next(users, stack.frames[0])
        function = outermost.function.rpartition(".")[2]
        return any(
            root.thread and root.start.within == function and self._started.is_older(root.thread, epoch)
            for root in self._roots.of_threads()
        )

    def _near_tiers(self, blocks: list[Block], registered: Iterable[Root]) -> list[Tier]:
        roots, users, hints = self._roots, self._roots.user_modules(), self._hints
        stacks = {id(block.stack): block.stack for block in blocks}.values()
        files = {frame.file for stack in stacks for frame in stack.frames}
        likeliest = [name for name in users if name in hints or file_of(sys.modules.get(name)) in files]
        return [
            Tier(self._of_user(likeliest or users)),
            Tier(self._of_user(users)),
            Tier(list(registered), LIBRARIES_HOPS),
            *self._threads_tiers(),
            Tier(roots.of_modules(name for name in hints if name not in users), LIBRARIES_HOPS),
        ]

    def _threads_tiers(self) -> tuple[Tier, Tier]:
        """A library's thread is followed no further than its other objects."""
        roots = self._roots.of_threads()
        return (
            Tier([root for root in roots if root.owner == USER]),
            Tier([root for root in roots if root.owner != USER], LIBRARIES_HOPS),
        )

    def _of_user(self, modules: Iterable[str]) -> list[Root]:
        return [*self._roots.of_tests(), *self._roots.of_modules(modules)]

    def _registries_in_use(self) -> Iterator[Root]:
        """What libraries registered long ago leads to most of their objects, and waits for a full search."""
        for root in registries():
            newest = id(newest_entry(root.value))
            if root.name in self._hints or self._registered.get(root.name) != newest:
                yield root
            self._registered[root.name] = newest

    def describe(self, ways: list[Reached], paths: _Paths, blocked: Sequence[object] = ()) -> Described:
        """The ways lead through one container."""
        described = self._describer.describe(self._chains.of(ways, paths.tiers[0], paths.all))
        is_checked = described.holder.mechanism == "graph"  # by its own edges
        if described.is_old_entry and ways[0].root and all(each.hops for each in ways) and not is_checked:
            # An old entry may only have a stale pointer into what another object owns.
            blocks = sorted(each.block for each in ways)
            others = self.walker.walk(blocks, paths.tiers[:1], blocked=[*blocked, ways[0].objects[-1]])[0]
            if len(others) == len(ways):
                described, ways = (
                    self._describer.describe(self._chains.of(others, paths.tiers[0], others)),
                    others,
                )
        root, newest = ways[0].root, max((each.block for each in ways), key=lambda block: block.epoch)
        if root and (root.is_module or root.name in self._registered):
            self._hints = list(dict.fromkeys([root.name, *self._hints]))[:_MOST_HINTS]
        if root and described.is_shared:
            self._growing[described.holder.group] = newest, id(described.container)
        return described

    def beside_the_views(self, ways: list[Reached], paths: _Paths) -> list[Reached]:
        """The ways through what keeps the same storage whole, if anything does. A view of it then costs nothing."""
        again = self._still_held(ways, paths.tiers, [each.objects[-1] for each in ways])
        return again if 2 * bytes_of(again) > bytes_of(ways) else ways

    def to_the_carried_tensor(self, ways: list[Reached], paths: _Paths) -> list[Reached]:
        """The latest loss has all the turns only through a state that is carried along, which is what to detach."""
        rivals = [ways]
        while len(rivals) < MOST_SHARERS and len({id(each.objects[-1]) for each in rivals[-1]}) == 1:
            again = self._still_held(ways, paths.tiers[:2], [own[0].objects[-1] for own in rivals])
            if 2 * bytes_of(again) <= bytes_of(ways):
                break
            rivals.append(again)
        return max(rivals, key=lambda own: age_of(own[0].objects[-1]))

    def proven(self, ways: list[Reached], paths: _Paths, first: Described) -> Described:
        """Adds those that still have some of it when the walk may not pass the ones found so far."""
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
                return self.proven(ways, paths, outer)
            other = self.describe(again, _Paths(self, again, tiers), blocked) if again else None
            if other is None or other.holder.group == name:
                break
            also.append(other.holder.as_other())
            if other.keeper is None:
                break
            blocked.append(other.keeper)
        return first._replace(holder=dataclasses.replace(first.holder, also=tuple(also)))

    def _around_both(
        self, ways: list[Reached], again: list[Reached], paths: _Paths, first: Described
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
        reached = self.walker.walk(sorted(each.block for each in ways), tiers, work, blocked=blocked)[0]
        reached = around_stale_tensors(self.walker, reached, tiers, work, blocked)
        again = max(by_container(credible_beside(ways, reached)).values(), key=bytes_of, default=[])
        # A variable with the latest value alone keeps nothing from piling up.
        is_enough = bytes_of(again) > (1 - MOST_OF_IT) * bytes_of(ways) and epochs_of(again) >= min(
            epochs_of(ways), 2
        )
        return again if is_enough else []

    def _libraries_tiers(self) -> list[Tier]:
        modules = self._roots.of_modules(self._roots.library_modules())
        return [Tier(list(registries()), LIBRARIES_HOPS), Tier(modules, LIBRARIES_HOPS)]

    def _behind_each_owner(self, blocks: list[Block], reached: list[Reached]) -> list[Reached]:
        """Many large native objects use up one walk between them, so each that has some blocks gets its own."""
        owners = {id(each.objects[-1]): each for each in reached if each.hops and is_users(each)}
        tiers = [Tier([Root(FROM_C, each.objects[-1], "")]) for each in owners.values()]
        rest = unreached(blocks, reached)
        behind = self.walker.walk(rest, tiers, _OWNERS_WORK // len(tiers))[0] if tiers else []
        return [
            owners[id(each.objects[0])]._replace(block=each.block, hops=each.hops)
            for each in behind
            if is_native_alone(each)
        ]

    def _behind_the_unrooted(self, blocks: list[Block], reached: list[Reached]) -> list[Reached]:
        """They are the leak, so all that they lead to is theirs."""
        ends = {id(each.objects[-1]): each.objects[-1] for each in lost_objects(reached)}
        rest = unreached(blocks, reached)
        return self.walker.from_objects(rest, list(ends.values()), FULL_WORK) if ends and rest else []

    def _behind_what_was_handed_over(self, blocks: list[Block], tiers: list[Tier]) -> list[Reached]:
        """The user's objects are followed as far when a library keeps them as when the user does."""
        files = {frame.file for block in blocks for frame in block.stack.frames}
        return self.walker.through(blocks, self._roots.instances_from(files), tiers)


class _Paths:
    """The ways that one walk has found, as holders. Sites whose ways lead through one container share its holder."""

    def __init__(self, search: BlockSearch, reached: list[Reached], tiers: list[Tier]) -> None:
        self.all = reached
        self.tiers = tiers
        self._search = search
        self._by_address = {each.block.address: each for each in reached}
        self._holders: dict[tuple[int, int], Holder] = {}  # by the outermost container and the growing one
        self._unrooted: list[Holder] = []

    def found(self, sites: Sequence[Sequence[Block]], obstacle: str | None) -> list[Found]:
        if not core.can_peek():
            obstacle = "this system does not let the search follow native pointers"
        return [self._of_site(blocks)._replace(obstacle=obstacle) for blocks in sites]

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
        search, paths = self._search, self
        described, better = search.describe(ways, self), ways
        if described.holder.mechanism == "view":
            better = search.beside_the_views(ways, self)
        elif described.holder.mechanism == "graph" and epochs_of(ways) > 1:
            better = search.to_the_carried_tensor(ways, self)
        if better is not ways:
            ways, paths = better, _Paths(search, better, self.tiers)
            described = search.describe(ways, paths)
        if described.keeper is not None and len(self._holders) < _MOST_HOLDERS:
            described = search.proven(ways, paths, described)
        return id(described.container), described.holder

    def _without_a_root(self, key: int) -> Holder:
        """Those of a few lines are tried, since one may show what keeps them all."""
        if len(self._unrooted) >= _MOST_HOLDERS:
            return self._unrooted[0]
        lines = grouped(by_container(self.all)[key], lambda each: hash(each.block.stack.frames)).values()
        largest = sorted(lines, key=bytes_of, reverse=True)[:_MOST_HOLDERS]
        tried = (self._search.describe(ways, self).holder for ways in largest)
        first = next(tried)
        telling = (each for each in itertools.chain([first], tried) if each.mechanism != "lost_reference")
        self._unrooted.append(next(telling, first))
        return self._unrooted[-1]


def _may_be_shared(ways: list[Reached], container: object) -> bool:
    """Whether several epochs have, somewhere behind the container, an object with a second reference."""
    shared = (each for each in ways if id(container) in map(id, each.objects[: -each.sole - 1]))
    return epochs_of(shared) > 1


def _obstacle(is_finished: bool) -> str | None:
    return None if is_finished else "there are too many objects to search them all"
