"""Tells the turns of the user's loop from one long call of a library, such as a compile."""

from __future__ import annotations

import gc
import itertools
import sys
import threading
import types
from collections.abc import Hashable
from typing import NamedTuple

from ..._host.ownership import Ownership
from ..._model.edges import Edge, Via
from ..._native import core
from ..holders.buffers import info_of
from ..holders.classes import is_named, length_of
from ..holders.graphs import is_a_backward_pass, tops_of_graphs
from ..holders.walker import NEAR_WORK
from ..thresholds import FEWEST_SLICES

UNFINISHED = Edge(Via.LOCAL, "<unfinished result>")
ITERATOR = Edge(Via.LOCAL, "<iterator of the loop>")

_RESULTS = (list, dict, set)
_ITERATORS = (itertools.cycle, itertools.islice, enumerate, zip, types.GeneratorType)
_LONG = NEAR_WORK // 100  # entries; following one tensor takes about a hundred steps
_RUNS_THE_TEST = "_multicall"
_FORWARD_PASS = "_call_impl"  # of a torch module. All its layers are one turn, whoever wrote them.


class Position(NamedTuple):
    """Where the calling thread is."""

    state: Hashable  # of the user's frames; it is the same throughout one call of a library
    is_in_users_code: bool
    is_in_new_call: bool  # of the user's function or from the user's line, since we were last here
    is_in_backward: bool


def position(ownership: Ownership) -> Position | None:
    """The calling thread's position, or `None` if it is running no code of the user's."""
    unseen = core.code_of_unseen_frames()
    frames, is_in_backward, is_in_a_layer = _callers(), False, False
    users: list[types.FrameType] = []  # outside any torch module's work, the innermost first
    for frame in frames:
        code = frame.f_code
        is_users = ownership.is_users(code.co_filename)
        # A model's layers are one turn. What its `__init__` allocates outside a library's layer can be a leak.
        builds = (is_in_a_layer or not is_users) and _builds_a_module(frame)
        is_in_a_layer = is_in_a_layer or builds
        if builds or code.co_name == _FORWARD_PASS:
            users.clear()
        elif is_users:
            users.append(frame)
        is_in_backward = is_in_backward or is_a_backward_pass(code.co_filename, code.co_name)
    if not users:
        return None
    values = [value for _, _, _, value in core.own_locals(users)]
    for frame in users:
        values += frame.f_globals.values() if frame.f_code.co_name == "<module>" else ()
    # A counter's new value can have its old one's address.
    identities = hash(tuple([value if type(value) is int else id(value) for value in values]))
    # A library's function that calls itself has new frames too, but its outermost is the one that the user called.
    beneath = [id(frame.f_code) for frame in frames[: frames.index(users[0])]]
    is_called_anew = bool(beneath) and list(map(id, unseen)).count(beneath[-1]) >= beneath.count(beneath[-1])
    is_entered_anew = not set(map(id, unseen)).isdisjoint(id(frame.f_code) for frame in users)
    return Position(
        state=(tuple(frame.f_lasti for frame in users), identities),
        is_in_users_code=users[0] is frames[0],
        is_in_new_call=is_called_anew or is_entered_anew,
        is_in_backward=is_in_backward,
    )


def _builds_a_module(frame: types.FrameType) -> bool:
    return frame.f_code.co_name == "__init__" and any(
        is_named(own, "torch.Module")
        for *_, value in core.own_locals([frame])[:1]
        for own in _contents(value)
    )


def _callers() -> list[types.FrameType]:
    """The frames from the one that we interrupted outwards, as far as the test."""
    frame: types.FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__package__")).startswith("pytest_hostmem"):
        frame = frame.f_back
    frames = []
    while frame and frame.f_code.co_name != _RUNS_THE_TEST:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _users_frames(ownership: Ownership) -> list[types.FrameType]:
    return [frame for frame in _callers() if ownership.is_users(frame.f_code.co_filename)]


def users_locals(ownership: Ownership) -> list[tuple[Edge, object]]:
    """The locals of the user's frames as roots for a search, the outermost frame's first.

    Any thread can be the one that looks, so those of the main thread are always among them.
    """
    main = threading.main_thread().ident or 0
    of_main = [
        row for thread, row in core.locals_of_threads(main) if thread == main and ownership.is_users(row[0])
    ]
    return [
        (Edge(Via.LOCAL, name), value)
        for _, _, name, own in reversed(core.own_locals(_users_frames(ownership)) + of_main)
        if name.isidentifier()
        for value in _contents(own)
    ]


def long_bystanders(ownership: Ownership) -> list[object]:
    """The long global containers that the running code does not name. An earlier leak there can use up a search."""
    frames = _users_frames(ownership)
    named = {name for frame in frames for name in frame.f_code.co_names}
    values = (
        value for frame in frames for name, value in frame.f_globals.copy().items() if name not in named
    )
    return [value for value in values if (length_of(value) or 0) > _LONG]


def unnamed_values(ownership: Ownership) -> list[tuple[Edge, object]]:
    """The roots that no local shows: what a comprehension is building, and what a loop takes its items from."""
    frames = _users_frames(ownership)
    named = {id(value) for *_, value in core.own_locals(frames)}
    values = {id(each): each for each in core.own_operands(frames, _RESULTS + _ITERATORS)}
    return [
        (UNFINISHED if type(value) in _RESULTS else ITERATOR, value)
        for key, value in values.items()
        if key not in named
    ]


def unfinished_graphs(ownership: Ownership, piled: int) -> list[object]:
    """The roots for a result that C code is building, as `sum` does from a generator: all tensors with a graph.

    There are none where it collects whole results: tensors that are half of the `piled` bytes, or records.
    """
    frames = _users_frames(ownership)
    if not (any(each.f_code.co_name == "<genexpr>" for each in frames) or core.own_operands(frames, (map,))):
        return []
    graphs = tops_of_graphs()
    if not graphs or 2 * sum(info.shown or 0 for info in map(info_of, graphs) if info) >= piled:
        return []
    some = graphs[:FEWEST_SLICES]
    # No bytecode runs while the referrers are held, since one may be a tuple that another thread is building.
    kinds = list(map(type, itertools.chain.from_iterable(itertools.starmap(gc.get_referrers, [some]))))
    return [] if 2 * sum(kind is not list for kind in kinds) > len(some) else graphs


def _contents(value: object) -> list[object]:
    """Unwraps a variable that a closure shares, which is kept in a cell."""
    try:
        return [value.cell_contents] if type(value) is types.CellType else [value]
    except ValueError:
        return []
