"""`hostmem plan`, on made-up runs."""

from dataclasses import replace

import pytest
from harness import MiB
from records import FORMAT_1, case, run_of

from pytest_hostmem._cli.main import main
from pytest_hostmem._fit.plan import make_plan
from pytest_hostmem._model.machine import Admission, WorkerRecord
from pytest_hostmem._model.records import Kept, ScopeRecord
from pytest_hostmem._storage.files import save_run


def saved(*peaks, **fields):
    """Each test takes a second, in a worker of 100 MiB beside a controller of 30."""
    tests = [
        case(f"test_x[{n}]", mib, started=1.8e9 + n, duration=1.0, **fields) for n, mib in enumerate(peaks)
    ]
    return run_of(*tests, workers=(WorkerRecord(None, "here", 1.8e9, 30 * MiB, 100 * MiB),))


MIXED = saved(600, 10, 500, 10, *[50] * 12)


def test_the_workers_that_fit_with_and_without_waiting():
    plan = make_plan(MIXED, 1024 * MiB, cores=8)
    assert (plan.measured.most, plan.measured.peak, plan.measured.seconds) == (1, 700 * MiB, 16)
    assert (plan.fitted.most, plan.fitted.workers) == (3, 3)
    assert 930 * MiB <= plan.fitted.peak <= 1024 * MiB
    assert 16 / 3 <= plan.fitted.seconds <= 8
    assert make_plan(MIXED, 1024 * MiB, cores=2).fitted.workers == 2


@pytest.mark.parametrize("memory", [800, 1024, 1250, 1400])
@pytest.mark.parametrize("mode", ["measured", "fitted"])
def test_shrinking_the_named_tests_allows_one_more_worker_and_less_would_not(mode, memory):
    plan = make_plan(MIXED, memory * MiB, cores=8)
    shrinking, most = getattr(plan, f"for_{mode}"), getattr(plan, mode).most
    named = {each.nodeid for each in shrinking.cases}

    def most_with(peak):
        tests = tuple(replace(test, peak=peak) if test.nodeid in named else test for test in MIXED.tests)
        return getattr(make_plan(replace(MIXED, tests=tests), memory * MiB, cores=8), mode).most

    assert (most_with(shrinking.to), most_with(shrinking.to + MiB)) == (most + 1, most)


def test_a_test_that_cannot_fit_is_set_aside_also_if_it_was_never_started():
    run = saved(2000, 50, 50, 0)
    refusal = Admission("test_it.py::test_x[3]", None, 3000 * MiB, "expected", room=900 * MiB)
    plan = make_plan(replace(run, admissions=(refusal,)), 1024 * MiB, cores=8)
    assert [each.need // MiB for each in plan.too_large] == [3000, 2000]
    assert (plan.measured.most, plan.fitted.most) == (0, 2)


def test_a_leak_is_shared_among_the_workers_and_not_repeated_in_each():
    run = saved(*[20] * 20, retained=20 * MiB)
    tests = tuple(replace(test, host_start=(100 + 20 * n) * MiB) for n, test in enumerate(run.tests))
    plan = make_plan(replace(run, tests=tests), 1024 * MiB, cores=4)
    assert (plan.held, plan.kept, plan.measured.most) == (100 * MiB, 400 * MiB, 5)
    assert plan.measured.peak == (30 + 4 * 100 + 400) * MiB


def test_a_wide_fixture_counts_with_what_it_keeps_and_with_its_setup():
    run = saved(50)
    fixture = ScopeRecord(
        "model", "session", peak=400 * MiB, retained=100 * MiB, requested_by=(run.tests[0].nodeid,)
    )
    plan = make_plan(replace(run, scopes=(fixture,)), 1024 * MiB, cores=1)
    assert (plan.held, plan.measured.peak) == (200 * MiB, 500 * MiB)


def test_plain_pytest_keeps_the_heap_that_we_trim():
    run = saved(150, 300)
    fragments = replace(run.tests[0], kept=Kept(trimmed=120 * MiB))
    plan = make_plan(replace(run, tests=(fragments, run.tests[1])), 500 * MiB, cores=1)
    assert (plan.measured.peak, plan.plain.peak) == (400 * MiB, 520 * MiB)
    assert (plan.measured.most, plan.plain.most) == (1, 0)


def test_the_time_spent_waiting_is_not_the_suites():
    run = saved(50, 50)
    late = replace(run.tests[1], started=run.tests[1].started + 30)
    waited = Admission(late.nodeid, None, 50 * MiB, "expected", waited=30)
    plan = make_plan(replace(run, tests=(run.tests[0], late), admissions=(waited,)), 1024 * MiB, cores=1)
    assert plan.measured.seconds == 2


def test_the_command(tmp_path, capsys):
    save_run(MIXED, tmp_path / "run.json")
    assert main(["plan", str(tmp_path / "run.json"), "--memory", "1 GiB", "--cores=8"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "--hostmem 1 -n0 700 MiB 700 MiB 16 s" in lines
    assert "2 workers would fit without --hostmem-fit if 2 tests needed at most 397 MiB:" in lines
    assert "600 MiB test_it.py::test_x[0]" in lines


def test_a_run_of_the_first_release(capsys):
    assert main(["plan", str(FORMAT_1), "--memory=100%"]) == 0
    assert "workers that fit" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("run", "options", "cause"),
    [
        (MIXED, ["--memory=64MiB"], "64 MiB is less than the 100 MiB that an idle worker holds"),
        (MIXED, ["--memory=lots"], "--memory: 'lots' is not a size"),
        (MIXED, ["--memory=1GiB", "--cores=0"], "--cores: needs 1 or more"),
        (MIXED, [], "required: --memory"),
        (saved(None), ["--memory=1GiB"], "nothing to plan from"),
    ],
)
def test_bad_input(tmp_path, capsys, run, options, cause):
    save_run(run, tmp_path / "run.json")
    assert main(["plan", str(tmp_path / "run.json"), *options]) == 2
    assert cause in capsys.readouterr().err
