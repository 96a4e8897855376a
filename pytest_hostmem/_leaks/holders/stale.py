"""Native pointers are untyped, so one may be left over from a freed object. These rules tell which to believe."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import cast

from ..._host.ownership import Ownership
from ..._model.allocations import KINDS_A_MEMORY, SAMPLED, Block
from ..._model.stack import python_identity
from ..._peaks.bytecode import code_of
from ..._peaks.source import read_text
from ..thresholds import FEWEST_EPOCHS
from .buffers import Buffer, info_of, is_autograd_node, shares_its_storage
from .classes import is_named
from .graphs import is_of_a_graph, storages_of_graph
from .owners import LIBRARY, PYTEST, USER, is_code, owner_of_code
from .roots import FROM_C, Root
from .started import Started
from .walker import FULL_WORK, LIBRARIES_HOPS, Reached, Tier, Walker, is_most_of
from .ways import bytes_of, epochs_of, grouped, unreached

_MOST_RIVALS = 3  # each takes a walk of its own
_MOST_DETOURS = 8
# These point to torch's allocators, which list every block.
_HANDLES = ("torch.CUDAGraph", "torch.MemPool", "torch.Stream", "torch.Event", "torch.Generator")
HOPS_TO_DATA = 2  # of a torch tensor


def credible(ways: list[Reached], blocks: Sequence[Block]) -> list[Reached]:
    """Pointers in untyped memory count only if one kind of owner has them for most of the site."""
    typed = [each for each in ways if not each.hops]
    rest = unreached(list(blocks), typed)
    kinds = grouped(
        (each for each in _unrefuted(ways) if each.hops),
        lambda each: 0 if is_users(each) else id(type(each.objects[-1])),
    )
    believed = (own for own in kinds.values() if is_most_of([each.block for each in own], rest))
    return [*typed, *(each for own in believed for each in own)]


def without_bystanders(ways: list[Reached], ownership: Ownership) -> list[Reached]:
    """Drops the long ways from objects that had no part in making their blocks.

    Beside a large library, one of a module's many objects nearly always leads into that library's shared state.
    """
    far = (
        each for each in ways if each.hops > LIBRARIES_HOPS and is_users(each) and not _is_in_a_graph(each)
    )
    alike = grouped(far, lambda each: hash((_end(each), python_identity(each.block.stack)))).values()
    dropped = {id(each) for own in alike if not _was_at_hand(own[0], ownership) for each in own}
    return [each for each in ways if id(each) not in dropped]


def _was_at_hand(way: Reached, ownership: Ownership) -> bool:
    """Whether the way starts from a value that the allocating code has or names, and passes no library's code."""
    if any(is_code(each) and owner_of_code(each, ownership) == LIBRARY for each in way.objects):
        return False
    if not (way.root and way.root.is_module):
        return True
    variables, value = cast("dict[str, object]", way.objects[0]), way.objects[1]
    names = {name for name, each in variables.copy().items() if each is value and type(name) is str}
    frames = [
        each for each in way.block.stack.frames + way.block.stack.running if ownership.is_users(each.file)
    ]
    # Finding a file's code takes a pass over all objects, and a library's own checkout has dozens of files on a stack.
    files = {file for file in {each.file for each in frames} if _may_mention(file, names)}
    codes = (code_of(frame) for frame in frames if frame.file in files)
    return any(not code or not names.isdisjoint(code.co_names) for code in codes)


def _may_mention(file: str, names: set[str]) -> bool:
    text = read_text(file)
    return text is None or any(name in text for name in names)


def credible_beside(ways: list[Reached], others: list[Reached]) -> list[Reached]:
    """Which other ways to the same blocks are a second holder's. pytest lets go by itself."""
    first, others = {each.block: each for each in ways}, _unrefuted(others)
    far = [each for each in others if each.hops > HOPS_TO_DATA]
    near = [each for each in others if each.hops <= HOPS_TO_DATA]
    likely = near + far * is_most_of([each.block for each in far], list(first))
    sure = {each.block: each for each in likely if _is_as_sure(each, first[each.block])}
    if doubtful := [each for each in near + far if each.block not in sure and is_users(each)]:
        shared = {each.block for each in ways if _is_counted_twice(each)}
        confirmed = {each.block: each for each in doubtful if each.block in shared}
        if is_most_of(list(confirmed), list(shared - sure.keys())):
            sure |= confirmed
    return list(sure.values())


