"""Costly uses of the driver that are reported without a budget. A sweep gets one finding of each kind."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from .._model.device import DeviceUsage, DriverCalls
from .._model.kinds import Kind
from .._model.place import Place
from .._model.records import TestRecord
from . import thresholds
from .verdict import DriverHabit, RepeatedHabit, Verdict

# Every test fetches its results, so a line that openly fetches must do so far more often to be a fault.
_SAYS_READBACK = re.compile(
    r"cpu|numpy|host|asarray|tolist|\.get\(|assert|close|pcc|from_device|to_torch"
    r"|save|dump|state_dict|\.to\("  # one call, and a copy for each of a model's tensors
)


def page_locking(calls: Iterable[DriverCalls]) -> list[DriverCalls]:
    return [line for line in calls if line.kind in ("pinned_allocation", "pinned_registration")]


def pageable_readbacks(calls: Iterable[DriverCalls]) -> list[DriverCalls]:
    return [line for line in calls if line.kind == "device_to_host" and line.pageable]


def device_allocations(calls: Iterable[DriverCalls]) -> list[DriverCalls]:
    return [line for line in calls if line.kind == "device_allocation"]


def first_site(calls: Iterable[DriverCalls]) -> Place | None:
    return next((line.site for line in calls if line.site), None)


def costly_patterns(subject: str, cases: Sequence[TestRecord]) -> Iterator[Verdict]:
    for budget, judge in _JUDGES.items():
        found = [
            verdict
            for case in cases
            if case.device and not _budget_speaks(case, case.device, budget)
            if (verdict := judge(case, case.device))
        ]
        if len(found) == 1:
            yield found[0]
        elif found:
            worst = max(found, key=lambda verdict: verdict.bytes or 0)
            assert isinstance(worst.evidence, DriverHabit)
            total = sum(verdict.bytes or 0 for verdict in found)
            yield replace(
                worst, subject=subject, evidence=RepeatedHabit(worst.evidence, len(found)), total=total
            )


def _budget_speaks(case: TestRecord, usage: DeviceUsage, budget: str) -> bool:
    """Whether a budget covers this pattern.

    It then either allows it, or has failed the test with the same evidence.
    """
    if budget == "gpu_retained":
        return (usage.gpu_retained or 0) > case.budgets.get(budget, float("inf"))
    return budget in case.budgets


def _pinning_on_the_fly(case: TestRecord, usage: DeviceUsage) -> Verdict | None:
    """Finds pinning between one transfer and the next. Pinning many buffers up front is the cure, and no fault."""
    calls = [
        line
        for line in page_locking(usage.calls)
        if line.after_copies >= thresholds.PINNING_CALLS and line.bytes >= thresholds.PINNING_BYTES
    ]
    return _habit(Kind.PINNED_ALLOCATIONS, case, calls, "pinned")


def _repeated_readback(case: TestRecord, usage: DeviceUsage) -> Verdict | None:
    calls = [line for line in pageable_readbacks(usage.calls) if _is_habit(line)]
    return _habit(Kind.PAGEABLE_READBACK, case, calls, "host")


def _is_habit(line: DriverCalls) -> bool:
    if line.bytes < max(thresholds.READBACK_BYTES, line.count * thresholds.READBACK_COPY):
        return False
    if line.site and _SAYS_READBACK.search(line.site.code or ""):
        return (
            line.count >= thresholds.NAMED_READBACK_COUNT
            and line.bytes >= line.count * thresholds.NAMED_READBACK_COPY
        )
    return line.count >= thresholds.READBACK_COUNT


def _habit(kind: Kind, case: TestRecord, calls: list[DriverCalls], memory: str) -> Verdict | None:
    if not calls:
        return None
    return Verdict(
        kind,
        case.nodeid,
        sum(line.bytes for line in calls),
        DriverHabit(case, tuple(calls)),
        site=first_site(calls),
        worker=case.worker,
        count=sum(line.count for line in calls),
        memory=memory,
    )


def _unreleased(case: TestRecord, usage: DeviceUsage) -> Verdict | None:
    if not usage.unreleased:
        return None
    return Verdict(
        Kind.GPU_UNRELEASED,
        case.nodeid,
        sum(group.bytes for group in usage.unreleased),
        DriverHabit(case),
        site=usage.unreleased[0].site,
        worker=case.worker,
        count=sum(group.count for group in usage.unreleased),
        memory="gpu",
    )


# By the budget that covers the same ground.
_JUDGES: dict[str, Callable[[TestRecord, DeviceUsage], Verdict | None]] = {
    "pinned_allocations": _pinning_on_the_fly,
    "pageable_readback": _repeated_readback,
    "gpu_retained": _unreleased,
}
