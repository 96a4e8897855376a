"""What the plugin costs on a GPU, as ratios to plain pytest. Needs torch for CUDA and transformers; CuPy is optional.

    python benchmarks/cuda.py [ROUNDS]

A round starts one process for each mode. They wait inside the same test and take turns at its loop, on the
same core, so that neither start-up nor a drift in the machine's speed gets into the ratio.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from launch import header, project, row
from overhead import ratios_of, taking_turns

MODES = {"plain": [], "--hostmem": ["--hostmem"], "--hostmem-cuda": ["--hostmem-cuda"]}
TARGETS = {
    "small torch kernel launches": ("--hostmem-cuda", 1.05),
    "torch .item()": ("--hostmem-cuda", 1.25),
    "small CuPy allocations": ("--hostmem", 1.15),
}
TURNS = 15
GPT2_SWEEP = Path(__file__).with_name("gpt2_sweep.py")
SWEEP_TARGET = 1.08

LOOPS = """
import os, sys, time
import pytest, torch

def take_turns(name, step, count):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # this thread alone
    print("\\nloop:", name, flush=True)
    while sys.stdin.readline() == "go\\n":
        began = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        print("\\nseconds:", (time.perf_counter() - began) / count, flush=True)

def test_start():
    torch.ones(1, device="cuda").add_(1).item()

def test_launches():
    tensor = torch.ones(1024, device="cuda")
    take_turns("small torch kernel launches", lambda: tensor.add_(1), 10_000)

def test_allocating_launches():
    tensor = torch.ones(1024, device="cuda")
    take_turns("the same, each with a new tensor", lambda: tensor + 1, 10_000)

def test_item():
    take_turns("torch .item()", torch.ones(1, device="cuda").item, 6_000)

def test_fill_cupys_cache():
    pytest.importorskip("cupy").ones(1 << 24) + 1

def test_cupy():
    array = pytest.importorskip("cupy").ones(1024)
    take_turns("small CuPy allocations", lambda: array + 1, 4_000)
"""


class Contestant:
    def __init__(self, folder: Path, options: list[str]) -> None:
        self._output: list[str] = []
        self._process = subprocess.Popen(
            [sys.executable, "-m", "pytest", "-qs", "-p", "hostmem", *options],
            cwd=folder,
            env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def tell(self, word: str) -> None:
        print(word, file=self._process.stdin, flush=True)

    def hear(self, label: str) -> str | None:
        """None once its tests have passed."""
        for line in self._process.stdout:
            self._output.append(line)
            if line.startswith(label):
                return line.removeprefix(label).strip()
        if self._process.wait() != 0:
            sys.exit("".join(self._output))
        return None


def one_round(folder: Path) -> dict[str, dict[str, float]]:
    """The median seconds of a step, by loop and mode."""
    contestants = {mode: Contestant(folder, options) for mode, options in MODES.items()}
    medians = {}
    while loop := [each.hear("loop:") for each in contestants.values()][0]:  # noqa: RUF015 (all must get there)
        seconds = {mode: [] for mode in MODES}
        for _ in range(TURNS):
            for mode, contestant in contestants.items():
                contestant.tell("go")
                seconds[mode].append(float(contestant.hear("seconds:")))
        medians[loop] = {mode: statistics.median(turns) for mode, turns in seconds.items()}
        for contestant in contestants.values():
            contestant.tell("next")
    return medians


def model_sweep(rounds: int) -> None:
    with project(GPT2_SWEEP.read_text(), own_options=["--hostmem-strict"]) as suite:
        if suite.run("--hostmem").code:
            sys.exit("The sweep has a failure or a finding.")
        launches = taking_turns(suite, {"plain": rounds, "--hostmem": rounds})
    plain, ratios = [launch.seconds for launch in launches["plain"]], ratios_of(launches, "--hostmem")
    ratio = statistics.median(ratios)
    header("A whole run on the GPU", "Suite", "Plain", "--hostmem", "Target", "")
    measured = f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    verdict = "met" if ratio <= SWEEP_TARGET else "MISSED"
    row(
        "70 tests of a small GPT-2",
        f"{statistics.median(plain):.1f} s",
        measured,
        f"{SWEEP_TARGET}x",
        verdict,
    )


def loops(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "test_loops.py").write_text(LOOPS)
        results = [one_round(Path(name)) for _ in range(rounds)]
    header("A loop on the GPU", "Loop", "Plain", "--hostmem", "--hostmem-cuda", "Target", "")
    for loop in results[0]:
        cells = [f"{statistics.median(result[loop]['plain'] for result in results) * 1e6:.1f} µs"]
        verdict = ("", "")
        for mode in ("--hostmem", "--hostmem-cuda"):
            ratios = [result[loop][mode] / result[loop]["plain"] for result in results]
            ratio = statistics.median(ratios)
            cells.append(f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
            if (target := TARGETS.get(loop)) and target[0] == mode:
                verdict = (f"{target[1]:.2f}x with {mode}", "met" if ratio <= target[1] else "MISSED")
        row(loop, *cells, *verdict)


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 7
    loops(rounds)
    model_sweep(min(rounds, 3))
