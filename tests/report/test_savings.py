"""What to change first, on made-up runs."""

import dataclasses

import pytest
from harness import MiB
from records import case, judged, keeper, leak

from pytest_hostmem._leaks.history import Process
from pytest_hostmem._model.accumulation import Accumulation
from pytest_hostmem._model.children import Child
from pytest_hostmem._model.holder import Holder
from pytest_hostmem._model.lifetimes import AllocationSite, Lifetimes
from pytest_hostmem._model.place import SMALL_HOLES, Blocks, NativeFunction, Part, Place, Site
from pytest_hostmem._model.records import Kept
from pytest_hostmem._model.saving import Saving
from pytest_hostmem._report.markdown import render_markdown
from pytest_hostmem._report.terminal import summary
from pytest_hostmem._verdicts.replay import Ledger


def at_line(line, mib, category="compute", count=1, **fields):
    fields.setdefault("beneath", (Part(mib * MiB, blocks=(Blocks(count, mib * MiB // count),)),))
    return Site(category, mib * MiB, "test_it.py", line, f"step_{line}()", **fields)


def peaking(name, *sites, **fields):
    return case(name, sum(site.bytes for site in sites) / MiB, sites=sites, **fields)


def savings(*tests):
    return [(each.site and each.site.line, each.bytes / MiB) for each in judged(*tests).savings]


def test_the_next_largest_test_counts():
    assert savings(peaking("a", at_line(1, 500)), peaking("b", at_line(2, 300))) == [(1, 200)]


def test_nothing_is_said_where_nothing_gives_back_a_tenth():
    run = judged(peaking("a", at_line(1, 500)), peaking("b", at_line(2, 450)))
    assert run.savings == ()
    assert "change first" not in "".join(summary(run)) + render_markdown(run)


def test_a_shared_line_is_cured_in_every_test():
    shared = at_line(1, 400)
    assert savings(peaking("a", shared, at_line(2, 100)), peaking("b", shared, at_line(3, 90))) == [(1, 400)]


def test_a_graph_that_piles_up_takes_the_other_results_of_its_call_with_it():
    call, other = (Place("test_it.py", 9),), (Place("test_it.py", 8),)
    graph = at_line(1, 100, count=50, callers=call), at_line(2, 90, count=45, callers=call)
    sites = *graph, at_line(3, 30, count=30, callers=other), at_line(4, 20, callers=call)
    holder = Holder("local y.grad_fn", "local y", 0, mechanism="graph")
    piled = AllocationSite(0, 0, 0, origin=sites[0], cause="live", holders=(holder,))
    assert savings(peaking("a", *sites, accumulations=(Accumulation(100 * MiB, (piled,)),)))[0] == (1, 190)


def test_there_are_three_at_most_and_the_largest_leads():
    sites = [at_line(line, 100 + line) for line in range(1, 6)]
    assert savings(peaking("a", *sites)) == [(5, 105), (4, 104), (3, 103)]


def test_a_peak_at_another_moment_of_the_test_counts():
    test = peaking("a", at_line(1, 500), category_peaks={"compute": 500 * MiB, "comparison": 350 * MiB})
    assert savings(test) == [(1, 150)]


def test_an_input_takes_its_copies_with_it_and_no_other_blocks():
    sites = at_line(1, 100, "input"), at_line(2, 400, count=2), at_line(3, 70)
    assert savings(peaking("a", *sites)) == [(1, 500), (2, 400), (3, 70)]


def test_inputs_of_one_size_are_one_saving():
    assert savings(peaking("a", at_line(2, 100, "input"), at_line(1, 100, "input"))) == [(1, 200)]


def test_a_small_input_is_not_offered_for_its_copies():
    assert savings(peaking("a", at_line(1, 10, "input"), at_line(2, 400))) == [(2, 400)]


def in_a_library(line, mib, count=1):
    return at_line(line, mib, beneath=(Part(mib * MiB, ("f",), blocks=(Blocks(count, mib * MiB // count),)),))


def test_a_librarys_call_shrinks_with_its_data_and_is_told_once():
    calls = in_a_library(2, 100), in_a_library(3, 400, count=4)
    (saving,) = judged(peaking("a", at_line(1, 10, "input"), *calls)).savings
    assert (saving.bytes, "that this call gets" in saving.remedy) == (510 * MiB, True)
    assert savings(peaking("a", at_line(1, 100, "input"), *calls)) == [(1, 600)]


@pytest.mark.parametrize(
    ("original", "next_peak", "saves", "cure"),
    [(400, 0, 400, "final dtype"), (50, 250, 50, "final dtype"), (50, 0, 200, "in pieces")],
)
def test_a_copy_saves_its_original_or_its_temporaries(original, next_peak, saves, cure):
    sites = at_line(1, original, "input"), at_line(2, 200, "copy", next_peak=next_peak * MiB)
    (saving,) = (each for each in judged(peaking("a", *sites)).savings if each.site.line == 2)
    assert (saving.bytes, cure in saving.remedy) == (saves * MiB, True)


def test_a_lines_result_is_no_saving_beside_warm_up():
    test = peaking("a", at_line(1, 300, next_peak=300 * MiB), peak_warmup=100 * MiB)
    assert savings(test) == []


def test_a_line_whose_result_may_be_needed_saves_at_most_what_it_holds():
    run = judged(peaking("a", at_line(1, 300), at_line(2, 200, "comparison")))
    assert [each.at_most for each in run.savings] == [True, False]
    for report in ("\n".join(summary(run)), render_markdown(run)):
        assert "maybe 300 MiB" in report
        assert "maybe 200 MiB" not in report


@pytest.mark.parametrize(
    ("fields", "cure"),
    [
        ({"beneath": ()}, "small objects"),
        ({"beneath": (Part(400 * MiB, blocks=(Blocks(1, 50 * MiB),)),)}, "small objects"),
        ({"beneath": (Part(400 * MiB, native=NativeFunction("libx.so")),)}, "in pieces"),
        ({"beneath": (), "approximate": True}, "in pieces"),
        ({"function": "torch.Linear.forward"}, "smaller batch. Or, if autograd is on"),
        ({"function": "torch.Tensor.backward"}, "smaller model or less data"),
    ],
)
def test_a_lines_cure_suits_its_blocks(fields, cure):
    (saving,) = judged(peaking("a", at_line(1, 400, **fields))).savings
    assert cure in saving.remedy


def test_a_large_table_of_small_objects_is_small_objects():
    (saving,) = judged(
        peaking("a", at_line(1, 200), at_line(1, 150, beneath=()), at_line(1, 150, beneath=()))
    ).savings
    assert "small objects" in saving.remedy


@pytest.mark.parametrize(("blocks", "saves"), [(10, 300), (1, 100)], ids=["in the heap", "mapped"])
def test_the_holes_between_a_lines_blocks_go_with_it(blocks, saves):
    assert (1, saves) in savings(peaking("a", Site("allocator", 200 * MiB), at_line(1, 100, count=blocks)))


def test_a_comparisons_cure_leaves_its_arguments():
    assert savings(peaking("a", at_line(1, 300, "comparison"), at_line(1, 30, "copy"))) == [(1, 300)]


def test_the_lines_of_a_forward_pass_are_one_saving():
    layers = at_line(1, 300, count=20, function="torch.conv2d"), at_line(2, 20, function="torch.ReLU.forward")
    others = (
        at_line(3, 200, count=20, function="torch.Tensor.backward"),
        at_line(4, 100, function="torch.cdist"),
    )
    assert savings(peaking("a", *layers, *others)) == [(1, 320), (3, 200), (4, 100)]


def test_workers_add_up_only_while_their_tests_overlap():
    first = peaking("a", at_line(1, 500), worker="gw0", started=100.0, duration=2)
    beside = peaking("b", at_line(2, 300), worker="gw1", started=101.0, duration=2)
    assert savings(first, beside) == [(1, 500), (2, 300)]
    assert savings(first, dataclasses.replace(beside, started=103.0)) == [(1, 200)]


def test_a_leak_after_the_peak_saves_nothing():
    cases = [
        dataclasses.replace(each, host_start=(100 + 40 * n) * MiB) for n, each in enumerate(leak(mib=40))
    ]
    assert savings(case("early", 600), *cases) == []
    (saving,) = judged(*cases, case("late", 600, host_start=340 * MiB)).savings
    assert (saving.subject, saving.bytes) == ("test_it.py::test_x", 240 * MiB)
    assert "m.CACHE" in saving.remedy


def test_a_row_of_idle_tests_is_replayed_by_its_ends():
    def idle(n):
        return case(f"idle[{n}]", 0, live_peak=0, kept=Kept(), host_start=(100 + n) * MiB)

    tests = [peaking("a", at_line(1, 500)), *map(idle, range(301))]
    assert len(Ledger("host", tests, (), Process(Lifetimes(None))).stages) == 3
    assert savings(*tests) == [(1, 200)]


def test_children_count_while_they_run_and_when_they_are_left():
    (saving,) = judged(case("pool", 10, children_peak=400 * MiB), case("next", 110)).savings
    assert (saving.subject, saving.bytes) == ("test_it.py::pool", 300 * MiB)
    left = keeper("leaves", Kept(children=200 * MiB), peak_mib=1, children_peak=200 * MiB)
    (saving,) = judged(left, case("next", 301)).savings
    assert (saving.bytes, saving.message) == (200 * MiB, "child processes that 1 test leaves running")


def test_ending_a_pool_saves_nothing_in_a_later_test_that_works_in_it():
    left = keeper("leaves", Kept(children=200 * MiB), peak_mib=1, children_peak=200 * MiB)
    user = case("next", 301, kept=Kept(), child_processes=(Child("worker 0", MiB),))
    assert savings(left, user) == []


def test_a_test_in_which_the_pool_goes_on_importing_needs_the_pool():
    def grows(name, mib):
        return keeper(name, Kept(children=mib * MiB, child_count=2), peak_mib=1, children_peak=mib * MiB)

    assert savings(grows("starts", 200), grows("uses", 100), case("next", 20)) == []


def test_the_gpu_has_its_own_peak():
    tests = [
        case(name, 1, gpu_peak=size * MiB, gpu_sites=(at_line(line, size),))
        for name, line, size in (("a", 1, 900), ("b", 2, 200))
    ]
    (saving,) = (run := judged(*tests)).savings
    assert (saving.memory, saving.bytes, saving.peak) == ("gpu", 700 * MiB, 900 * MiB)
    assert "maybe 700 MiB  on the GPU, test_it.py::a" in "\n".join(summary(run))


def test_they_lead_the_terminal_and_the_markdown():
    run = judged(peaking("a", at_line(1, 500)), *leak())
    assert run.findings
    assert [" ".join(line.split()) for line in summary(run)[2:5]] == [
        "maybe 436 MiB test_it.py::a: what one line holds at the test's peak",
        "test_it.py:1 step_1()",
        "Work in place (out=...), or in pieces that are dropped in turn.",
    ]
    first_section = render_markdown(run).split("### ")[1]
    assert first_section.startswith("What to change first")
    assert "| maybe 436 MiB | `test_it.py::a`" in first_section


def test_free_heap_that_trimming_left_resident_is_saved_too():
    def malloc_savings(trimmed_mib):
        holes = Site("allocator", 100 * MiB)
        first = peaking("first", at_line(1, 200, count=50), holes, kept=Kept(trimmed=trimmed_mib * MiB))
        second = peaking("second", at_line(2, 200, count=50), host_start=first.host_start + 100 * MiB)
        return [each.bytes / MiB for each in judged(first, second).savings if "MALLOC" in each.remedy]

    assert malloc_savings(200) == [100]
    assert malloc_savings(0) == []


@pytest.mark.parametrize(("block", "saves"), [(MiB, [100]), (MiB // 16, [])])
@pytest.mark.parametrize("is_trimmed", [True, False])
def test_only_large_blocks_leave_later_tests_free_heap_that_mallocs_threshold_saves(block, saves, is_trimmed):
    kept = Kept(trimmed=100 * MiB if is_trimmed else 1)
    first = peaking("first", at_line(1, 100, count=100 * MiB // block), kept=kept)
    second = peaking("second", at_line(2, 200), host_start=first.host_start + 100 * MiB * (not is_trimmed))
    found = [round(each.bytes / MiB) for each in judged(first, second).savings if "MALLOC" in each.remedy]
    assert found == saves


def test_a_budget_that_small_blocks_holes_break_is_not_told_to_preallocate():
    holes = dataclasses.replace(SMALL_HOLES, bytes=100 * MiB)
    (finding,) = judged(peaking("a", holes, at_line(1, 20), budgets={"peak": MiB})).findings
    assert ("MALLOC_ARENA_MAX" in finding.remedy, "preallocated" in finding.remedy) == (True, False)


@pytest.mark.parametrize("how", ["retained", "warmup"])
def test_what_a_test_keeps_fills_the_free_heap_that_an_earlier_one_left(how):
    def remedies(kept_mib):
        frees = case("frees", 150, kept=Kept(trimmed=150 * MiB, allocator=150 * MiB), started=0)
        kept = Kept(live=kept_mib * MiB) if how == "retained" else Kept()
        keeps = case("keeps", 150, kept=kept, started=1, **{how: kept_mib * MiB})
        blocks = (Part(200 * MiB, blocks=(Blocks(1, 200 * MiB),)),)
        large = case("large", 200, sites=(Site("compute", 200 * MiB, beneath=blocks),), started=2)
        return " ".join(saving.remedy for saving in judged(frees, keeps, large).savings)

    assert "MALLOC_MMAP_THRESHOLD_" in remedies(0)
    assert "MALLOC_MMAP_THRESHOLD_" not in remedies(150)


def test_servers_that_each_test_leaves_running_are_one_saving():
    def serving(count):
        kept = Kept(children=60 * MiB, child_count=count)
        own = (Child("child 1", 60 * MiB),)
        return keeper(f"ping[{count}]", kept, peak_mib=1, children_peak=60 * MiB, child_processes=own)

    saving = judged(*map(serving, range(1, 6))).savings[0]
    assert (saving.bytes, saving.message) == (240 * MiB, "child processes that 5 tests leave running")


def test_the_first_cure_is_whole_beside_a_finding():
    cases = leak(f"test_{'long_' * 12}", mib=40, held={"mechanism": "mock"})
    rising = (dataclasses.replace(each, host_start=(100 + 40 * n) * MiB) for n, each in enumerate(cases))
    run = judged(*rising, warnings=("a warning " * 24,) * 3)
    above, _ = " ".join(" ".join(summary(run, width=80)).split()).split("growth:")
    assert run.savings[0].remedy in above


def test_the_first_cure_is_printed_once():
    cases = leak(mib=40)
    run = judged(
        *(dataclasses.replace(each, host_start=(100 + 40 * n) * MiB) for n, each in enumerate(cases))
    )
    assert run.savings[0].remedy == run.findings[0].remedy
    assert "\n".join(summary(run)).count(run.savings[0].remedy) == 1


LONG_FILE = "tests/integration/models/test_generation_with_a_static_cache_and_long_prompts.py"


def with_three_savings(**fields):
    place = Place(
        LONG_FILE, 1234, "model.generate(prompts, max_new_tokens=200, cache_implementation='static')"
    )
    what = "the import of transformers, first made by test_it.py"
    cures = (f"Cure {n}: {'and so on, ' * 11}to the end." for n in range(3))
    found = tuple(Saving(100 * MiB, "transformers", cure, place, what, at_most=True) for cure in cures)
    return dataclasses.replace(judged(case("a"), **fields), savings=found)


@pytest.mark.parametrize(("warnings", "shown"), [(0, 3), (1, 3), (3, 2)])
def test_each_saving_shows_its_line_its_module_and_its_whole_cure(warnings, shown):
    run = with_three_savings(warnings=tuple(f"warning {n} " * 20 for n in range(warnings)))
    lines = summary(run, width=80)
    text = " ".join(" ".join(lines).split())
    assert (len(lines) <= 22, max(map(len, lines)) <= 80) == (True, True)
    assert text.count(" test_generation_with_a_static_cache_and_long_prompts.py:1234") == shown
    assert text.count("the import of transformers") == shown
    assert [each.remedy in text for each in run.savings] == [n < shown for n in range(3)]
    assert ("1 more saving: -v" in text) == (shown < 3)


@pytest.mark.parametrize(("site", "has_out"), [(at_line(1, 400), True), (in_a_library(1, 400), False)])
def test_an_outlier_is_told_to_work_in_place_only_on_its_own_line(site, has_out):
    siblings = (case(f"t[{name}]", 1) for name in "abcdef")
    (finding,) = judged(*siblings, peaking("t[g]", site)).findings
    assert (finding.kind, "out=" in finding.remedy) == ("outlier", has_out)
