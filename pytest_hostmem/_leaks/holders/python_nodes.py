"""The parts of an autograd graph that are Python objects. The walk follows no native pointer back into those."""

from __future__ import annotations

import bisect
import collections
import contextlib
import gc
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._inspection import is_a, namespace
from ..._model.allocations import Block, BlockKind
from ..._native import core
from ..thresholds import FEWEST_EPOCHS
from .buffers import address_of, is_autograd_node, saved_by
from .classes import attributes, is_named, newest_entry
from .graphs import nodes_of, threads_in_backward, top_of_graph
from .roots import FROM_C, Root
from .stale import HOPS_TO_DATA, has_a_graph
from .walker import MOST_SHARERS, Reached, Tier, Walker, by_address
from .ways import grouped, unreached

_MOST_NODES = 1000  # reading one takes many calls into torch
_HOPS_TO_HOOKS = 3  # the node, its vector of hooks, and the hook
_MOST_PARTS = 200  # of one node


def through_python_nodes(
    walker: Walker, blocks: list[Block], ways: list[Reached], users: Tier, work: int, *, fewest: int
) -> list[Reached]:
    """Corrects the ways to the blocks that a custom Function, a checkpoint, compiled code or a hook keeps.

    A kind of those objects is read only if it has the `fewest` instances.
    """
    if not (unsure := sorted(unreached(blocks, [each for each in ways if each.root and not each.hops]))):
        return ways
    savers = dict(_savers(unsure, _python_nodes(fewest)))
    far = unreached(unsure, [each for each in ways if each.root and each.hops <= HOPS_TO_DATA])
    savers = _behind_hooks(walker, far, work, fewest) | savers
    if not savers:
        return ways
    nodes = {id(node): node for node in savers.values()}
    as_blocks = {
        id(node): block._replace(address=id(node), size=1, kind=BlockKind.OBJECT)
        for block, node in savers.items()
    }
    above = {
        each.block.address: each
        for each in _from_graphs(nodes, walker, sorted(as_blocks.values()), [users], work)
    }
    # With one hop they count as near, and are not checked again against what the graph has saved.
    found = [
        way._replace(block=block, hops=1) for block, node in savers.items() if (way := above.get(id(node)))
    ]
    guessed = [each for each in ways if each.block in savers and each.root and each.hops]
    dropped = {each.block for each in (*found, *guessed)}
    true = _to_their_nodes(walker, guessed, lambda block: savers[block])
    return [each for each in ways if each.block not in dropped] + list(
        {way.block: way for way in true + found}.values()
    )


def contexts_with(sites: list[list[Block]]) -> list[list[object]]:
    """For each site, the `ctx` objects that keep its blocks."""
    contexts = [each for each in _python_nodes(FEWEST_EPOCHS) if is_autograd_node(each)] if sites else []
    savers = dict(_savers(by_address(sites), contexts))
    return [[savers[block] for block in own if block in savers] for own in sites]


def has_been_used(context: object) -> bool:
    """Whether a backward pass has passed this `ctx`, which then refuses to show what it had saved."""
    try:
        list(saved_by(context))
    except RuntimeError:
        return True
    return False


def _to_their_nodes(walker: Walker, ways: list[Reached], node_of: Callable[[Block], object]) -> list[Reached]:
    """The ways through a graph that can have their block's node. A short graph tells."""
    true: list[Reached] = []
    for own in grouped(ways, lambda each: id(each.objects[-1])).values():
        if not has_a_graph(own[0]):
            continue
        if (nodes := nodes_of(own[0].objects[-1])) is None:
            true += own
            continue
        # No node shows its tables of hooks, but each is only a few pointers away from its own.
        tables = {id(node) for each in own if is_a(node := node_of(each.block), dict)}
        as_blocks = [own[0].block._replace(address=each, size=1) for each in sorted(tables)]
        tier = Tier([Root(FROM_C, each, "") for each in nodes if is_autograd_node(each)], _HOPS_TO_HOOKS)
        near = (each for each in walker.walk(as_blocks, [tier])[0] if each.hops == _HOPS_TO_HOOKS)
        known = {*map(id, nodes), *(each.block.address for each in near)}
        true += (each for each in own if id(node_of(each.block)) in known)
    return true


