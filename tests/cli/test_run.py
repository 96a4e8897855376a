"""`hostmem run`: the program behaves as under `python`, and is measured as one test."""

import json
import signal
import subprocess
import sys

import pytest
from harness import PRELUDE, mib

SCRIPT = """
    import numpy as np
    from pytest_hostmem import region
    MiB = 1 << 20

    def comp_pcc(a, b):
        return np.corrcoef(a, b)[0, 1]

    golden = np.arange(4 * MiB, dtype=np.float32)
    with region("download"):
        out = golden.copy()
    assert comp_pcc(golden, out) > 0.99
"""

INTROSPECTIVE = """
    import atexit, pickle, sys, threading
    import sibling

    class Point: pass

    def later():
        threading.main_thread().join()
        print("thread", pickle.dumps(Point()))

    print(sys.argv, sys.path[0], sys.stdin.read(), sys.stdout.errors, "pytest" in sys.modules)
    print(__name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
    atexit.register(lambda: print("exit handler", sys.modules["__main__"].Point))
    threading.Thread(target=later).start()
"""


def python(suite, *arguments):
    """The exit code, stdout, and stderr before the summary; then the summary."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=suite.path,
        env=suite.environment(),
        input="typed",
        capture_output=True,
        text=True,
        timeout=120,
    )
    own, _, summary = done.stderr.partition(" hostmem ".center(160, "=") + "\n")
    return (done.returncode, done.stdout, own), summary


def assert_as_under_python(suite, *arguments):
    measured, summary = python(suite, "-m", "pytest_hostmem", "run", "--json", "run.json", *arguments)
    assert measured == python(suite, *arguments)[0]
    assert summary.count("1 test measured") == 1
    return measured, saved_test(suite)


def saved_test(suite):
    (test,) = json.loads((suite.path / "run.json").read_text())["tests"]
    return test


@pytest.mark.parametrize("program", ["-m app.__main__", "app/__main__.py", "app"])
def test_a_program_sees_what_it_would_under_python(suite, program):
    suite.write(INTROSPECTIVE, "app/__main__.py")
    suite.write("", "sibling.py" if "-m" in program else "app/sibling.py")
    arguments = ["--json", "x", "-v", "--h", "--", "-m", "--version"]
    (code, out, _), test = assert_as_under_python(suite, *program.split(), *arguments)
    assert (code, test["outcome"], test["nodeid"]) == (0, "passed", program.split()[-1])
    assert "exit handler <class '__main__.Point'>" in out


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('bad input')", 1),
        ("def f(): 1 / 0\nf()", 1),
        ("def f(:", 1),
        ("import os, sys\nos.chdir('/'); sys.stdout.close(); sys.stderr = None", 0),
        ("import os\nif os.fork(): os.wait()", 0),
    ],
)
def test_its_end_is_its_own(suite, source, code):
    suite.write(source, "script.py")
    measured, test = assert_as_under_python(suite, "script.py")
    assert (measured[0], test["outcome"]) == (code, "failed" if code else "passed")


@pytest.mark.parametrize("program", ["script.py", "-m script"])
def test_the_reports_name_its_lines_and_regions(suite, program):
    suite.write(SCRIPT, "script.py")
    result = suite.hostmem("run", "--json", "run.json", "--html", "out/run.html", *program.split())
    assert (
        f"comparison  script.py:{suite.line_of('assert', 'script.py')}  comp_pcc(golden, out)" in result.out
    )
    test = saved_test(suite)
    sites = {site["category"]: site for site in test["sites"]}
    assert [sites[name]["bytes"] for name in ("comparison", "download", "input")] == [
        mib(128),
        mib(16),
        mib(16),
    ]
    assert not sites["input"]["callers"]
    # A sample can fall on one of the script's small objects, such as the table of its globals.
    large = [holder for holder in test["holders"] if holder["bytes"] > 1 << 20]
    assert {holder["path"] for holder in large} == {"__main__.golden", "__main__.out"}
    assert (suite.path / "out" / "run.html").exists()
    peak = json.loads((suite.path / "run.json").read_text())["peak"]
    assert peak - test["host_start"] - test["warmup"] == mib(160)
    assert "the run's host peak was" in result.out
    assert "comp_pcc(golden, out)" in suite.hostmem("report").out  # from its journal


def test_a_module_that_is_not_found_replaces_no_report(suite):
    arguments = ("-m", "pytest_hostmem", "run", "--json", "run.json", "-m", "nowhere")
    assert python(suite, *arguments) == python(suite, "-m", "nowhere")
    assert not (suite.path / "run.json").exists()


def test_a_killed_script_leaves_a_journal(suite):
    suite.write(
        PRELUDE + "big = np.ones(200 * MiB, np.uint8)\ntime.sleep(0.5)\nos.kill(os.getpid(), 9)", "script.py"
    )
    assert suite.hostmem("run", "script.py").code == -signal.SIGKILL
    report = suite.hostmem("report").out
    assert "killed (fails): script.py" in report
    assert f"script.py:{suite.line_of('big =', 'script.py')}" in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a script"),
        ("nowhere.py", "cannot read nowhere.py: No such file"),
        ("--json script.py data.txt", "--json: script.py is not a report"),
        ("--html script.py/run.html script.py", "cannot write"),
        ("--json . script.py", "is a folder"),
        ("--captures kept --trace off script.py", "there is none"),
    ],
)
def test_a_wrong_call_is_refused_before_the_program_starts(suite, arguments, message):
    suite.write("print('started')", "script.py")
    result = suite.hostmem("run", *arguments.split())
    (line,) = result.out.splitlines()
    assert result.code == 2
    assert message in line
