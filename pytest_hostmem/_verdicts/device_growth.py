"""Pinned and GPU memory that creeps up over a sweep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from .._model.device import DeviceUsage
from .._model.place import Place
from .._model.records import Finding, TestRecord
from .._model.sizes import format_size
from . import device_wording as wording
from .series import Creep, creep

_NAMES = {"gpu": "GPU memory", "pinned": "pinned memory"}
_CYCLE_REMEDY = (
    "Only the garbage collector frees these tensors, and a full GPU does not make it run. "
    "Break the reference cycle, or use a weakref."
)


def _held(case: TestRecord, memory: str) -> int:
    return sum(holder.bytes for holder in case.holders if holder.memory == memory)


def _gpu_live(case: TestRecord, usage: DeviceUsage) -> int:
    return usage.gpu_live_retained or -usage.gpu_released


def _gpu_native(case: TestRecord, usage: DeviceUsage) -> int:
    if usage.gpu_retained is None:
        return 0
    unreleased = sum(group.bytes for group in usage.unreleased)  # has a finding of its own
    return max(usage.gpu_retained - usage.gpu_live_retained - unreleased, 0) or -usage.gpu_released


def _gpu_cycle(case: TestRecord, usage: DeviceUsage) -> int:
    return usage.gpu_collected if case.outcome == "passed" else 0  # a failure's traceback is a cycle too


def _pinned_live(case: TestRecord, usage: DeviceUsage) -> int:
    """Tensors in a slot that each case overwrites take turns in the pool, which then does not grow."""
    return (
        min(_held(case, "pinned"), usage.pinned_cached + (usage.pinned_retained or 0))
        or -usage.pinned_released
    )


def _pinned_native(case: TestRecord, usage: DeviceUsage) -> int:
    held_outside_pools = max(_held(case, "pinned") - usage.pinned_cached, 0)
    return max((usage.pinned_retained or 0) - held_outside_pools, 0) or -usage.pinned_released


_STEPS: dict[tuple[str, str], Callable[[TestRecord, DeviceUsage], int]] = {
    ("gpu", "live"): _gpu_live,
    ("gpu", "native"): _gpu_native,
    ("gpu", "cycle"): _gpu_cycle,
    ("pinned", "live"): _pinned_live,
    ("pinned", "native"): _pinned_native,
}


def device_growth(subject: str, cases: Sequence[TestRecord]) -> list[Finding]:
    ran = [case for case in cases if case.outcome != "skipped"]
    findings = []
    for (memory, cause), step in _STEPS.items():
        found = creep([0 if case.device is None else step(case, case.device) for case in ran])
        if found is not None:
            findings.append(_finding(subject, ran, memory, cause, found))
    return findings


def _finding(subject: str, cases: Sequence[TestRecord], memory: str, cause: str, found: Creep) -> Finding:
    lines = [
        f"{_NAMES[memory]} grows by {format_size(found.per_case)} a case, "
        f"{format_size(found.total)} over {len(cases)} cases"
    ]
    path = site = None
    if cause == "cycle":
        lines.append("  tensors in reference cycles")
        remedy = _CYCLE_REMEDY
    elif cause == "live":
        group, path = _main_holder(cases, memory)
        lines += [f"  held by {path}"] if path else []
        remedy = wording.live_remedy(group)
    else:
        site, approximate = _main_site(cases, "device" if memory == "gpu" else "pinned")
        lines += [f"  allocated at {wording.where(site, approximate)}"] if site else []
        remedy = wording.native_remedy(memory, next(case.device for case in cases if case.device))
    return Finding(
        kind="growth",
        subject=subject,
        bytes=found.per_case,
        message="\n".join(lines),
        remedy=remedy,
        cause=cause,
        holder=path,
        site=site,
        worker=cases[0].worker,
        total=found.total,
        count=found.keepers,
        memory=memory,
    )


def _main_holder(cases: Sequence[TestRecord], memory: str) -> tuple[str | None, str | None]:
    """The container that took the most, and a path to one thing in it."""
    holders = [holder for case in cases for holder in case.holders if holder.memory == memory]
    sizes: Counter[str] = Counter()
    for holder in holders:
        sizes[holder.group] += holder.bytes
    largest = max(holders, key=lambda holder: sizes[holder.group], default=None)
    return (None, None) if largest is None else (largest.group, largest.path)


def _main_site(cases: Sequence[TestRecord], kind: str) -> tuple[Place | None, bool]:
    sizes: Counter[tuple[Place | None, bool]] = Counter()
    for case in cases:
        for line in case.device.kept_calls if case.device else ():
            if line.site and line.kind.startswith(kind):
                sizes[line.site, line.approximate] += line.bytes
    return max(sizes, key=sizes.__getitem__, default=(None, False))
