"""A child's own record tells of what no poll saw. The polls are switched off, as a busy machine can have it."""

import pytest
from harness import MiB, Suite, import_extension, mib

import_extension()

NO_POLLS = """
    from pytest_hostmem._capture.outside import OutsideWatch
    OutsideWatch.poll_children_if_due = lambda self, window: 1.0
"""

WORK = """
    import multiprocessing

    FORK = multiprocessing.get_context("fork")

    def run(work, seconds=0):
        def work_and_wait():
            result = work()
            is_done.set()
            time.sleep(100)

        is_done = FORK.Event()
        (process := FORK.Process(target=work_and_wait)).start()
        is_done.wait()
        time.sleep(seconds)
        process.terminate()
        process.join()

    def fill():
        return np.ones(300 * MiB, "u1")  # fills
"""

SUITE = """
    def test_frees():
        run(lambda: fill().size)

    def test_stays_below():
        run(lambda: np.ones(40 * MiB, "u1").size)

    @pytest.mark.hostmem(children="200 MiB")
    def test_children():
        run(fill)

    def test_unbudgeted():
        run(fill)

    @pytest.mark.hostmem(copy="20 MiB")
    def test_copy():
        data = np.ones(40 * MiB, "u1")
        run(lambda: data.copy())

    @pytest.mark.hostmem(children="400 MiB", copy="20 MiB")
    def test_has_room():
        run(fill)
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("suite"))
    suite.write(NO_POLLS, "conftest.py")
    suite.write(WORK + SUITE)
    result = suite.measure("--hostmem-limit=250MiB")
    result.line_of = suite.line_of
    return result


def test_the_limit_fails_a_test_whose_childs_record_passed_it(result):
    finding = result.finding("limit")
    assert (finding["subject"], finding["failed"]) == ("test_it.py::test_frees", True)
    assert (finding["bytes"], finding["site"]["line"]) == (mib(300), result.line_of("# fills"))


@pytest.mark.parametrize("key", ["children", "copy"])
def test_a_budget_that_a_killed_childs_last_block_may_break_is_not_measured(result, key):
    finding = result.finding("budget", budget=key)
    assert (finding["subject"], finding["failed"]) == (f"test_it.py::test_{key}", True)
    assert "was ended before a poll saw" in finding["message"]


def test_without_a_budget_its_peak_is_a_lower_bound(result):
    assert "children" in result.test("test_unbudgeted")["lower_bounds"]


@pytest.mark.parametrize("name", ["stays_below", "has_room"])
def test_what_has_room_for_it_all_passes(result, name):
    assert result.test(f"test_{name}")["outcome"] == "passed", result.out


def test_a_reservation_that_polls_have_seen_untouched_does_not_count(suite):
    suite.write(
        WORK
        + """
    @pytest.mark.hostmem(children="100 MiB")
    def test_it():
        run(lambda: np.zeros(300 * MiB, "u1"), seconds=2)
    """
    )
    (test,) = suite.measure().tests
    assert (test["outcome"], test["children_peak"] < 50 * MiB) == ("passed", True)
