"""Pinned memory, GPU memory and transfers."""

from __future__ import annotations

from collections.abc import Sequence

from ..._model.device import DeviceUsage, DriverCalls, Unreleased
from ..._model.holder import Cycle, Holder
from ..._model.kinds import Cause, Kind
from ..._model.place import CATEGORIES, Place, Site, first_place
from ..._model.records import TestRecord
from ..._model.sizes import format_size
from ..._verdicts.device_patterns import device_allocations
from ..._verdicts.diagnosis import cycle_name
from ..._verdicts.thresholds import MOSTLY_TENSORS
from ..._verdicts.verdict import (
    Check,
    Diagnosis,
    DriverHabit,
    OverBudget,
    OverRetained,
    RepeatedHabit,
    Rounding,
    Verdict,
)
from . import remedies
from .sites import advice, site_table
from .words import Words, at, case_name, native_name

NAMES = {"gpu": "GPU memory", "pinned": "pinned memory"}

_ONLY_COLLECTED = "Only the garbage collector frees these tensors, and a full GPU does not make it run. "
_CHILDREN_REMEDY = "Have the child free it when its job is done, or end the child with the test."
_PINNING_REMEDY = (
    "Pinning is slow and stalls the streams. "
    "Allocate the pinned buffers once, before the loop, and reuse them."
)
_READBACK_REMEDY = (
    "A copy to pageable memory blocks the host and runs far below the link's speed. "
    "Keep the data on the device, or copy it into one reused pinned buffer."
)
_ROUNDING_REMEDY = (
    "Ask for a size at or just under a power of two, or page-lock your own buffer with cudaHostRegister."
)

_GPU_ADVICE = {
    "copy": "Make the tensor in its final dtype and layout, or `del` the original once it is copied.",
    "allocator": "Most of it is the pool's free cache, split into blocks of the wrong sizes. "
    "For torch, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
}
_NOUNS = {
    "pinned_allocation": "allocation",
    "pinned_registration": "registration",
    "device_allocation": "allocation",
    "device_to_host": "copy",
}
_REFERENCES = {
    "retained": "a handle from cuMemRetainAllocationHandle",
    "exported": "an open descriptor from cuMemExportToShareableHandle",
}
_ROWS = 4
_MOST_HOLDERS = 3


def over_pinned(evidence: OverBudget) -> Words:
    usage, check = _usage(evidence.test), evidence.check
    sites = [site for site in evidence.test.pinned_sites or () if site.file]
    # Children's calls are not traced, so the table of calls would leave theirs out.
    in_children = any(child.pinned_peak for child in evidence.test.child_processes)
    table = (not in_children and _table(evidence.calls, usage)) or site_table(sites, check.figure or 0)
    lines = [f"pinned peak {format_size(check.figure or 0)}, {_over(check)}", *table]
    if evidence.rounding:
        return Words([*lines, f"  {_rounding(evidence.rounding)}"], _ROUNDING_REMEDY)
    return Words(lines, "Pin one staging buffer and reuse it for each transfer.")


def over_gpu(evidence: OverBudget) -> Words:
    usage, figure = _usage(evidence.test), evidence.check.figure or 0
    lines = [f"GPU peak {format_size(figure)}, {_over(evidence.check)}"]
    if 0 < usage.gpu_live_peak < MOSTLY_TENSORS * figure:
        tensors = format_size(usage.gpu_live_peak)
        lines.append(f"  tensors held at most {tensors}; the rest is a pool's cache or the driver's own")
    if len(usage.cards) > 1:
        cards = ", ".join(
            f"{format_size(card.rise or card.live_peak)} on card {card.index}" for card in usage.cards
        )
        lines.append(f"  at most {cards}")
    if first_place(sites := evidence.test.gpu_sites or ()):
        return Words(lines + site_table(sites, figure), gpu_remedy(sites))
    return Words(lines + _table(evidence.calls, usage), gpu_remedy(()))


