"""Finds the Python objects that hold the blocks of some sites. It is bounded by work, never by the clock."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from ..._inspection import file_of
from ..._model.allocations import SAMPLED, Block, BlockKind
from ..._model.stack import NOWHERE, Stack
from ..thresholds import FEWEST_EPOCHS, MOST_OF_IT
from .classes import newest_entry
from .describe import Described
from .garbage import FoundCycle, find_cycle
from .naming import Found, Namer, Paths
from .owners import USER
from .python_nodes import through_python_nodes
from .roots import FROM_C, Root, Roots, of_the_running_loop, registries
from .stale import (
    HOPS_TO_DATA,
    around_stale_tensors,
    around_storages,
    is_native_alone,
    is_unconfirmed,
    is_users,
    lost_objects,
    through_older_graphs,
    to_their_graphs,
    to_their_owners,
    without_bystanders,
)
from .started import Started
from .walker import (
    FULL_WORK,
    LIBRARIES_HOPS,
    NEAR_WORK,
    Reached,
    Tier,
    Walker,
    by_address,
    size_of,
)
from .ways import unreached

_MOST_HINTS = 8
_OWNERS_WORK = FULL_WORK // 4  # each block that is read on the way must be remembered


class BlockSearch:
    def __init__(self, roots: Roots, started: Started, *, is_glibc: bool, is_in_a_loop: bool = False) -> None:
        """In a loop, it is given only blocks of the open window."""
        self.ownership = roots.ownership
        self._roots = roots
        self._started = started
        self.walker = Walker(roots.stops, is_glibc)
        if is_in_a_loop:
            self.walker = self.walker._replace(impossible=partial(through_older_graphs, started))
        self._namer = Namer(self.walker, roots, started, self._remember)
        self._hints: list[str] = []  # the modules and registries that have held something
        self._registered: dict[str, int] = {}  # the id of each registry's newest entry, at the last look
        self._growing: dict[str, tuple[Block, int]] = {}  # by a container's name: a block in it, and its id

    def begin_look(self, epoch: int) -> None:
        self._namer.begin_look(epoch)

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
        reached: list[Reached] = []
        is_finished = True
        if self._roots.locals and len(tiers[1].roots) > 2 * len(tiers[0].roots):
            reached = self._close_at_hand(sites, blocks, tiers[0], blocked)
        if not reached:
            reached, is_finished = self.walker.walk(blocks, tiers, work, blocked=blocked)
        reached = to_their_owners(self.walker, without_bystanders(reached, self.ownership), tiers, work)
        reached = through_python_nodes(self.walker, blocks, reached, tiers[0], work, fewest=FEWEST_EPOCHS)
        return Paths(self._namer, reached, tiers).found(sites, _obstacle(is_finished))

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
        return Paths(self._namer, reached, tiers[:4]).found(sites, obstacle)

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

    def _close_at_hand(
        self, sites: Sequence[Sequence[Block]], blocks: list[Block], tier: Tier, blocked: Sequence[object]
    ) -> list[Reached]:
        """The short ways from the first tier, if they have nearly all of each of a loop's sites.

        Its newest block is often still on its way. In a library's own checkout, a wider search would go through
        hundreds of modules for that one.
        """
        short = tier._replace(most_hops=HOPS_TO_DATA)
        ways = {each.block: each for each in self.walker.walk(blocks, [short], blocked=blocked)[0]}
        is_enough = all(size_of(filter(ways.__contains__, own)) >= MOST_OF_IT * size_of(own) for own in sites)
        return list(ways.values()) if is_enough else []

    def _near_tiers(self, blocks: list[Block], registered: Iterable[Root]) -> list[Tier]:
        roots, users, hints = self._roots, self._roots.user_modules(), self._hints
        stacks = {id(block.stack): block.stack for block in blocks}.values()
        files = {frame.file for stack in stacks for frame in stack.frames}
        likeliest = [name for name in users if name in hints or file_of(sys.modules.get(name)) in files]
        return [
            Tier(self._of_user(likeliest or users)),
            Tier(self._of_user(users)),
            Tier([*registered, *of_the_running_loop()], LIBRARIES_HOPS),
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

    def _remember(self, ways: list[Reached], described: Described) -> None:
        """Later searches start where a holder was found."""
        root, newest = ways[0].root, max((each.block for each in ways), key=lambda block: block.epoch)
        if root and (root.is_module or root.name in self._registered):
            self._hints = list(dict.fromkeys([root.name, *self._hints]))[:_MOST_HINTS]
        if root and described.is_shared:
            self._growing[described.holder.group] = newest, id(described.container)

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


def _obstacle(is_finished: bool) -> str | None:
    return None if is_finished else "there are too many objects to search them all"
