"""From a loop's piles to its accumulations: one for each holder, cycle or library."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

from ..._host.ownership import Ownership
from ..._host.stacks import stack_with
from ..._model.accumulation import Accumulation, Steps
from ..._model.allocations import BlockKind
from ..._model.edges import Via
from ..._model.holder import Cycle, Holder
from ..._model.kinds import Cause
from ..._model.lifetimes import AllocationSite
from ..._model.place import Site
from ..._peaks.sites import SiteMaker, allocating
from ..growth import owner_of
from ..known import known_of
from ..piles import MOST_SITES, is_worth_reporting, one_for_each_cure, without_paced_garbage
from ..thresholds import FEWEST_EPOCHS, FINEST_BUDGET, MOST_OF_IT, WORTH_SAYING_IN_A_TEST
from .explain import Explainer
from .loop import Loop
from .sites import LiveSite
from .slices import Pile
from .turns import UNFINISHED

_MOST_STACKS = 8  # the largest stacks of a pile, which give its sites and its native functions
_GONE = "no variable led to it during the loop, and it was freed before a wider search"


@dataclass(slots=True, eq=False, repr=False)
class _Part:
    """A pile, with what the test's teardown has shown of it."""

    pile: Pile
    bytes: int
    stays: int
    site: AllocationSite
    was_seen_held: bool
    is_refilled: bool
    is_collector_off: bool

    @property
    def line(self) -> Hashable:
        origin = self.site.origin
        return self.site.memory, origin and (origin.file, origin.line)

    @property
    def is_garbage(self) -> bool:
        return self.site.cause == Cause.CYCLE

    @property
    def is_by_accident(self) -> bool:
        return any(known_of(each).holds_more_than_it_shows for each in self.site.holders[:1])

    @property
    def are_objects(self) -> bool:
        return self.pile.kind == BlockKind.OBJECT


