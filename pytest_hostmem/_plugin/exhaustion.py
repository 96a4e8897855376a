"""Tells from a test's exception that it ran out of memory."""

from __future__ import annotations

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
    ("OutOfMemoryError", "", "gpu"),  # torch's
    ("RuntimeError", "CUDA error: out of memory", "gpu"),
    ("RuntimeError", "RESOURCE_EXHAUSTED: Out of memory while trying to allocate", "gpu"),  # JAX's
)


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


def exhaustion_of(error: BaseException) -> Exhaustion | None:
    names = [each.__name__ for each in type(error).__mro__]
    text = message_of(error)
    # CuPy's OutOfMemoryError is a MemoryError too, so the nearest class decides.
    signs = (memory for own in names for name, words, memory in _SIGNS if name == own and words in text)
    if (memory := next(signs, None)) is None:
        return None
    frames = traceback.walk_tb(error.__traceback__)
    return Exhaustion(memory, [(frame.f_code.co_filename, line) for frame, line in frames][::-1])
