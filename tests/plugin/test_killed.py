"""The run that dies, or would: the journal, the limit, and `hostmem isolate`."""

import json
import random
import re
import shlex
import signal
import subprocess
import sys
import time

import pytest
from harness import MiB, mib

from pytest_hostmem._storage.folders import latest_journal
from pytest_hostmem._storage.journal import read_journal

DIES = """
    import signal
    HELD = []

    @pytest.mark.parametrize("name", ["a", "b", "c", "victim", "after"])
    def test_grow(name):
        if name == "victim":
            scratch = np.ones(32 * MiB, np.uint8)
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        HELD.append(np.ones(48 * MiB, np.uint8))
"""


def test_a_killed_run_names_the_victim_and_the_holders(suite):
    suite.write(DIES)
    assert suite.pytest("--hostmem").code == -signal.SIGKILL
    report = suite.hostmem("report")
    assert "killed (fails): test_it.py::test_grow[victim]" in report.out
    assert all(f"test_grow[{name}]  in test_it.HELD[" in report.out for name in "abc")

    suite.hostmem("report", "--json", "run.json")
    run = json.loads((suite.path / "run.json").read_text())
    assert [test["outcome"] for test in run["tests"]] == ["passed"] * 3 + ["killed"]
    assert run["findings"][0]["site"]["line"] == suite.line_of("scratch =")

    assert "an earlier run died in test_it.py::test_grow[victim]" in suite.pytest("-k", "after").out
    assert "an earlier run died" not in suite.pytest("-k", "after").out


@pytest.mark.parametrize("trace", ["auto", "off"])
def test_a_kill_among_small_objects_names_the_line_that_made_them(suite, trace):
    suite.write("""
        def test_it():
            chain = None
            for _ in range(1_000_000): chain = (chain, 1)
            time.sleep(0.05)
            os.kill(os.getpid(), 9)
    """)
    assert suite.pytest("--hostmem", f"--hostmem-trace={trace}").code == -signal.SIGKILL
    (killed,) = read_journal(latest_journal(suite.path)).tests
    assert killed.peak > 48 * MiB
    late = ("time.sleep",) if trace == "off" else ()  # only the tracker can correct a poll that comes late
    assert killed.stack[0].code.startswith(("for _ in range", *late))


def test_sigkill_at_any_moment_loses_no_finished_test(suite):
    suite.write(
        """
        import os
        def pytest_runtest_logfinish(nodeid):
            with open(os.environ["FINISHED"], "a") as log:
                log.write(nodeid + "\\n")
        """,
        "conftest.py",
    )
    source = (
        "import pytest\n@pytest.mark.parametrize('n', range(600))\ndef test_it(n): bytearray(n % 12 << 20)"
    )
    suite.write(source, prelude="")
    moments = random.Random(0)
    for attempt in range(6):
        log = suite.path / f"finished-{attempt}"
        command = [sys.executable, "-m", "pytest", "-p", "hostmem", "--hostmem"]
        environment = suite.environment({"FINISHED": str(log)})
        with subprocess.Popen(command, cwd=suite.path, env=environment, stdout=subprocess.DEVNULL) as process:
            while not log.exists() and process.poll() is None:
                time.sleep(0.005)
            time.sleep(moments.uniform(0, 0.08))
            process.kill()
        run = read_journal(latest_journal(suite.path))
        assert set(log.read_text().split()) <= {test.nodeid for test in run.tests if test.outcome == "passed"}
    assert len(list((suite.path / ".hostmem").glob("run-*"))) == 5
    assert (suite.path / ".hostmem" / ".gitignore").read_text() == "*\n"


def test_a_journal_cut_anywhere_opens(suite):
    suite.write("@pytest.mark.parametrize('n', range(3))\ndef test_it(n): pass")
    suite.pytest("--hostmem")
    (file,) = latest_journal(suite.path).glob("*.jsonl")
    whole = file.read_bytes()
    for end in range(whole.index(b"\n"), len(whole), 97):
        file.write_bytes(whole[:end])
        complete = sum(line.startswith(b'{"test"') for line in whole[: end + 1].split(b"\n")[:-1])
        assert sum(test.outcome == "passed" for test in read_journal(file).tests) == complete


