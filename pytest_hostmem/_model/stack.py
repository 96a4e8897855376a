"""Stacks as plain data that hold no frame, and so none of the user's objects."""

from __future__ import annotations

from types import CodeType, FrameType

# Each frame's code and the offset of its running instruction, the innermost frame first.
Stack = tuple[tuple[CodeType, int], ...]

IMPORT_FUNCTION = "_find_and_load"
_DEEPEST = 200


def capture(frame: FrameType | None) -> Stack:
    frames: list[tuple[CodeType, int]] = []
    while frame is not None and len(frames) < _DEEPEST:
        code = frame.f_code
        frames.append((code, frame.f_lasti))
        if code.co_name == "_multicall":  # from here outwards it is all pytest's
            break
        frame = frame.f_back
    return tuple(frames)


def is_import(stack: Stack) -> bool:
    """For a sampled stack, which leaves out the inside of a library's import."""
    return bool(stack) and stack[0][0].co_name == IMPORT_FUNCTION


def identity(stack: Stack) -> tuple[int, ...]:
    """Code objects are slow to hash, and two files' copies of one function are equal."""
    return tuple([id(code) + (offset << 64) for code, offset in stack])


class Origin:
    """Where the sampler saw memory rise. Never changed."""

    __slots__ = ("_key", "earlier", "regions", "stack", "sudden")

    def __init__(
        self, stack: Stack, regions: tuple[str, ...] = (), sudden: bool = False, earlier: bool = False
    ) -> None:
        self.stack = stack
        self.regions = regions
        # The sampler had to wait for the GIL, so the memory came all at once, at or before this instruction.
        self.sudden = sudden
        self.earlier = earlier  # and the instruction was still running, so it was before
        self._key = (identity(stack), regions, sudden, earlier)

    def __eq__(self, other: object) -> bool:
        return type(other) is Origin and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


NOWHERE = Origin(())
