"""Verdicts on the driver's events, as examples/cuda made them on an H100 (see gpu/record_events.py)."""

import json
from dataclasses import replace

import pytest
from harness import ROOT, MiB

from pytest_hostmem._devices.cuda.account import Account, Origin
from pytest_hostmem._devices.cuda.events import CallKind, Event
from pytest_hostmem._devices.cuda.handles import HandleLedger
from pytest_hostmem._model.device import DeviceUsage, DriverCalls
from pytest_hostmem._model.holder import Holder
from pytest_hostmem._model.place import Place
from pytest_hostmem._model.records import Kept, Policy, Run, TestRecord
from pytest_hostmem._report.judging import judge, judge_test
from pytest_hostmem._verdicts.checks import checks


def device_breaches(test):
    return judge_test(test, Policy(), {})


def device_findings(cases):
    """Those that no budget asked for."""
    return [finding for finding in judge(Run(tests=tuple(cases))).findings if not finding.budget]


def recorded(nodeid):
    """A place stands in for each stack."""
    rows = map(json.loads, (ROOT / "tests" / "data" / "cuda_events.jsonl").read_text().splitlines())
    events = [
        Event(CallKind[row[1]], *row[2:7], row[-1] and (Place(*row[-1]),)) for row in rows if row[0] == nodeid
    ]
    assert events
    return events


def replayed(events, **budgets):
    ledger, account = HandleLedger(), Account()
    for event in events:
        ledger.enter(event, Origin(event.stack or ()), account)
    account.unreleased += ledger.newly_unreleased()

    def locate(stack):
        return stack[0]

    usage = DeviceUsage(
        gpu_retained=sum(handle.bytes for handle in account.unreleased),
        pinned_allocations=account.pinned_allocations,
        pageable_readback=account.pageable_readback,
        calls=account.calls(locate),
        unreleased=account.unreleased_by_line(locate),
    )
    return record(usage, pinned_peak=0, gpu_peak=0, budgets=budgets)


def record(usage, name="case", **fields):
    return TestRecord(f"sweep[{name}]", "sweep", "passed", device=usage, **fields)


FAULTS = {
    "test_offloading.py": ("pinned_allocations", 16, 480 * MiB, "pin_memory=True"),
    "test_optimizer.py": ("pageable_readback", 3, 1_500_000_000, "optimizer_step"),
    "test_autotuning.py": ("gpu_unreleased", 3, 448 * MiB, "comm_send"),
}
BUDGETS = {"pinned_allocations": 1, "pageable_readback": MiB, "gpu_retained": 16 * MiB}


@pytest.mark.parametrize("file", FAULTS)
def test_each_fault_is_found_without_a_budget(file):
    kind, count, size, code = FAULTS[file]
    (finding,) = device_findings([replayed(recorded(f"{file}::test_fault"))])
    assert (finding.kind, finding.count, finding.bytes, finding.failed) == (kind, count, size, False)
    assert code in finding.site.code
    assert finding.remedy


@pytest.mark.parametrize("file", FAULTS)
def test_each_fault_breaks_its_budget_and_is_said_once(file):
    _, _, size, code = FAULTS[file]
    test = replayed(recorded(f"{file}::test_fault"), **BUDGETS)
    (breach,) = device_breaches(test)
    assert (breach.bytes, breach.failed) == (size, True)
    assert str(breach.site) in breach.message
    assert code in breach.message
    assert device_findings([test]) == []


@pytest.mark.parametrize("file", FAULTS)
def test_each_fix_is_silent(file):
    events = recorded(f"{file}::test_fix")
    assert device_breaches(replayed(events, **BUDGETS)) == []
    assert device_findings([replayed(events)]) == []


def test_a_sweep_gets_one_finding_for_all_its_cases():
    case = replayed(recorded("test_optimizer.py::test_fault"))
    (finding,) = device_findings([case] * 5)
    assert (finding.subject, finding.total) == ("sweep", 5 * 1_500_000_000)


