"""What following costs a test with child processes: CPU time of the whole family, with and without it."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 2


def cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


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


def test_all():
    costs = {}
    for name, (work, count) in WORKLOADS.items():
        work()
        began = cpu_seconds()
        for _ in range(count):
            work()
        costs[name] = (cpu_seconds() - began) / count
    Path("costs.json").write_text(json.dumps(costs))


def least_costs(*options):
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "pytest", "-q", f"--rootdir={folder}", *options, __file__]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            rounds.append(json.loads(Path(folder, "costs.json").read_text()))
    return {name: min(each[name] for each in rounds) for name in WORKLOADS}


if __name__ == "__main__":
    columns = [
        least_costs(),
        least_costs("--hostmem", "-o", "hostmem_follow_children=false"),
        least_costs("--hostmem"),
    ]
    print("| CPU time of | Plain pytest | Polled | Followed |\n| --- | --- | --- | --- |")
    for name in WORKLOADS:
        print(f"| {name} | {' | '.join(f'{costs[name] * 1000:.1f} ms' for costs in columns)} |")
