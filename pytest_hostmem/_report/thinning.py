"""Fewer samples for a chart, with every peak left in."""

from __future__ import annotations

from collections.abc import Sequence


def thin(values: Sequence[int], stretches: int) -> list[int]:
    """The indexes to keep: both ends, and the lowest and highest value of each of `stretches` equal parts."""
    count = len(values)
    if count and min(values) == max(values):
        return sorted({0, count - 1})
    if count <= 2 * stretches + 2:
        return list(range(count))
    kept = {0, count - 1}
    for stretch in range(stretches):
        start = count * stretch // stretches
        part = values[start : count * (stretch + 1) // stretches]
        kept.add(start + part.index(min(part)))
        kept.add(start + part.index(max(part)))
    return sorted(kept)
