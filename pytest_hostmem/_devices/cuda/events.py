"""The driver's calls, as the C buffer hands them over."""

from __future__ import annotations

from enum import IntEnum, auto
from typing import NamedTuple

from ..._model.stack import Frames


class CallKind(IntEnum):
    """In the order of events.h. Handles belong to the virtual memory API (cuMemCreate and its kin)."""

    PINNED_ALLOCATION = 0
    PINNED_REGISTRATION = auto()
    DEVICE_ALLOCATION = auto()
    DEVICE_FREE = auto()
    HOST_HANDLE_CREATE = auto()
    HANDLE_CREATE = auto()
    HANDLE_RETAIN = auto()
    HANDLE_RELEASE = auto()
    HANDLE_EXPORT = auto()
    HANDLE_MAP = auto()
    HANDLE_UNMAP = auto()
    DEVICE_TO_HOST = auto()
    HOST_TO_DEVICE = auto()
    DEVICE_TO_DEVICE = auto()


class Event(NamedTuple):
    kind: int
    calls: int  # more than one for a run of like copies, and for the totals of dropped calls
    bytes: int
    pageable: bool
    address: int  # or a handle; 0 for copies and dropped calls
    detail: int  # where a handle was mapped, or the descriptor it was exported as
    stack: Frames = ()  # the calling thread's own; empty if Python does not know that thread
    running: Frames = ()  # for another thread than the test's: where the test was
