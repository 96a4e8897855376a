"""From bytes by stack to sites, with what lies beneath each."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._model.allocations import LARGE
from .._model.place import Blocks, NativeFunction, Part, Place, Site
from .._model.stack import Stack
from .attributor import Attribution, Attributor
from .beneath import SymbolTable, beyond_the_allocator, native_function

_MOST_SITES = 12
_MOST_PARTS = 6
_MOST_SIZES = 3
_MOST_STACKS = (
    24  # of one site whose native functions are looked up; the rest are told by their Python frames
)
_ITEM_SIZES = (1, 2, 4, 8, 16)
_MOST_FACTORS = 8

_Path = tuple[tuple[str, ...], NativeFunction | None, tuple[Place, ...] | None]  # as in a `Part`


class Charge(NamedTuple):
    site: Site  # with no bytes
    bytes: int
    stack: Stack = Stack()
    frames: tuple[str, ...] = ()
    sizes: tuple[tuple[int, int], ...] = ()  # the sizes of its large blocks, each with a count


def charge(found: Attribution, stack: Stack, size: int, sizes: Iterable[tuple[int, int]] = ()) -> Charge:
    return Charge(found.site, size, stack, found.frames, tuple(pair for pair in sizes if pair[0] >= LARGE))


def allocating(stack: Stack, size: int, attributor: Attributor) -> Charge:
    """Charges the bytes to the user's innermost line.

    That is the site for memory that stayed. A peak's site is instead the line that decides its category.
    """
    found = attributor.of(stack)
    if found.innermost is not None:
        place = attributor.place(found.innermost)
        callers = found.site.callers if place == found.site.place else ()
        site = dataclasses.replace(
            found.site, file=place.file, line=place.line, code=place.code, callers=callers
        )
        found = found._replace(site=site)
    return charge(found, stack, size)


class SiteMaker:
    def __init__(self, symbols: SymbolTable, factors: Mapping[str, float]) -> None:
        self._symbols = symbols
        self._factors = factors

    def sites(self, charges: Iterable[Charge], total: int) -> tuple[Site, ...]:
        """One site for each expression, the largest first. They sum to `total`, with any remainder `unattributed`."""
        groups: dict[object, list[Charge]] = collections.defaultdict(list)
        for each in sorted(charges, key=lambda each: -each.bytes):
            site = each.site
            if each.bytes > 0 and (site.category != "unattributed" or site.code):
                groups[site.category, site.file, site.line, site.code].append(each)
        ranked = sorted(groups.values(), key=lambda group: -size_of(group))
        placed = sum(map(size_of, ranked))
        scale = min(total / placed, 1) if placed else 1
        shown = [
            each for group in ranked[:_MOST_SITES] for each in group[:_MOST_STACKS] if each.bytes >= LARGE
        ]
        natives = (beyond_the_allocator(each.stack.native, self._symbols) for each in shown)
        self._symbols.load(address for frames in natives for address, _ in frames)
        sites = [self.site(group, scale) for group in ranked[:_MOST_SITES]]
        # The long tail keeps its categories, without the places.
        tail: collections.Counter[str] = collections.Counter()
        for group in ranked[_MOST_SITES:]:
            tail[group[0].site.category] += int(size_of(group) * scale)
        sites += [Site(category, size, code="(smaller sites)") for category, size in tail.items()]
        sites.append(Site("unattributed", total - sum(site.bytes for site in sites)))
        return tuple(sorted((site for site in sites if site.bytes > 0), key=lambda site: -site.bytes))

    def site(self, group: list[Charge], scale: float = 1) -> Site:
        """One site for a group of charges, which has the largest first."""
        paths: dict[_Path, list[Charge]] = collections.defaultdict(list)
        for rank, each in enumerate(group):
            is_named = rank == 0 or (rank < _MOST_STACKS and each.bytes >= LARGE // 2)
            native = native_function(each.stack.native, self._symbols) if is_named else None
            callers = None if each.site.callers == group[0].site.callers else each.site.callers
            paths[each.frames, native, callers].append(each)
        parts = [
            Part(int(size_of(own) * scale), frames, native, self._blocks(own, group[0].site), callers)
            for (frames, native, callers), own in paths.items()
        ]
        parts = [part for part in parts if part.frames or part.native or part.blocks or part.callers]
        return dataclasses.replace(
            group[0].site,
            bytes=int(size_of(group) * scale),
            approximate=2 * size_of(each for each in group if each.site.approximate) > size_of(group),
            beneath=tuple(sorted(parts, key=lambda part: -part.bytes)[:_MOST_PARTS]),
        )

    def _blocks(self, charges: list[Charge], site: Site) -> tuple[Blocks, ...]:
        counts: dict[int, int] = {}
        for each in charges:
            for size, count in each.sizes:
                counts[size] = counts.get(size, 0) + count
        largest = sorted(counts.items(), key=lambda pair: -pair[0] * pair[1])[:_MOST_SIZES]
        return tuple(
            Blocks(count, size, explain_size(size, self._factors, site.code or ""))
            for size, count in largest
            if count
        )


def size_of(charges: Iterable[Charge]) -> int:
    return sum(each.bytes for each in charges)


def explain_size(size: int, factors: Mapping[str, float], code: str = "") -> str | None:
    """Writes the size as an element's size times the fewest of the case's parameters, where that is exact.

    Powers of two have many such products by chance, so a parameter is squared only if the site's code repeats it.
    """
    divisors = tuple([pair for pair in factors.items() if pair[1] > 1 and size % pair[1] == 0 == pair[1] % 1])
    return _as_product(size, divisors, code) if divisors else None


@functools.lru_cache(maxsize=256)
def _as_product(size: int, divisors: tuple[tuple[str, float], ...], code: str) -> str | None:
    counts = {
        name.removeprefix("nbytes(").removesuffix(", 1)"): int(value)
        for name, value in divisors
        if name.endswith(", 1)") or not name.startswith("nbytes(")
    }
    names = sorted(counts, key=lambda name: -counts[name])[:_MOST_FACTORS]
    for how_many in (1, 2, 3):
        for chosen in itertools.combinations_with_replacement(names, how_many):
            element, remainder = divmod(size, math.prod(map(counts.__getitem__, chosen)))
            is_exact = not remainder and element in _ITEM_SIZES
            if is_exact and all(chosen.count(name) <= max(code.count(name), 1) for name in chosen):
                return " × ".join([f"{element} {'byte' if element == 1 else 'bytes'}", *chosen])
    return None
