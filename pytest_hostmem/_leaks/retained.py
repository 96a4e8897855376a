"""One window's figures from its cohorts: what it retained, for which causes, and what was warm-up."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._model.frozen import EMPTY
from .._model.holder import Blame, Cycle, Holder
from .._model.kinds import RETAINED, Cause
from .._model.lifetimes import AllocationSite, Cohort, Death, Release
from .._model.place import Site
from .._model.records import Kept
from .._model.retained import RetainedMemory, Share
from .warmup import WarmUp

_MOST_NAMED = 5  # holders and sites of one window


def retained_in(
    epoch: int,
    cohorts: Iterable[Cohort],
    deaths: Iterable[Death],
    sites: Mapping[int, AllocationSite],
    warmup: WarmUp,
    rest: RetainedMemory,
) -> RetainedMemory:
    """The window's figures from the cohorts born and the deaths in its epoch. `rest` has all the other figures."""
    born, warm = collections.Counter[int](), collections.Counter[int]()
    for cohort in cohorts:
        (warm if warmup.covers(sites[cohort.site], cohort) else born)[cohort.site] += cohort.bytes
    older, frames = collections.Counter[tuple[str, int]](), 0
    for death in deaths:
        site = sites[death.site]
        if death.born_in == epoch and death.by in (Release.PROGRAM, Release.FRAMES):
            (warm if death.site in warm else born)[death.site] -= death.bytes
            frames += death.bytes * (site.memory == "host" and death.by == Release.FRAMES)
        elif death.born_in != epoch and not site.is_in_flight:
            # Garbage that we collected was not replaced: without us it would still be there.
            older[site.memory, site.call if death.by == Release.PROGRAM else -1] += death.bytes
    shares = []
    for number, size in born.most_common():
        site = sites[number]
        replaced = min(older[site.memory, site.call], max(size, 0))
        older[site.memory, site.call] -= replaced
        if size > replaced and not site.is_in_flight:
            shares.append(Share(site, size - replaced))
    warm_shares = [Share(sites[number], size) for number, size in warm.most_common() if size > 0]
    return replace(
        rest,
        shares=tuple(sorted(shares, key=lambda share: -share.bytes)),
        warmup=tuple(share for share in warm_shares if share.site.memory == "host"),
        device_warmup=tuple(share for share in warm_shares if share.site.memory != "host"),
        frames=frames,
        freed=sum(size for (memory, _), size in older.items() if memory == "host"),
    )


def holders_of(shares: Iterable[Share]) -> list[Holder]:
    """One for each container, with its part of those bytes. The largest comes first."""
    found: dict[tuple[str, str], Holder] = {}
    # Of the large sites that add to one container, the latest has the path to its newest entry.
    for site, size in sorted(shares, key=lambda share: (-share.bytes.bit_length(), -share.site.id)):
        whole = sum(holder.bytes for holder in site.holders)
        for holder in site.holders if site.cause == Cause.LIVE else ():
            first = found.get((holder.memory, holder.group)) or replace(holder, bytes=0)
            found[holder.memory, holder.group] = replace(
                first,
                bytes=first.bytes + size * holder.bytes // max(whole, 1),
                stored_at=first.stored_at
                or (holder.stored_at if holder.mechanism == first.mechanism else None),
            )
    return sorted(found.values(), key=lambda holder: -holder.bytes)


def origins_of(shares: Iterable[Share]) -> list[Site]:
    """One for each line, with its part of those bytes. The largest comes first."""
    lines: dict[object, Site] = {}
    for site, size in shares:
        if (origin := site.origin) and origin.file:
            first = lines.get(origin.place) or replace(origin, bytes=0, beneath=())
            parts = (
                replace(each, bytes=size * each.bytes // max(origin.bytes, 1)) for each in origin.beneath
            )
            lines[origin.place] = replace(first, bytes=first.bytes + size, beneath=(*first.beneath, *parts))
    return sorted(lines.values(), key=lambda site: -site.bytes)


def cycle_of(shares: Sequence[Share]) -> Cycle | None:
    return next((site.cycle for site, _ in shares if site.cause == Cause.CYCLE and site.cycle), None)


def blame_of(shares: Sequence[Share]) -> Blame | None:
    return next((site.blame for site, _ in shares if site.blame), None)


def figures_of(retained: RetainedMemory, kept: Kept) -> dict[str, Any]:
    """The fields of a test's record that come from its cohorts. `kept` has the others."""
    on_host = [share for share in retained.shares if share.site.memory == "host"]
    reasons = (site.unknown_because for site, _ in on_host if site.cause == Cause.UNKNOWN)
    parts = collections.Counter[str]()
    for site, size in retained.warmup:
        parts[site.library or ""] += size
    causes: dict[str, Any] = {cause.value: retained.on_host(cause) for cause in RETAINED}
    return {
        "retained": retained.on_host(*RETAINED),
        "warmup": retained.warmup_bytes,
        "warmup_parts": dict(parts) or EMPTY,
        "warmup_sites": tuple(origins_of(retained.warmup)[:_MOST_NAMED]),
        "holders": (*holders_of(retained.shares)[:_MOST_NAMED], *retained.device_holders),
        "kept_sites": tuple(origins_of(on_host)[:_MOST_NAMED]),
        "kept": replace(
            kept,
            **causes,
            freed=retained.freed,
            unknown_because=next(filter(None, reasons), None),
            garbage=cycle_of(on_host),
            blame=blame_of(on_host),
        ),
    }
