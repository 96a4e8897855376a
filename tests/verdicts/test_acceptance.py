"""The marker's `accept`, and `hostmem_accept`."""

from dataclasses import replace

import pytest
from harness import MiB
from records import case, holder, keeper, leak, run_of

from pytest_hostmem._model.holder import Cycle
from pytest_hostmem._model.place import NativeFunction, Part, Site
from pytest_hostmem._model.records import Kept, Policy
from pytest_hostmem._report.judging import judge, judge_test
from pytest_hostmem._report.terminal import summary
from pytest_hostmem._verdicts.acceptance import AcceptLine
from pytest_hostmem._verdicts.baseline import Baseline


def strictly(tests, *lines, whole=True):
    return judge(run_of(*tests, policy=Policy(strict=True, accept=lines)), is_whole=lambda: whole)


def native_leak():
    part = Part(8 * MiB, native=NativeFunction("libdev.so", "dev::cache_program"))
    site = Site("compute", 8 * MiB, "t.py", 3, "run()", beneath=(part,))
    return [keeper(f"t[{n}]", Kept(native=8 * MiB), kept_sites=(site,)) for n in range(6)]


def cycles():
    return [keeper(f"t[{n}]", Kept(cycle=8 * MiB, garbage=Cycle(("Node",)))) for n in range(6)]


def outlier():
    return [case(f"t[{n}]", 200 if n == 3 else 32, params={"n": n}, factors={"n": n}) for n in range(9)]


def two_holders():
    holders = [(holder("m.KNOWN", f"[{n}]", mib=8), holder("m.NEW", f"[{n}]", mib=1)) for n in range(6)]
    return [keeper(f"t[{n}]", Kept(live=9 * MiB), holders=own) for n, own in enumerate(holders)]


@pytest.mark.parametrize(
    ("tests", "line", "accepted"),
    [
        (leak(), "growth m.CACHE", True),
        (leak(), "growth  m.CACHE[*]", True),
        (leak(), "growth test_it.py::*", True),
        (leak(), "growth m.CACHE[0-9]", False),
        (leak(), "growth m.CACH?", False),
        (leak(), "growth CACHE", False),
        (leak(), "churn *", False),
        (native_leak(), "growth libdev.so", True),
        (native_leak(), "growth dev::*", True),
        (cycles(), "growth a cycle of Node", True),
        (outlier(), "outlier test_it.py::t[3]", True),
        (outlier(), "outlier test_it.py::t", True),
    ],
)
def test_a_line_accepts_what_it_matches_and_is_mentioned_otherwise(tests, line, accepted):
    run = strictly(tests, line)
    assert [(f.accepted, f.failed) for f in run.findings] == [(accepted, not accepted)]
    assert [line in warning for warning in run.warnings] == [True] * (not accepted)
    assert strictly(tests, line, whole=False).warnings == ()


@pytest.mark.parametrize(
    "tests", [leak(), native_leak(), cycles(), outlier(), two_holders(), leak() + leak("y")]
)
def test_the_printed_lines_accept_the_finding(tests):
    (finding,) = strictly(tests).findings
    lines = [line.strip() for line in finding.remedy.partition("hostmem_accept = ")[2].split("\n")]
    run = strictly(tests, *lines)
    assert ([f.accepted for f in run.findings], run.warnings) == ([True], ())


def test_an_accepted_holder_hides_no_other():
    (finding,) = strictly(two_holders(), "growth m.KNOWN*").findings
    assert (finding.failed, finding.holder) == (True, "m.NEW[5]")
    assert finding.remedy.endswith("hostmem_accept = growth m.NEW")


