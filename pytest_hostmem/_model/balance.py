"""What a process still held at the end of the run."""

from __future__ import annotations

from .frozen import frozen
from .place import NativeFunction, Site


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
    sites: tuple[Site, ...] = ()  # who allocated it


@frozen
class Balance:
    """One process from its first test to its last: rise = the holdings + warmup - freed + remainder."""

    worker: str | None
    rise: int  # of host memory, before the wide fixtures of the last test ended
    holdings: tuple[Holding, ...] = ()  # the largest first
    warmup: int = 0
    freed: int = 0  # memory from before the first test that has gone since, or was free and has been reused
    remainder: int = 0  # what no cohort explains, such as the error of sampling
