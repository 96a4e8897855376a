"""Measures --hostmem-fit and `hostmem plan` against their targets, in a few minutes. Exits with 1 on a miss."""

import argparse
import contextlib
import itertools
import os
import random
import select
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from launch import MiB, header, project, row

from pytest_hostmem._fit.history import need_of
from pytest_hostmem._fit.plan import make_plan
from pytest_hostmem._fit.policy import HEADROOM
from pytest_hostmem._fit.replay import Case, replay
from pytest_hostmem._storage.files import load_run

CAP = 420 * MiB
MIXED = """
    def work(mib, seconds):
        block = b"x" * (mib * MiB)
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass

    @pytest.mark.hostmem(expected=lambda mib: mib * MiB)
    @pytest.mark.parametrize("seed", range(4))
    @pytest.mark.parametrize("mib", [240, 8, 16, 32, 24, 48])
    def test_mixed(mib, seed):
        work(mib, 0.15)  # or starting the workers would be most of the run
"""
# A third has a marker, and the rest is predicted from the journal of the round before.
ROOMY = """
    @pytest.mark.hostmem(expected=lambda mib: mib * MiB)
    @pytest.mark.parametrize("mib", [1, 8, 16, 32])
    @pytest.mark.parametrize("seed", range(15))
    def test_marked(mib, seed):
        assert (b"x" * (mib * MiB)).count(b"y") == 0

    @pytest.mark.parametrize("mib", [0, 1, 8, 16])
    @pytest.mark.parametrize("seed", range(30))
    def test_unmarked(mib, seed):
        assert (b"x" * (mib * MiB)).count(b"y") == 0
"""
TWO = ("-p", "xdist", "-n2")
TURN = 0.1  # seconds
WORKERS, TESTS, IDLE = 64, 100_000, 200 * MiB


class Watched(NamedTuple):
    seconds: float
    peak: int


def start(suite, *options, **how):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "hostmem", *options]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every run would time the compiler
    return psutil.Popen(command, cwd=suite.path, env=environment, stdout=subprocess.PIPE, text=True, **how)


def finish(process):
    output = process.communicate()[0]
    if process.returncode or "skipped" in output:
        raise RuntimeError(output[-3000:])


def raced(runs):
    """The seconds of each (suite, option). They take turns, so that a drift in the machine's speed hits all alike."""
    seconds, processes, running = [0.0] * len(runs), {}, dict(enumerate(runs))
    try:
        while running:
            for index, (suite, option) in list(running.items()):
                began = time.perf_counter()
                if index not in processes:
                    processes[index] = start(suite, *TWO, option, process_group=0)
                if has_ended_in_its_turn(processes[index]):
                    finish(processes.pop(index))
                    del running[index]
                seconds[index] += time.perf_counter() - began
    finally:
        for process in processes.values():
            os.killpg(process.pid, signal.SIGKILL)
    return seconds


def has_ended_in_its_turn(process):
    ending = os.pidfd_open(process.pid)
    os.killpg(process.pid, signal.SIGCONT)
    has_ended = bool(select.select([ending], [], [], TURN)[0])
    os.close(ending)
    if not has_ended:
        os.killpg(process.pid, signal.SIGSTOP)
    return has_ended


def watched(suite, *options):
    """The peak is read from outside, so that the plugin is not its own judge."""
    began, process, peak = time.perf_counter(), start(suite, *options), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            sizes = [each.memory_info() for each in (process, *process.children(recursive=True))]
            peak = max(peak, sum(size.rss - size.shared for size in sizes))
        time.sleep(0.02)
    finish(process)
    return Watched(time.perf_counter() - began, peak)


def judged(what, figure, target, is_met):
    row(what, figure, target, "met" if is_met else "MISSED")
    return is_met