def _from_graphs(
    nodes: dict[int, object], walker: Walker, as_blocks: list[Block], tiers: list[Tier], work: int
) -> list[Reached]:
    """The ways from the user's roots to the nodes. One that a graph's own edges refute is walked again, around it."""
    ways: list[Reached] = []
    blocked: list[object] = []

    def node_of(block: Block) -> object:
        return nodes[block.address]

    for _ in range(MOST_SHARERS):
        found = walker.walk(as_blocks, tiers, work, blocked=blocked)[0]
        true = _to_their_nodes(walker, [each for each in found if each.hops], node_of)
        ways, as_blocks = ways + true, unreached(as_blocks, true)
        if len(true) == len(found):
            break
        blocked += (each.objects[-1] for each in found if each.block in as_blocks)
    return ways


def _savers(blocks: list[Block], nodes: list[object]) -> Iterator[tuple[Block, object]]:
    """Each of the blocks that a node keeps, with that node. A hook comes last, since it keeps a `ctx` in torch 2.11."""
    starts = [block.address for block in blocks]
    for node in sorted(nodes, key=lambda node: is_a(node, types.FunctionType)):
        for address in _addresses_in(node):
            block = blocks[bisect.bisect_right(starts, address) - 1]
            if 0 <= address - block.address < block.size:
                yield block, node


def _addresses_in(node: object) -> Iterator[int]:
    """The data of the tensors and arrays that a node keeps. No native pointer is read, since one may be stale."""
    parts, seen = [node], {id(node)}
    for part in parts:
        if (address := address_of(part)) is not None:
            yield address
        for inner in _inside(part):
            if len(parts) < _MOST_PARTS and id(inner) not in seen:
                parts.append(inner)
                seen.add(id(inner))


def _inside(part: Any) -> Iterable[object]:
    if any(type(part) is kind for kind in (list, tuple, dict, types.CellType)):
        return gc.get_referents(part)
    if is_a(part, types.FunctionType):
        return part.__closure__ or ()
    if is_named(part, "torch.SavedTensor"):
        return [getattr(part, "data", None)]
    if is_named(part, "torch._CheckpointFrame"):
        return [
            attributes(part).get("saved_args"),
            *top_of_graph(attributes(part).get("input_saver"), most=1),
        ]
    if is_named(part, "torch.BackwardCFunction"):
        with contextlib.suppress(RuntimeError):  # a backward pass has freed what it saved
            return [*saved_by(part), attributes(part)]
        return [attributes(part)]
    return ()


def _behind_hooks(walker: Walker, blocks: list[Block], work: int, fewest: int) -> dict[Block, object]:
    """Each of the blocks that a hook keeps, with that hook's table."""
    tables = _tables_of_hooks(fewest) if blocks else []
    behind = walker.from_objects(blocks, tables, work) if tables else []
    return {each.block: each.objects[0] for each in behind if each.hops <= HOPS_TO_DATA}


def _tables_of_hooks(fewest: int) -> list[object]:
    """The dicts in which torch keeps hooks by their handles' numbers. A node has one for each of its tensors."""
    handle = attributes(sys.modules.get("torch.utils.hooks")).get("RemovableHandle")
    if not is_a(handle, type) or namespace(handle).get("next_id", 0) < fewest:
        return []
    tables: list[Any] = core.instances_of(collections.OrderedDict, gc.get_objects)
    return [
        each
        for each in tables
        if type(next(iter(dict.keys(each)), None)) is int and callable(newest_entry(each))
    ]


def _python_nodes(fewest: int) -> list[object]:
    """The `ctx` of each custom Function's call, and the hooks by which a checkpoint keeps its inputs."""
    base = attributes(sys.modules.get("torch.autograd.function")).get("BackwardCFunction")
    hooks = attributes(sys.modules.get("torch.utils.checkpoint")).get("_checkpoint_hook")
    makers: list[object] = [*type.__subclasses__(base)] if is_a(base, type) else []
    if is_a(hooks, type) and is_a(maker := namespace(hooks).get("__init__"), types.FunctionType):
        codes = (each for each in maker.__code__.co_consts if is_a(each, types.CodeType))
        makers += (each for each in codes if each.co_name == "unpack_hook")
    # A pass over all objects is slow. Each instance is one more reference, and most of torch's classes have none.
    counts = list(map(sys.getrefcount, makers))
    least = sorted(counts)[len(counts) // 2] + fewest if counts else 0
    used = {id(each): each for each, count in zip(makers, counts, strict=True) if count >= least}
    if not used or threads_in_backward():
        return []
    return [
        each
        for each in gc.get_referrers(*used.values())
        if id(each.__code__ if is_a(each, types.FunctionType) else type(each)) in used
    ][:_MOST_NODES]
