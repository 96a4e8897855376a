import pytest
from harness import MiB, mib
from records import case, run_of

from pytest_hostmem._model.place import Place, Site
from pytest_hostmem._model.records import Policy
from pytest_hostmem._report.judging import compare, judge_test
from pytest_hostmem._verdicts.baseline import Baseline


def regression_from(baseline, test):
    return next(iter(judge_test(test, Policy(), {}, baseline=baseline)), None)


def regression(before, after):
    return regression_from(Baseline(run_of(before)), after)


@pytest.mark.parametrize(
    ("budgets", "allowed"),
    [({}, 141), ({"tolerance": 1.0}, 216), ({"slack": 0}, 125), ({"tolerance": 0, "slack": 0}, 100)],
)
def test_a_test_regresses_just_past_tolerance_and_slack(budgets, allowed):
    assert regression(case("t", 100), case("t", allowed, budgets=budgets)) is None
    finding = regression(case("t", 100), case("t", allowed + 1, budgets=budgets))
    assert (finding.kind, finding.failed, finding.bytes) == ("regression", True, (allowed - 99) * MiB)
    assert finding.message == (
        f"host peak {allowed + 1} MiB, up from 100 MiB in the baseline (allowed: {allowed} MiB)"
    )


@pytest.mark.parametrize(
    ("figure", "memory"), [("retained", "host"), ("pinned_peak", "pinned"), ("gpu_peak", "gpu")]
)
def test_other_figures_regress_where_both_runs_measured_them(figure, memory):
    now = case("t", **{figure: 64 * MiB})
    assert regression(case("t", **{figure: 0}), now).memory == memory
    assert regression(case("t", **{figure: None}), now) is None


def test_the_finding_names_the_code_that_grew_even_after_lines_moved():
    def sites(shift, comparison):
        return (
            Site("input", 300 * MiB, "t.py", 5 + shift, "make()"),
            Site("comparison", comparison * MiB, "t.py", 9 + shift, "check(a, b)"),
        )

    finding = regression(case("t", 310, sites=sites(0, 10)), case("t", 510, sites=sites(2, 210)))
    assert finding.site == Place("t.py", 11, "check(a, b)")
    assert [line.split() for line in finding.message.splitlines()[1:]] == [
        ["comparison", "+200", "MiB", "t.py:11", "check(a,", "b)"]
    ]


@pytest.mark.parametrize(
    "before",
    [
        *(case("t", 1, outcome) for outcome in ("skipped", "failed", "error", "xfailed", "killed", "rerun")),
        case("t", None),
        case("t", 1, lower_bound="it freed older memory"),
        case("t", 1, "failed", over_budget=True, reached=900 * MiB),
    ],
)
def test_a_saved_figure_that_may_be_too_low_fails_nothing_and_is_not_passed_over_in_silence(before):
    assert regression(before, case("t", 500)) is None
    comparison = compare(Baseline(run_of(before)), run_of(case("t", 500)))
    assert comparison.uncompared == ("test_it.py::t",)
    assert any("could not be compared" in warning for warning in comparison.warnings)


def test_tests_that_broke_a_budget_or_were_killed_are_still_judged():
    assert regression(case("t", 10, "failed", over_budget=True), case("t", 500)).bytes == 490 * MiB
    assert regression(case("t", 10), case("t", 500, "killed")).bytes == 490 * MiB
    assert regression(case("t", 10), case("t", 500, "failed")) is None
    assert compare(Baseline(run_of(case("t", 500))), run_of(case("t", 10, "killed"))).changes == ()


def test_a_rank_meets_its_own_figure_and_an_xdist_worker_any():
    ranks = Baseline(run_of(case("t", 500, worker="rank0"), case("t", 10, worker="rank1")))
    assert regression_from(ranks, case("t", 500, worker="rank0")) is None
    assert regression_from(ranks, case("t", 500, worker="rank1")).worker == "rank1"
    assert regression(case("t", 10, worker="gw0"), case("t", 500, worker="gw1")).worker == "gw1"


def test_the_comparison_sorts_tests_and_warns_of_differences():
    saved = run_of(
        *(case(name, 100) for name in ("same", "grew", "shrank", "regressed", "gone")),
        machine={"cpus": "8", "python": "3.12"},
        libraries={"torch": "2.11", "scipy": "1.1"},
    )
    now = run_of(
        *map(case, ("same", "grew", "shrank", "regressed", "new"), (102, 120, 50, 200, 900)),
        machine={"cpus": "2", "python": "3.12"},
        libraries={"torch": "2.13", "jax": "1"},
    )
    comparison = compare(Baseline(saved), now)
    assert [change.verdict for change in comparison.changes] == ["same", "grew", "shrank", "regressed"]
    assert (comparison.new, comparison.missing) == (("test_it.py::new",), ("test_it.py::gone",))
    assert comparison.warnings == (
        "the baseline was measured on a different machine: cpus was 8, is 2",
        "the baseline was measured with different libraries: torch was 2.11, is 2.13",
    )


def test_a_baseline_with_no_test_in_common_is_pointed_out():
    (warning,) = compare(Baseline(run_of(case("a"))), run_of(case("b"))).warnings
    assert "no test of this run is in the baseline" in warning


def test_a_real_run_fails_only_the_test_that_grew(suite):
    source = """
        def test_steady():
            data = np.ones(64 * MiB, np.uint8)

        def test_changing():
            data = np.ones({size} * MiB, np.uint8)
            time.sleep(0.02)

        def test_{name}():
            data = np.ones(64 * MiB, np.uint8)
    """
    suite.write(source.format(size=32, name="old"))
    suite.measure()
    (suite.path / "run.json").rename(suite.path / "main.json")
    assert suite.measure("--hostmem-baseline=main.json").counts == {"passed": 3}

    suite.write(source.format(size=160, name="new"))
    result = suite.measure("--hostmem-baseline=main.json")
    assert (result.code, result.counts) == (1, {"passed": 2, "failed": 1})
    finding = result.finding("regression", subject="test_it.py::test_changing")
    assert finding["bytes"] == mib(128)
    assert finding["site"]["line"] == suite.line_of("160")
    assert result.run["baseline"]["new"] == ["test_it.py::test_new"]
    assert result.run["baseline"]["missing"] == ["test_it.py::test_old"]
    assert suite.hostmem("compare", "main.json", "run.json").code == 1
    assert suite.measure("--hostmem-baseline=main.json", "--hostmem-report-only").code == 0


def test_an_unreadable_baseline_stops_pytest_before_any_test(suite):
    suite.write("def test_x(): open('ran', 'w').close()")
    result = suite.pytest("--hostmem-baseline=absent.json")
    assert result.code == pytest.ExitCode.USAGE_ERROR
    assert "absent.json: no such file" in result.out
    assert not (suite.path / "ran").exists()
