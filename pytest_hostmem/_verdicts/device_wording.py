"""The evidence and the remedies that device findings share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .._model.device import DeviceUsage, DriverCalls, Unreleased
from .._model.place import Place
from .._model.records import TestRecord
from .._model.sizes import format_size

PINNING_REMEDY = (
    "Pinning is slow and stalls the streams. "
    "Allocate the pinned buffers once, before the loop, and reuse them."
)
READBACK_REMEDY = (
    "A copy to pageable memory blocks the host and runs far below the link's speed. "
    "Keep the data on the device, or copy it into one reused pinned buffer."
)
ROUNDING_REMEDY = (
    "Ask for a size at or just under a power of two, or page-lock your own buffer with cudaHostRegister."
)

_NOUNS = {
    "pinned_allocation": "allocation",
    "pinned_registration": "registration",
    "device_allocation": "allocation",
    "device_to_host": "copy",
}
_REFERENCES = {
    "retained": "a handle from cuMemRetainAllocationHandle",
    "exported": "an open descriptor from cuMemExportToShareableHandle",
}
_ROWS = 4


def page_locking(calls: Iterable[DriverCalls]) -> list[DriverCalls]:
    return [line for line in calls if line.kind in ("pinned_allocation", "pinned_registration")]


def pageable_readbacks(calls: Iterable[DriverCalls]) -> list[DriverCalls]:
    return [line for line in calls if line.kind == "device_to_host" and line.pageable]


def first_site(calls: Iterable[DriverCalls]) -> Place | None:
    return next((line.site for line in calls if line.site), None)


def counted(count: int, noun: str) -> str:
    plural = "copies" if noun == "copy" else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def where(site: Place | None, approximate: bool = False) -> str:
    if site is None:
        return "(no line known)"
    return "  ".join(filter(None, (str(site), site.code, "(approximate line)" if approximate else None)))


def table(calls: Sequence[DriverCalls], usage: DeviceUsage) -> list[str]:
    shown = calls[:_ROWS]
    counts = [counted(line.count, _NOUNS[line.kind]) for line in shown]
    width = max(map(len, counts), default=0)
    rows = [
        f"  {format_size(line.bytes):>8}  {count:<{width}}  {where(line.site, line.approximate)}"
        for line, count in zip(shown, counts, strict=True)
    ]
    if rest := calls[_ROWS:]:
        rows.append(
            f"  {format_size(sum(line.bytes for line in rest)):>8}  at {counted(len(rest), 'more line')}"
        )
    if rows and usage.dropped_calls:
        rows.append(
            f"  {counted(usage.dropped_calls, 'call')} came too fast for an exact line; the totals are exact"
        )
    return rows


def rounding(test: TestRecord, usage: DeviceUsage, *, excess: float) -> str | None:
    """Says so if rounding up to powers of two can account for the `excess` over a budget."""
    known = _asked_and_pinned(test, usage)
    if known is not None:
        asked, pinned = known
        if pinned - asked >= excess:
            sizes = f"{format_size(asked)} asked, {format_size(pinned)} pinned"
            return f"{sizes}: the pool rounds each block up to a power of two"
    elif usage.pinned_rounded / 2 > excess:
        return (
            f"torch rounds pinned blocks up to a power of two: {format_size(usage.pinned_rounded)} pinned "
            f"can come from asking for just over {format_size(usage.pinned_rounded / 2)}"
        )
    return None


def _asked_and_pinned(test: TestRecord, usage: DeviceUsage) -> tuple[int, int] | None:
    if usage.pinned_asked is not None:
        return usage.pinned_asked, usage.pinned_rounded
    held = sum(holder.bytes for holder in test.holders if holder.memory == "pinned")
    if usage.pinned_rounded / 2 < held < usage.pinned_rounded:
        return held, usage.pinned_rounded
    # A line that stages a transfer shows the size that it asked for in what it copies.
    for blocks in usage.calls:
        if (
            blocks.kind == "pinned_allocation"
            and blocks.site
            and (blocks.bytes // blocks.count).bit_count() == 1
        ):
            for copies in usage.calls:
                is_staged = (copies.site, copies.count, copies.pageable) == (blocks.site, blocks.count, False)
                if is_staged and blocks.bytes / 2 < copies.bytes <= blocks.bytes:
                    return copies.bytes, blocks.bytes
    return None


def unreleased_lines(groups: Sequence[Unreleased]) -> list[str]:
    lines = []
    for group in groups[:_ROWS]:
        blocks = f"{format_size(group.bytes)} in {counted(group.count, 'freed block')}"
        lines.append(f"  {blocks}, kept by {_REFERENCES.get(group.reference, group.reference)}")
        lines.append(f"    taken at      {where(group.site, group.approximate)}")
        lines.append(f"    allocated at  {where(group.allocated_at)}")
    return lines


def unreleased_remedy(groups: Sequence[Unreleased]) -> str:
    action = "close the descriptor" if groups[0].reference == "exported" else "cuMemRelease the handle"
    return f"Deregister each buffer before freeing it, or flush the registration cache: it must {action}."


def live_remedy(holder: str | None) -> str:
    if holder is None:
        return "A tensor is still alive. Drop it in teardown; empty_cache() does not free it."
    return f"Clear {holder} in teardown, or keep numbers in it and not tensors."


def native_remedy(memory: str, usage: DeviceUsage) -> str:
    call = "cudaFree" if memory == "gpu" else "cudaFreeHost, cudaHostUnregister or munlock"
    hint = " --hostmem-cuda shows the line." if usage.pinned_allocations is None else ""
    return f"No tensor holds it: look for a missing {call}, or a library's cache of plans or buffers.{hint}"
