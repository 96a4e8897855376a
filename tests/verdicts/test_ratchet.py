"""Growth against a baseline, both a saved run and the small file."""

import random
from dataclasses import replace

import pytest
from harness import MiB
from records import case, holder, keeper, leak, run_of

from pytest_hostmem._model.place import Place, Site
from pytest_hostmem._model.records import Kept, Policy
from pytest_hostmem._report.judging import against, judge
from pytest_hostmem._storage.baselines import baseline_text, load_baseline
from pytest_hostmem._verdicts.baseline import Baseline
from pytest_hostmem._verdicts.rounding import rounded
from pytest_hostmem._verdicts.saved import saved_suite


@pytest.fixture(params=["saved run", "small file"])
def baseline(request, tmp_path):
    def make(*tests):
        run = judge(run_of(*tests))
        if request.param == "saved run":
            return Baseline(run)
        (tmp_path / "b.json").write_text(baseline_text(rounded(saved_suite([run]))))
        return load_baseline(tmp_path / "b.json")

    return make


def regressions(baseline, *tests):
    findings = against(baseline, run_of(*tests)).findings
    return {finding.subject.removeprefix("test_it.py::"): finding for finding in findings}


def clean(name="test_x", cases=6):
    return [keeper(f"{name}[{n}]", Kept()) for n in range(cases)]


def dealt(tests, seed, workers=2):
    tests = random.Random(seed).sample(tests, len(tests))
    return [replace(test, worker=f"gw{n % workers}") for n, test in enumerate(tests)]


def test_a_new_leak_inside_the_slack_is_a_regression_of_its_sweep(baseline):
    (finding,) = regressions(baseline(*clean()), *leak(mib=1)).values()
    assert (finding.subject, finding.failed, finding.holder) == ("test_it.py::test_x", True, "m.CACHE[5]")
    assert (finding.bytes, finding.total) == (MiB, 6 * MiB)
    assert finding.message.startswith("host memory grows by 1 MiB a case, and did not grow in the baseline")


@pytest.mark.parametrize(("mib", "fails"), [(2, False), (4, False), (4.9, False), (6, True), (8, True)])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_known_leak_fails_only_when_it_is_larger(baseline, mib, fails, workers):
    now = dealt(leak(mib=mib, cases=12), 0, workers)[:9]
    assert list(regressions(baseline(*leak(mib=4, cases=12)), *now)) == ["test_x"] * fails


def test_small_steps_that_move_about_are_no_regression_but_in_every_case_they_are(baseline):
    def sweep(every, first=0):
        leaky, quiet = leak(cases=200, mib=0.15), clean(cases=200)
        return [(leaky if n % every == first else quiet)[n] for n in range(200)]

    assert states(strictly(baseline(*sweep(6)), *sweep(5, 1))) == [("growth", "accepted")]
    assert list(regressions(baseline(*sweep(6)), *sweep(1))) == ["test_x"]


def test_a_new_leak_beside_a_known_one_is_the_one_that_is_named(baseline):
    saved = baseline(*leak())
    held = [
        keeper(f"test_x[{n}]", Kept(live=9 * MiB), holders=(*old.holders, holder("m.NEW", f"[{n}]", mib=1)))
        for n, old in enumerate(leak())
    ]
    assert regressions(saved, *held)["test_x"].holder == "m.NEW[5]"
    kept = Kept(live=8 * MiB, native=4 * MiB)
    unheld = [replace(old, kept=kept, retained=12 * MiB) for old in leak()]
    assert regressions(saved, *unheld)["test_x"].cause == "native"
    assert not regressions(saved, *leak(root="m.RENAMED"))


def test_new_tests_fail_nothing(baseline):
    assert not regressions(baseline(*clean()), *clean(), *leak("test_new", mib=64))
    assert not regressions(baseline(*clean()), *clean(), *leak(cases=12)[6:])


@pytest.mark.parametrize("fields", [{"waived": ("growth",)}, {"budgets": {"growth": 9 * MiB}}])
def test_a_sweep_with_its_own_word_on_growth_is_left_to_it(baseline, fields):
    assert not regressions(baseline(*clean()), *leak(**fields))


def test_cases_that_fail_by_themselves_do_not_fail_their_sweep_again(baseline):
    assert list(regressions(baseline(*clean()), *leak(mib=64))) == [f"test_x[{n}]" for n in range(6)]


