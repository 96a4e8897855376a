"""Who held the peaks of GPU and pinned memory, and who allocated what stayed on the GPU."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .._model.allocations import AllocationLog, Block
from .._model.capture import DeviceEvidence, DeviceFigures
from .._model.holder import Holder
from .._model.place import Place, Site
from .._model.stack import Stack
from .attributor import Attributor
from .live_set import highest_by, live_at
from .sites import Charge, SiteMaker, charge

_MOST_KEPT_SITES = 3
_FREE_CACHE = Site("allocator", 0, code="(the pools' free cache)")
_REMAINDER = Site("unattributed", 0, code="(the driver's own, for streams, graphs and kernels)")


class DeviceSites(NamedTuple):
    gpu: tuple[Site, ...] | None = None
    pinned: tuple[Site, ...] | None = None
    gpu_kept: tuple[Site, ...] = ()

    def located(self, holders: tuple[Holder, ...]) -> tuple[Holder, ...]:
        """Gives each holder of GPU tensors the line that allocated about as much as it holds."""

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
    kept = block_charges((block for block in evidence.left_for_good() if block.memory == "gpu"), attributor)
    kept_sites = maker.sites(kept, sum(each.bytes for each in kept))

    def sites(log: AllocationLog | None, peak: int | None, *others: Charge) -> tuple[Site, ...] | None:
        charges = _at_peak(log, evidence.warmup, attributor) if log else []
        return None if peak is None else maker.sites([*charges, *others], peak)

    without_blocks = Charge(_FREE_CACHE, evidence.cache), Charge(_REMAINDER, evidence.remainder)
    return DeviceSites(
        sites(evidence.gpu, device.gpu_peak, *without_blocks),
        sites(evidence.pinned, device.pinned_peak),
        tuple(site for site in kept_sites if site.file)[:_MOST_KEPT_SITES],
    )


def _at_peak(log: AllocationLog, warmup: frozenset[Stack], attributor: Attributor) -> list[Charge]:
    is_own = [row.stack not in warmup for row in log.allocations]
    highest = highest_by(log, [("own",) * each for each in is_own]).get("own")
    charges = []
    for row, count, held in live_at(log, highest.moment) if highest else ():
        stack, size, _ = log.allocations[row]
        if is_own[row]:
            charges.append(charge(attributor.of(stack), stack, held, [(size, count)]))
    return charges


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