def _is_as_sure(second: Reached, first: Reached) -> bool:
    """A native pointer that the first way did not need may be stale."""
    if second.root is None or second.root.owner == PYTEST:
        return False
    return (is_users(second) and second.hops <= first.hops) or second.objects[-1] is first.objects[-1]


def _is_counted_twice(way: Reached) -> bool:
    """Whether a reference count shows that the block has a second holder. A stale pointer is not counted."""
    return way.hops <= HOPS_TO_DATA and (not way.sole or shares_its_storage(way.objects[-1]))


def is_users(way: Reached) -> bool:
    return way.root is not None and way.root.owner == USER


def to_their_owners(walker: Walker, ways: list[Reached], tiers: list[Tier], work: int) -> list[Reached]:
    """A walk gives the shortest ways, and a stale pointer into a long native chain is a shortcut.

    The true owner is the rival that reaches the most alone. A graph has none, since its own edges were followed.
    """

    def alone(way: Reached) -> list[Reached]:
        from_its_end = tiers[0]._replace(roots=[Root(FROM_C, way.objects[-1], "")])
        own = walker.walk(sorted(each.block for each in guessed), [from_its_end], work)[0]
        return [way._replace(block=each.block, hops=each.hops) for each in own if is_native_alone(each)]

    ways = around_stale_tensors(walker, ways, tiers, work)
    guessed = [each for each in ways if each.hops and not is_of_a_graph(each.objects[-1])]
    ends = grouped(guessed, _end).values()
    rivals = sorted(ends, key=lambda own: (-epochs_of(own), -bytes_of(own)))[:_MOST_RIVALS]
    if len(rivals) < 2 or epochs_of(rivals[0]) < 2:
        return ways
    best = {each.block: each for each in max((alone(own[0]) for own in rivals), key=bytes_of)}
    return [best.get(each.block, each) for each in ways]


def is_native_alone(way: Reached) -> bool:
    """Whether only native pointers lead on from its first object. Reading a graph gives its nodes Python objects."""
    return all(map(is_autograd_node, way.objects[1:]))


def _end(way: Reached) -> int:
    return id(way.objects[-1])


def _is_in_a_graph(way: Reached) -> bool:
    """Whether it goes beyond the data of a tensor, or beyond the native part of a node."""
    end = way.objects[-1]
    return is_of_a_graph(end) if way.hops > HOPS_TO_DATA else way.hops > 1 and is_autograd_node(end)


def has_a_graph(way: Reached) -> bool:
    end = way.objects[-1]
    return is_autograd_node(end) or bool((info := info_of(end)) and (info.has_graph or info.grad_has_graph))


def _refuted(ways: list[Reached]) -> list[Reached]:
    """The ways into a graph, where torch's own edges do not lead there.

    Only so many nodes may be read. So of the graphs that have one epoch each, only the newest are asked.
    """
    graphs = grouped(filter(_is_in_a_graph, ways), lambda each: id(_top(each))).values()
    return [
        each
        for rank, own in enumerate(sorted(graphs, key=lambda own: -max(each.block.epoch for each in own)))
        if rank < _MOST_DETOURS or epochs_of(own) > 1 or not has_a_graph(own[0])
        for each in _not_saved(own)
    ]


def through_older_graphs(started: Started, ways: list[Reached]) -> list[Reached]:
    """The ways from a graph to blocks that the test's thread made after it. The blocks are the open window's."""
    later = (each for each in ways if not each.block.stack.running and _is_in_a_graph(each))
    graphs = (own for own in grouped(later, _end).values() if epochs_of(own) > 1)
    return [each for own in graphs if started.has_an_older_graph(own[0].objects[-1]) for each in own]


def _top(way: Reached) -> object:
    """The tensor or node at which the way enters a graph. Once Python has seen a node, ways lead through it."""
    top = way.objects[-1]
    for above in itertools.islice(reversed(way.objects), 1, None):
        if not (is_autograd_node(top) and is_of_a_graph(above)):
            break
        top = above
    return top


def _unrefuted(ways: list[Reached]) -> list[Reached]:
    stale = set(map(id, _refuted(ways)))
    return [each for each in ways if id(each) not in stale]


