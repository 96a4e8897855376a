"""Stacks as plain data that hold no frame, and so none of the user's objects."""

from __future__ import annotations

import operator
from types import CodeType, FrameType

from .._records.frozen import frozen

# Each frame's code and the offset of its running instruction, the innermost frame first.
Stack = tuple[tuple[CodeType, int], ...]

_DEEPEST = 200
_offset = operator.itemgetter(1)


def capture(frame: FrameType | None) -> Stack:
    frames: list[tuple[CodeType, int]] = []
    while frame is not None and len(frames) < _DEEPEST:
        code = frame.f_code
        frames.append((code, frame.f_lasti))
        if code.co_name == "_multicall":  # from here outwards it is all pytest's
            break
        frame = frame.f_back
    return tuple(frames)


@frozen
class Origin:
    """Where the sampler saw memory rise."""

    stack: Stack
    regions: tuple[str, ...] = ()
    # The sampler had to wait for the GIL, so the memory came all at once, at or before this instruction.
    sudden: bool = False
    earlier: bool = False  # and the instruction was still running, so it was before

    def __hash__(self) -> int:
        # Hashing a code object reads all of it, and origins are keys on the sampler's every tick.
        return hash(tuple(map(_offset, self.stack)))


NOWHERE = Origin(())
