"""A window's peak without its warm-up, and who held it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Container, Iterable, Mapping, Sequence, Set
from dataclasses import field, replace

from .._model.accuracy import PEAK_ACCURACY
from .._model.allocations import ALWAYS_MAPPED, MMAP_THRESHOLD, SAMPLED, AllocationLog, BlockKind
from .._model.capture import Capture
from .._model.frozen import frozen
from .._model.place import SMALL_HOLES, Place, Site, activations_in
from .._model.retained import RetainedMemory
from .._model.stack import Stack
from .attributor import Attributor
from .live_set import Highest, highest_by, live_at, totals_by
from .sites import Charge, SiteMaker, charge, size_of

OWN, WITH_WARMUP, IMPORTS = range(3)  # keys for sets of allocations, used beside the categories' names
_LEAST_UNEXPLAINED = PEAK_ACCURACY // 4  # a smaller rise is Python's pools and threads' stacks being touched


@frozen
class Peak:
    bytes: int
    live: int | None = None
    warmup: int = 0  # how much higher it would be with the warm-up
    sites: tuple[Site, ...] = ()
    categories: dict[str, int] = field(default_factory=dict)
    category_sites: tuple[Site, ...] = ()


class Replay:
    def __init__(
        self, log: AllocationLog, warm: Set[Stack], attributor: Attributor, *, by_category: bool
    ) -> None:
        self.log = log
        self._attributor = attributor
        self._keys: list[tuple[int | str, ...]] = [
            (WITH_WARMUP, IMPORTS) if attributor.is_import(stack)
            else (WITH_WARMUP,) if warm and stack in warm
            else (WITH_WARMUP, OWN, attributor.of(stack).category) if by_category
            else (WITH_WARMUP, OWN)
            for stack, _, _ in log.allocations
        ]  # fmt: skip
        self.highest = collections.defaultdict(Highest, highest_by(log, self._keys))

    def held_by(self, key: int | str, moment: int, kind: BlockKind | None = None) -> list[Charge]:
        charges = []
        for row, count, size in live_at(self.log, moment):
            stack, each, own_kind = self.log.allocations[row]
            if key in self._keys[row] and kind in (None, own_kind):
                sizes = (
                    [(each or size // count, count)] if own_kind in _EXACT and (each or count == 1) else []
                )
                charges.append(charge(self._attributor.of(stack), stack, size, sizes))
        return charges

    def lines_with_blocks(self) -> set[Place | None]:
        """The lines that made large blocks, and those that the test was at while other threads did."""
        rows = zip(self.log.allocations, self._keys, strict=True)
        stacks = [each.stack for each, keys in rows if each.kind is BlockKind.HEAP and IMPORTS not in keys]
        stacks += {Stack(running=stack.running) for stack in stacks if stack.running}
        return {self._attributor.of(stack).site.place for stack in stacks}

    def warmup_at_the_end(self) -> int:
        held = live_at(self.log, len(self.log.moments))
        return sum(size for row, _, size in held if OWN not in self._keys[row])

    def at_its_highest(self, key: int | str, kind: BlockKind | None = None) -> list[Charge]:
        return self.held_by(key, self.highest[key].moment, kind)

    def small_holes(self, free: int) -> int:
        """The part of the free heap that small blocks left, by how far each stack is below its highest at the peak.

        The log does not show how often a stack freed blocks and made them again. So what those falls do not explain
        goes to the large blocks, if the heap had any.
        """
        small, large = collections.Counter[int](), collections.Counter[int]()
        for row, count, size in itertools.chain.from_iterable(self.log.moments):
            _, each, kind = self.log.allocations[row]
            block = 0 if kind in SAMPLED else each or size // max(count, 1)
            if kind in (BlockKind.HEAP, *SAMPLED) and block < ALWAYS_MAPPED:
                highest = large if block >= MMAP_THRESHOLD else small
                highest[row] = max(highest[row], size)
        if not large:
            return free
        held = collections.Counter(
            {row: size for row, _, size in live_at(self.log, self.highest[OWN].moment)}
        )
        of_small, of_large = (small - held).total(), (large - held).total()
        return of_small * free // max(of_small + of_large, free)

    def with_next_peaks(self, sites: tuple[Site, ...]) -> tuple[Site, ...]:
        """Replays the log with each large site cured, for the savings."""
        if not (large := [site for site in sites if site.place and site.bytes >= PEAK_ACCURACY]):
            return sites
        rows = zip(self.log.allocations, self._keys, strict=True)
        lines = [_line(self._attributor.of(each.stack).site) if OWN in keys else None for each, keys in rows]
        return tuple(
            replace(site, next_peak=self._next_peak(site, sites, lines)) if site in large else site
            for site in sites
        )

    def _next_peak(self, site: Site, sites: Sequence[Site], lines: Sequence[object]) -> int:
        own = _line(site)
        keys = [() if line is None else (line == own,) for line in lines]
        totals = totals_by(self.log, keys)
        if site.category == "input":
            return _highest_apart(totals, site.bytes)
        goes_whole = site.category in ("comparison", "readback") or site in activations_in(sites)
        result = 0 if goes_whole else _result_of_line(self.log, keys)
        most = max((each[False] + min(each[True], result) for each in totals), default=0)
        rest = self.highest[OWN].bytes - sum(each.bytes for each in sites if _line(each) == own)
        free_heap = max(sum(each.bytes for each in sites) - self.highest[OWN].bytes, 0)
        return most + free_heap if most > max(rest, 0) + PEAK_ACCURACY else 0

    def categories(self) -> dict[str, int]:
        return {
            key: found.bytes for key, found in self.highest.items() if isinstance(key, str) and found.bytes
        }


_FREE_HEAP = Site("allocator", 0)
_IN_ARROWS_POOL = Site("compute", 0, code="(Arrow's pool, whose blocks cannot be followed)")
_EXACT = (BlockKind.HEAP, BlockKind.MAPPING, BlockKind.SHARED)


def _highest_apart(totals: Iterable[Mapping[bool, int]], size: int) -> int:
    """The highest total while neither an input is there, nor anything as large that may have been made from it.

    The totals have the input under `True`, and the other lines under `False`.
    """
    most, is_in_use = 0, False
    for each in totals:
        is_in_use = each[True] > 0 or (is_in_use and each[False] >= size)
        most = most if is_in_use else max(most, each[False])
    return most if most >= PEAK_ACCURACY else 0


def _result_of_line(log: AllocationLog, keys: Sequence[tuple[bool, ...]]) -> int:
    """The most that a line had in large blocks when another line made one. The rest of it is temporaries.

    The keys are `True` for the line and `False` for the others. A moment has its changes in the order that they began.
    """
    counts, held = [0] * len(keys), [0] * len(keys)
    own = most = 0
    for row, count, size in itertools.chain.from_iterable(log.moments):
        if log.allocations[row].kind in _EXACT:
            if True in keys[row]:
                own += size - held[row]
            elif keys[row] and count > counts[row]:
                most = max(most, own)
            counts[row], held[row] = count, size
    return most


def _line(site: Site) -> tuple[str | None, int | None, str]:
    return site.file, site.line, site.category


def find_peak(capture: Capture, budgeted: Container[str], attributor: Attributor, maker: SiteMaker) -> Peak:
    warm, warmup = (
        (capture.retained.warmup_stacks, capture.retained.warmup_bytes)
        if capture.retained
        else (frozenset(), 0)
    )
    rises = Replay(capture.rises, _mostly_kept(capture.rises, warm), attributor, by_category=not capture.log)
    # Warm-up with no place among the rises is subtracted wherever the peak lay. If that is too much, the exact
    # blocks correct it.
    unplaced = max(warmup - rises.warmup_at_the_end(), 0) if warmup else 0
    # Older memory that the test freed before it rose is part of the rises, but not of the curve's height.
    freed_first = rises.highest[WITH_WARMUP].bytes - capture.rise
    resident = min(max(rises.highest[OWN].bytes - max(freed_first, 0) - unplaced, 0), capture.rise)
    blocks = Replay(capture.log, warm, attributor, by_category=True) if capture.log else rises
    live = blocks.highest[OWN].bytes if capture.log and capture.is_residency_exact else None
    peak = max(resident, live or 0)
    charges = blocks.at_its_highest(OWN)
    categories = blocks.categories()
    if capture.log:
        unexplained = rises.at_its_highest(OWN, None if capture.reusable is None else BlockKind.RISE)
        with_blocks = blocks.lines_with_blocks() if unexplained else set()
        retained = capture.retained or RetainedMemory()
        holes = retained.trimmed if capture.reusable is None else capture.reusable - (live or 0)
        gap = peak - blocks.highest[OWN].bytes
        small = blocks.small_holes(at_most) if (at_most := min(gap, holes)) > 0 else 0
        free = (SMALL_HOLES, small), (_FREE_HEAP, holes - small), (_IN_ARROWS_POOL, retained.from_arrow)
        charges += _rest(gap, unexplained, free, with_blocks)
        at_peak: collections.Counter[str] = collections.Counter()
        for each in charges:
            at_peak[attributor.of(each.stack).category] += each.bytes if each.site.file else 0
        categories |= {name: size for name, size in at_peak.items() if size > categories.get(name, 0)}
    categories = {name: min(size, peak) for name, size in categories.items() if peak}
    category_sites: tuple[Site, ...] = ()
    for name in filter(budgeted.__contains__, categories):
        own = blocks.at_its_highest(name)
        if sum(each.bytes for each in own) < categories[name]:
            own = [each for each in charges if attributor.of(each.stack).category == name]
        category_sites += maker.sites(own, categories[name])
    with_warmup = max(capture.rise, blocks.highest[WITH_WARMUP].bytes if live is not None else 0)
    sites = blocks.with_next_peaks(maker.sites(charges, peak))
    return Peak(peak, live, with_warmup - peak, sites, categories, category_sites)


def _mostly_kept(rises: AllocationLog, warm: Set[Stack]) -> Set[Stack]:
    """A rise is known only by its line, which may have warmed a little up beside the test's own large value."""
    keys = [(each.stack,) * (each.stack in warm) for each in rises.allocations] if warm else []
    if not any(keys):
        return frozenset()
    kept = collections.Counter[Stack]()
    for row, _, size in live_at(rises, len(rises.moments)):
        kept[rises.allocations[row].stack] += size
    return {stack for stack, most in highest_by(rises, keys).items() if 2 * kept[stack] >= most.bytes}


def _rest(
    gap: int, unexplained: list[Charge], free: Iterable[tuple[Site, int]], with_blocks: Container[object]
) -> list[Charge]:
    """Charges what was resident beyond the blocks to unexplained rises, and to the holes that blocks left in the heap.

    A rise at a line that allocates large blocks may be the rest of a huge page, so the heap's holes come before it.
    """
    beside = [each for each in unexplained if each.site.place in with_blocks]
    rest = _up_to(gap, [each for each in unexplained if each.site.place not in with_blocks])
    gap -= sum(each.bytes for each in rest)
    for site, most in free:
        rest.append(Charge(site, max(min(gap, most), 0)))
        gap -= rest[-1].bytes
    return rest + _up_to(gap, beside)


def _up_to(most: int, charges: list[Charge]) -> list[Charge]:
    found = size_of(charges)
    taken = min(found, most)
    return [
        each._replace(bytes=each.bytes * taken // found) for each in charges if taken >= _LEAST_UNEXPLAINED
    ]
