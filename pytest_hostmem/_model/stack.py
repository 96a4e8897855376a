"""Stacks as plain data. They hold no frame or code object, and so none of the user's objects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

IMPORT_FUNCTION = "_find_and_load"
PICKLED_FILE = "<dynamic-code>"  # cloudpickle's name for the file of a function that it sends by value


class Frame(NamedTuple):
    file: str
    function: str  # qualified, where that is known
    line: int
    end_line: int = -1  # these five are -1 where only the line is known
    column: int = -1
    end_column: int = -1
    first_line: int = -1  # of the function
    offset: int = -1  # of the running instruction


Frames = tuple[Frame, ...]  # the innermost first


def without_offsets(frames: Iterable[Frame]) -> tuple[tuple[object, ...], ...]:
    """A key for the same code, since an instruction's offset changes as Python specializes it."""
    return tuple([frame[:-1] for frame in frames])


class Stack(NamedTuple):
    frames: Frames = ()
    native: tuple[int, ...] = ()  # the addresses of the functions beneath them, the innermost first
    regions: tuple[str, ...] = ()  # the outermost first
    running: Frames = ()  # where the test was, if the memory was not seen being taken by the test's thread


NOWHERE = Stack()


def python_identity(stack: Stack) -> int:
    """A cheap key for the stack without its native part, valid while it lives.

    Hashing a deep one takes microseconds.
    """
    return id(stack if stack.running or stack.regions else stack.frames)
