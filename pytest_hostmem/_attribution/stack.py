"""Stacks as plain data that hold no frame, and so none of the user's objects."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import NamedTuple

# Each frame's code and the offset of its running instruction, the innermost frame first.
Stack = tuple[tuple[CodeType, int], ...]

_DEEPEST = 200


def capture(frame: FrameType | None) -> Stack:
    frames: list[tuple[CodeType, int]] = []
    while frame is not None and len(frames) < _DEEPEST:
        frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(frames)


class Origin(NamedTuple):
    """Where the sampler saw memory rise."""

    stack: Stack
    regions: tuple[str, ...] = ()
    # The sampler had to wait for the GIL, so the memory came all at once, at or before this instruction.
    sudden: bool = False
    earlier: bool = False  # and the instruction was still running, so it was before


NOWHERE = Origin(())
