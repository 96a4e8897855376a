"""A sweep that breaks a budget is one ordinary failure."""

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


def test_too_few_cases_are_not_a_pass(suite):
    suite.write(LEAK.format(marker="growth='1 MiB'"))
    result = suite.measure("-k", "0 or 1")
    assert result.code == 0
    assert "the `growth` budget was not checked" in result.out
