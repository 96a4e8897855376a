"""A sweep that breaks a budget is one ordinary failure."""

import json
import re
import xml.etree.ElementTree as ElementTree

import pytest

LEAK = """
    KEPT = []

    @pytest.mark.hostmem({marker})
    @pytest.mark.parametrize("n", range(6))
    def test_leak(n):
        KEPT.append(np.ones(16 * MiB, np.uint8))

    def test_later():
        pass
"""


@pytest.mark.parametrize(
    ("marker", "options", "kind"),
    [
        ("growth='1 MiB'", [], "growth"),
        ("expected='16 MiB'", [], "budget"),
        ("", ["--hostmem-strict"], "growth"),
    ],
)
def test_a_failed_sweep_is_one_ordinary_failure(suite, marker, options, kind):
    suite.write(LEAK.format(marker=marker))
    result = suite.measure("--junitxml=junit.xml", *options)
    assert (result.code, result.counts) == (1, {"passed": 7, "failed": 1})
    assert result.finding(kind, failed=True)["subject"] == "test_it.py::test_leak"
    assert max(map(int, re.findall(r"\[ *(\d+)%\]", result.out))) == 100
    failures = [case for case in ElementTree.parse(suite.path / "junit.xml").iter("testcase") if len(case)]
    assert [case.attrib["name"] for case in failures] == ["test_leak[sweep]"]
    assert "test_it.KEPT[5]" in failures[0][0].text
    assert suite.measure("--lf", *options).counts == {"passed": 6, "failed": 1}


def test_a_failed_sweep_stops_a_run_with_x_and_not_one_that_only_reports(suite):
    suite.write(LEAK.format(marker="growth='1 MiB'"))
    assert suite.measure("-x").counts == {"passed": 6, "failed": 1}
    assert suite.measure("--hostmem-report-only").counts == {"passed": 7}


def test_growth_is_judged_from_two_cases_on(suite):
    suite.write(LEAK.format(marker="growth='1 MiB'"))
    assert suite.measure("-k", "0 or 1").counts["failed"] == 1
    result = suite.measure("-k", "0", "--hostmem-strict")
    assert result.code == 0
    assert "the `growth` budget was not checked" in result.out


def test_two_empty_tests_hold_a_default_growth_budget(suite):
    suite.write("def test_a(): pass\ndef test_b(): pass")
    result = suite.measure("--hostmem-budget=growth=1MiB", "--hostmem-strict")
    assert (result.counts, result.run["warnings"]) == ({"passed": 2}, [])


def test_allure_lists_a_failed_sweep(suite):
    pytest.importorskip("allure_pytest")
    suite.write(LEAK.format(marker="growth='1 MiB'"))
    suite.measure("-p", "allure_pytest", "--alluredir=allure")
    results = [json.loads(file.read_text()) for file in suite.path.glob("allure/*-result.json")]
    (failed,) = [result for result in results if result["status"] != "passed"]
    assert (len(results), failed["name"], failed["status"]) == (8, "test_leak[sweep]", "failed")
    assert "test_it.KEPT" in failed["statusDetails"]["message"]
