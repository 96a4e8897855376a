import json
import random

from harness import MiB
from records import FORMAT_1, case, run_of

from pytest_hostmem._leaks.growth import Evidence
from pytest_hostmem._model.holder import Holder
from pytest_hostmem._model.place import Blocks, NativeFunction, Part, Place, Site
from pytest_hostmem._model.records import Kept
from pytest_hostmem._report.held import held_stacks
from pytest_hostmem._report.speedscope import write_speedscope
from pytest_hostmem._report.stacks import aligned, restored, stacks_of
from pytest_hostmem._storage.files import load_run
from pytest_hostmem._verdicts.balance import balances


def folded(stacks):
    return {";".join(map(str, stack.frames)): stack.bytes / MiB for stack in stacks}


def site(mib, code="make()", line=9, **fields):
    return Site("input", mib * MiB, "a.py", line, code, **fields)


def test_a_stack_runs_from_the_outermost_caller_to_the_blocks():
    part = Part(8 * MiB, ("outer", "inner"), NativeFunction("libx.so", "grow"), (Blocks(3, 2 * MiB, "n"),))
    callers = (Place("a.py", 5, "near()"), Place("a.py", 1, "far()"))
    above = "far() · a.py:1;near() · a.py:5;make() · a.py:9"
    assert folded(stacks_of([site(10, callers=callers, beneath=(part,)), Site("allocator", MiB)])) == {
        f"{above};outer;inner;grow (libx.so);3 × 2 MiB (n)": 6,
        f"{above};outer;inner;grow (libx.so)": 2,
        above: 2,
        "allocator": 1,
    }


def test_a_sampled_site_ends_in_its_library_function():
    stacks = stacks_of([site(4, function="numpy.ones", approximate=True)])
    assert folded(stacks) == {"≈ make() · a.py:9;numpy.ones": 4}


def test_stacks_add_up_to_their_site_whatever_was_requested():
    rng = random.Random(0)
    for _ in range(500):
        blocks = tuple(Blocks(rng.randrange(1, 4), rng.randrange(99)) for _ in range(rng.randrange(3)))
        parts = tuple(Part(rng.randrange(99), blocks=blocks) for _ in range(rng.randrange(4)))
        whole = Site("input", rng.randrange(200), "a.py", 1, beneath=parts)
        assert sum(stack.bytes for stack in stacks_of([whole])) == whole.bytes


def test_a_baselines_stack_follows_its_code_to_another_line():
    now = stacks_of([site(8, line=12, function="new")])
    before = stacks_of(
        [site(4, beneath=(Part(4 * MiB, ("old",), blocks=(Blocks(1, 4 * MiB),)),)), site(1, "gone()")]
    )
    assert folded(aligned(before, now)) == {"make() · a.py:12;old": 4, "gone() · a.py:9": 1}


def test_what_is_held_at_the_end_has_the_verdicts_sizes_over_the_lines_that_filled_it():
    made, native = (
        site(8, "made()"),
        site(2, "run()", beneath=(Part(2 * MiB, native=NativeFunction("libx.so")),)),
    )
    holder = Holder("CACHE[0]", "CACHE", 8 * MiB, allocated_at=made.place)
    kept = {"kept": Kept(live=8 * MiB, native=2 * MiB), "holders": (holder,)}
    run = run_of(
        case("test_leaks[0]", kept_sites=(made, native), **kept),
        case("test_leaks[1]", kept_sites=(made, native), **kept),
        case("test_leaks[untraced]", kept=Kept(live=8 * MiB), holders=(holder,)),
        case("test_garbage", kept=Kept(cycle=50 * MiB), kept_sites=(site(50),)),
        case("test_unplaced", kept=Kept(live=3 * MiB)),
    )
    assert folded(held_stacks(list(balances(run, Evidence(run))))) == {
        "CACHE;made() · a.py:9": 24,
        "native code, by libx.so;run() · a.py:9;libx.so": 4,
        "Python objects;test_it.py::test_unplaced": 3,
    }


def test_speedscope_gets_a_profile_for_each_peak_the_largest_first(tmp_path):
    test = case("test_x[0]", sites=(site(4),), gpu_sites=(site(16, "a @ b"),), worker="gw0")
    write_speedscope(run_of(test, case("test_without_sites")), tmp_path / "peaks.json")
    saved = json.loads((tmp_path / "peaks.json").read_text())
    gpu, host = saved["profiles"]
    assert (gpu["name"], host["weights"]) == ("GPU peak of test_it.py::test_x[0] on gw0", [4 * MiB])
    assert [saved["shared"]["frames"][number]["name"] for number in gpu["samples"][0]] == ["a @ b · a.py:9"]


def test_a_run_saved_by_the_first_release_has_stacks():
    for test in load_run(FORMAT_1).tests:
        assert sum(stack.bytes for stack in stacks_of(test.sites)) == sum(each.bytes for each in test.sites)


def test_two_calls_of_a_helper_share_what_a_small_baseline_saved_for_its_line():
    now = [site(mib, callers=(Place("a.py", line),)) for mib, line in ((40, 1), (30, 2))]
    before = restored([site(70, line=None)], now, 70 * MiB)
    assert [each.bytes / MiB for each in before] == [40, 30, 0]
