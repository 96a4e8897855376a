"""Adds what piled up in a test's children to its record, from their notes and from how their records end."""

from __future__ import annotations

import collections
import json
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from .._leaks.caches import is_made_for_a_known_cache
from .._leaks.piles import MOST_SITES, is_worth_reporting, without_paced_garbage
from .._leaks.stores.finder import StoreFinder
from .._leaks.thresholds import FEWEST_EPOCHS, WARMUP_STEPS
from .._model.accumulation import Accumulation, Steps
from .._model.children import ChildBlocks, ChildEvidence, ChildLog, ChildNotes, ChildPile
from .._model.edges import Via
from .._model.holder import Cycle, Holder
from .._model.kinds import Cause
from .._model.lifetimes import AllocationSite
from .._model.place import Part, Site, native_function
from .._model.records import TestRecord
from .._model.stack import Stack
from .._peaks.attributor import Attributor
from .._peaks.live_set import live_at, live_by_stack
from .._peaks.sites import Charge, SiteMaker, allocating
from .._storage.codec import decode
from .._verdicts.lasting_children import in_blocks

_ONLY_NEAR = "in a child process only your own objects are searched, and none of them has it"
_NOT_THE_USERS = "something other than your objects"
_MAY_BE_GARBAGE = ". It may be garbage, since that process has Python's collector off"


class _Line(NamedTuple):
    """What one of the user's lines allocated in one child."""

    origin: Site
    holder: Holder | None  # with the storing and the allocating line
    left: int  # the bytes still live at the end of the record


class _Part(NamedTuple):
    log: ChildLog
    pile: ChildPile
    line: _Line


