"""The candidates for what to change first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from .._leaks.growth import Window, owner_of
from .._leaks.warmup import IMPORTS
from .._model.accumulation import Accumulation
from .._model.lifetimes import AllocationSite
from .._model.place import Place, Site
from .._model.records import ScopeRecord, TestRecord
from .._model.retained import Share
from .replay import Ledger, Relief


class Source(Enum):
    """Where a candidate's memory comes from. Of two that give back the same, the earlier is the better cure."""

    LEFTOVERS = auto()  # of tests: leaks, caches and garbage, also where they pile up inside one
    CHILDRENS_LEFTOVERS = auto()  # what jobs leave in a lasting worker
    FIXTURE = auto()
    COLLECTION = auto()
    IMPORT = auto()
    CHILDREN_LEFT = auto()
    OUTPUT = auto()
    FREE_HEAP = auto()
    CHILDREN = auto()
    ACTIVATIONS = auto()  # what a model's forward pass leaves for autograd
    ORIGINAL = auto()  # an input that is there only to be copied
    TEMPORARY = auto()
    INPUT = auto()  # with its copies
    CALL = auto()  # what a library makes for one call, which only less data can shrink
    OUTER_CALL = auto()  # the same for all the user's lines beneath one line of a test


LESS_DATA = (Source.INPUT, Source.CALL)


@dataclass
class Candidate:
    """Memory that one change would give back."""

    source: Source
    memory: str
    reliefs: dict[Ledger, Relief] = field(default_factory=lambda: defaultdict(Relief))
    # The windows that it comes from, with their bytes.
    windows: list[tuple[int, Window]] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)  # where it has cohorts
    sites: list[Site] = field(default_factory=list)  # where it is part of peaks
    piles: list[tuple[TestRecord, Accumulation]] = field(default_factory=list)
    is_bounded: bool = False  # tests leave it, but no sweep or file adds more and more
    fall: int = 0  # of the run's peak
    peak: int = 0

    @property
    def largest(self) -> Window:
        return max(self.windows, key=lambda pair: pair[0])[1]


Named = Callable[[Source, Hashable], Candidate]  # gives the one candidate of that source and name


def is_collection(window: Window) -> bool:
    return isinstance(window, ScopeRecord) and window.scope == "collection"


def uses(window: Window, scope: ScopeRecord) -> bool:
    """Whether the window needs the scope. An autouse fixture does not count: every test gets it, needed or not."""
    names = {scope.name, *scope.requested_by}
    if isinstance(window, ScopeRecord):
        return not is_collection(scope) and window.name in names
    if is_collection(scope):
        return window.nodeid.partition("::")[0] == scope.name
    return not names.isdisjoint(window.fixtures) and not scope.autouse


def line_of(site: Site) -> Hashable:
    return site.file, site.line


def outermost_line(site: Site) -> Place | None:
    """The line of the test beneath which the site lies."""
    return site.callers[-1] if site.callers else site.place


def cure_of(site: AllocationSite, window: Window) -> tuple[Source, Hashable]:
    """A key that is the same for the cohorts that one change would end."""
    line = site.origin and (site.origin.file, site.origin.line)
    if site.library == IMPORTS:
        return Source.IMPORT, line
    if isinstance(window, ScopeRecord) and not window.outlived:
        return Source.COLLECTION if is_collection(window) else Source.FIXTURE, window.name
    return Source.LEFTOVERS, (owner_of(site), site.cycle or (None if site.holders else line))
