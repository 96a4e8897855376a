"""A test's peak and its sites, in the form that stays the same from run to run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .._model.place import Site
from .._model.records import TestRecord
from .thresholds import UNTRACKED_FROM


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
