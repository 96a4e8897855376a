"""Puts names to a closed window's figures: who held the peak, who allocated what stayed, who regrew a buffer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container
from dataclasses import dataclass, field

from .._attribution.attributor import Attribution, Attributor, merge_sites
from .._model.place import Site
from .._model.records import Regrowth
from .._model.sizes import MiB, format_size
from .aftermath import NOTICEABLE, Account
from .peaks import find_peak, shares_of
from .replay import exact_shares, regrowths, sampled_regrowths
from .tracers import Trace, TracerFailed
from .tracing import Tracing
from .warmup import Claim
from .window import Window


@dataclass(slots=True, eq=False, repr=False)
class Explanation:
    peak: int
    sites: tuple[Site, ...]
    method: str = "sampler"
    category_peaks: dict[str, int] = field(default_factory=dict)
    category_sites: tuple[Site, ...] = ()
    kept_sites: tuple[Site, ...] = ()
    traced_the_kept: bool = False
    regrown_to: int | None = None
    regrowths: tuple[Regrowth, ...] | None = None
    lower_bound: str | None = None

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of_a_small(peak: int) -> Explanation:
        """For a peak below the sampler's step. Tests share it, so leave it as it is."""
        return Explanation(peak, (Site("unattributed", peak),) if peak else ())


def explain(
    window: Window,
    account: Account,
    claim: Claim,
    attributor: Attributor,
    tracing: Tracing | None,
    budgeted: Container[str],
    retained_before: int,
    unmeasured: dict[str, str],
) -> Explanation:
    stayed = account.stayed
    trace = _read(tracing, stayed, unmeasured)
    peak, holdings, categories = find_peak(window, claim, account.warmup, attributor)
    found = Explanation(peak, ())
    for category, held in categories.items():
        total = found.category_peaks[category] = sum(held.values())
        if category in budgeted:
            found.category_sites += merge_sites(shares_of(held, attributor), total)
    if trace and trace.overhead:
        found.peak = max(peak - trace.overhead, 0)
        found.lower_bound = "tracemalloc ran during this test, and its own memory was taken off"
    if window.reuse and window.reuse.in_arenas:
        found.lower_bound = "the test reused free memory in another thread's arena, which only sampling shows"
    freed = max(-window.ledger.lowest, -account.held)
    if freed >= 4 * MiB:
        found.lower_bound = f"the test freed {format_size(freed)} of older memory"

    shares = None
    if tracing and trace and trace.events is not None:
        found.regrowths = tuple(regrowths(trace.events, attributor))
        if tracing.for_peak:
            shares = exact_shares(trace.events, holdings, window.ledger, found.peak, attributor)
    else:
        found.regrowths = tuple(sampled_regrowths(window.ledger, attributor)) or None
    found.method = "sampler" if shares is None else "memray"
    found.sites = merge_sites(shares or shares_of(holdings, attributor), found.peak)

    if stayed >= NOTICEABLE:
        _place_the_kept(found, window, account, trace, attributor, retained_before)
    return found


def _place_the_kept(
    found: Explanation,
    window: Window,
    account: Account,
    trace: Trace | None,
    attributor: Attributor,
    retained_before: int,
) -> None:
    stayed = account.stayed
    largest = max([stayed, *(holder.regrown_to or 0 for holder in account.holders)])
    traced = [(attributor.of_lines(lines), size) for lines, size in trace.survivors] if trace else []
    own = [size for place, size in traced if place.innermost and not place.importing]
    block = max((size for size in own if size <= 1.15 * (retained_before + stayed)), default=0)
    if account.unexplained > stayed / 2 and block - stayed >= max(0.3 * stayed, 0.35 * retained_before):
        # One new block exceeds the growth by much of what earlier cases kept, so it took the place of that.
        found.regrown_to = largest = block
    found.kept_sites = _kept_sites(traced, attributor, stayed, largest)
    found.traced_the_kept = bool(found.kept_sites)
    # The sampler's guess at who was freed is too coarse for less.
    if not found.kept_sites and stayed >= 4 * MiB:
        window.ledger.fall(window.ledger.height - stayed)
        sampled = [(attributor.of_origin(origin), size) for origin, size in window.ledger.survivors().items()]
        found.kept_sites = _kept_sites(sampled, attributor, stayed, largest)


def _read(tracing: Tracing | None, stayed: int, unmeasured: dict[str, str]) -> Trace | None:
    if tracing is None:
        return None
    try:
        trace = tracing.read(stayed)
    except TracerFailed as failure:
        unmeasured["trace"] = unmeasured["reallocations"] = str(failure)
        return None
    if tracing.for_events and trace.events is None:
        unmeasured["reallocations"] = "the test made too many allocations to replay"
    return trace


def _kept_sites(
    survivors: list[tuple[Attribution, int]], attributor: Attributor, stayed: int, largest: int
) -> tuple[Site, ...]:
    # Far more than the largest that can have stayed is address space that nobody touched.
    shares = [
        (_allocating_site(found, attributor), size)
        for found, size in survivors
        if not found.importing and size <= 2 * largest + MiB
    ]
    sites = merge_sites(shares, sum(size for _, size in shares))
    placed = tuple(site for site in sites if site.file and site.bytes >= stayed / 20)
    return placed[:3] if sum(site.bytes for site in placed) >= stayed / 4 else ()


def _allocating_site(found: Attribution, attributor: Attributor) -> Site:
    if found.innermost is None:
        return found.site
    place = attributor.place(found.innermost)
    return dataclasses.replace(found.site, file=place.file, line=place.line, code=place.code, callers=())
