"""A window's peak without its warm-up, and who held it."""

from __future__ import annotations

import collections
from typing import NamedTuple

from .._attribution.attributor import Attributor
from .._model.place import Site
from .ledger import Holdings
from .warmup import Claim
from .window import Window


class Peak(NamedTuple):
    bytes: int
    holdings: Holdings
    categories: dict[str, Holdings]  # for each, the moment at which it held the most


def find_peak(window: Window, claim: Claim, warmup: int, attributor: Attributor) -> Peak:
    """Warm-up is taken off each crest only as far as it had happened by then."""
    crests = window.ledger.crests()
    unplaced = max(warmup - sum(claim.placed.values()), 0)
    below_a_step = window.peak - max([0, *(height for height, _ in crests)])
    peak, fullest = 0, {}
    categories: dict[str, Holdings] = {}
    for height, holdings in crests:
        holdings, taken = _without_warmup(holdings, claim, warmup, attributor)
        if height - taken > peak:
            peak, fullest = height - taken, holdings
        by_category: dict[str, Holdings] = collections.defaultdict(dict)
        for origin, size in holdings.items():
            by_category[attributor.of_origin(origin).category][origin] = size
        for category, held in by_category.items():
            if sum(held.values()) > sum(categories.get(category, {}).values()):
                categories[category] = held
    return Peak(max(peak + below_a_step - unplaced, 0), fullest, categories)


def _without_warmup(
    holdings: Holdings, claim: Claim, warmup: int, attributor: Attributor
) -> tuple[Holdings, int]:
    left, taken = dict(holdings), 0
    for origin in sorted(claim.placed.keys() & left, key=lambda o: not attributor.of_origin(o).importing):
        # An import's own temporaries are no more the test's than what stays of it.
        most = left[origin] if attributor.of_origin(origin).importing else max(warmup - taken, 0)
        share = min(left[origin], claim.placed[origin], most)
        left[origin] -= share
        taken += share
    return left, taken


def shares_of(holdings: Holdings, attributor: Attributor) -> list[tuple[Site, int]]:
    return [(attributor.of_origin(origin).site, size) for origin, size in holdings.items()]