def gpu_remedy(sites: Sequence[Site]) -> str:
    general = "Drop tensors as soon as they are used, or work in smaller pieces."
    if not first_place(sites):
        return general
    category = max(CATEGORIES, key=lambda name: sum(site.bytes for site in sites if site.category == name))
    return advice(category, sites, None) if category == "comparison" else _GPU_ADVICE.get(category, general)


def over_retained(evidence: OverRetained) -> Words:
    usage, check, containers = _usage(evidence.test), evidence.check, evidence.diagnosis.holders
    lines = [f"{format_size(check.figure or 0)} of GPU memory stayed after teardown, {_over(check)}"]
    if 2 * usage.gpu_in_children > (check.figure or 0):
        lines.append(
            f"  {format_size(usage.gpu_in_children)} of it is in child processes that outlive the test"
        )
        return Words(lines + site_table(usage.kept_sites, check.figure or 0), _CHILDREN_REMEDY)
    for each in containers[:_MOST_HOLDERS]:
        lines += _holder_lines(each, f"{format_size(each.bytes)} held by")
    lines += _allocated_at(evidence.diagnosis) if evidence.cause is Cause.LIVE else []
    if usage.unreleased:
        return Words(lines + _unreleased_lines(usage.unreleased), _unreleased_remedy(usage.unreleased))
    if evidence.cause is Cause.LIVE:
        return Words(lines, _live_remedy(evidence.diagnosis))
    return Words(lines + _table(device_allocations(usage.kept_calls), usage), _native_remedy("gpu"))


def over_pinned_allocations(evidence: OverBudget) -> Words:
    check, size = evidence.check, format_size(sum(line.bytes for line in evidence.calls))
    headline = f"{_counted(check.figure or 0, 'page-locking call')} ({size} in all), over the budget of {check.limit:g}"
    return Words([headline, *_table(evidence.calls, _usage(evidence.test))], _PINNING_REMEDY)


def over_pageable_readback(evidence: OverBudget) -> Words:
    size = format_size(evidence.check.figure or 0)
    headline = f"{size} copied from the device to pageable host memory, {_over(evidence.check)}"
    return Words([headline, *_table(evidence.calls, _usage(evidence.test))], _READBACK_REMEDY)


def growth(memory: str, cause: Cause, diagnosis: Diagnosis) -> Words:
    """The evidence and the remedy, without a headline."""
    if cause is Cause.CYCLE:
        lines = [f"  tensors that wait for the collector, in {cycle_name(diagnosis) or 'a reference cycle'}"]
        lines += [f"  closed at {at(diagnosis.stored_at)}"] if diagnosis.stored_at else []
        remedy = remedies.for_cycle(diagnosis.cycle or Cycle())
        return Words(lines + _allocated_at(diagnosis), _ONLY_COLLECTED + remedy)
    if cause is Cause.LIVE:
        lines = [line for container in diagnosis.holders[:1] for line in _holder_lines(container, "held by")]
        lines += _allocated_at(diagnosis)
        return Words(lines, _live_remedy(diagnosis))
    by = [f"  allocated by {native_name(diagnosis.native)}"] if diagnosis.native else []
    return Words(
        _allocated_at(diagnosis) + by, remedies.for_native(diagnosis.native) or _native_remedy(memory)
    )


def _holder_lines(holder: Holder, opening: str) -> list[str]:
    lines = [f"  {opening} {holder.path}" + (f": {holder.note}" if holder.note else "")]
    return lines + ([f"  stored at {at(holder.stored_at)}"] if holder.stored_at else [])


def _allocated_at(diagnosis: Diagnosis) -> list[str]:
    return [f"  allocated at {at(diagnosis.site, diagnosis.approximate)}"] if diagnosis.site else []


def habit(verdict: Verdict, evidence: DriverHabit) -> Words:
    usage, size, count = _usage(evidence.test), format_size(verdict.bytes or 0), verdict.count or 0
    if verdict.kind is Kind.GPU_UNRELEASED:
        headline = f"{size} of GPU memory was freed, but the driver has not got it back"
        return Words([headline, *_unreleased_lines(usage.unreleased)], _unreleased_remedy(usage.unreleased))
    table = _table(evidence.calls, usage)
    if verdict.kind is Kind.PINNED_ALLOCATIONS:
        headline = f"{_counted(count, 'page-locking call')} between transfers, {size} in all"
        return Words([headline, *table], _PINNING_REMEDY)
    headline = f"{size} went from the device to pageable host memory, in {count:,} copies"
    return Words([headline, *table], _READBACK_REMEDY)


