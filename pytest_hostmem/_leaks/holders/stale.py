"""Native pointers are untyped, so one may be left over from a freed object. These rules tell which to believe."""

from __future__ import annotations

from collections.abc import Sequence

from ..._model.allocations import Block
from .buffers import contents, reader_for
from .classes import is_named
from .owners import LIBRARY, PYTEST, USER
from .roots import FROM_C, Root
from .walker import Reached, Tier, Walker, is_most_of
from .ways import bytes_of, epochs_of, grouped, unreached

_MOST_RIVALS = 3  # each takes a walk of its own
_MOST_DETOURS = 8
# These point to torch's allocators, which list every block.
_HANDLES = ("torch.CUDAGraph", "torch.MemPool", "torch.Stream", "torch.Event", "torch.Generator")
_HOPS_TO_DATA = 2  # of a torch tensor


def credible(ways: list[Reached], blocks: Sequence[Block]) -> list[Reached]:
    """Pointers in untyped memory count only if one kind of owner has them for most of the site."""
    typed = [each for each in ways if not each.hops]
    rest = unreached(list(blocks), typed)
    kinds = grouped(
        (each for each in ways if each.hops),
        lambda each: 0 if each.root and each.root.owner == USER else id(type(each.objects[-1])),
    )
    believed = (own for own in kinds.values() if is_most_of([each.block for each in own], rest))
    return [*typed, *(each for own in believed for each in own)]


def is_as_sure(second: Reached, first: Reached) -> bool:
    """A native pointer that the first way did not need may be stale. pytest lets go by itself."""
    if second.root is None or second.root.owner == PYTEST:
        return False
    is_direct = second.root.owner == USER and second.hops <= first.hops
    return is_direct or second.objects[-1] is first.objects[-1]


def without_shortcuts(
    walker: Walker, blocks: list[Block], ways: list[Reached], tier: Tier, work: int
) -> list[Reached]:
    """A stale pointer into a long native chain reaches its older part first, but the true owner reaches more."""
    ends = grouped((each for each in ways if each.hops), lambda each: id(each.objects[-1]))
    rivals = sorted(ends.values(), key=bytes_of, reverse=True)[:_MOST_RIVALS]
    if len(rivals) < 2 or epochs_of(rivals[0]) < 2:
        return ways

    def alone(way: Reached) -> list[Reached]:
        from_its_end = tier._replace(roots=[Root(FROM_C, way.objects[-1], "")])
        own = walker.walk(blocks, [from_its_end], work)[0]
        return [way._replace(block=each.block, hops=each.hops) for each in own if len(each.objects) == 1]

    best = {each.block: each for each in max((alone(own[0]) for own in rivals), key=bytes_of)}
    return [best.get(each.block, each) if each.hops else each for each in ways]


def around_leaf_tensors(walker: Walker, ways: list[Reached], tiers: list[Tier], work: int) -> list[Reached]:
    """An input or a parameter can have a stale pointer into the graph that uses it, and a handle too."""
    blocked: list[object] = []
    for _ in range(_MOST_DETOURS):
        if not (stale := {each.block: each.objects[-1] for each in ways if _is_beyond_its_tensor(each)}):
            break
        blocked += stale.values()
        ways = [each for each in ways if each.block not in stale]
        ways += walker.walk(list(stale), tiers, work, blocked=blocked)[0]
    return ways


def _is_beyond_its_tensor(way: Reached) -> bool:
    """On a device, one without a graph has only its own block and its gradient's. A handle has none."""
    block, tensor = way.block, way.objects[-1]
    if block.memory == "host" or way.hops <= _HOPS_TO_DATA:
        return False
    if is_named(tensor, *_HANDLES):
        return True
    while is_named(tensor, "torch.Tensor") and (reader := reader_for(type(tensor))):
        own, beside = contents(tensor, reader)
        if own is None or 0 <= own.address - block.address < block.size:
            return False
        if (tensor := beside[0]) is None:
            return True
    return False


def is_unconfirmed(way: Reached) -> bool:
    """A native pointer from a library's object may be stale."""
    return bool(way.hops and way.root and way.root.owner == LIBRARY)
