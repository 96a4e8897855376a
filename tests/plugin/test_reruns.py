"""Under pytest-rerunfailures, fixtures come and go around a broken budget as around an ordinary failure."""

import re

import pytest

CONFTEST = """
    import logging, os, pytest

    def note(event):
        with open("events", "a") as file:
            print(event, file=file)

    def make(scope):
        @pytest.fixture(scope=scope, autouse=True, name=f"of_{scope}")
        def fixture():
            note(f"begin {scope}")
            yield
            note(f"end {scope}")
            if scope in os.environ["BROKEN"]:
                print("printed in", os.environ["PYTEST_CURRENT_TEST"])
                logging.warning(f"logged by {scope}")
                raise OSError(f"broken {scope}")
        return fixture

    a, b, c, d = map(make, ["session", "module", "class", "function"])
"""
TESTS = """
    RUNS = []

    class TestIt:
        @pytest.mark.hostmem(peak="8 MiB")
        {marker}
        def test_it(self, pytestconfig):
            RUNS.append(1)
            if len(RUNS) <= {failures}:
                np.ones(32 * MiB, np.uint8)
                assert pytestconfig.option.hostmem and len(RUNS) != 2
"""


def run_both(suite, options, *, failures, marker="", broken="", is_last=False):
    """The test fails by its assertion without the plugin, and by its budget with it, but for its second run."""
    suite.write(CONFTEST, "conftest.py")
    suite.write(TESTS.format(marker=marker, failures=failures), "test_a.py")
    if not is_last:
        suite.write("def test_next(): pass", "test_b.py")
    ends = []
    for switch in ("--no-hostmem", "--hostmem"):
        result = suite.pytest("-p", "rerunfailures", switch, *options.split(), env={"BROKEN": broken})
        ends.append((result.code, result.counts, (suite.path / "events").read_text().splitlines()))
        (suite.path / "events").unlink()
    assert ends[1] == ends[0], result.out
    return result


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("failures", "reruns"), [(0, 0), (1, 1), (9, 3)])
def test_wide_fixtures_are_kept_for_the_reruns(suite, failures, reruns, is_last):
    result = run_both(suite, "--reruns=3", failures=failures, is_last=is_last)
    assert result.counts.get("rerun", 0) == reruns


@pytest.mark.parametrize(
    ("options", "marker"),
    [
        ("--reruns=2 --only-rerun=OSError", ""),
        ("--reruns=1 -p xdist -n1", ""),
        ("--reruns=1 -p no:logging -s", ""),
        ("", "@pytest.mark.flaky(reruns=1)"),
        ("", "@pytest.mark.flaky(reruns=1, condition=False)"),
    ],
)
def test_whatever_decides_on_the_rerun(suite, options, marker):
    assert run_both(suite, options, failures=9, marker=marker).counts["failed"] == 1


@pytest.mark.parametrize("failures", [0, 9])
def test_an_error_in_a_wide_teardown_is_reported_with_its_output(suite, failures):
    out = run_both(suite, "--reruns=2", failures=failures, broken="module", is_last=True).out
    assert "OSError: broken module" in out
    assert re.search(r"Captured stdout teardown -+\nprinted in .*::test_it \(teardown\)", out)
    assert re.search(r"Captured log teardown -+\n.*logged by module", out)


def test_errors_in_the_tests_own_teardown_and_a_wide_one_are_both_shown(suite):
    out = run_both(suite, "--reruns=0", failures=0, broken="function module", is_last=True).out
    assert "OSError: broken function" in out
    assert "OSError: broken module" in out
