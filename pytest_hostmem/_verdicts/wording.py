"""Evidence and remedies that several verdicts share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .._model.place import Place, Site
from .._model.records import Holder
from .._model.sizes import format_size

_MOST_SITES = 6

_ADVICE = {
    "readback": "Read back one piece at a time, and drop each piece once it is checked.",
    "copy": "Make the data in its final dtype and layout, or `del` the original once it is copied.",
    "input": "Share or shrink the inputs, or allow for them.",
    "compute": "Work in pieces or in place (out=...), or allow for this step.",
    "unattributed": "Run with --hostmem-trace=all to place it.",
}

CAUSE_REMEDIES = {
    "live": "Stop adding to the holder, clear it in teardown, or give it a bound.",
    "native": "Free the handle that this call makes, or bound the library's cache.",
    "cycle": "Break the cycle (a weakref, or `del` the back reference), or call gc.collect() in teardown.",
}


def site_table(sites: Sequence[Site], total: int) -> list[str]:
    shown = [site for site in sites if site.bytes >= total / 50][:_MOST_SITES]
    width = max((len(site.category) for site in shown), default=0)
    rows = []
    for site in shown:
        share = f"{site.category:<{width}} {format_size(site.bytes):>8} {site.bytes / max(total, 1):>4.0%}"
        beneath = site.function and not _already_named(site) and f"in {site.function}"
        rows.append("  " + "  ".join(str(part) for part in (share, site.place, site.code, beneath) if part))
    return rows


def _already_named(site: Site) -> bool:
    return f"{(site.function or '').rpartition('.')[2]}(" in (site.code or "")


def advice(category: str, sites: Iterable[Site]) -> str:
    if category != "comparison":
        return _ADVICE.get(category, _ADVICE["compute"])
    largest = next((site for site in sites if site.category == category), None)
    text = f"{largest.code} {largest.function}".lower() if largest else ""
    correlates = any(word in text for word in ("pcc", "corr", "pearson"))
    return f"Compare in chunks: pytest_hostmem.compare.{'pcc' if correlates else 'assert_close'}"


def at(place: Place) -> str:
    return f"{place}  {place.code}" if place.code else str(place)


def holder_line(holder: Holder) -> str:
    return f"  held by {holder.path}" + (f": {holder.note}" if holder.note else "")


def holder_remedy(holder: Holder | None) -> str:
    if holder is None:
        return CAUSE_REMEDIES["live"]
    if "autograd" in (holder.note or ""):
        return "Keep `.detach()` or `.item()` of the result, not the tensor with its graph."
    if "view" in (holder.note or ""):
        return "Keep a copy of the slice (`.copy()`, `.clone()`), not a view of the whole."
    if " instance " in holder.group:
        return "pytest keeps every test's `self`: `del` the attribute in teardown_method, or use a fixture."
    if holder.group.startswith("request."):
        return (
            "pytest keeps its nodes, parameters and config for the whole run: take it off again in teardown."
        )
    if "lru_cache" in holder.path:
        return "Give the cache a small maxsize, or call its cache_clear() in teardown."
    return f"Stop adding to {holder.group}, clear it in teardown, or give it a bound."


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
