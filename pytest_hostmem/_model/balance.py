"""What a process still held at the end of the run."""

from __future__ import annotations

from .frozen import frozen
from .place import NativeFunction


@frozen
class Holding:
    """What one holder, or one cause without a holder, still had."""

    bytes: int
    cause: str
    brought_by: str  # the test that added most, or the wide fixture
    scope: str | None = None  # that fixture's
    tests: int = 0  # how many added to it
    holder: str | None = None
    native: NativeFunction | None = None


@frozen
class Balance:
    """One process from its first test to its last: rise = the holdings + warmup - freed + remainder."""

    worker: str | None
    rise: int  # of host memory, before the wide fixtures of the last test ended
    holdings: tuple[Holding, ...] = ()  # the largest first
    warmup: int = 0
    freed: int = 0  # older memory that tests released, where it is not known whose it was
    remainder: int = 0  # small holdings, free heap, and what was taken between tests
