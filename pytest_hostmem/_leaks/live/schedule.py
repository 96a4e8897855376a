"""When to look for holders: as a site first qualifies, and once more before its sweep or its fixtures end."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..._model.accuracy import PEAK_ACCURACY
from ..._model.kinds import Cause
from ..caches import is_known_cache
from ..thresholds import FEWEST_EPOCHS, MOST_OF_IT, NOTICEABLE, WORTH_SAYING, WORTH_SAYING_UNHELD
from ..warmup import may_warm_up
from .sites import LiveSite, unexplained


@dataclass(slots=True, eq=False, repr=False)
class Row:
    """The sites that have kept something in a row: a sweep's cases, a file's other tests, or a fixture's setups."""

    sites: dict[LiveSite, None] = field(default_factory=dict)
    allowed: float | None = None  # what its `growth` budget allows the windows so far

    def add(self, sites: Iterable[LiveSite]) -> None:
        self.sites = {site: None for site in (*self.sites, *sites) if site.bytes and not site.is_import}

    def grown_sites(self) -> list[LiveSite]:
        return [site for site in self.sites if site.has_grown or not (site.is_explained or site.is_searched)]

    def open_sites(self) -> list[LiveSite]:
        """The grown sites, less those that a full search has settled. A near search would only lose their holders."""
        return [s for s in self.grown_sites() if not (s.is_searched and s.epochs_seen >= FEWEST_EPOCHS)]

    def has_just_qualified(self) -> bool:
        unseen = [site for site in self.sites if not site.epochs_seen]
        again = (site for site in self.sites if site.is_explained and site.epochs_seen < FEWEST_EPOCHS)
        return _piles_up(unseen, WORTH_SAYING) or any(_piles_up([site], WORTH_SAYING) for site in again)

    def needs_a_full_search(self, least: int = WORTH_SAYING_UNHELD) -> bool:
        """Whether enough is unexplained. A small part of what is known to pile up can wait for the last look."""
        searched = _beyond_first_use(site for site in self.sites if site.is_searched)
        return _piles_up(unexplained(self.sites), max(least, round((1 - MOST_OF_IT) * searched)))

    def needs_a_last_look(self) -> bool:
        least = WORTH_SAYING if self.allowed is None else min(self.allowed, WORTH_SAYING)
        return any(site.has_grown for site in self.sites) and size_of(self.sites) >= least

    def needs_a_last_search(self) -> bool:
        """Whether to search everywhere.

        A small amount is enough if it is part of a native leak or of a broken budget.
        """
        rest, whole = _beyond_first_use(unexplained(self.sites)), _beyond_first_use(self.sites)
        is_a_finding = _piles_up(list(self.sites), WORTH_SAYING) or (
            self.allowed is not None and whole > self.allowed
        )
        has_a_cause = self.allowed is not None or any(
            site.record.cause == Cause.NATIVE for site in self.sites
        )
        is_part_of_one = is_a_finding and has_a_cause and rest > (1 - MOST_OF_IT) * whole
        return is_part_of_one or rest >= WORTH_SAYING_UNHELD


def size_of(sites: Iterable[LiveSite]) -> int:
    return sum(site.bytes for site in sites)


def _beyond_first_use(sites: Iterable[LiveSite]) -> int:
    """The sites' bytes without warm-up. A first use counts in full once the site has kept as much again."""
    return sum(
        min(2 * (site.bytes - site.first_use), site.bytes) if may_warm_up(site.record) else site.bytes
        for site in sites
    )


def _piles_up(sites: list[LiveSite], least: int) -> bool:
    if _beyond_first_use(sites) < least:
        return False
    return (
        len({epoch for site in sites if _beyond_first_use([site]) for epoch in site.alive}) >= FEWEST_EPOCHS
    )


def is_too_large_to_leave_open(sites: Iterable[LiveSite]) -> bool:
    """Whether one window left so much that a full search must show that it is warm-up, and not the user's."""
    rest = [site for site in unexplained(sites) if not is_known_cache(site.record)]
    return _beyond_first_use(rest) >= PEAK_ACCURACY or size_of(rest) >= NOTICEABLE
