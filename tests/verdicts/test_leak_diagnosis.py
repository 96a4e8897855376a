"""The cause and the container of growth, on made-up records."""

from dataclasses import replace

import pytest
from harness import MiB
from records import case, failing, holder, judged, keeper, leak, run_of, sweep

from pytest_hostmem._model.accumulation import Accumulation
from pytest_hostmem._model.holder import Blame, Cycle, Holder
from pytest_hostmem._model.lifetimes import AllocationSite
from pytest_hostmem._model.place import NativeFunction, Part, Site
from pytest_hostmem._model.pools import POOLS
from pytest_hostmem._model.records import Kept, Policy
from pytest_hostmem._report.judging import judge, judge_test

SIZE = 8 * MiB
PROGRAMS = NativeFunction("libdev.so", "dev::cache_program")
ARENA = NativeFunction("onnxruntime_pybind11_state.so", "onnxruntime::BFCArena::Extend")


def allocated(native, size=SIZE, line=7):
    return (Site("compute", size, "t.py", line, "run()", beneath=(Part(size, native=native),)),)


def causes(tests):
    return {finding.cause: finding.bytes / MiB for finding in judged(*tests).findings}


def native_leak(name="t", native=PROGRAMS, sizes=(8,) * 6):
    return [
        keeper(
            f"{name}[{n}]",
            Kept(native=size * MiB),
            kept_sites=allocated(native, size * MiB),
        )
        for n, size in enumerate(sizes)
    ]


@pytest.mark.parametrize(
    ("because", "said"),
    [("too many objects", "too many objects"), (None, "only the objects nearest to the test")],
)
def test_without_a_finished_search_it_is_unknown_and_says_why(because, said):
    (finding,) = judged(*sweep([Kept(unknown=SIZE, unknown_because=because)] * 4), strict=True).findings
    assert (finding.cause, finding.failed) == ("unknown", True)
    assert said in finding.message
    assert "no Python object" not in finding.message


def test_a_holder_that_explains_part_is_reported_as_part():
    tests = [
        keeper(
            f"t[{n}]",
            Kept(live=SIZE),
            holders=(holder("m.A", f"[{n}]", mib=5), holder("m.B", f"[{n}]", mib=3)),
        )
        for n in range(4)
    ]
    assert judged(*tests).findings[0].message.splitlines()[1:] == [
        "  part of it, 5 MiB a case, is held by m.A[3]",
        "  another 3 MiB a case is held by m.B",
    ]


def test_a_table_filled_once_beside_the_leak_is_neither_counted_nor_named():
    first, *rest = leak(root="fixture model")
    table = holder("m.TABLE", mib=200)
    first = replace(first, kept=Kept(live=208 * MiB), holders=(table, *first.holders))
    (finding,) = judged(first, *rest).findings
    assert (finding.bytes, finding.holder) == (SIZE, "fixture model[5]")
    assert "TABLE" not in finding.message


@pytest.mark.parametrize(
    ("native", "fails"),
    [
        (NativeFunction("pypocketfft.so"), False),
        (NativeFunction("libtorch_cpu.so", "dnnl::impl::primitive_desc_t::create"), False),
        (PROGRAMS, True),
    ],
)
def test_a_cache_that_is_known_to_be_small_does_not_fail_a_strict_run(native, fails):
    (finding,) = judged(*native_leak(native=native), strict=True).findings
    assert finding.failed == fails


@pytest.mark.parametrize(("mechanism", "kinds"), [("compiled", []), (None, ["growth"])])
def test_code_that_is_compiled_once_for_each_dtype_is_no_growth(mechanism, kinds):
    held = (Holder("m.kernel.overloads[0]", "m.kernel.overloads", SIZE, mechanism=mechanism),)
    tests = [
        keeper(
            f"t[{dtype}-{n}]",
            Kept(live=SIZE * (n == 0)),
            holders=held * (n == 0),
            params={"dtype": dtype, "n": n},
        )
        for dtype in "abcd"
        for n in range(3)
    ]
    assert [finding.kind for finding in judged(*tests).findings] == kinds