def test_a_little_in_each_of_many_sweeps_is_a_regression_of_the_run(baseline):
    before = [test for n in range(12) for test in clean(f"test_{n}", 2)]
    now = [test for n in range(12) for test in leak(f"test_{n}", cases=2, mib=1)]
    assert not regressions(baseline(*before), *now[:12])
    for tests in (now, dealt(now, 1)):
        (finding,) = regressions(baseline(*before), *tests).values()
        assert (finding.subject, finding.bytes) == ("the run", 24 * MiB)
        assert "held by m.CACHE" in finding.message


def filler(name, mib=100, root="m.MODEL"):
    return keeper(name, Kept(live=mib * MiB), peak_mib=mib + 10, holders=(holder(root, mib=mib),))


def test_a_cache_may_be_filled_by_another_test_and_in_every_worker(baseline):
    saved = baseline(filler("a"), keeper("b", Kept(), peak_mib=10))
    assert not regressions(saved, filler("b"))
    assert not regressions(saved, filler("b"), keeper("a", Kept(), peak_mib=10))
    assert not regressions(saved, *dealt([filler("a"), filler("b")], 0))
    assert list(regressions(saved, filler("a"), filler("b"))) == ["the run"]
    assert list(regressions(saved, filler("b", root="m.OTHER"))) == ["b"]


def test_two_sweeps_may_share_a_cache_but_not_a_leak(baseline):
    saved = baseline(*leak("test_a"), *clean("test_b"))
    assert not regressions(saved, *leak("test_b"), *clean("test_a"))
    assert list(regressions(saved, *leak("test_a"), *leak("test_b"))) == ["test_b"]
    assert list(regressions(saved, *leak("test_b", root="m.OTHER"))) == ["test_b"]


def test_a_slot_that_becomes_a_leak_is_a_regression(baseline):
    slot = [replace(each, kept=replace(each.kept, freed=8 * MiB * bool(n))) for n, each in enumerate(leak())]
    assert not regressions(baseline(*slot), *slot)
    assert list(regressions(baseline(*slot), *leak())) == ["test_x"]


def test_the_live_peak_is_compared_where_both_runs_have_it(baseline):
    saved = baseline(case("t", 48, live_peak=48 * MiB))
    assert not regressions(saved, case("t", 80, live_peak=48 * MiB))
    assert regressions(saved, case("t", 80, live_peak=80 * MiB))["t"].message.startswith(
        "live host peak 80 MiB, up from 48 MiB"
    )
    assert regressions(saved, case("t", 200))["t"].bytes == 152 * MiB


def test_what_a_private_pool_lends_counts_beside_the_live_peak(baseline):
    pool = Site("compute", 200 * MiB, "t.py", 3, "table.sort()", approximate=True)
    found = regressions(baseline(case("t", 1, live_peak=MiB)), case("t", 201, live_peak=MiB, sites=(pool,)))
    assert found["t"].site.code == "table.sort()"


def test_the_site_that_grew_is_named_and_not_one_that_moved_or_was_reworded(baseline):
    def sites(shift, make, check):
        return Site("input", 256 * MiB, "t.py", 5 + shift, make), Site(
            "copy", check * MiB, "t.py", 9 + shift, "f(a)"
        )

    saved = baseline(case("t", 288, sites=sites(0, "make(n)", 32)))
    finding = regressions(saved, case("t", 416, sites=sites(3, "make(rows)", 160)))["t"]
    assert [line.split() for line in finding.message.splitlines()[1:]] == [
        ["copy", "+128", "MiB", "t.py:12", "f(a)"]
    ]


def strictly(baseline, *tests):
    return judge(run_of(*tests, policy=Policy(strict=True)), baseline)


def states(run):
    return sorted((f.kind, "fails" if f.failed else "accepted" * f.accepted) for f in run.findings)


def test_strict_accepts_what_the_baseline_had_until_it_gets_worse(baseline):
    saved = baseline(*leak())
    same = strictly(saved, *leak(cases=9))
    assert states(same) == states(judge(same)) == [("growth", "accepted")]
    assert states(strictly(saved, *leak(mib=12))) == [("growth", "fails"), ("regression", "fails")]
    assert states(strictly(saved, *leak(root="m.OTHER"))) == [("growth", "fails")]
    assert states(strictly(saved, *leak("test_new", root="m.NEW"))) == [("growth", "fails")]