def repeated_habit(verdict: Verdict, evidence: RepeatedHabit) -> Words:
    lines, remedy = habit(verdict, evidence.worst)
    total = format_size(verdict.total or 0)
    return Words(
        [*lines, f"  that is {case_name(evidence.worst.test.nodeid)}; {total} in {evidence.cases} cases"],
        remedy,
    )


def _usage(test: TestRecord) -> DeviceUsage:
    return test.device or DeviceUsage()


def _over(check: Check) -> str:
    return f"over the budget of {format_size(check.limit)}"


def _rounding(rounding: Rounding) -> str:
    pinned = format_size(rounding.pinned)
    if rounding.asked is not None:
        sizes = f"{format_size(rounding.asked)} asked, {pinned} pinned"
        return f"{sizes}: the pool rounds each block up to a power of two"
    return (
        f"torch rounds pinned blocks up to a power of two: {pinned} pinned "
        f"can come from asking for just over {format_size(rounding.pinned / 2)}"
    )


def _where(site: Place | None, approximate: bool = False) -> str:
    return at(site, approximate) if site else "(no line known)"


def _counted(count: int, noun: str) -> str:
    plural = "copies" if noun == "copy" else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def _table(calls: Sequence[DriverCalls], usage: DeviceUsage) -> list[str]:
    shown = calls[:_ROWS]
    counts = [_counted(line.count, _NOUNS[line.kind]) for line in shown]
    width = max(map(len, counts), default=0)
    rows = [
        f"  {format_size(line.bytes):>8}  {count:<{width}}  {_where(line.site, line.approximate)}"
        for line, count in zip(shown, counts, strict=True)
    ]
    if rest := calls[_ROWS:]:
        rows.append(
            f"  {format_size(sum(line.bytes for line in rest)):>8}  at {_counted(len(rest), 'more line')}"
        )
    if rows and usage.dropped_calls:
        rows.append(
            f"  {_counted(usage.dropped_calls, 'call')} came too fast for an exact line; the totals are exact"
        )
    return rows


def _unreleased_lines(groups: Sequence[Unreleased]) -> list[str]:
    lines = []
    for group in groups[:_ROWS]:
        blocks = f"{format_size(group.bytes)} in {_counted(group.count, 'freed block')}"
        lines.append(f"  {blocks}, kept by {_REFERENCES.get(group.reference, group.reference)}")
        lines.append(f"    taken at      {_where(group.site, group.approximate)}")
        lines.append(f"    allocated at  {_where(group.allocated_at)}")
    return lines


def _unreleased_remedy(groups: Sequence[Unreleased]) -> str:
    action = "close the descriptor" if groups[0].reference == "exported" else "cuMemRelease the handle"
    return f"Deregister each buffer before freeing it, or flush the registration cache: it must {action}."


def _live_remedy(diagnosis: Diagnosis) -> str:
    if not diagnosis.holders:
        return (
            "A tensor is still alive, and empty_cache() does not free it. Drop it in teardown. If no variable of "
            "yours has it, C++ code may, as torch does with cuDNN's dropout state."
        )
    main = diagnosis.holders[0]
    if main.mechanism or main.also or main.reset or main.owner != "user":
        return remedies.for_holder(main)
    return f"Clear {main.group} in teardown, or keep numbers in it and not tensors."


def _native_remedy(memory: str) -> str:
    missing = {
        "gpu": "a missing cudaFree, for streams, graphs or modules that are never destroyed",
        "pinned": "a missing cudaFreeHost, cudaHostUnregister or munlock",
    }
    return f"No tensor holds it: look for {missing[memory]}, or for a library's cache of plans or buffers."
