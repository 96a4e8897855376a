"""Memory of which a record has only the change in its level: on a tmpfs, in children, and a GPU's remainder.

It has no lifetimes, so each rise counts as a cohort, and each fall takes back the latest ones.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from .._model.accuracy import SMALLEST_STEP
from .._model.device import DeviceUsage
from .._model.kinds import Cause
from .._model.lifetimes import AllocationSite
from .._model.records import Kept, TestRecord
from .history import History

ChangeReader = Callable[[TestRecord, Kept, DeviceUsage], int]

_NO_DEVICE = DeviceUsage()


def _beside_segments(case: TestRecord, kept: Kept, usage: DeviceUsage) -> int:
    """The change on a tmpfs without shared-memory segments, which are such files too but have their own finding."""
    return max(kept.tmpfs - sum(segment.bytes for segment in case.segments), min(kept.tmpfs, 0))


def _gpu_native(case: TestRecord, kept: Kept, usage: DeviceUsage) -> int:
    if usage.gpu_retained is None:
        return 0
    unreleased = sum(group.bytes for group in usage.unreleased)  # has a finding of its own
    return max(usage.gpu_retained - usage.gpu_live_retained - unreleased, 0) or -usage.gpu_released


def _pinned_tensors(case: TestRecord) -> int:
    return sum(holder.bytes for holder in case.holders if holder.memory == "pinned")


def _pinned_live(case: TestRecord, kept: Kept, usage: DeviceUsage) -> int:
    """The change in pinned tensors, capped by the pool's: tensors that replace each other do not make it grow."""
    in_pools = usage.pinned_cached + (usage.pinned_retained or 0)
    return min(_pinned_tensors(case), in_pools) or -usage.pinned_released


def _pinned_native(case: TestRecord, kept: Kept, usage: DeviceUsage) -> int:
    held_outside_pools = max(_pinned_tensors(case) - usage.pinned_cached, 0)
    return max((usage.pinned_retained or 0) - held_outside_pools, 0) or -usage.pinned_released


# How to read each level's change, by memory and cause. Memory outside the process has no cause.
_STEPS: dict[tuple[str, str], ChangeReader] = {
    # The frames of a test that the limit stopped are our doing.
    ("host", Cause.PYTEST): lambda case, kept, _: 0 if case.stack else kept.pytest,
    ("host", Cause.ALLOCATOR): lambda _, kept, __: kept.allocator,
    ("tmpfs", ""): _beside_segments,
    ("children", ""): lambda _, kept, __: kept.children,
    ("gpu", Cause.NATIVE): _gpu_native,
}
# These apply only where no cohorts cover that memory: for mlock, without the C extension, and in older runs.
_WITHOUT_BLOCKS: dict[tuple[str, str], ChangeReader] = {
    ("pinned", Cause.LIVE): _pinned_live,
    ("pinned", Cause.NATIVE): _pinned_native,
    ("gpu", Cause.LIVE): lambda _, __, usage: usage.gpu_live_retained or -usage.gpu_released,
    # A failure's traceback is a cycle too.
    ("gpu", Cause.CYCLE): lambda case, _, usage: usage.gpu_collected * (case.outcome == "passed"),
}


def plain_histories(
    cases: Sequence[TestRecord], with_blocks: Container[tuple[str, int | None]]
) -> list[History]:
    """The histories of the levels over one process's cases.

    `with_blocks` are the (memory, epoch) pairs that cohorts cover.
    """
    histories: dict[tuple[str, str], History] = {}
    for position, case in enumerate(cases):
        kept, usage = case.kept or Kept(), case.device or _NO_DEVICE
        moved = max(kept.pytest, abs(kept.allocator), abs(kept.tmpfs), abs(kept.children))
        if moved < SMALLEST_STEP and case.device is None:
            continue
        untold = {
            key: step for key, step in _WITHOUT_BLOCKS.items() if (key[0], case.epoch) not in with_blocks
        }
        for key, step_of in (_STEPS | untold).items():
            step = step_of(case, kept, usage)
            if step >= SMALLEST_STEP and key not in histories:
                site = AllocationSite(-1, -1, -1, key[0], has_blocks=False, cause=key[1])
                histories[key] = History([site])
            if abs(step) >= SMALLEST_STEP and key in histories:
                add_step(histories[key], position, step)
    return list(histories.values())


def add_step(history: History, position: int, step: int) -> None:
    if step > 0:
        history.born[position] = step
        return
    for epoch, size in reversed(history.alive().items()):
        if step < 0:
            history.deaths.append((position, epoch, min(size, -step)))
            step += size
