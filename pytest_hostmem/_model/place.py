"""Places in the user's code, and the memory charged to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from .frozen import frozen

CATEGORIES = ("input", "copy", "readback", "comparison", "compute", "allocator", "unattributed")


@frozen
class Place:
    """A line that the user wrote. `file` is relative to pytest's root where it lies below it."""

    file: str
    line: int
    code: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@frozen
class NativeFunction:
    library: str  # the file's name, without its folder
    function: str | None = None  # demangled, without its parameters; None if the library is stripped

    @property
    def search_text(self) -> str:
        """What the patterns of known libraries are matched against."""
        return f"{self.library} {self.function}"


@frozen
class Blocks:
    """Large blocks of one size."""

    count: int
    size: int  # of each, as requested
    explained: str | None = None  # how the test's parameters give that size: "8 bytes × shape"


@frozen
class Part:
    """The part of a site's bytes that one path through the libraries beneath it allocated."""

    bytes: int
    # The informative library functions, the outermost first. The user's last line in a helper comes before them.
    frames: tuple[str, ...] = ()
    native: NativeFunction | None = None
    blocks: tuple[Blocks, ...] = ()  # the largest share first; empty where it is all small blocks
    callers: tuple[Place, ...] | None = None  # where they are not the site's


@frozen
class Site:
    """A share of a peak. The place is `None` for the categories `allocator` and `unattributed`."""

    category: str
    bytes: int
    file: str | None = None
    line: int | None = None
    code: str | None = None
    function: str | None = None  # the library function beneath the user's line
    region: str | None = None
    callers: tuple[Place, ...] = ()  # the user's frames above it, the nearest first
    approximate: bool = False  # the line that was running at the time, not the block's own stack
    beneath: tuple[Part, ...] = ()  # the largest first
    next_peak: int = 0  # the test's peak if this line were cured, where that is above the rest of this peak

    @property
    def place(self) -> Place | None:
        return None if self.file is None or self.line is None else Place(self.file, self.line, self.code)


SMALL_HOLES = Site("allocator", 0, code="(free heap that small blocks left)")


def first_place(sites: Iterable[Site]) -> Place | None:
    return next((site.place for site in sites if site.place), None)


def free_heap_in(sites: Iterable[Site]) -> int:
    """The part of a peak that is the allocator's free memory."""
    return sum(site.bytes for site in sites if site.category == "allocator")


def small_holes_in(sites: Iterable[Site]) -> int:
    """The part of the free heap that no setting of malloc's threshold gives back."""
    return free_heap_in(site for site in sites if site.code == SMALL_HOLES.code)


def large_holes_in(sites: Sequence[Site]) -> int:
    return free_heap_in(sites) - small_holes_in(sites)


def is_inside_a_library(site: Site) -> bool:
    """Whether a library's own lines took most of it. The user cannot rewrite those to work in place."""
    return 2 * sum(part.bytes for part in site.beneath if part.frames) > site.bytes


def activations_in(sites: Sequence[Site]) -> list[Site]:
    """The layers' results, with those of operators and torch functions that run in layer after layer."""

    def is_a_layer(site: Site) -> bool:
        return (site.function or "").endswith(".forward")

    def is_in_layers(site: Site) -> bool:
        function = site.function or "torch."
        is_repeated = any(each.count > 1 for part in site.beneath for each in part.blocks)
        return function.startswith("torch.") and not function.endswith(".backward") and is_repeated

    computed = [site for site in sites if site.category == "compute"] if any(map(is_a_layer, sites)) else []
    return [site for site in computed if is_a_layer(site) or is_in_layers(site)]


def native_function(sites: Iterable[Site]) -> NativeFunction | None:
    """The native function that allocated the most beneath these sites."""
    sizes: Counter[NativeFunction] = Counter()
    for site in sites:
        for part in site.beneath:
            if part.native:
                sizes[part.native] += part.bytes
    return max(sizes, key=sizes.__getitem__, default=None)
