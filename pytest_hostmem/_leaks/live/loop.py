"""Follows one test while its memory piles up, and looks for the holders while its frames are alive."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ..._host import system
from ..._model.accumulation import StepLevel
from ..._model.allocations import Block, BlockKind
from ..._model.edges import Edge
from ..._model.holder import Holder
from ..._native import core
from ..holders.graphs import cacheable_by_autocast, threads_in_backward
from ..holders.naming import Found
from ..holders.owners import USER
from ..holders.python_nodes import contexts_with
from ..holders.roots import FROM_C, Named, Roots
from ..holders.search import BlockSearch
from ..known import known_of
from ..piles import Top, top_of
from ..thresholds import FEWEST_EPOCHS, FEWEST_SLICES, FINEST_BUDGET, WORTH_SAYING_IN_A_TEST
from .contexts import Contexts
from .marked_steps import MarkedSteps
from .slices import Pile, Slices
from .turns import (
    ITERATOR,
    UNFINISHED,
    long_bystanders,
    position,
    unfinished_graphs,
    unnamed_values,
    users_locals,
)

_MOST_SLICES = 2000
_MOST_PILES = 64  # in one look


@dataclass(slots=True, eq=False, repr=False)
class Loop:
    slices: Slices
    roots: Roots
    search: BlockSearch
    on_look: Callable[[Loop], None]
    steps: MarkedSteps | None = None
    holders: dict[Pile, Holder | None] = field(default_factory=dict)  # as the latest look found them
    _in_backward: set[int] = field(default_factory=set)  # the slices that ended in a backward pass
    _contexts: dict[Pile, Contexts] = field(default_factory=dict)
    _whole_results: set[Pile] = field(default_factory=set)  # as a comprehension was seen to collect them
    _uncollected: set[int] = field(default_factory=set)  # the slices that ended with the collector off
    _states: dict[int, Hashable] = field(default_factory=dict)  # by thread
    _looked_at: int = 0  # the piles' bytes at the latest look
    _is_waiting: bool = False  # a look is put off until the user's code runs
    _patience: int = 2000  # how many more allocations a look may be put off for

    def on_due(self) -> None:
        """Called when the tracker has seen a pile rise or fall."""
        if not (here := position(self.roots.ownership)):
            return
        thread = system.thread_ident()
        is_a_turn = here.is_in_users_code or here.is_in_new_call or here.state != self._states.get(thread)
        if self._is_waiting and self._patience and not is_a_turn:
            self._patience -= 1
            core.ask_again()
        self._states[thread] = here.state
        if here.is_in_backward:
            self._in_backward.add(self.slices.now)
        if (is_a_turn or here.is_in_backward) and self.slices.count < _MOST_SLICES:
            self._cut()
            if not here.is_in_backward:
                self._look_if_due(is_in_users_code=here.is_in_users_code)

    def on_step(self, level: Callable[[int], StepLevel], budget: float | None, *, is_last: bool) -> None:
        """Cuts a slice at a marked step. `is_last` says that the loop is over, or has not begun."""
        steps = self.steps = self.steps or MarkedSteps(self.slices)
        self._cut(is_exact=budget is not None)
        steps.note(level(steps.count))
        self._look_if_due(is_in_users_code=True)
        # A `break` would come without warning, so a broken budget cannot wait for the end.
        if budget is not None and (is_last or len(steps.levels) % FEWEST_SLICES == 0):
            growth = steps.growth()
            unseen = sum(size for pile, size in growth.items() if not self.holders.get(pile))
            total, piled = sum(growth.values()), sum(pile.bytes for pile in growth)
            # An early look may have found a cache that was still filling, so it is repeated at each doubling.
            if total > max(budget, FINEST_BUDGET) and (2 * unseen > total or piled >= 2 * self._looked_at):
                self._looked_at = max(self._looked_at, piled)
                self._look(list(growth))

    def _cut(self, *, is_exact: bool = False) -> None:
        if system.is_collector_off():
            self._uncollected.add(self.slices.now)
        ending, before = self.slices.now, threads_in_backward()
        self.slices.cut(is_exact=is_exact)
        # Another thread can cut a slice during the test's backward pass, which may also begin or end meanwhile.
        if threading.main_thread().ident in before | threads_in_backward():
            self._in_backward.add(ending)
        for contexts in self._contexts.values():
            contexts.check()

    def is_collector_off(self, pile: Pile) -> bool:
        """Whether most of the pile was made while the user had Python's collector off."""
        born = pile.history.born
        return 2 * sum(born.get(each, 0) for each in self._uncollected) > sum(born.values())

    def is_activations(self, pile: Pile, top: Top) -> bool:
        """Whether a backward pass used the pile. Its contexts can then last while the next graph is built."""
        used = self._contexts[pile].used_at if pile in self._contexts else 0
        return top.falls_in in self._in_backward or (top.bytes < FEWEST_EPOCHS * used and not pile.alive)

    def holder_of(self, pile: Pile) -> Holder | None:
        """A look may have seen its blocks before they were set apart."""
        return self.holders.get(pile) or self.holders.get(pile.whole or pile)

    def tops(self) -> dict[Pile, Top]:
        piles = (pile for pile in self.slices.piles.values() if len(pile.history.born) >= FEWEST_SLICES)
        return {pile: top for pile in piles if (top := self._top_of(pile))}

    def _top_of(self, pile: Pile) -> Top | None:
        if pile.is_a_buffer:  # of several lines that add to one, the last to resize it has it
            return Top(pile.bytes, is_bounded=False) if pile.may_be_rising() else None
        if not (top := top_of(pile.history)) or pile.is_sampled or top.is_renewed:
            return top
        # It went on rising after the last slice. But the tracker counts a stack's small blocks with its large ones.
        sampled = (other for other in self.slices.piles.values() if other.is_sampled)
        if any(not other.keys.keys().isdisjoint(pile.keys) for other in sampled):
            return top
        return top._replace(bytes=max(top.bytes, self.slices.counts_of(pile).highest))

    def rising(self) -> list[Pile]:
        return [pile for pile in self.slices.piles.values() if pile.may_be_rising()]

    def _look_if_due(self, *, is_in_users_code: bool) -> None:
        """Looks for holders well before a finding is due, and again at each doubling.

        The loop can end at any time, and its locals go with it.
        """
        rising = self.rising()
        size, unseen = (
            sum(pile.bytes for pile in rising),
            sum(p.bytes for p in rising if p not in self.holders),
        )
        least = WORTH_SAYING_IN_A_TEST // 2
        if not (self._is_waiting or unseen >= least or size >= max(2 * self._looked_at, least)):
            return
        unheld = [pile for pile in rising if not self.holders.get(pile)]
        # During a library's call, the value that it is copying is in its own locals. So wait for the next
        # iteration.
        is_renewed = any(len(pile.alive) < FEWEST_SLICES for pile in unheld)
        self._is_waiting = is_renewed and not (is_in_users_code or self._is_waiting) and self._patience > 0
        if self._is_waiting:
            self._patience -= 1
            core.ask_again()
        else:
            self._looked_at = size
            self._look([pile for pile in rising if _may_change(self.holders.get(pile))])
            self.on_look(self)

    def _look(self, piles: list[Pile]) -> None:
        self.holders = dict.fromkeys(piles) | self.holders
        blocks = self.slices.blocks_of(sorted(piles, key=lambda pile: -pile.bytes)[:_MOST_PILES])
        if not blocks:
            return
        self.search.begin_look(self.slices.epoch)
        ownership = self.roots.ownership
        rest = self._search_from(users_locals(ownership), blocks)
        if rest and (bystanders := long_bystanders(ownership)):
            rest = self._search_from(users_locals(ownership), rest, blocked=bystanders)
        rest = self._look_without_names(rest)
        # Last, since a thread that goes on meanwhile can notice our references to its locals.
        whole = min(sum(pile.bytes for pile in blocks), WORTH_SAYING_IN_A_TEST)
        if 2 * sum(pile.bytes for pile in rest) > whole and threading.active_count() > 1:
            self._search_from(users_locals(ownership), rest, with_threads=True)

    def _look_without_names(self, blocks: dict[Pile, list[Block]]) -> dict[Pile, list[Block]]:
        """Searches what the running statement is working with. That is slow, so it leaves out what it can."""
        ownership = self.roots.ownership
        rest = {
            pile: own
            for pile, own in blocks.items()
            if pile.kind != BlockKind.OBJECT and pile not in self._whole_results
        }
        if rest and (unnamed := unnamed_values(ownership)):
            rest = self._search_from(unnamed, rest)
        if rest:
            graphs = unfinished_graphs(ownership, sum(pile.bytes for pile in rest))
            rest = self._search_from_tensors(UNFINISHED, graphs, rest)
        if rest:
            self._search_from_tensors(FROM_C, cacheable_by_autocast(), rest)
        return {
            pile: own
            for pile, own in blocks.items()
            if not (self.holders[pile] or pile in self._whole_results)
        }

    def _search_from_tensors(
        self, start: Edge, tensors: list[object], blocks: dict[Pile, list[Block]]
    ) -> dict[Pile, list[Block]]:
        """It leaves out those that have a name, since only a stale pointer leads from them to these piles."""
        if tensors:
            with self._with_locals(users_locals(self.roots.ownership)):
                tensors = self.search.without_a_name(tensors)
        return self._search_from([(start, each) for each in tensors], blocks) if tensors else blocks

    @contextlib.contextmanager
    def _with_locals(self, named: list[Named], *, with_threads: bool = False) -> Iterator[None]:
        self.roots.locals, self.roots.has_threads = named, with_threads
        try:
            yield
        finally:
            self.roots.locals, self.roots.has_threads = [], True

    def _search_from(
        self,
        named: list[Named],
        blocks: dict[Pile, list[Block]],
        blocked: Sequence[object] = (),
        *,
        with_threads: bool = False,
    ) -> dict[Pile, list[Block]]:
        """Notes the holders that it finds, and returns the piles without one."""
        sites, rest = [_as_of_several_turns(own) for own in blocks.values()], {}
        with self._with_locals(named, with_threads=with_threads):
            found = self.search.near(sites, is_deep=True, blocked=blocked)
        for pile, own in zip(blocks, found, strict=True):
            holder = own.holders[0] if own.holders and 2 * _held(own) >= pile.bytes else None
            if holder and (holder.root not in (UNFINISHED, ITERATOR) or _is_by_accident(holder)):
                self.holders[pile] = holder
            elif holder:
                self._whole_results.add(pile)
            else:
                rest[pile] = blocks[pile]
        unwatched = (pile for pile in blocks if pile not in self._contexts)
        graphs = [pile for pile in unwatched if (known := self.holders[pile]) and known.mechanism == "graph"]
        for pile, contexts in zip(graphs, contexts_with([blocks[pile] for pile in graphs]), strict=True):
            self._contexts[pile] = Contexts(pile, contexts)
        return rest


def _is_by_accident(holder: Holder) -> bool:
    """Whole values in a result that is being built, or on their way through an iterator, say nothing of a leak."""
    known = known_of(holder)
    return known.holds_more_than_it_shows or bool(known.inside and known.keeps_unasked)


def _may_change(holder: Holder | None) -> bool:
    """A plain container can be only the first entry of the one that grows, and a library's object only its start."""
    if holder is None or holder.root == UNFINISHED:
        return True
    return holder.mechanism == "library_object" or (holder.owner == USER and holder.mechanism is None)


def _held(found: Found) -> int:
    """In a chain or a tuple of the user's each block has a path of its own, and the newest stands for them all."""
    return found.bytes if found.holders[0].owner == USER else sum(each.bytes for each in found.holders)


def _as_of_several_turns(blocks: list[Block]) -> list[Block]:
    """Spreads the blocks over two epochs if the latest iteration has copied them all.

    The search takes the container that several epochs share as the one that grows.
    """
    if len({block.epoch for block in blocks}) >= FEWEST_EPOCHS:
        return blocks
    return [block._replace(epoch=block.epoch - index % 2) for index, block in enumerate(blocks)]