def _not_saved(ways: list[Reached]) -> list[Reached]:
    """A tensor without a graph has saved nothing, and a short graph tells what it has. A sample may be a node."""
    if epochs_of(ways) >= FEWEST_EPOCHS and info_of(_top(ways[0])) and not has_a_graph(ways[0]):
        return ways
    large = [each for each in ways if each.block.kind % KINDS_A_MEMORY not in SAMPLED]
    storages = storages_of_graph(_top(ways[0])) if large else None
    return [] if storages is None else [each for each in large if not _is_among(each.block, storages)]


def _is_among(block: Block, storages: list[Buffer]) -> bool:
    return any(0 <= each.address - block.address < block.size for each in storages)


def around_stale_tensors(
    walker: Walker, ways: list[Reached], tiers: list[Tier], work: int, blocked: Sequence[object] = ()
) -> list[Reached]:
    """An input, a parameter or a handle can have a stale pointer into a graph, and one graph into another."""
    astray: dict[int, Reached] = {}
    for _ in range(_MOST_DETOURS):
        stale = {each.block: each for each in (*filter(_is_beyond_a_handle, ways), *_refuted(ways))}
        if not stale:
            break
        astray |= {id(_top(each)): each for each in stale.values()}
        ends = list(map(_top, astray.values()))
        # All handles lead to the same allocator, and would take a detour each.
        handles = {id(type(each)): type(each) for each in ends if is_named(each, *_HANDLES)}
        walker = walker._replace(stops=(*walker.stops, *handles.values()))
        # The walk cannot come to what a blocked tensor does have.
        own = {each.block: each for way in astray.values() for each in _saved(way, list(stale))}
        ways = [each for each in ways if each.block not in stale] + list(own.values())
        ways += walker.walk(unreached(list(stale), ways), tiers, work, blocked=[*blocked, *ends])[0]
    return ways


def _saved(way: Reached, blocks: list[Block]) -> list[Reached]:
    """The ways to those of the blocks that the tensor on this one has, by torch's own edges."""
    storages = storages_of_graph(_top(way)) or []
    return [way._replace(block=block) for block in blocks if _is_among(block, storages)]


def _is_beyond_a_handle(way: Reached) -> bool:
    """On a device, a handle has only its own pool."""
    end = way.objects[-1]
    return way.block.memory != "host" and way.block.address != id(end) and is_named(end, *_HANDLES)


def is_unconfirmed(way: Reached) -> bool:
    """A native pointer from a library's object may be stale, and so may a long way from one without a root."""
    is_guessed = way.hops > LIBRARIES_HOPS if way.root is None else way.hops and way.root.owner == LIBRARY
    return bool(is_guessed) and not _is_in_a_graph(way)


def lost_objects(ways: list[Reached]) -> list[Reached]:
    """The ways without a root that are a leak's. A leak has many objects, and a lone one's pointer may be stale."""
    kinds = grouped((each for each in ways if each.root is None), lambda each: id(type(each.objects[-1])))
    lost: list[Reached] = []
    for own in kinds.values():
        is_a_leak = len(set(map(_end, own))) >= FEWEST_EPOCHS or is_of_a_graph(own[0].objects[-1])
        lost += (each for each in own if is_a_leak or not each.hops)
    return lost


def around_storages(walker: Walker, ways: list[Reached]) -> list[Reached]:
    """Reading a tensor leaves a Python object for its storage. The tensor, if it has one too, says more."""
    stored = [
        each for each in ways if each.root is None and is_named(each.objects[0], "torch.UntypedStorage")
    ]
    blocks, storages = [each.block for each in stored], [each.objects[0] for each in stored]
    others = walker.walk(blocks, [], FULL_WORK, also_unrooted=True, blocked=storages)[0]
    tensors = {each.block: each for each in others if is_named(each.objects[-1], "torch.Tensor")}
    return [tensors.get(each.block, each) for each in ways]


def to_their_graphs(walker: Walker, ways: list[Reached]) -> list[Reached]:
    """A saved tensor or a node keeps its Python object, without a root. The tensor with that graph says more."""
    rootless = [each for each in ways if each.root is None and is_of_a_graph(each.objects[0])]
    ends = {_end(each): each for each in ways if rootless}
    owners = {key: way for key, way in ends.items() if has_a_graph(way) and info_of(way.objects[-1])}
    inside = [each.block for each in rootless if _end(each) not in owners]
    behind = walker.from_objects(inside, [each.objects[-1] for each in owners.values()], FULL_WORK)
    better = {
        each.block: owners[_end(each)]._replace(block=each.block, hops=each.hops)
        for each in behind
        if _end(each) in owners
    }
    return [better.get(each.block, each) for each in ways]
