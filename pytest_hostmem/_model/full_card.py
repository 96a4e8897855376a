"""What was on a GPU when a test ran out of its memory."""

from __future__ import annotations

from .frozen import frozen
from .holder import Holder
from .place import Place


@frozen
class Refusal:
    """The figures of torch's allocator at the moment when it refused a request."""

    requested: int
    live: int  # in its tensors
    holes: int  # free, but in segments that it cannot give back while a block in them lives
    room: int  # what it could still have taken from the driver
    limit: int  # the card's capacity, or the fraction of it that the process is allowed
    elsewhere: int = 0  # the part of `limit` that is not torch's: contexts, other libraries, other processes


@frozen
class LiveBlocks:
    """The live blocks that one line made, either in the test that ran out or before it."""

    bytes: int
    count: int
    is_own: bool = True  # blocks without a line count as the test's own
    site: Place | None = None  # most blocks under 64 KiB have none
    holder: Holder | None = None
    earlier_test: str | None = None  # the first of the earlier tests that made them
    earlier_tests: int = 0
    segments: int = 0  # how many segments with holes they are in
    segment_bytes: int = 0
    holes: int = 0  # in those segments, which other lines' blocks may pin as well


@frozen
class FullCard:
    refusal: Refusal | None = None  # only torch's own allocator reports this
    own: int = 0  # the live blocks of this test, and of the fixtures that it set up
    earlier: int = 0
    largest: tuple[LiveBlocks, ...] = ()
    pins: tuple[LiveBlocks, ...] = ()  # by their segments' holes, the most first
    is_expandable: bool = False  # torch runs with expandable segments
