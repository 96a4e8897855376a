"""The run's peak, on the page."""

from browsing import in_mib, traces, words
from harness import MiB
from records import HOSTILE, case, run_of

from pytest_hostmem._fit.peak import with_peak
from pytest_hostmem._model.machine import WorkerRecord


def two_workers(name="test_b", host="here"):
    tests = case("test_a", 500, worker="gw0"), case(name, 400, worker="gw1")
    workers = tuple(
        WorkerRecord(test.worker, host, 1.8e9 - 1, 30 * MiB, 100 * MiB, 1024 * MiB) for test in tests
    )
    return with_peak(run_of(*tests, workers=workers))


def test_the_timeline_shows_the_total_against_the_cap_and_who_was_running(show):
    page = show(two_workers())
    lines = traces(page, "Host memory of all processes on here")
    assert max(in_mib(lines["all processes"]["y"])) == 30 + 200 + 900
    assert in_mib(lines["--hostmem-fit"]["y"]) == [1024, 1024]
    assert "during test_it.py::test_a, test_it.py::test_b warning: that is 106 MiB over" in words(
        page.locator("#run-peak")
    )


def test_names_stay_text(show):
    page = show(two_workers(HOSTILE, HOSTILE))
    assert "<b>bold</b>" in words(page.locator("#run-peak"))
    assert page.locator("#timeline img, #timeline b").count() == 0
