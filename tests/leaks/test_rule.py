"""Verdicts on growth, by replaying births and deaths."""

import pytest
from harness import KiB, MiB
from lifetimes import Story, told, verdicts

from pytest_hostmem._model.holder import Blame, Cycle, Holder
from pytest_hostmem._model.place import NativeFunction

RUNTIME = ("libruntime.so", "plan")


def keeping(sizes, holder="m.KEPT", site=None, **fields):
    story = Story()
    site = story.site(holder, **site or {})
    for n in story.cases(len(sizes), **fields):
        if sizes[n]:
            story.keep(site, sizes[n])
    return story


def replacing(sizes, bound=1, site=None, **fields):
    story, alive = Story(), []
    site = story.site("m.RECENT", **site or {})
    for n in story.cases(len(sizes), **fields):
        alive.append(story.keep(site, sizes[n], blocks=2))
        if len(alive) > bound:
            story.free(alive.pop(0))
    return story


@pytest.mark.parametrize(
    ("sizes", "total"),
    [
        ([4, 4, 4], 12),
        ([4, 0, 0, 4, 0, 0, 4, 0], 12),
        ([4, 0, 0, 4, 0, 0], None),
        ([4, 4, 4, 4, 0, 0, 0, 0], None),
        ([16, 4, 1, 0.25, 0.0625, 0, 0, 0, 0, 0, 0, 0], 21.3),
        ([0.2, 0.2, 0.2], None),
        ([0.01] * 1000, None),
        ([0.01] * 2000, 20),
    ],
    ids=[
        "always",
        "now and then",
        "twice",
        "a full cache",
        "sizes that fade",
        "crumbs",
        "slow",
        "slow and felt",
    ],
)
def test_what_is_worth_reporting_unasked(sizes, total):
    assert verdicts(keeping(sizes)) == ([("t", total, True)] if total else [])


@pytest.mark.parametrize(("budget", "fails"), [(KiB, True), (2 * KiB, False), (0, True)])
def test_a_budget_has_no_floor(budget, fails):
    story = keeping([1.5 / 1024] * 20, budgets={"growth": budget})
    assert [finding.bytes for finding in told(story).findings] == [1536] * fails


@pytest.mark.parametrize("budgets", [{}, {"growth": KiB}])
@pytest.mark.parametrize(
    ("sizes", "bound"), [([2] * 10, 9), ([2] * 10, 6), ([1, 2, 4, 8, 16], 2), ([8, 2, 9, 3, 12], 1)]
)
def test_a_holder_that_lets_old_blocks_go_is_bounded(sizes, bound, budgets):
    assert verdicts(replacing(sizes, bound, budgets=budgets)) == []


def test_one_value_that_grows_breaks_a_budget_and_not_a_strict_run():
    sizes = [2, 4, 6, 8, 10]
    assert verdicts(replacing(sizes)) == [("t", 10, False)]
    assert verdicts(replacing(sizes, budgets={"growth": MiB})) == [("t", 10, True)]


def test_a_site_that_keeps_a_part_of_each_cohort_leaks_that_part():
    story, latest = Story(), None
    site = story.site("m.KEPT")
    for _ in story.cases(8):
        if latest:
            story.free(latest, share=0.9)
        latest = story.keep(site, 10)
    assert verdicts(story) == [("t", 17, True)]


def test_what_another_thread_is_working_on_is_neither_retained_nor_a_leak():
    story, alive = Story(), []
    site = story.site(cause="unknown", unknown_because="busy", is_in_flight=True)
    for n in story.cases(9, budgets={"growth": KiB}):
        alive.append(story.keep(site, 3))
        if n < 6:
            story.free(alive.pop(0)) if n else None
    run = told(story)
    assert (run.findings, {test.retained for test in run.tests}) == ((), {0})


@pytest.mark.parametrize(("is_in_flight", "found"), [(True, False), (False, True)])
def test_what_a_thread_keeps_between_tests_counts_unless_it_is_at_work_on_it(is_in_flight, found):
    story = Story()
    site = story.site(cause="unknown", unknown_because="busy", is_in_flight=is_in_flight)
    for _ in story.cases(9, budgets={"growth": KiB}):
        story.epoch += 1
        story.keep(site, 1 / 16)
        story.epoch -= 1
    assert bool(told(story).findings) == found


def using(sizes, **site):
    story = Story()
    site = story.site(native=RUNTIME, library="a first call of runtime", **site)
    for n in story.cases(len(sizes)):
        if sizes[n]:
            story.keep(site, sizes[n], is_first=n == 0)
    return story


def test_warm_up_is_a_site_that_stopped_however_large():
    run = told(using([4096, 0.06, 0, 0.06, 0, 0]))
    assert (run.findings, run.tests[0].retained, run.tests[0].warmup) == ((), 0, 4096 * MiB)
    assert [(site.line, site.bytes) for site in run.tests[0].warmup_sites] == [(1, 4096 * MiB)]


def test_a_site_that_goes_on_was_never_warm_up():
    run = told(using([8] * 5))
    assert [(test.retained, test.warmup) for test in run.tests] == [(8 * MiB, 0)] * 5
    assert [finding.total for finding in run.findings] == [40 * MiB]


def test_what_the_user_holds_is_never_warm_up():
    assert told(using([8, 0, 0], holder="m.MODEL")).tests[0].retained == 8 * MiB


