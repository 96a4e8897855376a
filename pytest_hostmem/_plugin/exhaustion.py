"""Tells from a test's exception that it ran out of memory."""

from __future__ import annotations

import re
import traceback
from typing import NamedTuple

import pytest

from .._host.ownership import Ownership
from .._model.full_card import FullCard
from .._model.place import Place
from .._storage.sources import with_code

FULL_CARD = pytest.StashKey[FullCard]()

_MOST_FRAMES = 5
# The name of the exception's class or of a base, words of its message, and the memory.
_SIGNS = (
    ("MemoryError", "", "host"),
    ("RuntimeError", "DefaultCPUAllocator", "host"),  # torch's
    ("RuntimeError", "Caught MemoryError in", "host"),  # NumPy's, as a DataLoader passes it on
    ("OutOfMemoryError", "", "gpu"),  # torch's
    ("RuntimeError", "CUDA error: out of memory", "gpu"),
    ("RuntimeError", "RESOURCE_EXHAUSTED: Out of memory while trying to allocate", "gpu"),  # JAX's
)
_FRAME_AS_TEXT = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)


class Exhaustion(NamedTuple):
    memory: str
    lines: list[tuple[str, int]]  # of the traceback, the innermost first

    def stack(self, ownership: Ownership) -> tuple[Place, ...]:
        own = [(file, line) for file, line in self.lines if ownership.is_users(file)][:_MOST_FRAMES]
        places = (with_code(Place(file, line), None) for file, line in own)
        return tuple(Place(ownership.display(each.file), each.line, each.code) for each in places)


def message_of(error: BaseException) -> str:
    """The exception's message, read without running any code of its class."""
    return next((each for each in BaseException.__dict__["args"].__get__(error) if type(each) is str), "")


def with_causes(error: BaseException) -> list[BaseException]:
    """The error and those that it was raised from. One that was merely being handled may have been dealt with."""
    chain: dict[int, BaseException] = {}
    cause: BaseException | None = error
    while cause is not None and id(cause) not in chain:
        chain[id(cause)] = cause
        cause = BaseException.__dict__["__cause__"].__get__(cause)
    return list(chain.values())


def exhaustion_of(error: BaseException) -> Exhaustion | None:
    chain = with_causes(error)
    if (memory := next(filter(None, map(_memory_of, chain)), None)) is None:
        return None
    return Exhaustion(memory, [line for each in chain for line in _lines_of(each)][::-1])


def _memory_of(error: BaseException) -> str | None:
    names = [each.__name__ for each in type(error).__mro__]
    text = message_of(error)
    # CuPy's OutOfMemoryError is a MemoryError too, so the nearest class decides.
    signs = (memory for own in names for name, words, memory in _SIGNS if name == own and words in text)
    return next(signs, None)


def _lines_of(error: BaseException) -> list[tuple[str, int]]:
    """The traceback's lines, the outermost first. A child's cannot be pickled, so pools send it as a message."""
    here = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return here + [(file, int(line)) for file, line in _FRAME_AS_TEXT.findall(message_of(error))]
