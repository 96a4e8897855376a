"""The reasons why a figure is missing or only a lower bound: for the whole run, and for one window."""

from __future__ import annotations

from .._host.allocators import HAS_MIMALLOC, Heap
from .._host.process import ProcessProbe
from .._host.tracker import Tracker
from .._model.accuracy import PEAK_ACCURACY
from .._model.sizes import format_size
from .window import Window

HIDDEN_OBJECTS = "Python's mimalloc does not say which of its own memory is free"
_ONLY_THE_HIGHEST = "without the tracker, the kernel tells only of one that is the process's highest so far"


def standing_limits(
    process: ProcessProbe, heap: Heap, tracker: Tracker, untracked_because: str | None
) -> dict[str, str]:
    reasons = {}
    if untracked_because:
        reasons["exact_sites"] = f"sites are approximate, since {untracked_because}"
    elif not tracker.is_residency_exact:
        reasons["live_peak"] = "this kernel does not tell which pages of a block were written"
    if sampled_because := process.sampled_because or (untracked_because and _ONLY_THE_HIGHEST):
        reasons["exact_peak"] = f"peaks are sampled and can miss short spikes: {sampled_because}"
    if not process.splits_rss:
        reasons["rss_parts"] = "file-backed pages cannot be told apart here, so they count as host memory"
    if untracked_because and (not heap.can_trim or heap.name == "mimalloc"):
        reasons["heap"] = "this allocator cannot be trimmed and counted, so free heap can read as retained"
    if HAS_MIMALLOC and untracked_because:
        reasons["retained_objects"] = HIDDEN_OBJECTS
    return reasons


def note_limits_of_rss(window: Window, freed: int, *, may_trim: bool) -> None:
    """Notes the lower bounds of a window measured by RSS alone. `freed` is older memory known to have been freed."""
    bounds = window.lower_bounds
    if HAS_MIMALLOC:
        bounds["retained"] = HIDDEN_OBJECTS
    if not may_trim:
        bounds.setdefault("peak", "settling is switched off")
    if window.reuse and window.reuse.in_arenas:
        bounds["peak"] = "the test reused free memory in another thread's arena, which only polling shows"
    if (freed := max(-window.curve.lowest, freed)) >= PEAK_ACCURACY:
        bounds["peak"] = f"the test freed {format_size(freed)} of older memory"