class Accumulations:
    """The accumulations of one window, after its last slice has been cut."""

    def __init__(self, loop: Loop, explainer: Explainer, sweep: str) -> None:
        self._loop = loop
        self._explainer = explainer
        self._sweep = sweep
        self._measure()

    def _measure(self) -> None:
        loop = self._loop
        # A value that is rebuilt in each iteration may only follow that iteration's size, so it is ignored unless a
        # library's object keeps it.
        self._tops = {
            pile: top
            for pile, top in loop.tops().items()
            if not top.is_renewed or ((holder := loop.holder_of(pile)) and holder.owner == "library")
        }
        # Pinned memory also shows as a shared mapping on the host, whose pages the pool keeps. Count it once.
        pinning = {pile.call for pile in self._tops if pile.memory == "pinned"}
        for twin in [pile for pile in self._tops if pile.kind == BlockKind.SHARED and pile.call in pinning]:
            del self._tops[twin]
        self._growth = loop.steps.growth() if loop.steps else {}

    def sites_that_go_on(self) -> set[LiveSite]:
        """The sites that kept growing in the loop, so that what they keep cannot be warm-up."""
        rising = (pile for pile, top in self._tops.items() if not top.is_bounded)
        return {site for pile in (*rising, *self._growth) for site in self._sites_of(pile, None)}

    def _sites_of(self, pile: Pile, most: int | None) -> collections.Counter[LiveSite]:
        found = collections.Counter[LiveSite]()
        for key, size in pile.keys.most_common(most):
            if site := self._explainer.sites.of(key, pile.kind, self._loop.slices.epoch)[0]:
                found[site] += size
        return found

    def findings(self, *, was_stopped: bool) -> tuple[Accumulation, ...]:
        if sum(top.bytes for top in self._tops.values()) < MOST_OF_IT * WORTH_SAYING_IN_A_TEST:
            return ()
        self._set_native_memory_apart()
        parts = [self._part(pile, top.bytes) for pile, top in self._tops.items()]
        bounded = self._loop.slices.without_their_oldest(
            p.pile for p in parts if p.stays and not p.is_garbage
        )
        bounded |= {pile for pile, top in self._tops.items() if top.is_bounded}
        parts = [p for p in parts if p.is_garbage or p.pile not in bounded]

        def is_reported(own: list[_Part]) -> bool:
            return bool(own) and is_worth_reporting(
                self._joined(own),
                was_seen_held=own[0].was_seen_held,
                is_refilled=own[0].is_refilled,
                was_stopped=was_stopped,
            )

        found = []
        for whole in _by_owner(without_paced_garbage(parts)):
            if any(map(self._is_activations, whole)):
                continue
            # A list of whole results can have views or graphs beside them.
            own = whole if is_reported(whole) else [part for part in whole if part.is_by_accident]
            if is_reported(own):
                found.append(self._with_storing_line(self._joined(own), own))
        return one_for_each_cure(found)

    def _set_native_memory_apart(self) -> None:
        """What native code still has when most of a pile has gone, such as loaded kernels, was never its holder's."""
        slices, sites = self._loop.slices, self._explainer.sites
        count = len(slices.piles)
        for pile, top in self._tops.items():
            has_mostly_gone = 0 < 2 * sum(pile.alive.values()) < top.bytes
            if pile.is_sampled and has_mostly_gone and self._loop.holder_of(pile):
                by_key = ((key, sites.of(key, pile.kind, slices.epoch)[0]) for key in pile.keys)
                native = {key for key, site in by_key if site and site.record.cause == Cause.NATIVE}
                slices.set_apart(pile, native, Cause.NATIVE)
        if len(slices.piles) > count:
            self._measure()

    def steps(self, budget: float | None) -> Steps | None:
        steps = self._loop.steps.as_record() if self._loop.steps else None
        if steps is None or budget is None or max(steps.growth.values()) <= max(budget, FINEST_BUDGET):
            return steps
        count = steps.count - steps.warmup
        owners = _by_owner([self._part(pile, round(size * count)) for pile, size in self._growth.items()])
        kept = (self._with_storing_line(self._joined(own), own) for own in owners[:MOST_SITES])
        return replace(steps, kept=tuple(kept))

    def _is_activations(self, part: _Part) -> bool:
        """A collection can fall in a backward pass too."""
        return not part.is_garbage and self._loop.is_activations(part.pile, self._tops[part.pile])

    def _part(self, pile: Pile, size: int) -> _Part:
        epoch, explainer = self._loop.slices.epoch, self._explainer
        counts = self._loop.slices.counts_of(pile)
        sites = self._sites_of(pile, _MOST_STACKS)
        site = next((each.record for each, _ in sites.most_common(1)), AllocationSite(0, 0, 0))
        stays = min(sum(pile.alive.values()), size)
        if site.cause == Cause.UNKNOWN:
            # We may have collected it since, as garbage that Python keeps up with.
            stays = min(stays, sum(each.alive.get(epoch, 0) for each in self._sites_of(pile, None)))
        seen = self._loop.holder_of(pile) or self._holder_on_its_line(pile)
        if (site.cause == Cause.NATIVE or (seen and seen.mechanism == "awaited")) and 2 * stays >= size:
            seen = None  # what pointed to it has gone, and has not freed it
        if seen and seen.root == UNFINISHED and (site.cause == Cause.CYCLE or 2 * counts.collected >= size):
            seen = None  # no local shows garbage either
        # Only an array has a fixed size. A list that has filled its spare room gets more.
        if seen and seen.mechanism is None and seen.contents and pile.is_being_filled:
            seen = replace(seen, mechanism="filling")
        if seen:
            lasting = site.holders[0] if site.cause == Cause.LIVE and 2 * stays >= size else None
            stays *= lasting is not None or (seen.owner != "user" and site.cause != Cause.CYCLE)
            site = replace(site, cause=Cause.LIVE.value, holders=(_as_it_lasts(seen, lasting),), cycle=None)
        elif 2 * counts.collected >= size:
            site = replace(site, cause=Cause.CYCLE.value, holders=())
        elif 2 * stays < size and site.cause != Cause.CYCLE:
            site = replace(site, cause=Cause.UNKNOWN.value, holders=(), unknown_because=_GONE)
        if (is_collector_off := self._loop.is_collector_off(pile)) and site.cause == Cause.CYCLE:
            site = replace(site, cycle=replace(site.cycle or Cycle(), is_collector_off=True))
        stacks = pile.keys.most_common(_MOST_STACKS)
        charges = [allocating(stack_with(key), own, explainer.attributor) for key, own in stacks]
        origin = SiteMaker(explainer.symbols, {}).site(charges, size / sum(own for _, own in stacks))
        site = replace(site, memory=pile.memory, origin=origin)
        # A buffer that is emptied whenever it is full ends with blocks that no slice has seen pile up.
        is_flushed = counts.is_refilled and not pile.is_a_buffer and len(pile.alive) < FEWEST_EPOCHS
        # A local may be another container in each round, and the last one a leak.
        was_seen_held = seen is not None and not (is_flushed and seen.root.via != Via.LOCAL)
        return _Part(pile, size, stays, site, was_seen_held, counts.is_refilled, is_collector_off)

    def _holder_on_its_line(self, pile: Pile) -> Holder | None:
        """A neighbour's holder, for a pile that was too small to be searched and was freed with the test."""
        if pile in self._loop.holders or pile.alive:
            return None
        return next(
            (each for other, each in self._loop.holders.items() if each and other.call == pile.call), None
        )

    def _joined(self, parts: list[_Part]) -> Accumulation:
        step_bytes = round(sum(self._growth.get(part.pile, 0) for part in parts))
        size, stays = sum(part.bytes for part in parts), sum(part.stays for part in parts)
        return Accumulation(size, tuple(part.site for part in parts[:MOST_SITES]), stays, step_bytes or None)

    def _with_storing_line(self, pile: Accumulation, parts: list[_Part]) -> Accumulation:
        """Finds the holder's storing line, and gives all the sites that one holder."""
        if (holder := pile.holder) is None:
            return pile
        stack, stores = parts[0].pile.stack, self._explainer.stores
        stored_at = holder.stored_at or stores.find(holder, stack.frames + stack.running, self._sweep)
        holder = replace(holder, stored_at=stored_at, memory=pile.memory, allocated_at=pile.place)
        return replace(pile, sites=tuple(replace(site, holders=(holder,)) for site in pile.sites))


