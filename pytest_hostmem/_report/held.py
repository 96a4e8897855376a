"""What was still held at the end of the run, as stacks: each holding over the lines that filled it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from .._model.balance import Balance
from .._model.place import Site
from .stacks import CallPath, Frame, scaled, stacks_of, without_blocks
from .wording.balance import who_brought, who_holds

_MOST_STACKS = 50  # beneath one holding; the others would be too narrow to see


def held_stacks(balances: Sequence[Balance]) -> Iterator[CallPath]:
    for balance in balances:
        above = (Frame("other", balance.worker or "main"),) if len(balances) > 1 else ()
        for holding in balance.holdings:
            stacks = _merged(holding.sites) or [CallPath((Frame("other", who_brought(holding)),), 1)]
            sizes = scaled([stack.bytes for stack in stacks], holding.bytes)
            for stack, size in zip(stacks, sizes, strict=True):
                yield CallPath((*above, Frame("holder", who_holds(holding)), *stack.frames), size)


def _merged(sites: Iterable[Site]) -> list[CallPath]:
    totals: Counter[tuple[Frame, ...]] = Counter()
    for stack in stacks_of(site for site in sites if site.place or site.beneath):
        totals[without_blocks(stack.frames)] += stack.bytes
    stacks = [CallPath(*entry) for entry in totals.most_common(_MOST_STACKS)]
    rest = totals.total() - sum(stack.bytes for stack in stacks)
    return [*stacks, CallPath((Frame("other", "smaller stacks"),), rest)] if rest else stacks
