"""A test's child processes: their peak, each one's share, and one that the OOM killer took."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ..._model.children import Child
from ..._model.place import Site, first_place
from ..._model.records import TestRecord
from ..._model.sizes import format_size
from .sites import advice, site_table
from .words import Words, at

_FEWER_WORKERS = (
    "Use fewer workers, or keep shared data in arrays: "
    "a forked worker copies every page of Python objects that it reads."
)
_FEWER_PROCESSES = "Start fewer processes at once, or give each less to hold."
_WITHOUT_A_LINE = {
    "forked": _FEWER_WORKERS,
    "imports": "Each new interpreter imports for itself. Start fewer at once, or import less in them.",
}


def children_words(test: TestRecord, headline: str) -> Words:
    sites = test.child_sites or ()
    if not any(site.category != "unattributed" for site in sites):
        return Words([headline], _FEWER_WORKERS)
    lines = [headline, *site_table(sites, test.children_peak or 0), *(f"  {row}" for row in shares(test))]
    return Words(lines, children_remedy(sites))


def children_remedy(sites: Sequence[Site]) -> str:
    if sites and sites[0].place:
        return advice(sites[0].category, sites, None)
    return _WITHOUT_A_LINE.get(sites[0].category if sites else "", _FEWER_PROCESSES)


def shares(test: TestRecord) -> list[str]:
    """A line with each child's own peak, if any child has recorded itself."""
    each = ", ".join(map(_share, test.child_processes))
    return [f"each at its own peak: {each}"] if each else []


def _share(child: Child) -> str:
    on_gpu = f" and {format_size(child.gpu_peak)} on the GPU" if child.gpu_peak else ""
    pinned = f" and {format_size(child.pinned_peak)} pinned" if child.pinned_peak else ""
    return f"{child.role} ({format_size(child.peak)}{on_gpu}{pinned})"


def oom_warnings(tests: Iterable[TestRecord]) -> Iterator[str]:
    for test in tests:
        for child in (child for child in test.child_processes if child.oom_killed):
            place = child.cut_short_at or first_place(child.sites)
            where = f"; it last asked for memory at {at(place)}" if place else ""
            yield f"{test.nodeid}: {child.role} died, and the cgroup has counted an OOM kill{where}"