def _as_it_lasts(seen: Holder, lasting: Holder | None) -> Holder:
    """The holder to report. A local can be another name for something that outlives the test."""
    if lasting is None or seen.root.via != Via.LOCAL:
        return seen
    if lasting.owner != "user":
        return lasting
    notes = seen.note, f"it lives on as {lasting.group}"
    return replace(seen, note="; ".join(filter(None, notes)))


def _by_owner(parts: list[_Part]) -> list[list[_Part]]:
    """Groups the parts by owner, with the largest group first, and the largest part first in each."""
    owners: dict[Hashable, list[_Part]] = collections.defaultdict(list)
    parts = sorted(parts, key=lambda part: -part.bytes)
    # An object that C code never releases is lost, and so is all that it refers to.
    lost = {part.line: owner_of(part.site) for part in parts[::-1] if part.site.cause == Cause.NATIVE}
    for part in parts:
        owner = part.site.memory if part.is_garbage else owner_of(part.site)
        is_lost = any(each.mechanism == "lost_reference" for each in part.site.holders[:1])
        is_lost |= part.site.cause in (Cause.NATIVE, Cause.UNKNOWN)
        owners[lost.get(part.line, owner) if is_lost else owner].append(part)
    return sorted(owners.values(), key=lambda own: -sum(part.bytes for part in own))


def so_far(
    piles: Iterable[Pile], holders: Mapping[Pile, Holder | None], ownership: Ownership
) -> list[Accumulation]:
    """A rough list of accumulations in the middle of a test, in case it is killed. It reads no source."""
    found: dict[Hashable, Accumulation] = {}
    for pile in sorted(piles, key=lambda pile: -pile.bytes):
        holder = holders.get(pile)
        frame = next(each for each in pile.stack.frames + pile.stack.running if ownership.is_users(each.file))
        line = Site("compute", pile.bytes, ownership.display(frame.file), frame.line, None)
        cause = Cause.LIVE if holder else Cause.UNKNOWN
        key = pile.memory, holder.group if holder else pile.call
        site = AllocationSite(
            0, 0, 0, pile.memory, line, cause=cause.value, holders=(holder,) if holder else ()
        )
        first = found.get(key) or Accumulation(0, (site,))
        found[key] = replace(first, bytes=first.bytes + pile.bytes)
    return [each for each in found.values() if each.bytes >= WORTH_SAYING_IN_A_TEST // 2]
