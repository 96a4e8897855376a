"""Tells the turns of the user's loop from one long call of a library, such as a compile."""

from __future__ import annotations

import gc
import itertools
import sys
import types
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ..._devices.frameworks import imported
from ..._host.ownership import Ownership
from ..._model.edges import Edge, Via
from ..._native import core
from ..holders.buffers import info_of, shares_its_storage

UNFINISHED = Edge(Via.LOCAL, "<unfinished result>")

_RUNS_THE_TEST = "_multicall"
_FORWARD_PASS = "_call_impl"  # of a torch module. All its layers are one turn, whoever wrote them.
_BACKWARD_PASS = ("_engine_run_backward", "backward", "grad")


class Position(NamedTuple):
    """Where the calling thread is."""

    state: Hashable  # of the user's frames; it is the same throughout one call of a library
    is_in_users_code: bool
    is_in_new_call: bool  # of a function of the user's, since the last time that we were here
    is_in_backward: bool


def position(ownership: Ownership) -> Position | None:
    """The calling thread's position, or `None` if it is running no code of the user's."""
    unseen = set(map(id, core.code_of_unseen_frames()))
    frames = list(_callers())
    is_in_backward = any(
        frame.f_code.co_name in _BACKWARD_PASS and "autograd" in frame.f_code.co_filename for frame in frames
    )
    outside = list(itertools.takewhile(lambda frame: frame.f_code.co_name != _FORWARD_PASS, frames[::-1]))
    users = [frame for frame in outside if ownership.is_users(frame.f_code.co_filename)]
    if not users:
        return None
    rows = itertools.takewhile(lambda row: row[1] != _FORWARD_PASS, core.own_locals(_RUNS_THE_TEST)[::-1])
    values = [value for file, _, _, value in rows if ownership.is_users(file)]
    values += (
        value
        for frame in users
        if frame.f_code.co_name == "<module>"
        for value in list(frame.f_globals.values())
    )
    # A counter's new value can have its old one's address.
    identities = hash(tuple(value if type(value) is int else id(value) for value in values))
    return Position(
        state=(tuple(frame.f_lasti for frame in users), identities),
        is_in_users_code=users[-1] is frames[0],
        is_in_new_call=any(id(frame.f_code) in unseen for frame in users),
        is_in_backward=is_in_backward,
    )


def _callers() -> Iterator[types.FrameType]:
    """The frames from the one that we interrupted outwards, as far as the test."""
    frame: types.FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__package__")).startswith("pytest_hostmem"):
        frame = frame.f_back
    while frame and frame.f_code.co_name != _RUNS_THE_TEST:
        yield frame
        frame = frame.f_back


def users_locals(ownership: Ownership) -> list[tuple[Edge, object]]:
    """The locals of the user's frames as roots for a search, the outermost frame's first."""
    return [
        (Edge(Via.LOCAL, name), value)
        for file, _, name, own in reversed(core.own_locals(_RUNS_THE_TEST))
        if name.isidentifier() and ownership.is_users(file)
        for value in _contents(own)
    ]


def unfinished_graphs(ownership: Ownership, piled: int) -> list[tuple[Edge, object]]:
    """All tensors with a graph, as roots. A comprehension or `sum` keeps its result where no local shows it.

    There are none if a library has called the user's code, since they could be that library's. Nor are there
    any if their own elements are half of the `piled` bytes, as whole results are.
    """
    runs = itertools.groupby(ownership.is_users(frame.f_code.co_filename) for frame in _callers())
    if (torch := imported("torch")) is None or sum(is_users for is_users, _ in runs) != 1:
        return []
    tensors = (each for each in gc.get_referrers(torch.Tensor) if type(each) is torch.Tensor)
    graphs = [(each, info.shown or 0) for each in tensors if (info := info_of(each)) and info.has_graph]
    graphs = [
        (each, size) for each, size in graphs if not shares_its_storage(each)
    ]  # or a graph has saved it
    return [(UNFINISHED, each) for each, _ in graphs] if 2 * sum(size for _, size in graphs) < piled else []


def _contents(value: object) -> list[object]:
    """Unwraps a variable that a closure shares, which is kept in a cell."""
    try:
        return [value.cell_contents] if type(value) is types.CellType else [value]
    except ValueError:
        return []
