"""Pinned pools round each block up to a power of two, which can break a budget by itself."""

from __future__ import annotations

from .._model.device import DeviceUsage
from .._model.records import TestRecord
from .verdict import Rounding


def rounding(test: TestRecord, usage: DeviceUsage, *, excess: float) -> Rounding | None:
    """The pool's rounding, if it can account for the `excess` over the budget."""
    if known := _asked_and_pinned(test, usage):
        asked, pinned = known
        return Rounding(pinned, asked) if pinned - asked >= excess else None
    return Rounding(usage.pinned_rounded) if usage.pinned_rounded / 2 > excess else None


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