def test_a_marker_speaks_only_for_its_own_sweep_or_tests():
    run = strictly(leak("known", accepts=("growth",)) + leak("other"))
    assert [(f.subject, f.failed) for f in run.findings] == [
        ("test_it.py::other", True),
        ("test_it.py::known", False),
    ]
    tests = leak("a", "m.NEW") + leak("b", "m.KNOWN", mib=64, accepts=("growth",))
    in_one_file = [replace(t, nodeid=f"t.py::t{n}", sweep=f"t.py::t{n}") for n, t in enumerate(tests)]
    assert [(f.holder, f.failed) for f in strictly(in_one_file).findings] == [("m.NEW[5]", True)]


def test_no_budget_is_waived():
    run = strictly(leak(budgets={"growth": MiB}, accepts=("growth", "budget")), "growth *", "budget *")
    assert [(f.failed, f.accepted) for f in run.findings] == [(True, False)]


def test_a_regression_can_be_accepted():
    baseline = Baseline(run_of(case("t", 10)))
    (finding,) = judge_test(case("t", 99, accepts=("regression",)), Policy(), {}, baseline=baseline)
    assert (finding.accepted, finding.failed) == (True, False)


def test_the_summary_counts_them_in_one_line():
    run = strictly(leak() + outlier(), "growth *", "outlier *")
    assert [line for line in summary(run) if "accepted" in line] == [
        "2 findings accepted: 1 growth, 1 outlier"
    ]
    assert "growth (accepted): test_it.py::test_x" in summary(run, verbosity=1)


LEAKING = """
    KEPT = []

    {marker}
    @pytest.mark.parametrize("n", range(4))
    def test_leaks(n):
        KEPT.append(np.ones(4 * MiB, np.uint8))
"""


def test_a_real_run_passes_with_the_line_that_it_printed(suite):
    suite.write(LEAKING.format(marker=""))
    failed = suite.measure("--hostmem-strict")
    assert failed.counts == {"passed": 4, "failed": 1}
    line = next(line.strip() for line in failed.out.splitlines() if "hostmem_accept =" in line)
    suite.write(f"[pytest]\n{line}  # known\n    churn gone.py::*\n", "pytest.ini")
    for args, is_whole in (((), True), (("test_it.py",), True), (("-k", "leaks"), False)):
        result = suite.measure("--hostmem-strict", *args)
        assert (result.code, result.finding("growth")["accepted"]) == (0, True)
        assert ("'churn gone.py::*' matches nothing" in result.out) == is_whole


def test_a_project_in_toml_gets_a_line_in_toml(suite):
    suite.write(LEAKING.format(marker=""))
    suite.write(table := "[tool.pytest.ini_options]\n", "pyproject.toml")
    line = next(
        each for each in suite.measure("--hostmem-strict").out.splitlines() if "hostmem_accept =" in each
    )
    suite.write(table + line, "pyproject.toml")
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.finding("growth")["accepted"]) == (0, True)


def test_the_marker_in_a_real_run(suite):
    suite.write(LEAKING.format(marker="@pytest.mark.hostmem(accept=['growth', 'churn'])"))
    assert suite.measure("--hostmem-strict").counts == {"passed": 4}


def test_an_unknown_kind_gives_the_nearest(suite):
    suite.write(LEAKING.format(marker="@pytest.mark.hostmem(accept='grwoth')"))
    assert "unknown kind 'grwoth'. Did you mean 'growth'?" in suite.measure().out
    for line, cause in (("outliers *", "Did you mean 'outlier'?"), ("growth", "write KIND GLOB")):
        result = suite.pytest("--hostmem", "-o", f"hostmem_accept={line}")
        assert result.code == pytest.ExitCode.USAGE_ERROR and cause in result.out


@pytest.mark.parametrize(
    ("glob", "is_accepted"),
    [
        ("m.POOLS[<str #7>].rows", True),
        ("m.POOLS[<str>].*", True),
        ("m.POOLS['tenant'].rows", True),
        ("m.POOLS[<str>].other", False),
    ],
)
def test_a_line_fits_a_private_key_whatever_number_it_has_in_this_run(glob, is_accepted):
    assert AcceptLine(f"growth {glob}").matches("growth", ["m.POOLS[<str #2>].rows"]) == is_accepted