@pytest.mark.parametrize(("sizes", "retained"), [([8, 0, 0], 0), ([8, 8, 8], 8)])
def test_a_compile_is_warm_up_unless_each_case_has_one(sizes, retained):
    jitted = Holder("m.step[0]", "m.step", 1, mechanism="compiled")
    assert told(using(sizes, holder="m.step", holders=(jitted,))).tests[0].retained == retained * MiB


@pytest.mark.parametrize(("cases", "found"), [(4, [("t", 16, True)]), (2, [])])
def test_a_wide_fixtures_teardown_is_no_release_of_a_pile(cases, found):
    story, alive = Story(), []
    site = story.site("fixture rows")
    for n in story.cases(8):
        alive.append(story.keep(site, 2))
        while n % cases == cases - 1 and n < 7 and alive:
            story.free(alive.pop(), "teardown")
    assert verdicts(story) == found


def with_setups(*, leaks, memory="host", **fields):
    story = Story()
    site = story.site("m.MODELS", memory=memory)
    for _ in story.cases(4, **fields):
        story.setup("model")
        made = story.keep(site, 50)
        if not leaks:
            story.free(made, "teardown")
    return story


@pytest.mark.parametrize("memory", ["host", "gpu"])
def test_a_wide_fixtures_setups_are_epochs_like_any_other(memory):
    assert verdicts(with_setups(leaks=True, memory=memory)) == [("model", 200, True)]
    assert verdicts(with_setups(leaks=False, memory=memory)) == []


@pytest.mark.parametrize(("budget", "found"), [(MiB, ("t", 200, True)), (60 * MiB, ("model", 200, False))])
def test_a_fixtures_leak_is_judged_by_the_budget_of_the_tests_that_use_it(budget, found):
    assert verdicts(with_setups(leaks=True, budgets={"growth": budget}, fixtures=("model",))) == [found]


def test_a_wide_fixture_is_held_at_the_end_only_if_it_lasts_until_then():
    story = Story()
    ended, lasting = story.site("fixture old"), story.site("fixture new")
    story.test("test_first")
    story.setup("old")
    story.free(story.keep(ended, 32), "teardown")
    story.test("test_last")
    story.setup("new")
    story.free(story.keep(lasting, 48), "teardown")
    (balance,) = told(story).balances
    assert [(each.holder, each.bytes, each.scope) for each in balance.holdings] == [
        ("fixture new", 48 * MiB, "module")
    ]


@pytest.mark.parametrize(("every", "found"), [(1, [("the run", 24, True)]), (4, [])])
def test_a_leak_across_many_small_files_is_one_finding_and_a_cache_that_a_few_fill_is_none(every, found):
    story = Story()
    for n in range(24):
        story.test("test_it")
        story._tests[-1].nodeid = story._tests[-1].sweep = f"test_{n}.py::test_it"
        if n % every == 0:
            story.keep(story.site("helper.SEEN"), 1)
    assert verdicts(story) == found


@pytest.mark.parametrize(("every", "found"), [(2, []), (5, [("t", 40, True)]), (99, [("t", 40, True)])])
def test_garbage_is_growth_where_it_piles_up_between_pythons_collections(every, found):
    story, waiting = Story(), []
    site = story.site(cause="cycle")
    for n in story.cases(10):
        while n % every == 0 and waiting:
            story.free(waiting.pop())
        waiting.append(story.keep(site, 4))
    for cohort in waiting:
        story.free(cohort, "collection")
    assert verdicts(story) == found


@pytest.mark.parametrize(("size", "found"), [(1, []), (4, [("t", 24, False)])])
def test_a_cache_that_is_known_to_be_bounded_is_told_once_it_is_felt_and_fails_nothing(size, found):
    assert verdicts(keeping([size] * 6, None, {"native": ("libcudnn.so.9", None)})) == found


@pytest.mark.parametrize(("entry", "found"), [("libcudnn.so.9", []), ("libother.so", [("t", 6, True)])])
def test_what_the_driver_keeps_is_a_known_cache_only_beneath_cudnn(entry, found):
    fields = {"native": ("libcuda.so.1", "cuGetExportTable"), "blame": Blame(NativeFunction(entry, None))}
    assert verdicts(keeping([1] * 6, None, fields)) == found


def test_garbage_on_a_gpu_has_its_cycle_and_its_line_and_a_little_is_no_finding():
    garbage = {"memory": "gpu", "cause": "cycle", "cycle": Cycle(("Shard", "State"), library="torch")}
    assert verdicts(keeping([0.08] * 8, None, garbage)) == []
    (finding,) = told(keeping([32] * 8, None, garbage)).findings
    assert finding.holder == "a cycle of Shard, State" and finding.holder in finding.message
    assert "allocated at t.py:1" in finding.message and "torch makes this cycle" in finding.remedy


@pytest.mark.parametrize(
    ("holders", "on_host", "memories"),
    [
        (("m.KEPT", "m.KEPT"), 0.25, ["gpu"]),
        (("m.KEPT", "m.KEPT"), 4, ["gpu", "host"]),
        (("m.KEPT", "m.OTHER"), 0.25, ["gpu", "host"]),
    ],
)
def test_the_little_that_a_gpu_leak_takes_of_the_host_is_no_finding_of_its_own(holders, on_host, memories):
    story = Story()
    gpu, host = story.site(holders[0], memory="gpu"), story.site(holders[1])
    for _ in story.cases(8):
        story.keep(gpu, 8)
        story.keep(host, on_host)
    assert sorted(finding.memory for finding in told(story).findings) == memories
