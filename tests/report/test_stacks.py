import json
import random

from harness import MiB
from records import FORMAT_1, case, run_of

from pytest_hostmem._model.place import Blocks, NativeFunction, Part, Place, Site
from pytest_hostmem._model.records import Kept
from pytest_hostmem._report.speedscope import write_speedscope
from pytest_hostmem._report.stacks import aligned, held_at_end, stacks_of
from pytest_hostmem._storage.files import load_run


def folded(stacks):
    return {";".join(map(str, stack.frames)): stack.bytes / MiB for stack in stacks}


def site(mib, code="make()", line=9, **fields):
    return Site("input", mib * MiB, "a.py", line, code, **fields)


def keeping(*sites, worker=None, **kept_mib):
    kept = Kept(**{cause: mib * MiB for cause, mib in kept_mib.items()})
    return case("test_x[0]", kept=kept, kept_sites=sites, worker=worker)


def test_a_stack_runs_from_the_outermost_caller_to_the_blocks():
    part = Part(8 * MiB, ("outer", "inner"), NativeFunction("libx.so", "grow"), (Blocks(3, 2 * MiB, "n"),))
    callers = (Place("a.py", 5, "near()"), Place("a.py", 1, "far()"))
    above = "far() · a.py:1;near() · a.py:5;make() · a.py:9"
    assert folded(stacks_of([site(10, callers=callers, beneath=(part,)), Site("allocator", MiB)])) == {
        f"{above};outer;inner;grow in libx.so;3 × 2 MiB (n)": 6,
        f"{above};outer;inner;grow in libx.so": 2,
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


def test_what_is_held_at_the_end_leaves_out_what_was_released():
    tests = [
        keeping(site(8, "leak()"), live=8),
        keeping(site(8, "leak()"), live=8, native=2),
        keeping(site(50, "garbage()"), cycle=50),
        keeping(site(30, "slot()"), live=30),
        keeping(site(30, "slot()"), live=30, freed=30),
        keeping(freed=99, worker="gw1"),
    ]
    held = held_at_end(tests)
    unplaced = "no line recorded;test_it.py::test_x"
    assert folded(held.stacks) == {"slot() · a.py:9": 30, "leak() · a.py:9": 16, unplaced: 2}
    assert held.freed == 30 * MiB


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
