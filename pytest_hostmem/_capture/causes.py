"""Why memory stayed. The cheap steps come first.

No step depends on the clock, so the same run gives the same causes.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from .._attribution.warmup import CUDA
from .._holders.search import Found
from .._host.allocators import in_use_in_arrows_pool
from .._model.accuracy import PEAK_ACCURACY, SLOWEST_CREEP, SMALLEST_STEP
from .._model.allocations import BlockKind
from .._model.capture import Remains, Share
from .._model.kinds import Cause
from .._model.place import Place
from .._model.records import Holder
from .blameless import SetAside, as_warmup
from .garbage import Collector
from .history import FIRST_FULL_SEARCH, TELLING, SweepHistory
from .request import Leftovers
from .settling import Settled
from .stock import WITHOUT_BLOCKS, total
from .storing import add_storing_lines, closing_line
from .tools import Tools
from .window import Window

_SAMPLED_CASES = 4  # a leak may skip some cases, and sampling objects costs several percent
_MOST_KNOWN_STACKS = 4096


class CauseFinder:
    """For one window."""

    def __init__(
        self, tools: Tools, window: Window, settled: Settled, leftovers: Leftovers, history: SweepHistory
    ) -> None:
        self._tools = tools
        self._window = window
        self._settled = settled
        self._stock = settled.stock
        self._leftovers = leftovers
        self._history = history
        self._may_settle = tools.levels.may_trim
        self._garbage = Collector(tools.levels, window, self._stock, history, tools.blocks)
        self._set_aside = SetAside(tools, window, settled)
        self._on_device = self._in_tensors = 0
        self._device_holders: list[Holder] = []
        self._searched: str | None = None
        self._closed_at: Place | None = None
        self._why: dict[str, str] = {}  # under "unknown"

    def _is_open(self) -> bool:
        return self._stock.unexplained >= self._window.request.least_to_explain

    def _held_on_device(self) -> int:
        return (
            sum(each.bytes for each in self._device_holders if each.memory == "gpu")
            + self._set_aside.in_pinned_cache
        )

    def _read_device(self) -> None:
        window = self._window
        with self._tools.faults.step(window.unmeasured, "pinned", "gpu"):
            self._on_device = window.device.may_be_held()
            self._in_tensors = self._on_device and window.device.stayed_in_pools()

    def find(self) -> Remains:
        stock, tools, window, leftovers = self._stock, self._tools, self._window, self._leftovers
        self._read_device()
        output = stock.take(
            leftovers.output, lambda share: tools.attributor.of(share.stack).innermost is None
        )
        output += stock.take(leftovers.output - output, lambda share: True)
        if leftovers.drop_frames and self._may_settle:
            self._garbage.drop_frames(leftovers.drop_frames)
        self._set_aside.imports()
        if self._is_open() or self._on_device >= SMALLEST_STEP:
            with tools.faults.step(self._why, "unknown"):
                self._explain()
        if leftovers.roots_changed and self._history.holder and stock.freed_in_a_pause >= SMALLEST_STEP:
            # The last case added to a wide fixture as the others did, and its end has just released it all.
            stock.shares.append(
                Share(stock.freed_in_a_pause, BlockKind.HEAP, cause=Cause.LIVE, holder=self._history.holder)
            )
        if counted := self._settled.level.tracked:
            with tools.faults.step():
                self._history.blocks.add_case(window.number, stock, counted, tools.levels.tracker)
        tools.in_arrows_pool = in_use_in_arrows_pool() or 0
        if stock.freed >= SMALLEST_STEP:
            # Or a holder that fills up again would seem not to have grown.
            tools.census.forget(only_host=True)
        if stock.unexplained < SMALLEST_STEP or (leftovers.drop_frames and not self._may_settle):
            stock.label(lambda share: {"cause": Cause.PYTEST})
        free, has_garbage = self._settled.free, self._has(Cause.CYCLE)
        return Remains(
            shares=tuple(stock.shares),
            device_holders=tuple(self._device_holders),
            pytest=window.pytests_since_last,
            output=output,
            freed=stock.freed if stock.freed >= SMALLEST_STEP else 0,
            gone=window.gone,
            allocator=free.grown + self._set_aside.in_pinned_cache + self._set_aside.in_arrows_pool,
            refilled=free.refilled if free.refilled >= SMALLEST_STEP else 0,
            trimmed=free.trimmed,
            cycle_types=self._history.cycle.types if has_garbage else (),
            cycle_closed_at=self._closed_at,
            small_garbage=self._garbage.small_garbage if has_garbage else 0,
            counted_garbage=self._garbage.counted_garbage if has_garbage else None,
            collects=self._garbage.test_collected,
            is_young=has_garbage and leftovers.has_collector and self._garbage.is_young,
            raised=leftovers.drop_frames is not None,
            cycle_made_by=self._history.cycle.library if has_garbage else None,
            searched=self._searched,
            unknown_because=self._why.get("unknown") if stock.unexplained else None,
        )

    def _has(self, cause: Cause) -> bool:
        return any(share.cause is cause for share in self._stock.shares)

    def _explain(self) -> None:
        stock, history, tools = self._stock, self._history, self._tools
        if total(s for s in stock.open_shares if s.kind is BlockKind.OBJECT) >= SMALLEST_STEP:
            history.cases_to_sample = _SAMPLED_CASES
        new_code = self._window.curve.last.file - self._window.start.reading.file
        tools.warmup.begin_window(new_code, is_tracked=self._settled.level.tracked is not None)
        tools.warmup.load_symbols(share.stack for share in stock.open_shares)
        stock.label(lambda share: as_warmup(tools.warmup.beyond_reach(share)))
        if not self._window.request.is_careful:
            stock.label(lambda share: as_warmup(tools.warmup.never_held(share.stack)))
        stock.label(
            lambda share: {"cause": Cause.PYTEST} if tools.attributor.is_pytests(share.stack) else None
        )
        if tools.expects_garbage and self._is_open():
            self._garbage.collect_own()
        if not self._garbage.has_seen_own or stock.unexplained >= SLOWEST_CREEP:
            with tools.faults.step(self._why, "unknown"):
                self._search_near()
        if self._may_settle and (self._is_open() or self._on_device >= SMALLEST_STEP):
            self._garbage.collect_own()
            self._read_device()
        tools.expects_garbage = self._garbage.has_seen_own and not (self._is_open() or self._has(Cause.LIVE))
        with tools.faults.step(self._why, "unknown"):
            self._take_census()
        self._set_aside.pinned_cache(self._device_holders)
        self._set_aside.arrows_free_pages()
        self._set_aside.pytests(self._leftovers)
        stock.label(lambda share: tools.known.get(share.stack))
        if self._has(Cause.NATIVE):
            self._searched = "everywhere"
        if self._is_open():
            stock.label(lambda share: as_warmup(CUDA if self._window.device.started_runtime() else None))
            stock.label(lambda share: as_warmup(tools.warmup.unheld(share.stack)))
        if self._is_open():
            history.keepers += 1
            history.unexplained += stock.unexplained
        if self._may_settle:
            on_device = self._on_device - self._held_on_device()
            self._garbage.collect_if_worth_it(stock.unexplained * self._is_open(), on_device)
        if self._prepare_a_full_search():
            with tools.faults.step(self._why, "unknown"):
                self._search_everywhere()
        history.has_cycles |= self._garbage.has_found_cycles
        self._set_aside.first_calls()
        if sweep := self._window.request.group:
            with tools.faults.step():
                self._device_holders = add_storing_lines(
                    stock, self._device_holders, tools.stores, sweep, history.storing_lines
                )
                self._closed_at = closing_line(stock, history.cycle, tools.stores, sweep)
        if held := [share for share in stock.shares if share.holder and not share.warmup]:
            history.holder = max(held, key=lambda share: share.bytes).holder

    # Holders

    def _search_near(self) -> None:
        shares, attempts = self._stock.open_blocks, self._history.near_searches
        stayed, unexplained = total(shares), self._stock.unexplained
        if not shares or not (self._window.request.judges_retained or attempts.is_due(stayed)):
            attempts.pass_over(stayed)
            self._collect_replaced()
            return
        self._searched = "user"
        found = self._tools.blocks.near(shares, self._history.hints, self._leftovers.warnings)
        # What a full search showed for the same stack is better evidence than a long way through native memory.
        known = {block.address for s in shares if s.stack in self._tools.known for block in s.blocks}
        for address in found.doubtful & known:
            del found.holders[address]
        longer = {at: each for at, each in found.holders.items() if self._tools.blocks.is_longer(each.group)}
        self._note(found._replace(holders=longer))
        self._collect_replaced()
        self._note(found)
        if unexplained - self._stock.unexplained >= min(TELLING * stayed, SMALLEST_STEP):
            attempts.succeeded()
        else:
            attempts.failed(stayed)

    def _collect_replaced(self) -> None:
        if self._may_settle and self._is_open() and self._settled.level.tracked:
            self._garbage.collect_replaced()

    def _note(self, found: Found) -> None:
        blocks = (block for share in self._stock.open_blocks for block in share.blocks)
        new = {id(found.holders.get(b.address)) for b in blocks if not self._history.came_after(b.window)}
        labels = {id(h): _held_by(h if id(h) in new else _as_reserved(h)) for h in found.holders.values()}
        self._stock.label_blocks({address: labels[id(holder)] for address, holder in found.holders.items()})
        self._history.hints = list(dict.fromkeys([*found.roots, *self._history.hints]))[:8]

    def _take_census(self, *, everywhere: bool = False) -> None:
        """For memory without blocks: a device's, a pool's, and all of it without the tracker."""
        stock, census = self._stock, self._tools.census
        is_tracked = self._settled.level.tracked is not None

        def has_no_blocks(share: Share) -> bool:
            return not is_tracked or share.kind in (*WITHOUT_BLOCKS, BlockKind.SHARED)

        if (
            total(filter(has_no_blocks, stock.open_shares)) < SMALLEST_STEP
            and self._in_tensors < SMALLEST_STEP
        ):
            census.forget(only_host=True)
            return
        if everywhere and is_tracked:
            # It takes seconds, and says nothing until it is taken again.
            is_most = 2 * total(filter(has_no_blocks, stock.open_shares)) >= total(stock.shares)
            is_wanted = is_most or self._in_tensors - self._held_on_device() >= SMALLEST_STEP
            if not is_wanted or self._history.keepers < FIRST_FULL_SEARCH:
                return
        holders = census.grown(self._window.request.group, everywhere=everywhere)
        if holders is None:
            return
        self._device_holders = self._device_holders or [each for each in holders if each.memory != "host"]
        for holder in holders:
            if holder.memory != "gpu":
                # A census sees small objects without the allocator's rounding and the free slots of their containers.
                rounding = total(share for share in stock.open_shares if share.kind is BlockKind.OBJECT) // 3
                rounding += holder.bytes // 3 * is_tracked  # and a pool's blocks without the pool's
                stock.take(holder.bytes + rounding, has_no_blocks, **_held_by(holder))
        self._searched = self._searched or (None if self._leftovers.roots_changed else "user")
        if everywhere and census.is_complete and not is_tracked:
            self._searched = "everywhere"
            stock.label(lambda share: {"cause": Cause.NATIVE} if share.kind is not BlockKind.OBJECT else None)
        elif everywhere:
            self._why["unknown"] = (
                "the search for a holder ran out of work, and there was no tracker to start from"
                if not is_tracked
                else "it is in a library's own pool or globals, where its blocks cannot be followed"
            )
        if everywhere:
            self._history.put_off_the_full_search()

    def _prepare_a_full_search(self) -> bool:
        """Returns whether to make one."""
        history, stock, budget = self._history, self._stock, self._leftovers.retained_budget
        is_suspect = history.is_suspect(self._window.request.judges_retained)
        is_due = history.keepers >= history.next_full_search and is_suspect
        # A large file's items are small objects, and a search would have no block to start from.
        has_a_lead = self._window.request.group or stock.open_blocks or not self._garbage.has_seen_own
        is_large = stock.unexplained >= PEAK_ACCURACY and history.keepers < FIRST_FULL_SEARCH and has_a_lead
        is_urgent = is_large or (budget is not None and total(stock.shares) > budget)
        if not self._is_open() or not (is_due or is_urgent):
            return False
        if self._may_settle and not self._garbage.has_seen_all:
            # Or what only garbage holds would seem to be held by no object.
            self._garbage.collect_fully(stock.unexplained)
            if is_due and not self._is_open():
                history.put_off_the_full_search()
        return self._is_open()

    def _search_everywhere(self) -> None:
        history, stock, tools = self._history, self._stock, self._tools
        if shares := self._stock.open_blocks:
            found = tools.blocks.everywhere(shares, is_collected=self._may_settle)
            self._note(found)
            if any(holder.owner != "pytest" for holder in found.holders.values()):  # whose root is now a hint
                history.near_searches.succeeded()
            if found.obstacle:
                self._why["unknown"] = found.obstacle
            else:
                self._searched = "everywhere"
                stock.label(
                    lambda s: {"cause": Cause.NATIVE} if s.blocks and s.kind not in WITHOUT_BLOCKS else None
                )
            if history.keepers >= history.next_full_search:
                history.put_off_the_full_search()
            if len(tools.known) > _MOST_KNOWN_STACKS:
                tools.known.clear()
            # What may rest on a stale pointer must be found again, from the hint, before it speaks for a case.
            unsure = {s.stack for s in shares if any(b.address in found.unconfirmed for b in s.blocks)}
            searched = {share.stack for share in shares} - unsure
            tools.known |= {
                share.stack: {"cause": share.cause, "holder": share.holder}
                for share in stock.shares
                if share.stack in searched
                and not share.is_open
                and (share.holder is None or share.holder.owner != "user")
            }
        self._take_census(everywhere=True)


def _as_reserved(holder: Holder) -> Holder:
    """For one whose blocks are all older than the sweep."""
    note = "its pages become memory as they are first written"
    return dataclasses.replace(holder, mechanism="reserved", note=note) if holder.contents else holder


def _held_by(holder: Holder) -> dict[str, Any]:
    if holder.owner == "pytest" and holder.mechanism is None:
        return {"cause": Cause.PYTEST}
    return {"cause": Cause.LIVE, "holder": dataclasses.replace(holder, bytes=0)}
