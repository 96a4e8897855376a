"""The births and deaths of one process's memory. Leaks, warm-up and the final balance are all decided from these.

An epoch is a number. Each window has an even one, and the odd one after it is what follows until the next window.
"""

from __future__ import annotations

from enum import StrEnum, auto

from .frozen import frozen
from .holder import Blame, Cycle, Holder
from .kinds import Cause
from .place import Site


class Release(StrEnum):
    """What freed some blocks. Only PROGRAM shows that the program lets go of them by itself."""

    PROGRAM = auto()
    TEARDOWN = auto()  # of a wide fixture
    COLLECTION = auto()  # of garbage, by us
    FRAMES = auto()  # of a test that raised, which we drop for pytest


@frozen
class AllocationSite:
    """A code path that allocated memory, and what is known of who keeps it."""

    id: int
    call: int  # the same for the sites beneath one chain of the user's calls
    path: int  # the same for one path through a library, whoever called it
    memory: str = "host"
    origin: Site | None = None  # the user's line, and the functions beneath it
    library: str | None = None  # the label of its first use, if that can count as warm-up
    has_blocks: bool = True  # if not, only its level is known, as for a pool
    cause: str = Cause.UNKNOWN.value
    unknown_because: str | None = None
    holders: tuple[Holder, ...] = ()  # the largest first; their bytes give only their proportions
    cycle: Cycle | None = None
    blame: Blame | None = None
    is_in_flight: bool = False  # a thread that is older than the test is still at work on it

    @property
    def is_a_series(self) -> bool:
        """Whether it is a stand-in for a figure of the tests' records. Such a site is in no `Lifetimes`."""
        return self.id < 0


@frozen
class Cohort:
    """What a site allocated in one epoch, and still had at its end."""

    site: int
    born_in: int
    bytes: int
    blocks: int = 1  # 0 where pages of an older block were written
    is_first: bool = False  # its stack had never kept anything before


@frozen
class Death:
    site: int
    born_in: int
    died_in: int
    bytes: int  # 0 where Python would have collected garbage then, had we not done so before
    by: str = Release.PROGRAM.value


@frozen
class Lifetimes:
    """A process sends these piece by piece, and a later description of a site replaces the earlier one."""

    worker: str | None = None
    sites: tuple[AllocationSite, ...] = ()
    cohorts: tuple[Cohort, ...] = ()
    deaths: tuple[Death, ...] = ()
    pytests: int = 0  # what the stacks of pytest and of this plugin have kept since the first test
    free_heap: int = 0  # how far the allocators' free bytes have risen since the first test
    dropped: int = 0  # cohorts for which there was no room, and whose bytes count without their site


def first_use_of(library: str) -> str:
    """The `library` of a site whose memory may be that library's warm-up."""
    return f"a first call of {library.partition('.')[0]}"


DRIVERS_FIRST_USE = first_use_of("libcuda")
