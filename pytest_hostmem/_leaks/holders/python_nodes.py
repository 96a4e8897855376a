"""The parts of an autograd graph that are Python objects. The walk follows no native pointer back into those."""

from __future__ import annotations

import gc
import sys
import types

from ..._inspection import is_a, namespace
from ..._model.allocations import Block, BlockKind
from .classes import attributes
from .stale import has_a_graph, to_their_owners
from .walker import NEAR_WORK, Reached, Tier, Walker


def through_python_nodes(
    walker: Walker, blocks: list[Block], users: Tier, work: int, *, fewest: int
) -> list[Reached]:
    """The ways from the user's graphs to blocks that a custom Function, a checkpoint or compiled code has saved.

    One walk leads from those objects to the blocks, and another from the user's roots to the objects.
    A kind of them is tried only if it has the `fewest` instances.
    """
    behind = walker.from_objects(blocks, nodes, work) if blocks and (nodes := _python_nodes(fewest)) else []
    epochs = {id(each.objects[0]): each.block.epoch for each in behind}
    as_blocks = [
        blocks[0]._replace(address=node, size=1, resident=1, kind=BlockKind.OBJECT, epoch=epoch)
        for node, epoch in sorted(epochs.items())
    ]
    tiers = [users._replace(most_hops=NEAR_WORK)]
    above = walker.walk(as_blocks, tiers, work)[0]
    above = to_their_owners(walker, as_blocks, above, tiers, work) if above else []
    ways = {each.block.address: each for each in above if each.hops and has_a_graph(each)}
    return [way._replace(block=each.block) for each in behind if (way := ways.get(id(each.objects[0])))]


def _python_nodes(fewest: int) -> list[object]:
    """The `ctx` of each custom Function's call, and the hooks by which a checkpoint keeps its inputs."""
    base = attributes(sys.modules.get("torch.autograd.function")).get("BackwardCFunction")
    hooks = attributes(sys.modules.get("torch.utils.checkpoint")).get("_checkpoint_hook")
    makers: list[object] = [*type.__subclasses__(base)] if is_a(base, type) else []
    if is_a(hooks, type) and is_a(maker := namespace(hooks).get("__init__"), types.FunctionType):
        makers += (each for each in maker.__code__.co_consts if is_a(each, types.CodeType))
    # A pass over all objects is slow. Each instance is one more reference, and most of torch's classes have none.
    counts = list(map(sys.getrefcount, makers))
    least = sorted(counts)[len(counts) // 2] + fewest if counts else 0
    used = {id(each): each for each, count in zip(makers, counts, strict=True) if count >= least}
    return [
        each
        for each in (gc.get_referrers(*used.values()) if used else ())
        if id(each.__code__ if is_a(each, types.FunctionType) else type(each)) in used
    ]
