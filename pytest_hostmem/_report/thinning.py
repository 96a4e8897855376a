"""Fewer samples for a chart, with every peak left in."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence


def thin(values: Sequence[int], stretches: int) -> list[int]:
    """The indexes to keep: both ends, and the lowest and highest value of each of `stretches` equal parts."""
    count = len(values)
    if count and values[0] == values[-1] and min(values) == max(values):
        return sorted({0, count - 1})
    if count <= 2 * stretches + 2:
        return list(range(count))
    if stretches == 1:  # every test of a very large run
        return sorted({0, values.index(min(values)), values.index(max(values)), count - 1})
    return _extremes(values, [count * stretch // stretches for stretch in range(stretches + 1)])


def thin_over_time(times: Sequence[int], values: Sequence[int], stretches: int) -> list[int]:
    """Like `thin`, for samples that are unevenly spaced. A stretch also keeps its own ends, so gaps stay level."""
    if len(values) <= 4 * stretches:
        return list(range(len(values)))
    span = times[-1] - times[0]
    starts = [
        bisect.bisect_left(times, times[0] + span * stretch // stretches) for stretch in range(stretches)
    ]
    ends = {index for start in starts for index in (max(start - 1, 0), start)}
    return sorted(ends.union(_extremes(values, [*starts, len(values)])))


def _extremes(values: Sequence[int], borders: Iterable[int]) -> list[int]:
    kept = {0, len(values) - 1}
    for start, end in itertools.pairwise(borders):
        if part := values[start:end]:
            kept.add(start + part.index(min(part)))
            kept.add(start + part.index(max(part)))
    return sorted(kept)
