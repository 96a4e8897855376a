"""Who held the peaks of GPU and pinned memory, and who allocated what stayed on the GPU."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .._model.allocations import Block
from .._model.capture import DeviceEvidence, DeviceFigures
from .._model.holder import Holder
from .._model.place import Place, Site
from .._model.stack import Stack
from .attributor import Attributor
from .live_set import highest_by, live_at
from .sites import Charge, SiteMaker, charge

_MOST_KEPT_SITES = 3


class DeviceSites(NamedTuple):
    gpu: tuple[Site, ...] | None = None
    pinned: tuple[Site, ...] | None = None
    gpu_kept: tuple[Site, ...] = ()

    def located(self, holders: tuple[Holder, ...]) -> tuple[Holder, ...]:
        """Each holder of GPU tensors with the line that allocated about as much."""

        def place(holder: Holder) -> Place | None:
            return min(self.gpu_kept, key=lambda site: abs(site.bytes - holder.bytes)).place

        return tuple(
            replace(h, allocated_at=place(h))
            if h.memory == "gpu" and self.gpu_kept and not h.allocated_at
            else h
            for h in holders
        )


def without_evidence(device: DeviceFigures) -> DeviceSites:
    peak = device.gpu_peak
    return DeviceSites(None if peak is None else (Site("unattributed", peak),) * bool(peak))


def device_sites(
    device: DeviceFigures, evidence: DeviceEvidence, attributor: Attributor, maker: SiteMaker
) -> DeviceSites:
    pinned = _charges(evidence.pinned, attributor)
    kept = block_charges(
        (block for block in evidence.left if block.address not in evidence.workspaces), attributor
    )
    kept_sites = maker.sites(kept, sum(each.bytes for each in kept))
    return DeviceSites(
        None
        if device.gpu_peak is None
        else maker.sites(_at_gpu_peak(device.gpu_peak, evidence, attributor), device.gpu_peak),
        None if device.pinned_peak is None else maker.sites(pinned, device.pinned_peak),
        tuple(site for site in kept_sites if site.file)[:_MOST_KEPT_SITES],
    )


def _at_gpu_peak(peak: int, evidence: DeviceEvidence, attributor: Attributor) -> list[Charge]:
    """The pools' blocks, then what was taken outside the pools, and the rest is the pools' free cache."""
    charges, log = [], evidence.log
    if log:
        warm = collections.Counter(
            (b.stack, b.size) for b in evidence.left if b.address in evidence.workspaces
        )
        moment = highest_by(log, [("all",)] * len(log.allocations))["all"].moment
        for row, count, held in live_at(log, moment):
            stack, size, _ = log.allocations[row]
            own = max(count - warm[stack, size], 0)
            charges.append(charge(attributor.of(stack), stack, own * size if size else held, [(size, own)]))
    gap = peak - sum(each.bytes for each in charges)
    # A pool's own growth comes from the driver on the lines that its blocks are charged to.
    in_pools = {allocation.stack.frames for allocation in log.allocations} if log else set()
    outside = [
        (stack, size) for stack, size in evidence.outside if not (stack.frames and stack.frames in in_pools)
    ]
    found = sum(size for _, size in outside)
    taken = max(min(found, gap - evidence.cache if log else gap), 0)
    charges += _charges(((stack, size * taken // found) for stack, size in outside), attributor)
    return [*charges, Charge(Site("allocator", 0), min(gap - taken, evidence.cache))]


def _charges(holdings: Iterable[tuple[Stack, int]], attributor: Attributor) -> list[Charge]:
    return [charge(attributor.of(stack), stack, size) for stack, size in holdings]


def block_charges(blocks: Iterable[Block], attributor: Attributor) -> list[Charge]:
    by_stack: dict[Stack, list[Block]] = collections.defaultdict(list)
    for block in blocks:
        by_stack[block.stack].append(block)
    return [
        charge(
            attributor.of(stack),
            stack,
            sum(b.resident for b in own),
            collections.Counter(b.size for b in own).items(),
        )
        for stack, own in by_stack.items()
    ]
