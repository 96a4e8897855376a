"""The table of a peak's sites with what lies beneath them, and the advice for each category."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..._model.place import Blocks, Part, Site
from ..._model.sizes import format_size
from .words import native_name

BENEATH = "    - "  # how the lines under a site begin, so that a short summary can leave them out

_MOST_SITES = 6
_SMALLEST_SITE = 0.02  # of the whole
_MOST_PARTS = 5  # in one table
_SMALLEST_PART = 0.08  # of the whole
_MOST_FRAMES = 3
_MOST_SIZES = 2

FRAGMENTATION_REMEDY = (
    "Small blocks that live on lie between large ones that were freed, so the heap cannot reuse or return the holes. "
    "Write results into one preallocated array, or set MALLOC_MMAP_THRESHOLD_=131072."
)
_ADVICE = {
    "readback": "Read back one piece at a time, and drop each piece once it is checked.",
    "copy": "Make the data in its final dtype and layout, or `del` the original once it is copied.",
    "input": "Share or shrink the inputs, or allow for them.",
    "compute": "Work in pieces or in place (out=...), or allow for this step.",
    "allocator": FRAGMENTATION_REMEDY,
}
# By the record's `attribution`.
_UNATTRIBUTED = {
    "tracker": "No tracked block explains it. --hostmem-trace=all sees every allocation, and may place it.",
    "memray": "No allocation explains it: look for shared memory, threads' stacks, or a library's own pool.",
}
_UNSAMPLED = "No tracker ran, and no sample saw it rise. --hostmem-trace=all sees every allocation."


def site_table(sites: Sequence[Site], total: int) -> list[str]:
    shown = [site for site in sites if site.bytes >= _SMALLEST_SITE * total][:_MOST_SITES]
    parts = [part for site in shown for part in site.beneath if part.bytes >= _SMALLEST_PART * total]
    telling = {id(part) for part in sorted(parts, key=lambda part: -part.bytes)[:_MOST_PARTS]}
    width = max((len(site.category) for site in shown), default=0)
    rows = []
    for site in shown:
        share = f"{site.category:<{width}} {format_size(site.bytes):>8} {site.bytes / max(total, 1):>4.0%}"
        function = site.function and not _already_named(site) and f"in {site.function}"
        cells = (share, site.place, site.code, function, site.approximate and "(approximate)")
        rows.append("  " + "  ".join(str(cell) for cell in cells if cell))
        rows += filter(None, (_beneath(site, part) for part in site.beneath if id(part) in telling))
    return rows


def _already_named(site: Site) -> bool:
    return f"{(site.function or '').rpartition('.')[2]}(" in (site.code or "")


def _beneath(site: Site, part: Part) -> str | None:
    """Such as `4 × 128 MiB (8 bytes × shape)  in GPT2MLP.forward > at::native::gelu (libtorch_cpu.so)`."""
    calls = [frame for frame in part.frames if frame != site.function][-_MOST_FRAMES:]
    calls += [native_name(part.native)] if part.native else []
    if not calls and not part.blocks:
        return None
    blocks = part.blocks[:_MOST_SIZES]
    size = ", ".join(map(_blocks, blocks))
    # Blocks are given as they were requested, and a part's bytes are what was resident.
    if format_size(sum(each.count * each.size for each in blocks)) != format_size(part.bytes):
        size = format_size(part.bytes) + (f": {size}" if size else "")
    return BENEATH + size + (f"  in {' > '.join(calls)}" if calls else "")


def _blocks(blocks: Blocks) -> str:
    return f"{blocks.count:,} × {format_size(blocks.size)}" + (
        f" ({blocks.explained})" if blocks.explained else ""
    )


def advice(category: str, sites: Iterable[Site], attribution: str | None) -> str:
    if category == "unattributed":
        return _UNATTRIBUTED.get(attribution or "", _UNSAMPLED)
    if category != "comparison":
        return _ADVICE.get(category, _ADVICE["compute"])
    largest = next((site for site in sites if site.category == category), None)
    text = f"{largest.code} {largest.function}".lower() if largest else ""
    correlates = any(word in text for word in ("pcc", "corr", "pearson"))
    return f"Compare in chunks: pytest_hostmem.compare.{'assert_pcc' if correlates else 'assert_close'}"
