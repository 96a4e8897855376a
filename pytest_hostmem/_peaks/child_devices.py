"""Adds the descendants' GPU and pinned memory to a test's record."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from .._model.allocations import AllocationLog
from .._model.children import CardUse, ChildLog
from .._model.device import DeviceUsage
from .._model.place import Site
from .._model.records import TestRecord
from .attributor import Attributor
from .peak import OWN, Replay
from .sites import Charge, SiteMaker, size_of

DEVICE_FIGURES = ("gpu_peak", "gpu_retained", "pinned", "pinned_allocations", "pageable_readback")

_MOST_KEPT_SITES = 3
_UNSEEN = "a child process uses the GPU, and is not followed or has a pool that tells nothing"
_NOT_TRACED = "a child process uses the GPU, and only the test's own calls of the driver are traced"
_ONLY_CHILDREN = "only the children's GPU memory is known"
_OLDER_CACHE = "a child process that is older than the test may have reused its cache"


class DeviceUse(NamedTuple):
    """One child's device memory, at its peaks and at the end."""

    log: ChildLog
    gpu: list[Charge]
    pinned: list[Charge]
    left: list[Charge]  # on the GPU


def device_use(log: ChildLog, attributor: Attributor) -> DeviceUse:
    def replayed(own: AllocationLog) -> tuple[list[Charge], list[Charge]]:
        replay = Replay(own, frozenset(), attributor, by_category=False)
        return replay.at_its_highest(OWN), replay.held_by(OWN, len(own.moments))

    gpu, left = replayed(log.gpu)
    return DeviceUse(log, gpu, replayed(log.pinned)[0], left)


def with_child_devices(
    record: TestRecord, uses: Sequence[DeviceUse], card: CardUse, maker: SiteMaker
) -> TestRecord:
    bounds = _lower_bounds(card, {use.log.pid for use in uses if use.gpu})
    if gpu := _at_once([(use.log, use.gpu) for use in uses]):
        if record.gpu_peak is None:
            bounds.setdefault("gpu_peak", _ONLY_CHILDREN)
        sites = _merged(record.gpu_sites, maker.sites(gpu, size_of(gpu)))
        record = replace(record, gpu_peak=(record.gpu_peak or 0) + size_of(gpu), gpu_sites=sites)
    pinned = _at_once([(use.log, use.pinned) for use in uses])
    if (size := size_of(pinned) + card.locked) and record.pinned_peak is not None:
        sites = _merged(record.pinned_sites, maker.sites(pinned, size))
        record = replace(record, pinned_peak=record.pinned_peak + size, pinned_sites=sites)
    if card.older.others and (record.gpu_peak or 0) + card.older.others > record.budgets.get(
        "gpu", float("inf")
    ):
        bounds.setdefault("gpu_peak", _OLDER_CACHE)
    record = _with_retained(record, [use for use in uses if use.log.is_running], card, maker)
    return replace(record, lower_bounds=bounds | record.lower_bounds) if bounds else record


def _with_retained(
    record: TestRecord, running: Sequence[DeviceUse], card: CardUse, maker: SiteMaker
) -> TestRecord:
    tensors, others = max(card.change.tensors, 0), max(card.change.others, 0)
    usage = record.device or DeviceUsage(gpu_retained=None if record.gpu_peak is None else 0)
    if not (tensors or others):
        return record
    left = [each for use in running for each in use.left]
    sites = tuple(site for site in maker.sites(left, size_of(left)) if site.file)
    usage = replace(
        usage,
        gpu_retained=None if usage.gpu_retained is None else usage.gpu_retained + tensors + others,
        gpu_live_retained=usage.gpu_live_retained + tensors,
        kept_sites=_merged(usage.kept_sites, sites)[:_MOST_KEPT_SITES],
        gpu_in_children=tensors + others,
    )
    return replace(record, device=usage)


def _lower_bounds(card: CardUse, with_tensors: set[int]) -> dict[str, str]:
    unseen = (card.users | with_tensors) - card.watched
    bounds = dict.fromkeys(("pinned_allocations", "pageable_readback"), _NOT_TRACED)
    if unseen:
        bounds |= dict.fromkeys(("gpu_peak", "pinned"), _UNSEEN)
    if unseen & card.running:  # children that have ended retain nothing
        bounds["gpu_retained"] = _UNSEEN
    return bounds if card.users or with_tensors else {}


def _at_once(peaks: list[tuple[ChildLog, list[Charge]]]) -> list[Charge]:
    """The largest sum of peaks of processes that ran side by side. They add up, since a pool keeps what it took."""
    peaks = sorted((each for each in peaks if each[1]), key=lambda each: size_of(each[1]))
    groups = (
        {log.pid: charges for log, charges in peaks if log.started <= latest.started <= log.ended}
        for latest, _ in peaks
    )
    return max(
        ([each for own in group.values() for each in own] for group in groups), key=size_of, default=[]
    )


def _merged(own: Iterable[Site] | None, theirs: Iterable[Site]) -> tuple[Site, ...]:
    return tuple(sorted((*(own or ()), *theirs), key=lambda site: -site.bytes))
