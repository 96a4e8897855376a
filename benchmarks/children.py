"""What following costs a test with child processes: wall time, and CPU time of the whole family.

Its arguments go to pytest, as in `-k epoch`.
"""

import collections
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

ROUNDS = 3
REPEATS = 4  # in a round, of which the first warms up
MODES = {
    "Plain pytest": [],
    "Polled": ["--hostmem", "-o", "hostmem_follow_children=false"],
    "Followed": ["--hostmem"],
}


def cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


CLOCKS = {"Wall time": time.perf_counter, "CPU time": cpu_seconds}


def spawned():
    subprocess.run([sys.executable, "-c", "pass"], check=True)


def forked():
    import multiprocessing

    process = multiprocessing.get_context("fork").Process(target=int)
    process.start()
    process.join()


def epoch():
    import torch

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 1024

        def __getitem__(self, index):
            return torch.randn(3, 224, 224).clamp(0, 1)

    for _ in torch.utils.data.DataLoader(Images(), batch_size=16, num_workers=4):
        pass


WORKLOADS = {
    "a spawned child": (spawned, 30),
    "a forked child": (forked, 50),
    "an epoch, 4 workers": (epoch, 1),
}


@pytest.mark.parametrize("repeat", range(REPEATS))
@pytest.mark.parametrize("name", WORKLOADS)
def test_work(name, repeat):
    """Each is a test of its own, since children are cheaper to watch below a peak that is already known."""
    work, count = WORKLOADS[name]
    began = [clock() for clock in CLOCKS.values()]
    for _ in range(count):
        work()
    if repeat:
        with open("costs.tsv", "a") as costs:
            for (kind, clock), start in zip(CLOCKS.items(), began, strict=True):
                print(f"{kind} of {name}", (clock() - start) / count, sep="\t", file=costs)


def costs_with(options):
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            f"--rootdir={folder}",
            *options,
            *sys.argv[1:],
            __file__,
        ]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return [line.split("\t") for line in Path(folder, "costs.tsv").read_text().splitlines()]


if __name__ == "__main__":
    costs = collections.defaultdict(list)
    for _ in range(ROUNDS):
        for mode, options in MODES.items():
            for name, seconds in costs_with(options):
                costs[name, mode].append(float(seconds) * 1000)
    print(f"| Median | {' | '.join(MODES)} |\n| --- | --- | --- | --- |")
    for name in sorted({name for name, _ in costs}):
        cells = (f"{statistics.median(costs[name, mode]):.1f} ms" for mode in MODES)
        print(f"| {name} | {' | '.join(cells)} |")