def test_ctrl_c_still_writes_the_reports(suite):
    suite.write("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        def test_first(): np.ones(32 * MiB, np.uint8)

        @pytest.fixture
        def data(): return np.ones(32 * MiB, np.uint8)

        @pytest.mark.hostmem(retained=0)
        def test_interrupted(data):
            results = []
            for _ in range(40):
                results.append(np.ones(MiB, np.uint8))
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(5)
    """)
    result = suite.measure("--hostmem-html=run.html")
    assert result.code == pytest.ExitCode.INTERRUPTED
    assert ([test["peak"] for test in result.tests], result.run["finished"]) == ([mib(32), mib(72)], False)
    assert (result.tests[-1]["outcome"], result.tests[-1]["retained"]) == ("interrupted", None)
    assert [each["holder"].partition("[")[0] for each in result.findings()] == ["local results"]
    assert all(abs(each["rise"]) < 8 * MiB for each in result.run["balances"])
    assert (suite.path / "run.html").exists()
    assert "died" not in suite.pytest("-k", "first").out + suite.hostmem("report").out


def test_after_ctrl_c_a_failing_sweep_still_shows_its_holder(suite):
    suite.write("""
        KEPT = []

        @pytest.mark.parametrize("n", range(6))
        def test_it(n): KEPT.append(np.ones(MiB))

        def test_interrupted(): raise KeyboardInterrupt
    """)
    assert "held by test_it.KEPT[" in suite.measure("--hostmem-strict").out


def test_the_limit_fails_the_test_and_the_sweep_goes_on(suite):
    suite.write("""
        @pytest.fixture
        def cleans_up():
            yield
            print("CLEANED")

        @pytest.mark.parametrize("count", [2, 200, 2])
        def test_it(count, cleans_up):
            shards = []
            for _ in range(count):
                try:
                    shards.append(np.ones(40 * MiB, np.uint8).copy())
                except Exception:
                    pass
    """)
    result = suite.measure("--hostmem-limit=400MiB", "-s")
    assert result.counts == {"passed": 2, "failed": 1}
    assert result.out.count("CLEANED") == 3
    assert result.finding("limit", failed=True)["site"]["line"] == suite.line_of("shards.append")
    assert "over --hostmem-limit of 400 MiB" in result.out
    assert result.tests[1]["peak"] < 1000 * 2**20


def test_the_run_stops_cleanly_when_memory_stays_over_the_limit(suite):
    suite.write("""
        KEPT = []
        @pytest.mark.parametrize("n", range(20))
        def test_it(n):
            KEPT.append(np.empty(100 * MiB, np.uint8))
            KEPT[-1].fill(1)
    """)
    result = suite.measure("--hostmem-limit=300MiB")
    assert (result.code, result.counts) == (1, {"passed": 2, "failed": 1})
    assert "stays in use, over --hostmem-limit of 300 MiB" in result.out


def test_isolate_finds_the_case_that_makes_another_blow_up(suite):
    suite.write("""
        MODE = {"copies": 1}

        @pytest.mark.parametrize("n", range(8))
        def test_x(n):
            if n == 3:
                MODE["copies"] = 4

        def test_target():
            [np.ones(40 * MiB, np.uint8) for _ in range(MODE["copies"])]
    """)
    suite.measure("-x", "--junitxml", "junit.xml")
    journal = latest_journal(suite.path)
    result = suite.hostmem("isolate", "test_it.py::test_target")
    assert result.code == 0
    assert re.search(r"\d+ MiB alone, 1[56]\d MiB after test_x\[3\]", result.out)
    assert "run 2 of about" in result.out
    assert latest_journal(suite.path) == journal

    command = shlex.split(result.out.splitlines()[-1])
    assert command[-2:] == ["test_it.py::test_x[3]", "test_it.py::test_target"]
    assert suite.measure(*command[1:]).tests[-1]["peak"] == mib(160)

    assert "do not make it larger" in suite.hostmem("isolate", "test_x[5]", journal).out
    wrong = suite.hostmem("isolate", "test_it.py::test_targt")
    assert (wrong.code, "did you mean test_it.py::test_target" in wrong.out) == (2, True)


def test_the_limit_names_the_earlier_tests_that_filled_the_process(suite):
    suite.write("""
        KEPT = []

        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            data = np.ones(40 * MiB, np.uint8)
            time.sleep(0.05)
            KEPT.append(data)
    """)
    result = suite.measure("--hostmem-limit=175MiB")
    finding = result.findings("limit")[0]
    assert (finding["holder"].partition("[")[0], "what ran earlier" in finding["message"]) == (
        "test_it.KEPT",
        True,
    )
    assert "Earlier tests hold more than this one took" in result.out.partition("= hostmem =")[0]
    assert result.findings("growth", cause="pytest") == []
