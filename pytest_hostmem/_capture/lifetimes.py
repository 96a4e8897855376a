"""How likely it is that what one expression made has been freed.

The sampler sees that memory fell, but not whose it was. The bytecode says what became of each result.
"""

from __future__ import annotations

import enum

from .._attribution.bytecode import bytecode_of
from .._model.stack import Stack


class Fate(enum.IntEnum):
    """The likeliest to be freed comes first."""

    UNBOUND = 0  # its variable was deleted or set again
    RUNNING = 1  # the same call is still at work, and may free its own scratch
    SPENT = 2  # a temporary that has been used, or a local of a function that has returned
    HELD = 3


def fate(made: Stack, latest: Stack, now: Stack) -> Fate:
    """`latest` is where memory last rose before the fall, and `now` where it rose again."""
    # A temporary goes as soon as it is spent. One that outlived that moment lives on in a view.
    return _fate(made, now, has_view=_fate(made, latest, has_view=False) is Fate.SPENT)


def _fate(made: Stack, now: Stack, *, has_view: bool) -> Fate:
    made, now = made[::-1], now[::-1]
    depth = next((i for i, pair in enumerate(zip(made, now, strict=False)) if pair[0] != pair[1]), None)
    if depth is None:
        return Fate.RUNNING if made and now else Fate.HELD
    code, offset = made[depth]
    still_running = code == now[depth][0]
    if not has_view and not _reaches_caller(made[depth + still_running :]):
        return Fate.SPENT
    if not still_running:
        return Fate.HELD
    bytecode, position = bytecode_of(code), now[depth][1]
    destination = bytecode.destination(offset)
    while has_view and destination.kind == "temporary" and destination.offset > offset:
        offset, destination = destination.offset, bytecode.destination(destination.offset)
    again = position < offset  # a loop has come round, or the function has been called anew
    if destination.kind == "variable" and destination.name:
        if bytecode.unbinds(destination.name, destination.offset, position):
            return Fate.UNBOUND
        return Fate.SPENT if again and not has_view else Fate.HELD
    used = destination.kind == "temporary" and (again or position > destination.offset)
    return Fate.SPENT if used and not has_view else Fate.HELD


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
