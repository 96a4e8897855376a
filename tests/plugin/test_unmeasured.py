"""No budget passes on a guess."""

import pytest
from harness import MiB
from records import case

from pytest_hostmem._model.device import NO_DRIVER
from pytest_hostmem._model.records import Policy
from pytest_hostmem._report.judging import judge_test


def test_without_the_tracker_a_budget_holds_only_where_nothing_unseen_could_break_it(suite):
    suite.write("""
        SLOT = []

        @pytest.mark.hostmem(copy="1 MiB")
        def test_guessed():
            data = np.ones(32 * MiB, np.uint8)
            time.sleep(0.05)

        @pytest.mark.hostmem(peak="8 MiB")
        @pytest.mark.parametrize("n", range(4))
        def test_replaces(n):
            SLOT.clear()
            SLOT.append(np.ones(24 * MiB, np.uint8))

        @pytest.mark.hostmem(peak="200 MiB", copy="200 MiB")
        def test_roomy():
            data = np.ones(32 * MiB, np.uint8)
    """)
    result = suite.measure("--hostmem-trace=off")
    assert [test["outcome"] for test in result.tests] == ["failed"] * 5 + ["passed"], result.out
    assert "C compiler" in result.finding("budget", subject="test_it.py::test_guessed")["remedy"]


@pytest.mark.parametrize(("reason", "fails"), [(NO_DRIVER, False), ("the driver cannot be used", True)])
@pytest.mark.parametrize("policy", [Policy(fails_unmeasured=True), Policy(strict=True)])
def test_only_a_machine_without_the_device_has_nothing_to_measure(reason, fails, policy):
    assert len(judge_test(case("t", budgets={"gpu": MiB}), policy, {"gpu": reason})) == fails


def test_a_copy_in_a_helper_that_checks_is_a_copy(suite):
    suite.write("""
        def check_op():
            data = np.ones(32 * MiB, np.uint8)
            other = data.copy()
            return data - other

        @pytest.mark.hostmem(copy="1 MiB")
        def test_it():
            check_op()
    """)
    result = suite.measure()
    assert result.finding("budget", budget="copy")["site"]["code"] == "data.copy()"
    assert {"input", "copy", "comparison"} <= result.tests[0]["category_peaks"].keys()


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--hostmem-budget=tolerance=25", 'write 0.25 or "25%"'),
        ("-ohostmem_unmeasured=pass", "needs fail or warn"),
    ],
)
def test_a_setting_that_would_let_everything_pass_is_refused(suite, option, cause):
    result = suite.pytest("--hostmem", option)
    assert result.code == pytest.ExitCode.USAGE_ERROR and cause in result.out
