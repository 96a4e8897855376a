"""Our work is not on a test's clock, and a test that hangs still times out."""

import pytest

LIMIT = 2  # seconds

# One step of the meter takes longer than the limit, as a search of a large heap does.
SLOW_STEP = f"""
    import time
    from pytest_hostmem._capture.meter import Meter

    def slow(self, *arguments, step=Meter.{{step}}):
        if {{when}}:
            Meter.{{step}} = step
            time.sleep({LIMIT} + 0.2)
            open("slowed", "w").close()
        return step(self, *arguments)

    def pytest_collection_finish(): Meter.{{step}} = slow
"""
AFTER_A_TEST = SLOW_STEP.format(step="close", when="arguments[0].request.group")
AFTER_A_SETUP = SLOW_STEP.format(step="close", when="not arguments[0].request.group")
BEFORE_A_TEARDOWN = SLOW_STEP.format(step="pause", when="__import__('test_it').CALLED")

TESTS = """
    CALLED = []

    @pytest.fixture(scope="module")
    def wide():
        yield np.ones(MiB)
        {teardown}

    {marker}
    def test_it(request):
        request.getfixturevalue("wide")
        CALLED.append(np.ones(MiB))
        {call}
"""

SIGNAL = f"-p timeout --timeout={LIMIT}"
THREAD = f"-p timeout -o timeout={LIMIT} -o timeout_method=thread"
WATCHDOG = f"-o faulthandler_timeout={LIMIT} -o faulthandler_exit_on_timeout=true"
TIMERS = [
    pytest.param(SIGNAL, id="signal"),
    pytest.param(THREAD, id="thread"),
    pytest.param(
        WATCHDOG,
        id="faulthandler",
        marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="it can exit since pytest 9"),
    ),
]


def run(suite, slow_step, options, *, marker="", call="", teardown=""):
    suite.write(slow_step, "conftest.py")
    suite.write(TESTS.format(marker=marker, call=call, teardown=teardown))
    result = suite.pytest("--hostmem", *options.split(), timeout=60)
    assert (suite.path / "slowed").exists(), result.out
    return result


@pytest.mark.parametrize("options", TIMERS)
@pytest.mark.parametrize("slow_step", [AFTER_A_TEST, AFTER_A_SETUP], ids=["test", "setup"])
def test_a_slow_step_takes_none_of_the_tests_time(suite, slow_step, options):
    result = run(suite, slow_step, options)
    assert (result.code, result.counts) == (0, {"passed": 1}), result.out


@pytest.mark.parametrize("options", TIMERS)
def test_a_teardown_that_hangs_after_a_slow_step_times_out(suite, options):
    result = run(suite, BEFORE_A_TEARDOWN, options, teardown="time.sleep(600)")
    assert result.code == 1
    assert "Timeout" in result.out
    assert "in wide" in result.out or ">       time.sleep(600)" in result.out


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_a_call_that_hangs_after_a_slow_step_times_out_by_its_marker(suite, method):
    marker = f"@pytest.mark.timeout({LIMIT}, method={method!r}, func_only=True)"
    result = run(suite, AFTER_A_SETUP, "-p timeout", marker=marker, call="time.sleep(600)")
    assert result.code == 1
    assert "Timeout" in result.out
    assert "time.sleep(600)" in result.out


@pytest.mark.parametrize("options", TIMERS)
def test_a_step_gives_the_test_no_time_back(suite, options):
    most = f"time.sleep({0.7 * LIMIT})"
    suite.write(TESTS.format(marker="", call=most, teardown=most))
    result = suite.pytest("--hostmem", *options.split())
    assert result.code == 1
    assert "Timeout" in result.out


def test_a_watchdog_that_was_cancelled_stays_so(suite):
    call = "__import__('faulthandler').cancel_dump_traceback_later()"
    suite.write(TESTS.format(marker="", call=call, teardown=f"time.sleep({LIMIT} + 0.5)"))
    result = suite.pytest("--hostmem", "-o", f"faulthandler_timeout={LIMIT}")
    assert result.counts == {"passed": 1}
    assert "Timeout" not in result.out


@pytest.mark.parametrize("options", TIMERS)
def test_a_step_that_is_stuck_times_out_in_the_end(suite, options):
    suite.write(
        """
        import time
        from pytest_hostmem._host import signals
        signals.LONGEST_HOLD = 0.1
        from pytest_hostmem._capture.meter import Meter

        def stuck(*arguments, close=Meter.close):
            Meter.close = close
            time.sleep(600)

        def pytest_collection_finish(): Meter.close = stuck
        """,
        "conftest.py",
    )
    suite.write(TESTS.format(marker="", call="", teardown=""))
    result = suite.pytest("--hostmem", *options.split(), timeout=60)
    assert result.code == 1
    assert "Timeout" in result.out