def test_strict_accepts_an_outlier_that_the_baseline_had(baseline):
    def sweep(odd):
        return [case(f"t[{n}]", odd if n == 3 else 32, params={"n": n}, factors={"n": n}) for n in range(9)]

    assert states(strictly(baseline(*sweep(200)), *sweep(200))) == [("outlier", "accepted")]
    assert states(strictly(baseline(*sweep(200)), *sweep(400))) == [("outlier", "fails")]


def test_a_known_leak_stays_accepted_when_a_new_one_appears_beside_it(baseline):
    both = [replace(old, kept=Kept(live=8 * MiB, native=4 * MiB), retained=12 * MiB) for old in leak()]
    growth = [f for f in strictly(baseline(*leak()), *both).findings if f.kind == "growth"]
    assert {f.cause: (f.accepted, f.failed) for f in growth} == {
        "live": (True, False),
        "native": (False, True),
    }


@pytest.mark.parametrize("root", [None, "m.MODEL"])
def test_another_tests_peak_is_no_allowance(baseline, root):
    def test(name, peak, mib):
        holders = (holder(root, mib=mib),) if root and mib else ()
        return keeper(name, Kept(live=round(mib * MiB)), peak_mib=peak, holders=holders)

    saved = baseline(test("big", 300, 8), test("small", 2, 0))
    assert not regressions(saved, test("small", 10, 8))
    assert list(regressions(saved, test("small", 202, 8))) == ["small"]


def test_what_it_takes_to_fill_a_cache_goes_with_the_cache(baseline):
    sites = (Site("input", 200 * MiB, "m.py", 3, "read()"), Site("copy", 100 * MiB, "m.py", 4, "raw.half()"))
    fills = {name: replace(filler(name), peak=300 * MiB, sites=sites) for name in "ab"}
    assert not regressions(baseline(fills["a"], keeper("b", Kept(), peak_mib=10)), fills["b"])


def peaks(*sizes):
    return [
        case(f"t[{n}]", size, live_peak=size * MiB, sites=(Site("input", size * MiB, "t.py", 3, "make()"),))
        for n, size in enumerate(sizes)
    ]


@pytest.mark.parametrize(
    ("before", "after", "fails"),
    [
        ([3] * 6, [13] * 6, True),
        ([3] * 12, [13] * 3 + [3] * 9, True),
        ([3] * 50, [6] * 50, False),  # each is within what can be measured
        ([40] * 6, [49] * 6, False),  # and within the tolerance
        ([3] * 6, [15, 15, 3, 3, 3, 3], False),
        ([13, 13, 13, 3, 3, 3], [3, 3, 3, 13, 13, 13], False),
    ],
)
def test_a_sweep_gets_the_slack_once(baseline, before, after, fails):
    found = regressions(baseline(*peaks(*before)), *peaks(*after))
    assert {name: finding.site.code for name, finding in found.items()} == ({"t": "make()"} if fails else {})


def test_a_sweep_may_rise_by_the_baselines_noise():
    saved = Baseline(rounded(saved_suite([run_of(*peaks(*[size] * 6)) for size in (1, 9)])))
    assert not regressions(saved, *peaks(*[20] * 6))
    assert list(regressions(saved, *peaks(*[24] * 6))) == ["t"]


def test_callers_are_named_where_they_differ(baseline):
    def test(mib, caller):
        return case("t", mib, sites=(Site("input", mib * MiB, "m.py", 3, "make(n)", callers=(caller,)),))

    saved = baseline(test(32, Place("t.py", 5, "small()")))
    assert "called from" not in regressions(saved, test(128, Place("t.py", 9, "small()")))["t"].message
    assert "called from  t.py:5" in regressions(saved, test(128, Place("t.py", 5, "large()")))["t"].message


def test_unrelated_tests_get_the_slack_once_where_one_line_grew(baseline):
    def tests(size, line):
        sites = [(Site("input", size * MiB, "m.py", 3, line.format(n)),) for n in range(4)]
        return [case(f"t{n}", size, live_peak=size * MiB, sites=own) for n, own in enumerate(sites)]

    saved = baseline(*tests(1, "make()"))
    assert regressions(saved, *tests(9, "make()"))["the run"].site.code == "make()"
    assert not regressions(saved, *tests(9, "make({})"))
