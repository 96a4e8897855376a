"""Turns a capture into a test's record."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from .._leaks.caches import LOADING_KERNELS
from .._leaks.retained import figures_of
from .._model.accuracy import PEAK_ACCURACY, SMALLEST_PEAK
from .._model.allocations import LARGE
from .._model.capture import Capture, Outside
from .._model.frozen import EMPTY
from .._model.kinds import Cause
from .._model.place import Site
from .._model.records import NO_ROOM, Kept, Regrowth, TestRecord
from .._model.retained import RetainedMemory
from .._model.stack import Stack
from .._peaks.attributor import Attributor
from .._peaks.beneath import SymbolTable, native_function
from .._peaks.child_devices import DEVICE_FIGURES
from .._peaks.children import with_children
from .._peaks.devices import device_sites, without_evidence
from .._peaks.live_set import highest_by
from .._peaks.peak import Peak, find_peak
from .._peaks.quiet import resident
from .._peaks.regrowth import regrowths
from .._peaks.sites import SiteMaker

# Makes the guard for a `with` block whose failure loses only the named figures, and gives each a reason.
StepGuard = Callable[..., AbstractContextManager[None]]

_BETWEEN_POLLS = "memory came and went between two polls, and only the tracker can tell how much at once"


def needs_attribution(capture: Capture) -> bool:
    return bool(
        capture.rise >= 4 * LARGE or (capture.log and capture.log.allocations) or capture.device.evidence
    )


def analyse(
    capture: Capture,
    blank: partial[TestRecord],
    attributor: Attributor,
    symbols: SymbolTable,
    optional: StepGuard,
    *,
    is_read: bool = True,
) -> TestRecord:
    """`blank` is the record without its figures. `is_read` says that even a small peak's sites are wanted."""
    log, retained = capture.log, capture.retained
    unmeasured = capture.unmeasured | capture.device.unmeasured
    bounds = capture.lower_bounds | capture.device.lower_bounds
    budgets: Mapping[str, float] = blank.keywords.get("budgets", {})
    figures = _retained_figures(retained, capture.outside) if retained else {}
    warmup = figures.get("warmup", 0)
    peak = None
    regrown: tuple[Regrowth, ...] | None = None if log is None else ()
    on_device, usage = without_evidence(capture.device), capture.device.usage
    if needs_attribution(capture):
        maker = SiteMaker(symbols, blank.keywords.get("factors", {}))
        attributor.add_readbacks(capture.device.readbacks)
        if is_read or warmup or _unattributed_peak(capture, 0).bytes >= SMALLEST_PEAK:
            with optional(bounds, "categories", *(["peak"] if warmup else [])):
                peak = find_peak(capture, budgets, attributor, maker)
        if log:
            regrown = None
            with optional(unmeasured, "reallocations"):
                regrown = regrowths(log.events, attributor, partial(_loads_kernels, symbols))
        if capture.device.evidence and usage:
            with optional():
                on_device = device_sites(capture.device, capture.device.evidence, attributor, maker)
                usage = replace(usage, kept_sites=on_device.gpu_kept)
    peak = peak or _unattributed_peak(capture, warmup)
    dropped = capture.dropped + (log.dropped_moments + log.dropped_events + log.dropped_stacks if log else 0)
    if dropped:
        bounds |= _for_lack_of_room(capture)
    # A budget that covers even the possible rise is held, so the figure is not marked: a late poll must not flip
    # it.
    if capture.possible_rise > max(capture.rise + PEAK_ACCURACY, budgets.get("peak", 0)):
        bounds.setdefault("peak", _BETWEEN_POLLS)
    if "peak" in bounds:
        bounds.setdefault("categories", bounds["peak"])
    if holders := figures.get("holders"):
        figures = {**figures, "holders": on_device.located(holders)}
    last = capture.last
    record = blank(
        peak=peak.bytes,
        live_peak=peak.live,
        peak_warmup=peak.warmup,
        **figures,
        epoch=capture.epoch,
        rss_start=capture.first.rss,
        rss_end=last.rss,
        pinned_peak=capture.device.pinned_peak,
        gpu_peak=capture.device.gpu_peak,
        children_peak=capture.outside.children_peak,
        unmeasured=unmeasured or EMPTY,
        sites=peak.sites,
        started=round(capture.started, 4),
        duration=round(capture.duration, 4),
        host_start=capture.first.host,
        rss_parts=resident(last.anonymous, last.shared, last.file, last.swapped)
        if capture.splits_rss
        else None,
        lower_bound=bounds.get("peak"),
        lower_bounds=bounds or EMPTY,
        attribution=capture.source,
        memray_file=capture.memray_file,
        category_peaks=peak.categories or EMPTY,
        category_sites=peak.category_sites,
        timeline=capture.timeline,
        regrowths=regrown,
        segments=capture.outside.segments,
        device=usage,
        gpu_sites=on_device.gpu,
        pinned_sites=on_device.pinned if capture.device.pinned_peak else None,
        dropped=dropped,
    )
    if evidence := capture.outside.evidence:
        lost: dict[str, str] = {}
        with optional(lost, "categories", *DEVICE_FIGURES):
            return with_children(record, evidence, attributor, SiteMaker(symbols, record.factors))
        return replace(record, lower_bounds=lost | bounds)
    return record


def _loads_kernels(symbols: SymbolTable, stack: Stack) -> bool:
    """CUDA unpacks each module that it loads into larger and larger blocks, which are no buffer of the user's."""
    native = native_function(stack.native, symbols)
    return bool(native and re.search(LOADING_KERNELS, native.search_text))


def _retained_figures(retained: RetainedMemory, outside: Outside) -> dict[str, Any]:
    kept = Kept(
        pytest=retained.pytest + retained.frames + retained.on_host(Cause.PYTEST),
        output=retained.output,
        frames=retained.frames,
        allocator=retained.allocator,
        pool=retained.pool,
        trimmed=retained.trimmed,
        tmpfs=outside.tmpfs,
        tmpfs_file=outside.tmpfs_file,
        tmpfs_written_at=outside.written_at,
        tmpfs_holder=outside.tmpfs_holder,
        children=outside.children,
        unfollowed=outside.evidence.unfollowed if outside.evidence else 0,
        children_started_at=outside.started_at,
        child_count=outside.child_count,
    )
    return figures_of(retained, kept) | {"accumulations": retained.accumulations, "steps": retained.steps}


def _unattributed_peak(capture: Capture, warmup: int) -> Peak:
    """A peak without sites, for a window in which almost nothing happened or whose attribution failed."""
    log, live = capture.log, None
    if log and capture.is_residency_exact:
        totals = highest_by(log, [("all",)] * len(log.allocations)) if log.allocations else {}
        live = max(totals["all"].bytes - warmup, 0) if totals else 0
    peak = max(capture.rise - warmup, live or 0)
    return _peak_of(peak, live, max(capture.rise - peak, 0))


@lru_cache(maxsize=32)
def _peak_of(peak: int, live: int | None, warmup: int) -> Peak:
    return Peak(peak, live, warmup, (Site("unattributed", peak),) if peak else ())


def _for_lack_of_room(capture: Capture) -> dict[str, str]:
    log = capture.log
    figures = {
        "categories": capture.dropped or (log and (log.dropped_moments or log.dropped_stacks)),
        "retained": capture.dropped,
        "step_growth": capture.dropped,
        "reallocations": capture.dropped or (log and (log.dropped_events or log.dropped_stacks)),
    }
    return {figure: NO_ROOM for figure, is_short in figures.items() if is_short}
