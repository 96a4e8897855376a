"""What torch's own edges say of an autograd graph. Unlike native pointers, they are never stale."""

from __future__ import annotations

import contextlib
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

from ..._host import system
from ..._inspection import is_a, name_of
from ..._native import core
from .buffers import (
    ArrayInfo,
    Buffer,
    address_alone,
    contents,
    following,
    info_of,
    is_autograd_node,
    is_expanded,
    is_python_tensor,
    saved_by,
    shares_its_storage,
    unseen_by_torch,
)
from .classes import attributes, is_named

_TOP_OF_A_GRAPH = 32  # nodes
_BACKWARD_PASS = ("_engine_run_backward", "backward", "grad")
_HIDE_WHAT_THEY_SAVE = ("CopySlices", "CppFunction")  # autograd nodes


def is_of_a_graph(value: object) -> bool:
    return is_named(value, "torch.Tensor") or is_autograd_node(value)


def _tensors() -> Iterator[tuple[object, ArrayInfo]]:
    kind = attributes(sys.modules.get("torch")).get("Tensor")
    tensors: list[object] = core.instances_of(kind, gc.get_objects) if is_a(kind, type) else []
    return ((each, info) for each in tensors if (info := info_of(each)))


def tops_of_graphs() -> list[object]:
    """The tensors that have a graph, and that no graph has saved."""
    return [each for each, info in _tensors() if info.has_graph and not shares_its_storage(each)]


def does_autocast_cache() -> bool:
    torch: Any = sys.modules.get("torch")
    is_loaded = "is_autocast_cache_enabled" in attributes(torch)
    return bool(is_loaded and torch.is_autocast_cache_enabled() and torch._C._is_any_autocast_enabled())


def cacheable_by_autocast() -> list[object]:
    """The tensors that an open autocast block keeps once it has cast them."""
    tensors = _tensors() if does_autocast_cache() else ()
    return [each for each, info in tensors if info.requires_grad and not info.has_graph]


def top_of_graph(value: Any, most: int = _TOP_OF_A_GRAPH) -> list[object]:
    """The nearest autograd nodes behind a tensor or a node. No backward pass on another thread changes those."""
    nodes = [value] if is_autograd_node(value) else []
    if is_named(value, "torch.Tensor"):
        # A view whose base was changed in place refuses to tell.
        with contextlib.suppress(RuntimeError), unseen_by_torch() as (torch, base):
            if not (is_python_tensor(torch, value) or base.is_leaf.__get__(value)):
                nodes.append(base.grad_fn.__get__(value))
    for node in nodes:
        if len(nodes) < most:
            nodes += [each for each in following(node) if id(each) not in map(id, nodes)]
    return nodes[:most]


def next_node_number() -> int:
    """What torch will number the next node that this thread makes."""
    count = attributes(sys.modules.get("torch._C._autograd")).get("_get_sequence_nr")
    return int(count()) if type(count) is types.BuiltinFunctionType else 0


def is_built_before(value: object, number: int) -> bool:
    """Whether it has a graph whose newest node has a lower number."""
    return -age_of(value) < number


def age_of(value: object) -> int:
    """Greater for a tensor whose graph was built earlier. Any graph that has another in it was built later."""
    nodes: list[Any] = top_of_graph(value, most=1)
    return -nodes[0]._sequence_nr() if nodes else -sys.maxsize


def is_made_from(value: object, other: object) -> bool:
    """Whether the other tensor is near the top of its graph. One node can have several outputs."""
    if not is_named(other, "torch.Tensor"):
        return True
    with unseen_by_torch() as (_, base):
        wanted = [(node, base.output_nr.__get__(other)) for node in top_of_graph(other, most=1)]
    nodes: list[Any] = top_of_graph(value)
    return any(edge in wanted for node in nodes if is_expanded(node) for edge in node.next_functions)


def is_a_backward_pass(file: str, function: str) -> bool:
    return function in _BACKWARD_PASS and "autograd" in file


def threads_in_backward() -> set[int]:
    """The other threads that are in a backward pass. It could free a graph's saved tensors while they are read."""
    rows = core.locals_of_threads(system.thread_ident()) if "torch" in sys.modules else ()
    return {thread for thread, row in rows if is_a_backward_pass(*row[:2])}


def nodes_of(top: object) -> list[object] | None:
    """The nodes of a short graph, with the hooks of its saved tensors. `None` if some cannot be read."""
    nodes: list[Any] = top_of_graph(top)
    if not _is_whole(nodes):
        return None
    try:
        return [*nodes, *(one.unpack_hook for node in nodes for one in saved_by(node) if one is not None)]
    except (AttributeError, RuntimeError):
        return None


def _is_whole(top: list[Any]) -> bool:
    """Whether the top is all of its graph, and can be read."""
    if not 0 < len(top) < _TOP_OF_A_GRAPH or threads_in_backward():
        return False
    return not any(name_of(type(node)) in _HIDE_WHAT_THEY_SAVE or not is_expanded(node) for node in top)


def storages_of_graph(top: object) -> list[Buffer] | None:
    """The storages that a tensor or a node has, with all that its graph has saved. `None` if some cannot be read."""
    nodes: list[Any] = top_of_graph(top)
    if nodes and not _is_whole(nodes):
        return None
    try:
        tensors = [one.data for node in nodes for one in saved_by(node) if one is not None]
    except (AttributeError, RuntimeError):  # this torch does not show them
        return None
    tensors += (getattr(node, "variable", None) for node in nodes)
    tensors += [] if is_autograd_node(top) else [top]
    storages = []
    for each in tensors:
        if each is not None:
            own, beside = contents(each, address_alone) if is_named(each, "torch.Tensor") else (None, [])
            if own is None:
                return None
            storages.append(own)
            tensors += (one for one in beside if id(one) not in map(id, (*nodes, *tensors)))
    return storages
