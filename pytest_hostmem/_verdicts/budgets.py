"""Verdicts on the budgets of one test: for each that is broken, where to look."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from .._model.budgets import BUDGETS
from .._model.device import DeviceUsage, DriverCalls
from .._model.kinds import RETAINED, Cause, Kind
from .._model.place import first_place
from .._model.records import Kept, Policy, TestRecord
from .accumulation import diagnosis_of
from .checks import checks, failing_gaps
from .churn import churn_verdict
from .device_patterns import device_allocations, first_site, page_locking, pageable_readbacks
from .diagnosis import diagnose_records, located
from .verdict import Check, Diagnosis, Fault, OverBudget, OverRetained, OverSteps, Rounding, Verdict, isolated


def budget_verdicts(
    test: TestRecord, policy: Policy, unmeasured: Mapping[str, str], faults: list[Fault]
) -> tuple[list[Verdict], list[Check]]:
    """The test's verdicts and checks. Whether a verdict fails the test also depends on the test's own outcome."""
    results = checks(test, unmeasured)
    verdicts = [_breach(test, check, faults) for check in results if check.broken]
    verdicts += map(not_measured, failing_gaps(results, policy))
    return verdicts, results


def not_measured(check: Check) -> Verdict:
    return Verdict(Kind.BUDGET, check.subject, None, check, failed=True, budget=check.key)


def _breach(test: TestRecord, check: Check, faults: list[Fault]) -> Verdict:
    """A broken budget stays broken even if its evidence cannot be found."""
    budget = BUDGETS[check.key]
    verdict = Verdict(
        budget.kind,
        test.nodeid,
        check.figure,
        OverBudget(test, check),
        failed=True,
        worker=test.worker,
        budget=check.key,
        memory=budget.memory,
    )
    if explain := _EXPLANATIONS.get(budget.figure or check.key):
        with isolated(faults, budget.kind, test.nodeid):
            return explain(verdict, test, check)
    return verdict


def _peak(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    return replace(verdict, site=first_place(test.sites))


def _children(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    return replace(verdict, site=first_place(test.child_sites or ()))


def _category(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    return replace(
        verdict, site=first_place(site for site in test.category_sites if site.category == check.key)
    )


def _retained(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    kept = test.kept or Kept()
    cause = max(RETAINED, key=lambda cause: getattr(kept, cause))
    diagnosis = diagnose_records([test])
    return located(replace(verdict, evidence=OverRetained(test, check, cause, diagnosis)), diagnosis, cause)


def _step_growth(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    growth, kept = (test.steps.growth, test.steps.kept) if test.steps else ({"host": 0}, ())
    verdict = replace(verdict, evidence=OverSteps(test, check), memory=max(growth, key=growth.__getitem__))
    pile = next((each for each in kept if each.memory == verdict.memory), None)
    return located(replace(verdict, cause=Cause(pile.cause)), diagnosis_of(test, pile)) if pile else verdict


def _reallocations(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    over = [each for each in test.regrowths or () if not each.approximate and each.count > check.limit]
    return churn_verdict(test.nodeid, min(over, key=lambda regrowth: regrowth.local), check.limit)


def _with_calls(verdict: Verdict, test: TestRecord, check: Check, calls: list[DriverCalls]) -> Verdict:
    return replace(verdict, evidence=OverBudget(test, check, tuple(calls)), site=first_site(calls))


def _usage(test: TestRecord) -> DeviceUsage:
    return test.device or DeviceUsage()


def _pinned(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    calls = page_locking(_usage(test).calls)
    rounded = _rounding(test, _usage(test), excess=(check.figure or 0) - check.limit)
    site = first_site(calls) or first_place(test.pinned_sites or ())
    return replace(verdict, evidence=OverBudget(test, check, tuple(calls), rounded), site=site)


def _gpu(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    verdict = _with_calls(verdict, test, check, device_allocations(_usage(test).calls))
    return replace(verdict, site=first_place(test.gpu_sites or ()) or verdict.site)


def _gpu_retained(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    usage, figure = _usage(test), check.figure or 0
    found = diagnose_records([test], "gpu")
    from_driver = sum(line.bytes for line in device_allocations(usage.kept_calls))
    is_live = found.holders or 2 * from_driver < figure <= 2 * usage.gpu_live_retained
    site = found.site if is_live else first_site(device_allocations(usage.kept_calls))
    site = site or first_place(usage.kept_sites)
    diagnosis = Diagnosis((test,), found.holders, site=usage.unreleased[0].site if usage.unreleased else site)
    evidence = OverRetained(test, check, Cause.LIVE if is_live else Cause.NATIVE, diagnosis)
    return located(replace(verdict, evidence=evidence), diagnosis)


def _pinned_allocations(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    calls = sorted(page_locking(_usage(test).calls), key=lambda line: -line.count)
    verdict = replace(verdict, bytes=sum(line.bytes for line in calls), count=check.figure)
    return _with_calls(verdict, test, check, calls)


def _pageable_readback(verdict: Verdict, test: TestRecord, check: Check) -> Verdict:
    calls = pageable_readbacks(_usage(test).calls)
    return _with_calls(replace(verdict, count=sum(line.count for line in calls)), test, check, calls)


# By the budget's figure, or else its key. One without an entry is reported with its figure alone.
_EXPLANATIONS: dict[str, Callable[[Verdict, TestRecord, Check], Verdict]] = {
    "peak": _peak,
    "categories": _category,
    "children": _children,
    "retained": _retained,
    "step_growth": _step_growth,
    "reallocations": _reallocations,
    "pinned": _pinned,
    "gpu_peak": _gpu,
    "gpu_retained": _gpu_retained,
    "pinned_allocations": _pinned_allocations,
    "pageable_readback": _pageable_readback,
}


def _rounding(test: TestRecord, usage: DeviceUsage, *, excess: float) -> Rounding | None:
    """The pinned pool's rounding of each block to a power of two, if it can account for the `excess`."""
    if known := _asked_and_pinned(test, usage):
        asked, pinned = known
        return Rounding(pinned, asked) if pinned - asked >= excess else None
    return Rounding(usage.pinned_rounded) if usage.pinned_rounded / 2 > excess else None


def _asked_and_pinned(test: TestRecord, usage: DeviceUsage) -> tuple[int, int] | None:
    if usage.pinned_asked is not None:
        return usage.pinned_asked, usage.pinned_rounded
    held = sum(holder.bytes for holder in test.holders if holder.memory == "pinned")
    if usage.pinned_rounded / 2 < held < usage.pinned_rounded:
        return held, usage.pinned_rounded
    # A line that stages a transfer shows the size that it asked for in what it copies.
    for blocks in usage.calls:
        if (
            blocks.kind == "pinned_allocation"
            and blocks.site
            and (blocks.bytes // blocks.count).bit_count() == 1
        ):
            for copies in usage.calls:
                is_staged = (copies.site, copies.count, copies.pageable) == (blocks.site, blocks.count, False)
                if is_staged and blocks.bytes / 2 < copies.bytes <= blocks.bytes:
                    return copies.bytes, blocks.bytes
    return None
