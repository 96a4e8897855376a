"""Uses of the driver that are worth a word without a budget. One finding a kind for a whole sweep."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from .._model.device import DeviceUsage, DriverCalls
from .._model.records import Finding, TestRecord
from .._model.sizes import MiB, format_size
from . import device_wording as wording

# Every test fetches its results, so a line that says so must do it far more often to be a fault.
_SAYS_READBACK = re.compile(
    r"cpu|numpy|host|asarray|tolist|\.get\(|assert|close|pcc|from_device|to_torch"
    r"|save|dump|state_dict|\.to\("  # one call, and a copy for each of a model's tensors
)


def costly_patterns(subject: str, cases: Sequence[TestRecord]) -> list[Finding]:
    findings = []
    for budget, judge in _JUDGES.items():
        found = [
            finding
            for case in cases
            if case.device and not _budget_speaks(case, case.device, budget)
            if (finding := judge(case, case.device))
        ]
        if found:
            worst = max(found, key=lambda finding: finding.bytes or 0)
            findings.append(worst if len(found) == 1 else _for_the_sweep(subject, worst, found))
    return findings


def _budget_speaks(case: TestRecord, usage: DeviceUsage, budget: str) -> bool:
    """A budget on the pattern itself either allows it or has failed the test with the same evidence."""
    if budget == "gpu_retained":
        return (usage.gpu_retained or 0) > case.budgets.get(budget, float("inf"))
    return budget in case.budgets


def _for_the_sweep(subject: str, worst: Finding, found: list[Finding]) -> Finding:
    total = sum(finding.bytes or 0 for finding in found)
    note = f"  that is {worst.subject.rpartition('::')[2]}; {format_size(total)} in {len(found)} cases"
    return replace(worst, subject=subject, message=f"{worst.message}\n{note}", total=total)


def _pinning_on_the_fly(case: TestRecord, usage: DeviceUsage) -> Finding | None:
    """Many buffers pinned up front are the cure. The fault is pinning between one transfer and the next."""
    calls = [
        line
        for line in wording.page_locking(usage.calls)
        if line.after_copies >= 8 and line.bytes >= 16 * MiB
    ]
    if not calls:
        return None
    count, size = _totals(calls)
    headline = f"{wording.counted(count, 'page-locking call')} between transfers, {format_size(size)} in all"
    return _finding("pinned_allocations", case, usage, calls, headline, wording.PINNING_REMEDY, "pinned")


def _repeated_readback(case: TestRecord, usage: DeviceUsage) -> Finding | None:
    calls = [line for line in wording.pageable_readbacks(usage.calls) if _is_habit(line)]
    if not calls:
        return None
    count, size = _totals(calls)
    headline = f"{format_size(size)} went from the device to pageable host memory, in {count:,} copies"
    return _finding("pageable_readback", case, usage, calls, headline, wording.READBACK_REMEDY, "host")


def _is_habit(line: DriverCalls) -> bool:
    if line.bytes < max(256 * MiB, line.count * MiB):
        return False
    if line.site and _SAYS_READBACK.search(line.site.code or ""):
        return line.count >= 16 and line.bytes >= line.count * 64 * MiB  # smaller ones are chunks of one
    return line.count >= 3


def _unreleased(case: TestRecord, usage: DeviceUsage) -> Finding | None:
    if not usage.unreleased:
        return None
    size = sum(group.bytes for group in usage.unreleased)
    headline = f"{format_size(size)} of GPU memory was freed, but the driver has not got it back"
    return Finding(
        kind="gpu_unreleased",
        subject=case.nodeid,
        bytes=size,
        message="\n".join([headline, *wording.unreleased_lines(usage.unreleased)]),
        remedy=wording.unreleased_remedy(usage.unreleased),
        site=usage.unreleased[0].site,
        worker=case.worker,
        count=sum(group.count for group in usage.unreleased),
        memory="gpu",
    )


def _totals(calls: list[DriverCalls]) -> tuple[int, int]:
    return sum(line.count for line in calls), sum(line.bytes for line in calls)


def _finding(
    kind: str,
    case: TestRecord,
    usage: DeviceUsage,
    calls: list[DriverCalls],
    headline: str,
    remedy: str,
    memory: str,
) -> Finding:
    count, size = _totals(calls)
    message = "\n".join([headline, *wording.table(calls, usage)])
    site = wording.first_site(calls)
    return Finding(
        kind, case.nodeid, size, message, remedy, site=site, worker=case.worker, count=count, memory=memory
    )


# By the budget that covers the same ground.
_JUDGES: dict[str, Callable[[TestRecord, DeviceUsage], Finding | None]] = {
    "pinned_allocations": _pinning_on_the_fly,
    "pageable_readback": _repeated_readback,
    "gpu_retained": _unreleased,
}
