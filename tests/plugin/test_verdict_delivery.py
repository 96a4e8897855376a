"""A verdict comes after teardown, and still reaches every reporter as one failure of the call."""

import json

import pytest

OVER = """
    KEPT = []

    @pytest.fixture
    def page():
        return "a fixture's value"

    @pytest.mark.hostmem(peak="16 MiB")
    def test_peak(page):
        np.ones(48 * MiB, np.uint8)

    @pytest.mark.hostmem(retained="1 MiB")
    def test_retained(page):
        KEPT.append(np.ones(8 * MiB, np.uint8))

    @pytest.mark.xfail(reason="known")
    @pytest.mark.hostmem(peak="16 MiB")
    def test_known(page):
        np.ones(48 * MiB, np.uint8)

    @pytest.mark.hostmem(peak="64 MiB", retained=0)
    def test_within(page):
        np.ones(48 * MiB, np.uint8)
"""
COUNTS = {"failed": 2, "xfailed": 1, "passed": 1}


@pytest.mark.parametrize("options", [[], ["-p", "xdist", "-n1"]], ids=["alone", "xdist"])
def test_allure_lists_a_broken_budget_as_failed(suite, options):
    pytest.importorskip("allure_pytest")
    suite.write(OVER)
    assert suite.measure("-p", "allure_pytest", "--alluredir=allure", *options).counts == COUNTS
    results = [json.loads(file.read_text()) for file in suite.path.glob("allure/*-result.json")]
    assert sorted((each["name"], each["status"]) for each in results) == [
        ("test_known", "skipped"),
        ("test_peak", "failed"),
        ("test_retained", "failed"),
        ("test_within", "passed"),
    ]
    (retained,) = [each for each in results if each["name"] == "test_retained"]
    assert "held by test_it.KEPT[0]" in retained["statusDetails"]["message"]


def test_hooks_hear_each_failure_once_and_fixtures_still_see_the_calls_report(suite):
    suite.write(OVER)
    suite.write(
        """
        import pytest
        MADE, LOGGED = [], []

        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_makereport(item, call):
            report = yield
            if report.when == "call":
                item.call = report
            MADE.extend([item.name] * report.failed)
            return report

        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_logreport(report):
            LOGGED.append(f"{report.when}:{report.outcome}")
            return (yield)

        @pytest.fixture(autouse=True)
        def reads_the_outcome(request):
            yield
            assert request.node.call.passed

        def pytest_terminal_summary():
            print("made:", *MADE, "logged:", *LOGGED)
        """,
        "conftest.py",
    )
    result = suite.measure("-k", "retained or within")
    assert result.counts == {"failed": 1, "passed": 1, "deselected": 2}
    phases = "setup:passed call:{} teardown:passed"
    assert f"made: test_retained logged: {phases.format('failed')} {phases.format('passed')}\n" in result.out


def test_a_hook_that_needs_the_failed_tests_fixtures_changes_no_outcome(suite):
    suite.write(OVER)
    suite.write(
        """
        import pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item, call):
            report = yield
            if call.excinfo:
                item.funcargs["page"].upper()
            return report
        """,
        "conftest.py",
    )
    result = suite.measure()
    assert result.counts == COUNTS
    (warning,) = result.run["warnings"]
    assert "hook raised AttributeError on a broken budget" in warning


def test_xfail_names_a_broken_budget_in_any_of_its_ways(suite):
    outcomes = {
        "AssertionError": "xfailed",
        "pytest.fail.Exception": "xfailed",
        "(KeyError, OSError)": "failed",
    }
    if hasattr(pytest, "RaisesExc"):
        outcomes |= {
            "pytest.RaisesExc(AssertionError)": "xfailed",
            "pytest.RaisesExc(pytest.fail.Exception, match='`peak` budget')": "xfailed",
            "pytest.RaisesExc(match='`retained` budget')": "failed",
        }
    tests = (
        f"@pytest.mark.xfail(strict=True, raises={raises})\ndef test_{n}(): np.ones(32 * MiB, np.uint8)\n"
        for n, raises in enumerate(outcomes)
    )
    suite.write("".join(tests))
    result = suite.measure("--hostmem-budget=peak=8MiB")
    assert [test["outcome"] for test in result.tests] == list(outcomes.values())
    assert result.counts["xfailed"] == list(outcomes.values()).count("xfailed")


def test_a_run_without_budgets_has_no_hook_on_the_logging_of_reports(suite):
    suite.write("""
        def wrappers(config):
            hooks = config.hook.pytest_runtest_logreport.get_hookimpls()
            return [hook for hook in hooks if hook.wrapper]

        def test_plain(pytestconfig): assert not wrappers(pytestconfig)

        @pytest.mark.hostmem(peak="1 GiB")
        def test_budgeted(pytestconfig): assert wrappers(pytestconfig)
    """)
    assert suite.measure().counts == {"passed": 2}