@pytest.mark.parametrize(
    ("native", "cure"),
    [
        (PROGRAMS, "Free the handle"),
        (ARENA, "enable_cpu_mem_arena"),
        (
            NativeFunction("libtorch_cpu.so", "dnnl::impl::primitive_create"),
            "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
        ),
        (NativeFunction("pypocketfft.so"), "next_fast_len"),
        (NativeFunction("libhdf5-1a2b.so.310", "H5D__chunk_lock"), "rdcc_nbytes"),
        (NativeFunction("h5z.cpython-311.so", "lzf_filter"), "rdcc_nbytes"),
        (NativeFunction("_tensorstore.so"), "total_bytes_limit"),
    ],
)
def test_native_growth_names_its_function_and_its_cure(native, cure):
    tests = native_leak(native=native)
    (growth,) = judged(*tests).findings
    (budget,) = judge_test(replace(tests[0], budgets={"retained": 0}), Policy(), {})
    for finding in (growth, budget):
        assert (finding.native, finding.site.line) == (native, 7)
        assert native.library in finding.message.splitlines()[-1]
        assert cure in finding.remedy


def test_live_growth_has_no_native_function():
    assert judged(*leak(kept_sites=allocated(PROGRAMS))).findings[0].native is None


@pytest.mark.parametrize(
    ("sizes", "total"),
    [
        ((9, 0, 30, 0, 128, 0, 384), 551),
        ((0, 0, 167, 0, 0, 384, 0), 551),
        ((39, 128, 384, 0, 0, 0, 0), 551),
        ((551, 0, 0, 0, 0, 0, 0), None),
        ((0, 0, 0, 551, 0, 0, 0), None),
        ((32, 0, 0, 0, 64, 0, 0), None),
        ((64, 64, 64, 0, 0, 0, 0), None),
    ],
)
def test_a_pool_that_grows_in_steps_is_growth_and_a_cache_that_fills_is_not(sizes, total):
    found = judged(*native_leak(native=ARENA, sizes=sizes)).findings
    assert [finding.total / MiB for finding in found] == [total] * bool(total)


def test_a_pool_behind_a_python_object_gets_the_pools_cure():
    tests = [
        replace(
            test, kept=Kept(live=test.retained), holders=(holder("fixture session", mib=test.retained / MiB),)
        )
        for test in native_leak(native=ARENA, sizes=(0, 167, 0, 384, 0))
    ]
    (finding,) = judged(*tests).findings
    assert (finding.holder, "enable_cpu_mem_arena" in finding.remedy) == ("fixture session", True)


def with_heap(name, live, free=0, pool=0):
    sites = (Site("allocator", free * MiB), Site("compute", (live + pool) * MiB, "t.py", 12, "a * b"))
    return case(name, live + free + pool, live_peak=live * MiB, sites=sites)


def test_fragmentation_is_one_finding_a_sweep_and_fails_nothing():
    (finding,) = judged(*(with_heap(f"t[{free}]", 3, free) for free in (10, 160, 96)), strict=True).findings
    assert (finding.kind, finding.subject, finding.failed) == ("fragmentation", "test_it.py::t", False)
    assert (finding.bytes, finding.count, finding.site.line) == (160 * MiB, 2, 12)
    assert "host peak 163 MiB, with at most 3 MiB live" in finding.message
    assert "preallocated" in finding.remedy


def test_the_holes_of_a_fragmented_heap_are_not_growth_as_well():
    cases = [replace(with_heap(f"t[{n}]", 3, 100), kept=Kept(allocator=50 * MiB)) for n in range(6)]
    assert [finding.kind for finding in judged(*cases).findings] == ["fragmentation"]
    assert causes(replace(each, sites=()) for each in cases) == {"allocator": 50}


