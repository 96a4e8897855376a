"""The rule for one test, whose epochs are slices: a loop's turns, cut by how much they allocate."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from .._model.accumulation import Accumulation
from .._model.kinds import Cause
from .caches import is_known_cache
from .history import History
from .known import known_of
from .rule import lets_go
from .thresholds import FEWEST_EPOCHS, FEWEST_SLICES, LARGE_POOL, PACED_BY_OBJECTS, WORTH_SAYING_IN_A_TEST

MOST_SITES = 5  # of one accumulation


class Piled(Protocol):
    """What piled up at one line, in the test's process or in a child."""

    @property
    def bytes(self) -> int: ...

    @property
    def is_garbage(self) -> bool: ...

    @property
    def are_objects(self) -> bool: ...

    @property
    def is_collector_off(self) -> bool: ...


P = TypeVar("P", bound=Piled)


class Top(NamedTuple):
    """The highest point of a pile, and how it got there."""

    bytes: int
    is_bounded: bool  # old blocks died as new ones came
    falls_in: int | None = None  # the slice in which it began to go, apart from temporaries
    is_renewed: bool = False  # each turn copies all of it, and adds some


def top_of(history: History) -> Top | None:
    """The pile's top, or `None` if nothing piled up. What is freed as the loop ends does not make it bounded."""
    levels = dict(_levels(history))
    piled = [
        now for now, alive in levels.items() if len(alive) >= FEWEST_SLICES and 2 * max(alive) <= sum(alive)
    ]
    if not piled:
        return _renewed([sum(alive) for now, alive in levels.items() if history.born.get(now)])
    top = max(piled, key=lambda now: sum(levels[now]))
    highest = sum(levels[top])
    end = next((now for now, alive in levels.items() if now > top and 2 * sum(alive) < highest), None)
    births = sorted(history.born)
    falls = (when for when, born, _ in history.deaths if when > top and not _is_temporary(births, born, when))
    return Top(
        highest, lets_go(_while_it_rose(_since_it_was_emptied(history, top), end)), min(falls, default=None)
    )


def _levels(history: History) -> Iterator[tuple[int, list[int]]]:
    """After each slice, the bytes of each cohort that is alive."""
    changes: dict[int, list[tuple[int, int]]] = {now: [(now, size)] for now, size in history.born.items()}
    for when, born, size in history.deaths:
        changes.setdefault(when, []).append((born, -size))
    alive: dict[int, int] = {}
    for now in sorted(changes):
        for born, size in changes[now]:
            if (left := alive.pop(born, 0) + size) > 0:
                alive[born] = left
        yield now, list(alive.values())


def _renewed(sizes: list[int]) -> Top | None:
    """The top of a value that each iteration copies and extends.

    A slice can be cut while both copies are live, so its growth is read from the lowest of the later levels.
    """
    lows = list(itertools.accumulate(reversed(sizes), min))
    if len(set(lows)) < 2 * FEWEST_SLICES or lows[0] < FEWEST_SLICES * lows[-1]:
        return None
    return Top(lows[1], is_bounded=False, is_renewed=True)


def _since_it_was_emptied(history: History, top: int) -> History:
    """Leaves out the blocks that were all gone when those of the top began, as after a reset that ends a warm-up."""
    start = min(History([], history.born, [each for each in history.deaths if each[0] <= top]).alive())
    if any(born < start < when - 1 for when, born, _ in history.deaths):
        return history
    born = {each: size for each, size in history.born.items() if each >= start}
    return History([], born, [each for each in history.deaths if each[1] >= start])


def _while_it_rose(history: History, end: int | None) -> History:
    """The history before `end`, without the temporaries that happened to be live when a slice was cut."""
    births = sorted(each for each in history.born if end is None or each < end)
    rising = History([], {each: history.born[each] for each in births})
    for when, born, size in history.deaths:
        if when >= births[-1]:
            continue
        if _is_temporary(births, born, when):
            rising.born[born] -= size
        else:
            rising.deaths.append((when, born, size))
    rising.born = {each: size for each, size in rising.born.items() if size > 0}
    return rising


def _is_temporary(births: list[int], born: int, died: int) -> bool:
    return bisect.bisect_left(births, died) - bisect.bisect_left(births, born) < FEWEST_EPOCHS


def is_paced(garbage: float, objects: float) -> bool:
    """Whether Python's collector keeps up with so many bytes of garbage, of which `objects` are small objects."""
    return garbage - objects <= PACED_BY_OBJECTS * objects


def without_paced_garbage(piles: Sequence[P]) -> list[P]:
    """Leaves out the garbage that was made while Python's collector was on, if that keeps up with it."""
    garbage = [pile for pile in piles if pile.is_garbage and not pile.is_collector_off]
    objects = sum(pile.bytes for pile in garbage if pile.are_objects)
    if is_paced(sum(pile.bytes for pile in garbage), objects):
        return [pile for pile in piles if not pile.is_garbage or pile.is_collector_off]
    return list(piles)


def is_worth_reporting(
    pile: Accumulation, *, was_seen_held: bool, is_refilled: bool, was_stopped: bool
) -> bool:
    """If the limit or Ctrl-C stopped the test, even its own results are reported."""
    if pile.bytes < (LARGE_POOL if is_known_cache(pile.sites[0]) else WORTH_SAYING_IN_A_TEST):
        return False
    return was_stopped or _is_a_fault(pile, was_seen_held=was_seen_held, is_refilled=is_refilled)


def _is_a_fault(pile: Accumulation, *, was_seen_held: bool, is_refilled: bool) -> bool:
    """Tells a leak from a test that collects its own results on purpose."""
    holder, stays = pile.holder, 2 * pile.stays >= pile.bytes
    if holder is None:
        return stays or pile.cause == Cause.CYCLE
    if known_of(holder).holds_more_than_it_shows:
        return True
    if holder.owner == "pytest" and holder.mechanism is None:
        return False
    if (holder.owner == "user" or known_of(holder).is_a_result) and not known_of(holder).keeps_unasked:
        # What was stored only after the loop is one value, such as a table that a comprehension has built.
        return stays and was_seen_held
    return stays or not is_refilled


def one_for_each_cure(piles: Sequence[Accumulation]) -> tuple[Accumulation, ...]:
    """Joins what piled up in one object and has one cure, such as a metric's two lists."""
    alike: dict[Hashable, list[Accumulation]] = {}
    for index, pile in enumerate(piles):
        holder = pile.holder
        key = (
            (pile.memory, holder.inside, holder.mechanism, holder.reset)
            if holder and holder.inside
            else index
        )
        alike.setdefault(key, []).append(pile)
    return tuple(map(_joined, alike.values()))


def _joined(piles: Sequence[Accumulation]) -> Accumulation:
    sites = itertools.chain.from_iterable(itertools.zip_longest(*(pile.sites for pile in piles)))
    return replace(
        piles[0],
        bytes=sum(pile.bytes for pile in piles),
        sites=tuple(filter(None, sites))[:MOST_SITES],
        stays=sum(pile.stays for pile in piles),
        step_bytes=sum(pile.step_bytes or 0 for pile in piles) or None,
    )
