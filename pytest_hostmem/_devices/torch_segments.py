"""How full torch's allocator was when it refused a request, and which blocks are in which of its segments."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from .._model.full_card import Refusal
from .._model.sizes import parse_size

_SIZE = r"([\d.]+ (?:bytes|[KMG]iB))"
# The snapshot comes too late for these: a test's temporaries are freed while the exception travels.
_MESSAGE = re.compile(
    rf"Tried to allocate {_SIZE}\. GPU (\d+) has a total capaci?ty of {_SIZE} of which {_SIZE} is free\."
    rf".*?(?:{_SIZE} allowed; )?Of the allocated memory {_SIZE} is allocated by PyTorch, "
    rf".*?and {_SIZE} is reserved by PyTorch but unallocated"
)


class Segment(NamedTuple):
    """One allocation from the driver, which goes back only once all its blocks are free."""

    size: int
    blocks: dict[int, int]  # the size of each live one, by its address
    is_expandable: bool = False

    @property
    def holes(self) -> int:
        return self.size - sum(self.blocks.values())


def refusal_in(message: str) -> tuple[int, Refusal] | None:
    """The device's number and the allocator's figures, from torch's error message."""
    if not (match := _MESSAGE.search(message)):
        return None
    texts = (match[group] or match[3] for group in (1, 3, 4, 5, 6, 7))
    requested, capacity, free, limit, live, holes = (
        round(parse_size(text.replace("bytes", "B"))) for text in texts
    )
    unreserved = max(limit - live - holes, 0)
    room = min(free, unreserved)
    return int(match[2]), Refusal(requested, live, holes, room, min(limit, capacity), unreserved - room)


def segments_on(device: int) -> list[Segment]:
    """The segments with a live block. The snapshot leaves torch's statistics and its history as they are."""
    segments = (
        Segment(
            each["total_size"],
            {block["address"]: block["size"] for block in each["blocks"] if block["state"] != "inactive"},
            each.get("is_expandable", False),
        )
        for each in sys.modules["torch"].cuda.memory_snapshot()
        if each["device"] == device
    )
    return [segment for segment in segments if segment.blocks]
