"""A test's peak and its sites, in the form that stays the same from run to run, and which of them grew."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from .._model.place import Place, Site
from .._model.records import TestRecord
from .thresholds import GROWN_SITE_SHARE, MOST_GROWN_SITES, UNCHANGED_WITHIN, UNTRACKED_FROM


def steady_peak(test: TestRecord) -> int | None:
    """The live peak, with what a library's private pool lent the test and took back, which no block shows."""
    if test.live_peak is None:
        return None
    untracked = sum(site.bytes for site in test.sites if site.approximate)
    lent = min(untracked, (test.peak or 0) - test.live_peak) - (test.retained or 0)
    return test.live_peak + (lent if lent >= UNTRACKED_FROM else 0)


def inputs_of(test: TestRecord) -> int:
    """The most that the inputs held. They may be gone by the peak, as weights are once they have been converted."""
    at_peak = sum(site.bytes for site in test.sites if site.category == "input")
    return max(at_peak, test.category_peaks.get("input", 0))


def site_key(site: Site) -> tuple[str | None, str]:
    """Lines move between two versions of a test, so the code identifies a site where it is known."""
    return site.file, site.code or str(site.line or site.category)


def by_code(sites: Sequence[Site]) -> Counter[tuple[str | None, str]]:
    sizes: Counter[tuple[str | None, str]] = Counter()
    for site in sites:
        sizes[site_key(site)] += site.bytes
    return sizes


def grown_sites(before: Sequence[Site], now: Sequence[Site], rise: int) -> list[Site]:
    """The sites that grew, each with its rise as `bytes`, and with its callers only if the baseline had others."""
    then, rises = by_code(before), by_code(now)
    gone = [size for key, size in then.items() if key not in rises]
    for key, size in rises.items():
        # A line that was reworded holds what the old one held.
        reworded = next((old for old in gone if abs(old - size) <= UNCHANGED_WITHIN * size), 0)
        if reworded and key not in then:
            gone.remove(reworded)
        rises[key] -= then.get(key, reworded)
    known = {(site_key(site), *caller_key(caller)) for site in before for caller in site.callers}

    def has_new_callers(site: Site) -> bool:
        return any((site_key(site), *caller_key(caller)) not in known for caller in site.callers)

    sites = {
        site_key(site): site for site in sorted(now, key=lambda site: (has_new_callers(site), site.bytes))
    }
    grown = [
        replace(sites[key], bytes=size, callers=sites[key].callers if has_new_callers(sites[key]) else ())
        for key, size in rises.most_common()
        if size >= max(1, GROWN_SITE_SHARE * rise)
    ]
    return ([site for site in grown if site.place] or grown)[:MOST_GROWN_SITES]


def caller_key(caller: Place) -> tuple[str, str]:
    return caller.file, caller.code or str(caller.line)
