"""The first two lines of the HTML and Markdown reports."""

import pytest
from records import case, run_of

from pytest_hostmem._model.kinds import Kind
from pytest_hostmem._model.machine import Admission, MachinePeak
from pytest_hostmem._model.records import Finding
from pytest_hostmem._report import view
from pytest_hostmem._report.terminal import summary

PASSED = case("test_x[1]")
WRONG = case("test_wrong", outcome="failed")
OVER = case("test_over", outcome="failed", over_budget=True)
BREACH = Finding("budget", OVER.nodeid, 1, "over", failed=True, budget="peak")
NOTE = Finding("growth", PASSED.sweep, 1, "grows")
ACCEPTED = Finding("growth", PASSED.sweep, 1, "grows", accepted=True)


@pytest.mark.parametrize(
    ("tests", "findings", "verdict", "has_failed"),
    [
        ([PASSED], [], "No findings.", False),
        ([PASSED], [ACCEPTED], "No findings but 1 accepted.", False),
        ([PASSED, WRONG], [NOTE, ACCEPTED], "1 test failed. 1 finding is worth a look.", True),
        ([OVER], [BREACH], "1 finding fails the run.", True),
        ([OVER, WRONG], [BREACH], "1 finding fails the run. 1 test failed for another reason.", True),
    ],
)
def test_the_verdict_is_calm_only_where_nothing_failed(tests, findings, verdict, has_failed):
    run = run_of(*tests, findings=tuple(findings))
    assert (view.verdict(run), view.has_failed(run)) == (verdict, has_failed)


def test_cases_that_cannot_fit_and_a_run_over_its_cap_are_in_the_first_line():
    refused = Admission("t", None, 3 << 30, "expected", room=0)
    run = run_of(PASSED, admissions=(refused,), peaks=(MachinePeak(None, 3 << 20, 0, cap=2 << 20),))
    assert view.verdict(run) == "No findings. 1 case cannot fit. The run went 1 MiB over --hostmem-fit."
    assert summary(run)[0].endswith("; 1 case cannot fit; the run went 1 MiB over --hostmem-fit")


def test_every_kind_of_finding_has_a_title():
    assert set(view._TITLES) == set(Kind)


def test_a_sweep_fails_once_however_many_of_its_findings_fail():
    findings = (
        Finding("growth", PASSED.sweep, 1, "grows", failed=True),
        Finding("outlier", PASSED.nodeid, 1, "far above", failed=True),
        BREACH,
    )
    run = run_of(PASSED, OVER, case("test_over", outcome="rerun"), findings=findings)
    assert view.outcomes(run) == "2 tests: 1 passed, 1 failed, 1 rerun; 1 sweep failed"
