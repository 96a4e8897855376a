"""How likely it is that what one expression made has been freed.

The sampler sees that memory fell, but not whose it was. The bytecode says what became of each result.
"""

from __future__ import annotations

import enum

from .._attribution.bytecode import bytecode_of
from .._attribution.stack import Stack


class Fate(enum.IntEnum):
    """The likeliest to be freed comes first."""

    UNBOUND = 0  # its variable was deleted or set again
    RUNNING = 1  # the same call is still at work, and may free its own scratch
    SPENT = 2  # a temporary that has been used, or a local of a function that has returned
    HELD = 3


def fate(made: Stack, now: Stack) -> Fate:
    if made == now:
        return Fate.RUNNING
    made, now = made[::-1], now[::-1]
    depth = next((i for i, pair in enumerate(zip(made, now, strict=False)) if pair[0] != pair[1]), None)
    if depth is None:
        return Fate.SPENT if not made else Fate.RUNNING
    code, offset = made[depth]
    still_running = code == now[depth][0]
    if not _reaches_caller(made[depth + still_running :]):
        return Fate.SPENT
    if not still_running:
        return Fate.HELD
    bytecode, position = bytecode_of(code), now[depth][1]
    destination = bytecode.destination(offset)
    looped = position < offset
    if destination.kind == "variable" and destination.name:
        return Fate.UNBOUND if bytecode.unbinds(destination.name, destination.offset, position) else Fate.HELD
    used = destination.kind == "temporary" and (looped or position > destination.offset)
    return Fate.SPENT if used else Fate.HELD


def _reaches_caller(returned: Stack) -> bool:
    """Whether each of these frames, which have all returned, passed the value up or stored it."""
    for code, offset in reversed(returned):
        bytecode = bytecode_of(code)
        destination = bytecode.destination(offset)
        if destination.kind == "stored" and code.co_name != "<listcomp>":
            return True
        if destination.kind == "variable":
            if not bytecode.returns(destination.name):
                return False
        elif destination.kind == "temporary" and not bytecode.fills_result(offset):
            return False
    return True