class ChildPiles:
    def __init__(self, attributor: Attributor, maker: SiteMaker, stores: StoreFinder, sweep: str) -> None:
        self._attributor = attributor
        self._maker = maker
        self._stores = stores
        self._sweep = sweep

    def added_to(self, record: TestRecord, evidence: ChildEvidence, *, was_stopped: bool) -> TestRecord:
        owners: dict[Hashable, list[_Part]] = collections.defaultdict(list)
        holders: list[Holder] = []
        for log in (log for log in evidence.logs if log.notes):
            notes = decode(ChildNotes, json.loads(log.notes))
            for part in self._parts(log, _by_line(without_paced_garbage(notes.piles))):
                pile = part.pile
                may_be_garbage = pile.is_garbage or pile.is_collector_off
                owner = pile.holder.group if pile.holder else may_be_garbage or (pile.file, pile.line)
                owners[pile.memory, owner].append(part)
            kept = (part.line for part in self._parts(log, notes.older if log.is_running else ()))
            holders += filter(None, (_lasting_holder(line, record) for line in kept))
        judged = ((_accumulation(parts, was_stopped=was_stopped), parts) for parts in owners.values())
        found = [(pile, parts) for pile, parts in judged if pile]
        budget = record.budgets.get("step_growth")
        steps = record.steps and self._with_growth(record.steps, evidence, found, budget)
        piles = (*record.accumulations, *(pile for pile, _ in found))
        return replace(record, accumulations=piles, child_holders=tuple(holders), steps=steps)

    def _with_growth(
        self,
        steps: Steps,
        evidence: ChildEvidence,
        found: list[tuple[Accumulation, list[_Part]]],
        budget: float | None,
    ) -> Steps:
        """Adds the children's rise as far as their new blocks explain it. The rest is free heap, or imports.

        A record can be a block off at either end of the loop. So a gain of fewer blocks than make a pile counts only
        as far as both halves of the loop show it.
        """
        average, slower = _rises(steps)
        if budget is None or average <= 0:
            return steps
        count = steps.count - steps.warmup
        warm_at = max((at for at in evidence.at_steps if at <= steps.warmup), default=0)
        ends = (blocks for at, blocks in evidence.at_steps.items() if at == warm_at or at > WARMUP_STEPS)
        early = {key: held for blocks in ends for key, held in blocks.items()}
        gains = [gain for log in evidence.logs for gain in self._gains(log, early)]
        piles = list(self._per_step(found, early, count))
        in_piles = sum(size for size, blocks in gains if blocks >= FEWEST_EPOCHS) // count
        in_any = max(sum(size for size, _ in gains) // count, sum(pile.step_bytes or 0 for pile in piles))
        growth = max(min(average, in_piles), min(slower, in_any))
        kept = (*steps.kept, *piles) if growth > budget else steps.kept
        return replace(steps, growth=steps.growth | {"children": growth}, kept=kept)

    def _per_step(
        self, found: list[tuple[Accumulation, list[_Part]]], early: ChildBlocks, count: int
    ) -> Iterator[Accumulation]:
        """The piles that rose after the warm-up. A child that has ended may have freed them before its last record."""
        for pile, parts in found:
            size = pile.bytes - sum(self._had(part, early) for part in parts)
            if pile.memory == "children" and size > 0:
                yield replace(pile, step_bytes=size // count)

    def _gains(self, log: ChildLog, early: ChildBlocks) -> Iterator[tuple[int, int]]:
        """The bytes and the blocks that each stack gained after the warm-up."""
        for stack, (size, blocks) in live_by_stack(log.host).items():
            size_then, blocks_then = early.get((log.pid, stack), (0, 0))
            if size > size_then and not self._attributor.is_import(stack):
                yield size - size_then, blocks - blocks_then

    def _had(self, part: _Part, early: ChildBlocks) -> int:
        own = ((stack, size) for (pid, stack), (size, _) in early.items() if pid == part.log.pid)
        return sum(size for stack, size in own if self._is_of(part.pile, stack))

    def _is_of(self, pile: ChildPile, stack: Stack) -> bool:
        step = self._attributor.of(stack).innermost
        return step is not None and (step.filename, step.line) == (pile.file, pile.line)

    def _parts(self, log: ChildLog, piles: Iterable[ChildPile]) -> Iterator[_Part]:
        return (_Part(log, pile, line) for pile in piles if (line := self._line(log, pile)))

    def _line(self, log: ChildLog, pile: ChildPile) -> _Line | None:
        ledger = {"host": log.host, "gpu": log.gpu, "pinned": log.pinned}[pile.memory]
        left = {row: size for row, _, size in live_at(ledger, len(ledger.moments))}
        charges: list[Charge] = []
        for row, (stack, *_) in enumerate(ledger.allocations):
            if self._is_of(pile, stack):
                charges.append(allocating(stack, left.get(row, 0), self._attributor))
        if not charges:
            return None
        main = max(charges, key=lambda each: each.bytes)
        origin = self._maker.site([main._replace(bytes=pile.bytes)])
        if pile.native:
            origin = replace(origin, beneath=(Part(pile.bytes, main.frames, pile.native),))
        if holder := pile.holder:
            stored_at = self._stores.find(holder, main.stack.frames + main.stack.running, self._sweep)
            holder = replace(holder, stored_at=stored_at, allocated_at=origin.place, memory=pile.memory)
        return _Line(origin, holder, sum(each.bytes for each in charges))


def _lasting_holder(line: _Line, record: TestRecord) -> Holder | None:
    """Who has what a line keeps from test to test. The search in a child cannot tell one library from another."""
    # The child's own record lacks a block that was filled after its last allocation.
    if not (size := max(line.left, in_blocks(record, {line.origin.place}))):
        return None
    if line.holder:
        return replace(line.holder, bytes=size)
    rise = record.kept.children if record.kept else 0
    if not 0 < rise <= 2 * size or is_made_for_a_known_cache(line.origin):
        return None
    native, place = native_function([line.origin]), line.origin.place
    return Holder(
        _NOT_THE_USERS,
        f"whatever keeps the results of {line.origin.code or place}",
        size,
        note="a library, C code or garbage"
        + (f"; {native.function} made it" if native and native.function else ""),
        owner="library",
        mechanism="in_a_child",
        allocated_at=place,
    )


def _accumulation(parts: list[_Part], *, was_stopped: bool) -> Accumulation | None:
    """One owner's parts as an accumulation, or `None` if it is not worth reporting.

    For deciding whether it is a fault, memory stays if it lasts as long as its child. In the report, it stays only
    if it outlives the test.
    """
    parts = sorted(parts, key=lambda part: -part.pile.bytes)
    main, holder = parts[0].pile, parts[0].line.holder
    size = sum(max(part.pile.bytes, part.line.left) for part in parts)
    cause = Cause.LIVE if holder else Cause.CYCLE if main.is_garbage else Cause.UNKNOWN
    why_unknown = _ONLY_NEAR + _MAY_BE_GARBAGE * main.is_collector_off
    site = AllocationSite(
        0,
        0,
        0,
        "children" if main.memory == "host" else main.memory,
        cause=cause.value,
        unknown_because=why_unknown if cause is Cause.UNKNOWN else None,
        holders=(replace(holder, bytes=size),) if holder else (),
        cycle=Cycle(is_collector_off=True) if cause is Cause.CYCLE and main.is_collector_off else None,
    )
    sites = tuple(replace(site, origin=part.line.origin) for part in parts[:MOST_SITES])
    pile = Accumulation(size, sites, sum(part.line.left for part in parts if _has_outlasted_its_call(part)))
    if not is_worth_reporting(
        pile, was_seen_held=True, is_refilled=main.is_refilled, was_stopped=was_stopped
    ):
        return None
    stays = sum(part.line.left for part in parts if part.log.is_running and _has_outlasted_its_call(part))
    roles = {part.log.pid: part.log.role for part in parts}
    return replace(pile, stays=stays, children=tuple(sorted(roles.values())))


def _rises(steps: Steps) -> tuple[int, int]:
    """What the children gained a step after the warm-up: on average, and in the slower half of the loop."""
    running = steps.levels[:-1]  # a DataLoader's workers have ended by the last
    levels = [(each.step, each.children) for each in running if each.children and each.step >= steps.warmup]

    def rise(part: list[tuple[int, int]]) -> int:
        return (part[-1][1] - part[0][1]) // (part[-1][0] - part[0][0]) if len(part) > 1 else 0

    middle = len(levels) // 2
    return rise(levels), min(rise(levels[: middle + 1]), rise(levels[middle:]))


def _has_outlasted_its_call(part: _Part) -> bool:
    """A child that is still running, or was cut short, may be in the middle of using what it has collected."""
    holder = part.pile.holder
    is_in_use = holder is None or holder.root.via == Via.LOCAL
    return not (is_in_use and (part.log.is_running or part.log.is_cut_short))


def _by_line(piles: Iterable[ChildPile]) -> Iterable[ChildPile]:
    """Merges the piles of each line into the largest of them."""
    found: dict[Hashable, ChildPile] = {}
    for pile in sorted(piles, key=lambda pile: -pile.bytes):
        first = found.get(key := (pile.file, pile.line, pile.memory)) or replace(pile, bytes=0)
        found[key] = replace(first, bytes=first.bytes + pile.bytes)
    return found.values()
