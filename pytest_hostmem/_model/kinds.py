"""The kinds of finding and the causes of growth. Records store their values as plain strings."""

from __future__ import annotations

from enum import StrEnum, auto


class Kind(StrEnum):
    BUDGET = auto()
    GROWTH = auto()
    ACCUMULATION = auto()
    OUTLIER = auto()
    SCALING = auto()
    CHURN = auto()
    FRAGMENTATION = auto()
    RESIDENT = auto()
    SHARED_MEMORY = auto()
    PINNED_ALLOCATIONS = auto()
    PAGEABLE_READBACK = auto()
    GPU_UNRELEASED = auto()
    REGRESSION = auto()
    LIMIT = auto()
    KILLED = auto()
    OUT_OF_MEMORY = auto()


FATAL = (Kind.KILLED, Kind.OUT_OF_MEMORY)  # these lead every report


class Cause(StrEnum):
    """Why memory stayed. Each is also a field of `Kept`."""

    LIVE = auto()  # a Python object holds it
    NATIVE = auto()  # a finished search found no Python object that holds it
    UNKNOWN = auto()  # no holder was found, but no search finished
    CYCLE = auto()  # garbage that waits for the collector
    PYTEST = auto()  # reports, captured output, the frames of failed tests
    ALLOCATOR = auto()  # freed, but still resident


RETAINED = (Cause.LIVE, Cause.NATIVE, Cause.UNKNOWN, Cause.CYCLE)  # the causes that budgets count
