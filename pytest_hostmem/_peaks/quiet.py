"""The record of a window in which nothing happened: what `analyse` would give, at a fraction of its cost."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .._model.capture import QuietCapture
from .._model.frozen import EMPTY
from .._model.place import Site
from .._model.records import Kept, Resident, TestRecord

# Most tests have the same figures as the one before, and then share one object for them.
resident = lru_cache(maxsize=1)(Resident)


def quiet_record(capture: QuietCapture, about: Mapping[str, Any]) -> TestRecord:
    """A quiet window's record. `about` has the fields that are not figures."""
    started, duration, host_start, rss_start, last, rise, gpu_peak, epoch = capture
    return TestRecord(
        **about,
        **quiet_figures(rise, gpu_peak),
        started=round(started, 4),
        duration=round(duration, 4),
        epoch=epoch,
        host_start=host_start,
        rss_start=rss_start,
        rss_end=last.rss,
        rss_parts=resident(*last[:4]),
    )


@lru_cache(maxsize=32)
def quiet_figures(rise: int, gpu_peak: int | None) -> dict[str, Any]:
    return {
        **dict.fromkeys(("retained", "warmup", "pinned_peak", "children_peak", "live_peak"), 0),
        **dict.fromkeys(("unmeasured", "category_peaks", "lower_bounds", "warmup_parts"), EMPTY),
        "peak": rise,
        "sites": (Site("unattributed", rise),) if rise else (),
        "kept": Kept(pytest=rise),
        "gpu_peak": gpu_peak,
        "gpu_sites": None if gpu_peak is None else (),
        "attribution": "tracker",
        "regrowths": (),
    }
