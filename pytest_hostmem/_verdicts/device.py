"""Verdicts on pinned memory, GPU memory and transfers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._model.device import DeviceUsage
from .._model.records import Finding, TestRecord
from .._model.sizes import format_size
from . import device_wording as wording
from .device_growth import device_growth
from .device_patterns import costly_patterns


def device_figures(test: TestRecord) -> dict[str, int | None]:
    """The figure that each device budget is checked against."""
    usage = test.device or DeviceUsage(gpu_retained=None if test.gpu_peak is None else 0)
    return {
        "pinned": test.pinned_peak,
        "gpu": _or_tensors(test.gpu_peak, usage.gpu_live_peak, test.budgets.get("gpu")),
        "gpu_retained": _or_tensors(
            usage.gpu_retained, usage.gpu_live_retained, test.budgets.get("gpu_retained")
        ),
        "pinned_allocations": usage.pinned_allocations,
        "pageable_readback": usage.pageable_readback,
    }


def _or_tensors(figure: int | None, tensors: int, budget: float | None) -> int | None:
    """Without the driver's figure, this process's tensors can still break a budget, but not pass it."""
    return tensors if figure is None and budget is not None and tensors > budget else figure


def device_breaches(test: TestRecord) -> list[Finding]:
    """A failed finding for each device budget that the test broke."""
    if not test.budgets:
        return []
    return [
        _BREACHES[key](test, test.device or DeviceUsage(), figure)
        for key, figure in device_figures(test).items()
        if figure is not None and figure > test.budgets.get(key, figure)
    ]


def device_findings(subject: str, cases: Sequence[TestRecord]) -> list[Finding]:
    """What is worth saying without a budget about one worker's cases of one sweep."""
    if all(case.device is None for case in cases):
        return []
    return device_growth(subject, cases) + costly_patterns(subject, cases)


def _over(test: TestRecord, key: str) -> str:
    return f"over the budget of {format_size(test.budgets[key])}"


def _breach(test: TestRecord, key: str, size: int, lines: list[str], remedy: str) -> Finding:
    return Finding(
        kind=key if key in ("pinned_allocations", "pageable_readback") else "budget",
        subject=test.nodeid,
        bytes=size,
        message="\n".join(lines),
        remedy=remedy,
        failed=True,
        worker=test.worker,
        budget=key,
        memory="host" if key == "pageable_readback" else key.split("_")[0],
    )


def _pinned(test: TestRecord, usage: DeviceUsage, figure: int) -> Finding:
    calls = wording.page_locking(usage.calls)
    lines = [f"pinned peak {format_size(figure)}, {_over(test, 'pinned')}", *wording.table(calls, usage)]
    remedy = "Pin one staging buffer and reuse it for each transfer."
    if rounding := wording.rounding(test, usage, excess=figure - test.budgets["pinned"]):
        lines.append(f"  {rounding}")
        remedy = wording.ROUNDING_REMEDY
    elif usage.pinned_allocations is None:
        remedy += " --hostmem-cuda shows the lines that pinned memory."
    return replace(_breach(test, "pinned", figure, lines, remedy), site=wording.first_site(calls))


def _gpu(test: TestRecord, usage: DeviceUsage, figure: int) -> Finding:
    lines = [f"GPU peak {format_size(figure)}, {_over(test, 'gpu')}"]
    tensors = usage.gpu_live_peak
    if 0 < tensors < 0.9 * figure:
        lines.append(
            f"  tensors held at most {format_size(tensors)}; the rest is a pool's cache or another library's"
        )
    calls = [line for line in usage.calls if line.kind == "device_allocation"]
    lines += wording.table(calls, usage)
    remedy = "Drop tensors as soon as they are used, or work in smaller pieces."
    if usage.pinned_allocations is None:
        remedy += " --hostmem-cuda shows the lines that took memory from the driver."
    return replace(_breach(test, "gpu", figure, lines, remedy), site=wording.first_site(calls))


def _gpu_retained(test: TestRecord, usage: DeviceUsage, figure: int) -> Finding:
    lines = [f"{format_size(figure)} of GPU memory stayed after teardown, {_over(test, 'gpu_retained')}"]
    holders = sorted((h for h in test.holders if h.memory == "gpu"), key=lambda holder: -holder.bytes)
    lines += [f"  {format_size(holder.bytes)} held by {holder.path}" for holder in holders[:3]]
    kept = [line for line in usage.kept_calls if line.kind == "device_allocation"]
    if usage.unreleased:
        lines += wording.unreleased_lines(usage.unreleased)
        remedy, site = wording.unreleased_remedy(usage.unreleased), usage.unreleased[0].site
    elif 2 * usage.gpu_live_retained >= figure or holders:
        remedy, site = wording.live_remedy(holders[0].group if holders else None), None
    else:
        lines += wording.table(kept, usage)
        remedy, site = wording.native_remedy("gpu", usage), wording.first_site(kept)
    finding = _breach(test, "gpu_retained", figure, lines, remedy)
    return replace(finding, site=site, holder=holders[0].path if holders else None)


def _pinned_allocations(test: TestRecord, usage: DeviceUsage, figure: int) -> Finding:
    calls = sorted(wording.page_locking(usage.calls), key=lambda line: -line.count)
    size = sum(line.bytes for line in calls)
    headline = (
        f"{wording.counted(figure, 'page-locking call')} ({format_size(size)} in all), "
        f"over the budget of {test.budgets['pinned_allocations']:g}"
    )
    lines = [headline, *wording.table(calls, usage)]
    finding = _breach(test, "pinned_allocations", size, lines, wording.PINNING_REMEDY)
    return replace(finding, site=wording.first_site(calls), count=figure)


def _pageable_readback(test: TestRecord, usage: DeviceUsage, figure: int) -> Finding:
    calls = wording.pageable_readbacks(usage.calls)
    headline = (
        f"{format_size(figure)} copied from the device to pageable host memory, "
        f"{_over(test, 'pageable_readback')}"
    )
    lines = [headline, *wording.table(calls, usage)]
    finding = _breach(test, "pageable_readback", figure, lines, wording.READBACK_REMEDY)
    return replace(finding, site=wording.first_site(calls), count=sum(line.count for line in calls))


_BREACHES = {
    "pinned": _pinned,
    "gpu": _gpu,
    "gpu_retained": _gpu_retained,
    "pinned_allocations": _pinned_allocations,
    "pageable_readback": _pageable_readback,
}