def test_the_holes_between_what_piled_up_are_no_finding_of_their_own():
    pile = Accumulation(40 * MiB, (AllocationSite(0, 0, 0, cause="native"),), stays=40 * MiB)
    case = replace(with_heap("t", 40, 160), accumulations=(pile,))
    assert [finding.kind for finding in judged(case).findings] == ["accumulation"]


def test_a_pool_that_two_cases_fill_is_told_once():
    pool = POOLS[0].name
    cases = sweep([Kept(allocator=size * MiB, pool=pool) for size in (60, 0, 62, 0, 0, 0)])
    (finding,) = judged(*cases, strict=True).findings
    assert (finding.kind, finding.bytes, finding.failed) == ("fragmentation", 122 * MiB, False)
    assert pool in finding.message


def test_some_holes_in_a_large_heap_and_a_private_pool_are_no_fragmentation():
    assert (
        judged(with_heap("a", 400, 100), with_heap("b", 3, 40, pool=400), with_heap("c", 1, 20)).findings
        == ()
    )


def cycle(name, types=("Engine", "method"), **fields):
    return sweep([Kept(cycle=SIZE, garbage=Cycle(types))] * 6, name, **fields)


@pytest.mark.parametrize("make", [leak, cycle, native_leak])
def test_one_cause_is_one_finding_however_many_sweeps_it_touches(make):
    (finding,) = judged(*make("a"), *make("b"), *make("c")).findings
    assert (finding.subject, finding.also) == ("test_it.py::a", ("test_it.py::b", "test_it.py::c"))
    assert (finding.bytes, finding.total, finding.count) == (SIZE, 18 * SIZE, 18)
    assert finding.message.endswith("the same cause keeps 96 MiB more in b, c")


def test_different_causes_stay_apart():
    elsewhere = [
        replace(test, nodeid=f"other_{test.nodeid}", sweep=f"other_{test.sweep}")
        for test in leak("e", "fixture rows")
    ]
    tests = [*leak("a", "m.A"), *leak("b", "m.B"), *cycle("c", ("dict",)), *cycle("d", ("dict",))]
    assert len(judged(*tests, *leak("e", "fixture rows"), *elsewhere).findings) == 6


def test_each_sweep_that_breaks_its_budget_fails_although_the_cause_is_one():
    tests = [*leak("a", mib=16), *leak("b", budgets={"growth": MiB}), *leak("c", budgets={"growth": MiB})]
    assert failing(*tests) == ["test_it.py::b", "test_it.py::c"]
    assert [(f.failed, f.also) for f in judged(*tests).findings] == [(True, ("test_it.py::a",)), (True, ())]


@pytest.mark.parametrize(("owner", "findings"), [("user", 1), ("library", 0)])
def test_a_little_in_a_librarys_own_table_is_its_cache(owner, findings):
    assert len(judged(*leak(cases=4, mib=0.4, held={"owner": owner})).findings) == findings


@pytest.mark.parametrize(
    ("owner", "kept_by", "named"),
    [
        ("library", "libtorch_python.so", None),
        ("library", None, "m.unit[5]"),
        ("user", "libLLVM.so", "m.unit[5]"),
    ],
)
def test_a_librarys_table_is_not_named_for_compiled_code_that_its_globals_keep(owner, kept_by, named):
    script = allocated(NativeFunction("libtorch_cpu.so", "torch::jit::Graph::create"), 20 * MiB)
    kept = Kept(live=MiB, native=20 * MiB)
    cases = leak(root="m.unit", mib=1, held={"mechanism": "compiled", "owner": owner})
    run = run_of(*(replace(each, kept=kept, kept_sites=script) for each in cases))
    sites = tuple(replace(site, blame=Blame(kept_by=kept_by)) for site in run.lifetimes[0].sites)
    (finding,) = judge(replace(run, lifetimes=(replace(run.lifetimes[0], sites=sites),))).findings
    assert (finding.holder, finding.bytes) == (named, 21 * MiB)
