"""Kills pytest at random moments, and counts the finished tests that its journal lost. Exits with 1 if any."""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import time

from launch import MODES, header, project, row

from pytest_hostmem._storage.folders import FOLDER, latest_journal
from pytest_hostmem._storage.journal import read_journal

# The witness is pytest's own word that a test has finished, in one write that a kill cannot cut.
CONFTEST = """
import os
LOG = os.open("finished", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
def pytest_runtest_logfinish(nodeid):
    os.write(LOG, f"{nodeid}\\n".encode())
"""
SWEEP = """
    @pytest.mark.parametrize("n", range(1000))
    def test_it(n):
        bytearray(n % 12 * MiB)

    def test_waits_for_the_kill():
        time.sleep(60)
"""
LONGEST_WAIT = 0.3  # seconds after the first test; each test takes a few milliseconds


def kill_once(folder, delay):
    """Returns the tests that finished, and the run that the journal gives."""
    log = folder / "finished"
    log.write_text("")
    shutil.rmtree(folder / FOLDER, ignore_errors=True)  # so that no earlier journal can stand in
    command = [sys.executable, "-m", "pytest", "-q", *MODES["--hostmem"]]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
        while not log.stat().st_size and process.poll() is None:
            time.sleep(0.002)
        time.sleep(delay)
        process.kill()
    if process.returncode != -signal.SIGKILL:
        raise RuntimeError(f"pytest ended by itself, with {process.returncode}")
    return set(log.read_text().split()), read_journal(latest_journal(folder))


def kills(count, seed=0):
    """Prints the table, and returns how many tests were lost."""
    moments = random.Random(seed)
    finished = lost = inside = 0
    with project(SWEEP) as suite:
        (suite.path / "conftest.py").write_text(CONFTEST)
        for _ in range(count):
            witnessed, run = kill_once(suite.path, moments.uniform(0, LONGEST_WAIT))
            finished += len(witnessed)
            lost += len(witnessed - {test.nodeid for test in run.tests if test.outcome == "passed"})
            inside += any(test.outcome == "killed" for test in run.tests)
    header("Kills at random moments", "Kills", "Inside a test", "Finished tests", "Lost")
    row(*(f"{number:,}" for number in (count, inside, finished, lost)))
    return lost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=1000, help="default: 1000")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    return int(kills(options.count, options.seed) > 0)


if __name__ == "__main__":
    sys.exit(main())
