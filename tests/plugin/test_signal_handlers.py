"""The exception of a signal's handler reaches the user, though the signal came while our code ran."""

import subprocess
import sys

import pytest
from harness import mib

SIGNAL_IN_A_STEP = """
    import signal
    from pytest_hostmem._capture.meter import Meter

    def handler(number, frame): raise {error}
    signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    def signalled(self, *arguments, step=Meter.{step}):
        request = getattr(arguments[0], "request", arguments[0])
        if {when}:
            Meter.{step} = step
            signal.raise_signal(signal.{number})
        return step(self, *arguments)

    {hook}Meter.{step} = signalled
"""
TESTS = """
    KEPT = []

    @pytest.fixture(scope="module")
    def wide(): return np.ones(MiB)

    @pytest.mark.hostmem(peak="1 GiB")
    def test_first(wide): KEPT.append(np.ones(MiB))

    def test_second(wide): np.ones(32 * MiB, np.uint8)
"""


def run(suite, step, when, *, error="TimeoutError('too late')", number="SIGTERM", in_collection=False):
    hook = "" if in_collection else "def pytest_collection_finish(): "
    source = SIGNAL_IN_A_STEP.format(step=step, when=when, error=error, number=number, hook=hook)
    suite.write(source, "conftest.py")
    suite.write(TESTS)
    return suite.measure()


@pytest.mark.parametrize(
    ("step", "when", "passed"),
    [
        pytest.param("open", "request.group", 1, id="before a test"),
        pytest.param("open", "not request.group", 1, id="before a wide fixture"),
        pytest.param("close", "not request.group", 1, id="after a wide fixture"),
        pytest.param("close", "request.group", 2, id="after a test"),
    ],
)
def test_it_is_an_error_of_that_test_and_the_next_is_measured(suite, step, when, passed):
    result = run(suite, step, when)
    assert result.counts == {"passed": passed, "errors": 1}
    assert "ERROR test_it.py::test_first - TimeoutError: too late" in result.out
    assert result.test("test_second")["peak"] == mib(32)
    assert result.run["warnings"] == []


def test_an_exit_from_a_handler_is_an_error_as_it_is_in_a_test(suite):
    result = run(suite, "close", "request.group", error="SystemExit(15)")
    assert "ERROR test_it.py::test_first - SystemExit: 15" in result.out


def test_during_collection_it_is_that_files_error(suite):
    result = run(suite, "close", "True", in_collection=True)
    assert "ERROR test_it.py - TimeoutError: too late" in result.out


def test_ctrl_c_ends_the_run_and_the_finished_test_counts(suite):
    result = run(suite, "close", "request.group", number="SIGINT")
    assert (result.code, result.counts) == (pytest.ExitCode.INTERRUPTED, {"passed": 1})
    assert result.test("test_first")["retained"] == mib(8)


@pytest.mark.parametrize(
    ("module", "function"),
    [("controller", "judge"), ("fit.admission", "Gate._admit")],
    ids=["judging", "waiting"],
)
def test_outside_any_test_it_ends_the_run(suite, module, function):
    suite.write(
        f"""
        import signal
        from pytest_hostmem._plugin import {module.partition(".")[0]}
        import pytest_hostmem._plugin.{module}

        def handler(number, frame): raise TimeoutError("too late")
        signal.signal(signal.SIGTERM, handler)
        {module}.{function} = lambda *arguments, **options: signal.raise_signal(signal.SIGTERM)
        """,
        "conftest.py",
    )
    suite.write("def test_it(): pass")
    command = [sys.executable, "-m", "pytest", "-p", "hostmem", "--hostmem-fit=64GiB"]
    done = subprocess.run(command, cwd=suite.path, env=suite.environment(), capture_output=True, text=True)
    assert done.returncode != 0
    assert "TimeoutError: too late" in done.stdout + done.stderr


@pytest.mark.skipif(sys.version_info < (3, 12), reason="older Pythons have no hook of ours before a fork")
@pytest.mark.parametrize("place", ["forks._hold_if_alone", "forks.stop_threads[0]"])
def test_a_signal_in_a_forks_hook_is_raised_by_the_fork_in_the_parent_alone(suite, place):
    suite.write(f"""
        import signal
        from pytest_hostmem._host import forks, threads

        def handler(number, frame): raise TimeoutError

        def signalled(step={place}):
            {place} = step
            signal.raise_signal(signal.SIGTERM)
            return step()

        def test_it():
            signal.signal(signal.SIGTERM, handler)
            {place} = signalled
            running = len(threads.running)
            with pytest.raises(TimeoutError):
                if os.fork() == 0:
                    os._exit(7 if signal.getsignal(signal.SIGTERM) is handler else 1)
                time.sleep(30)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
            assert signal.getsignal(signal.SIGTERM) is handler
            assert len(threads.running) == running > 0
    """)
    result = suite.measure("-W", "error", env={"OPENBLAS_NUM_THREADS": "1"})
    assert result.counts == {"passed": 1}, result.out
