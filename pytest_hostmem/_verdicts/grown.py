"""Which lines hold more than they did in the baseline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._model.place import Place, Site
from .peaks import by_code, site_key
from .thresholds import GROWN_SITE_SHARE, MOST_GROWN_SITES, UNCHANGED_WITHIN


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