def test_buffers_pinned_before_the_first_transfer_are_no_fault():
    events = recorded("test_offloading.py::test_fault")
    up_front = sorted(events, key=lambda event: event.kind != CallKind.PINNED_ALLOCATION)
    assert device_findings([replayed(up_front)]) == []


def test_buffers_that_are_filled_as_they_are_made_and_then_reused_are_no_fault():
    setup = recorded("test_offloading.py::test_fault")
    step = [event for event in setup if event.kind == CallKind.DEVICE_TO_HOST]
    assert device_findings([replayed(setup + 4 * step)]) == []


def test_an_unmapped_block_that_its_creator_keeps_is_not_unreleased():
    create, mapping, retain, unmap, release = (
        next(
            event
            for event in recorded("test_autotuning.py::test_fault")
            if event.kind == CallKind[f"HANDLE_{name}"]
        )
        for name in ("CREATE", "MAP", "RETAIN", "UNMAP", "RELEASE")
    )
    brief_look = [retain, release._replace(stack=retain.stack)]
    assert replayed([create, mapping, *brief_look, unmap]).device.unreleased == ()
    assert replayed([create, mapping, release, retain, unmap]).device.unreleased[0].bytes == create.bytes


@pytest.mark.parametrize(
    ("code", "count", "each"),
    [("out.cpu()", 8, 512), ("torch.save(model.state_dict(), file)", 150, 8), ("model.to(device)", 150, 8)],
)
def test_fetching_results_by_name_is_no_fault(code, count, each):
    fetch = DriverCalls("device_to_host", count, count * each * MiB, True, Place("t.py", 1, code))
    assert device_findings([record(DeviceUsage(calls=(fetch,)))]) == []


@pytest.mark.parametrize(
    ("asked", "budget", "said"),
    [
        (129 * MiB, 200 * MiB, "129 MiB asked, 256 MiB pinned"),
        (None, 200 * MiB, "just over 128 MiB"),
        (129 * MiB, 100 * MiB, None),
        (None, 100 * MiB, None),
    ],
)
def test_rounding_is_blamed_only_if_it_can_be_the_cause(asked, budget, said):
    usage = DeviceUsage(pinned_rounded=256 * MiB, pinned_asked=asked)
    (breach,) = device_breaches(record(usage, pinned_peak=256 * MiB, budgets={"pinned": budget}))
    assert said in breach.message if said else "power of two" not in breach.message


def test_the_device_wide_figure_fails_nothing_but_the_tests_own_tensors_do():
    usage = DeviceUsage(gpu_device_wide=9000 * MiB, gpu_live_peak=50 * MiB)
    test = record(usage, budgets={"gpu": 100 * MiB})
    assert (device_breaches(test), checks(test, {})[0].figure) == ([], None)
    assert device_breaches(replace(test, budgets={"gpu": 10 * MiB}))[0].bytes == 50 * MiB


def test_growth_tells_tensors_from_a_librarys_leak():
    usage = DeviceUsage(gpu_retained=24 * MiB, gpu_live_retained=16 * MiB)
    cases = [
        record(usage, n, kept=Kept(), holders=(Holder(f"m.C[{n}]", "m.C", 16 * MiB, "gpu"),))
        for n in range(5)
    ]
    found = {(f.memory, f.cause, f.bytes, f.holder) for f in device_findings(cases)}
    assert found == {("gpu", "live", 16 * MiB, "m.C[4]"), ("gpu", "native", 8 * MiB, None)}


def test_memory_that_comes_back_and_a_filling_cache_are_not_growth():
    kept = DeviceUsage(gpu_retained=16 * MiB, gpu_live_retained=16 * MiB, pinned_cached=64 * MiB)
    freed = DeviceUsage(gpu_retained=0, gpu_released=16 * MiB, pinned_cached=64 * MiB)
    assert device_findings([record(usage) for usage in [kept, freed] * 5]) == []