def under_the_cap(suite, unmanaged, single, runs):
    fitted = [watched(suite, *TWO, f"--hostmem-fit={CAP}") for _ in range(runs)]
    under, most = sum(run.peak <= CAP for run in fitted), max(run.peak for run in fitted)
    ratio = statistics.median(run.seconds for run in fitted) / single.seconds
    past = unmanaged.peak / CAP
    yield judged("Unmanaged `-n2`, over the cap", f"{past:.2f}x", "over 1.25x", past > 1.25)
    yield judged("Runs under the cap", f"{under} of {runs}, at most {most / CAP:.2f}x", "all", under == runs)
    yield judged("Time over a single process", f"{ratio:.2f}x", "under 1x", ratio < 1)
    yield close_to("`plan`'s peak, with `--hostmem-fit`", suite, CAP, "fitted", fitted[0].peak)


def close_to(what, suite, memory, option, peak):
    predicted = getattr(make_plan(load_run(suite.path / "single.json"), memory, cores=2), option).peak
    return within(what, predicted, peak)


def within(what, figure, truth):
    return judged(what, f"{figure / truth - 1:+.1%}", "within 15%", abs(figure / truth - 1) <= 0.15)


def with_room(rounds):
    with project(ROOMY) as one, project(ROOMY) as other:
        runs = [(one, "--hostmem"), (other, f"--hostmem-fit={psutil.virtual_memory().total}")]
        raced(runs)  # compiles, and leaves a journal
        # Each goes first in turn.
        pairs = [raced(runs[::way])[::way] for way in itertools.islice(itertools.cycle((1, -1)), rounds)]
    ratios = [fitted / measured for measured, fitted in pairs]
    ratio = statistics.median(ratios)
    figure = f"{ratio:.3f}x (rounds: {min(ratios):.2f}x to {max(ratios):.2f}x)"
    return judged("With room for all, over `--hostmem -n2`", figure, "1.03x", ratio <= 1.03)


def replayed(run):
    """Sweeps of the recorded cases, each at a scale of its own, so that the largest need 16 times as much."""
    chance, recorded = random.Random(0), [test for test in run.tests if need_of(test) is not None]
    cases = []
    while len(cases) < TESTS:
        scale, first = 2 ** chance.uniform(-4, 4), chance.randrange(len(recorded))
        cases += [
            Case(test.nodeid, round(scale * need_of(test)), test.duration * scale**0.5, IDLE)
            for test in recorded[first : first + 100]
        ]
    cases = cases[:TESTS]
    largest, by_cores = max(case.need for case in cases), sum(case.seconds for case in cases) / WORKERS
    for times in (2, 16):
        room = times * largest
        cap = room + WORKERS * (IDLE + HEADROOM)
        played = replay(cases, WORKERS, cap=cap, batches=False)
        ratio = played.seconds / max(by_cores, sum(case.need * case.seconds for case in cases) / room)
        yield judged(
            f"{WORKERS} workers, {TESTS:,} tests, room for {times} of the largest",
            f"{played.peak / cap:.3f}x the cap, {ratio:.2f}x the least time",
            "1x, 1.15x",
            played.peak <= cap and ratio <= 1.15 and not played.refused,
        )


def measure(runs, rounds, recorded=None):
    """Prints the table, and returns whether every target was met."""
    header("Fitting the machine", "What", "Measured", "Target", "")
    with project(MIXED) as suite:
        single = watched(suite, "--hostmem-json=single.json")
        unmanaged = watched(suite, *TWO, "--hostmem-json=two.json")
        results = [
            within("The run's peak, as reported", load_run(suite.path / "two.json").peak, unmanaged.peak),
            *under_the_cap(suite, unmanaged, single, runs),
            close_to("`plan`'s peak, unmanaged", suite, 4 * CAP, "measured", unmanaged.peak),
            with_room(rounds),
            *replayed(load_run(recorded or suite.path / "single.json")),
        ]
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="under the cap (default: 20)")
    parser.add_argument("--rounds", type=int, default=12, help="with room for everything (default: 12)")
    parser.add_argument("--recorded", type=Path, metavar="FILE", help="replay this saved run's peaks")
    options = parser.parse_args()
    return int(not measure(options.runs, options.rounds, options.recorded))


if __name__ == "__main__":
    sys.exit(main())
