"""Sums and groups of the ways that a walk has found, each from a root to a block."""

from __future__ import annotations

import collections
import itertools
import types
from collections.abc import Callable, Iterable, Sequence

from ..._model.allocations import Block
from ..thresholds import MOST_OF_IT
from .describe import outermost_container
from .walker import Reached, size_of

_SUSPENDED = (types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType)


def by_container(ways: Iterable[Reached]) -> dict[int, list[Reached]]:
    """Objects that no root leads to are taken together by their type."""
    return grouped(
        ways,
        lambda each: (
            outermost_container(each.root, each.objects) if each.root else id(type(each.objects[-1]))
        ),
    )


def of_the_main_variable(ways: list[Reached]) -> list[Reached]:
    """If one has most of them. Another may have only the latest value, as the tail of a linked list does."""
    variables = grouped(
        ways, lambda each: id(each.objects[: 1 + bool(each.root and each.root.is_module)][-1])
    )
    return next((own for own in variables.values() if 2 * bytes_of(own) > bytes_of(ways)), ways)


def of_the_main_local(ways: Sequence[Reached]) -> Sequence[Reached]:
    """The same among the locals of a thread or a task, where a loop's variable has the latest job."""
    newest = max(ways, key=lambda each: each.block.epoch)
    groups = grouped(ways, _local_on).values() if _local_on(newest) else ()
    return next((own for own in groups if 2 * bytes_of(own) > bytes_of(ways)), ways)


def _local_on(way: Reached) -> int:
    """The id of the innermost local of a thread, a task or a generator that the way passes, or 0."""
    pairs = reversed(list(itertools.pairwise(way.objects)))
    of_a_thread = id(way.objects[0]) if way.root and way.root.thread else 0
    return next((id(value) for frame, value in pairs if issubclass(type(frame), _SUSPENDED)), of_a_thread)


def passed_by_most(ways: Sequence[Reached]) -> set[int]:
    """The ids of the objects that lead to nearly all of the bytes."""
    behind = collections.Counter[int]()
    # A linked list has thousands of long ways to blocks of one size, and those are counted in C.
    for size, own in grouped(ways, lambda each: each.block.resident).items():
        passed = collections.Counter(map(id, itertools.chain.from_iterable(each.objects for each in own)))
        behind.update({value: count * size for value, count in passed.items()})
    least = MOST_OF_IT * bytes_of(ways)
    return {value for value, size in behind.items() if size >= least}


def grouped(ways: Iterable[Reached], key: Callable[[Reached], int]) -> dict[int, list[Reached]]:
    groups: dict[int, list[Reached]] = collections.defaultdict(list)
    for each in ways:
        groups[key(each)].append(each)
    return groups


def bytes_of(ways: Iterable[Reached]) -> int:
    return size_of(each.block for each in ways)


def epochs_of(ways: Iterable[Reached]) -> int:
    return len({each.block.epoch for each in ways})


def unreached(blocks: list[Block], reached: list[Reached]) -> list[Block]:
    found = {each.block.address for each in reached}
    return [block for block in blocks if block.address not in found]
