"""From the shortest paths to some blocks, to the chain of references that explains them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..._model.allocations import Block
from ..._model.edges import Edge, Via
from ..._model.stack import without_offsets
from .classes import attributes, newest_entry
from .describe import Chain, outermost_container
from .owners import LIBRARY
from .referrers import from_the_top
from .roots import Root
from .started import Started
from .walker import LIBRARIES_HOPS, Reached, Tier, Walker, is_most_of
from .ways import bytes_of, of_the_main_local, passed_by_most


class Chains:
    def __init__(self, walker: Walker, started: Started) -> None:
        self._walker = walker
        self._started = started

    def of(self, ways: Sequence[Reached], users: Tier, every: Sequence[Reached]) -> Chain:
        """The chain to the largest of the newest blocks. `every` is all that the walk found."""
        ways = of_the_main_local(ways)
        # A stale pointer may lead to a newer block that the container does not have yet.
        typed = [each for each in ways if not each.hops]
        block, root, objects, hops, _ = max(
            typed if 2 * bytes_of(typed) > bytes_of(ways) else ways, key=_newness
        )
        behind = sum(each.block.resident for each in every if each.objects[-1] is objects[-1])
        if root is None:
            siblings = [each.block for each in every if each.block.stack.frames == block.stack.frames]
            objects = from_the_top(objects, ours={id(each.objects) for each in every})
            root, objects = self._above(objects, block, users, siblings)
            return Chain(root, objects, block.size, behind, block.epoch)
        if hops:
            guesses = (each for each in every if each.hops and each.block.stack.frames == block.stack.frames)
            blocks = sorted({block, max(guesses, key=_newness).block})
            block, objects = self._through_the_newest_entry(root, objects, blocks) or (block, objects)
        older = [each for each in every if each.block.epoch < block.epoch and each.objects[0] is objects[0]]
        shared = {id(value) for each in older for value in each.objects[: len(objects)]}
        line = without_offsets(block.stack.frames[:1])
        alike = (each for each in older if without_offsets(each.block.stack.frames[:1]) == line)
        oldest = min(alike, key=lambda each: each.block.epoch, default=None)
        link = _link(objects, oldest.objects) if oldest else ()
        return Chain(
            root, objects, block.size, behind, block.epoch, shared, link, passed_by_most(ways), hops > 0
        )

    def _above(
        self, objects: list[object], block: Block, users: Tier, siblings: Sequence[Block]
    ) -> tuple[Root, list[object]]:
        """Finds a root for objects that no Python object refers to. One of the user's may, through native memory."""
        top = block._replace(address=id(objects[0]), size=1)
        for found in self._walker.walk([top], [users._replace(most_hops=LIBRARIES_HOPS)])[0]:
            if found.root and found.objects[-1] is not objects[0]:
                return found.root, found.objects + objects
        # atexit reveals only a count of its functions. So blame it only if that rose with most of the line's
        # cohorts.
        registered = [each for each in siblings if self._started.has_registered_at_exit(each.epoch)]
        is_at_exit = is_most_of(registered, siblings) and (
            callable(objects[0]) or any(type(objects[0]) is kind for kind in (tuple, dict, list))
        )
        return Root(Edge(Via.ATEXIT if is_at_exit else Via.C_CODE), objects[0], LIBRARY), objects

    def _through_the_newest_entry(
        self, root: Root, objects: list[object], blocks: list[Block]
    ) -> tuple[Block, list[object]] | None:
        """The newest of the blocks that the container's newest entry leads to, and the path through that.

        An older entry, or any other object, may have a stale pointer that makes a shorter path.
        """
        container = outermost_container(root, objects)
        for index, (value, entry) in enumerate(itertools.pairwise(objects)):
            if id(value) == container and id(newest := newest_entry(value)) not in (id(entry), container):
                way = max(self._walker.from_objects(blocks, [newest]), key=_newness, default=None)
                return way and (way.block, [*objects[: index + 1], *way.objects])
        return None


def _newness(way: Reached) -> tuple[int, int]:
    return way.block.epoch, way.block.size


def _link(newest: list[object], oldest: list[object]) -> Sequence[object]:
    """The way from the newest value to an older one, if that is how the older one is held.

    The longer path then begins like the shorter one, and ends in objects of the same types.
    """
    newest, oldest = _without_own_dicts(newest), _without_own_dicts(oldest)
    common = sum(
        1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], zip(newest, oldest, strict=False))
    )
    ends = zip(reversed(newest), reversed(oldest), strict=False)
    alike = sum(1 for _ in itertools.takewhile(lambda pair: type(pair[0]) is type(pair[1]), ends))
    start = len(newest) - alike
    return oldest[start : len(oldest) - alike + 1] if len(oldest) > len(newest) and start < common else ()


def _without_own_dicts(objects: list[object]) -> list[object]:
    """Drops instances' dicts. One is created when first looked at, which makes a chain longer than its siblings'."""
    return [
        objects[0],
        *(each for above, each in itertools.pairwise(objects) if attributes(above) is not each),
    ]
