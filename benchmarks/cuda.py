"""What the plugin costs on a GPU, as ratios to plain pytest. Needs torch for CUDA; CuPy is optional.

    python benchmarks/cuda.py [ROUNDS]

Each round runs every mode in a fresh process, one after the other. A loop's time is the median of its
repeats inside the test, so that start-up does not dilute the ratio.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MODES = {"plain": [], "--hostmem": ["--hostmem"], "--hostmem-cuda": ["--hostmem-cuda"]}
TARGETS = {"torch launches": 1.05, "torch .item()": 1.25}  # for --hostmem-cuda

LOOPS = """
import json, statistics, time
import pytest, torch

TIMES = {}

def measure(name, step, count):
    repeats = []
    for _ in range(9):
        began = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        repeats.append((time.perf_counter() - began) / count)
    TIMES[name] = statistics.median(repeats)
    with open("times.json", "w") as file:
        json.dump(TIMES, file)

def test_start():
    torch.ones(1, device="cuda").add_(1).item()

def test_launches():
    tensor = torch.ones(1024, device="cuda")
    measure("torch launches", lambda: tensor.add_(1), 15_000)

def test_item():
    measure("torch .item()", torch.ones(1, device="cuda").item, 6_000)

def test_fill_cupys_cache():
    pytest.importorskip("cupy").ones(1 << 24) + 1

def test_cupy():
    array = pytest.importorskip("cupy").ones(1024)
    measure("CuPy small allocations", lambda: array + 1, 4_000)
"""


def run(folder: Path, options: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "hostmem", *options]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)
    return json.loads((folder / "times.json").read_text())


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_loops.py").write_text(LOOPS)
        results = [{mode: run(folder, options) for mode, options in MODES.items()} for _ in range(rounds)]
    print(f"{'loop':<24}{'plain':>9}{'--hostmem':>22}{'--hostmem-cuda':>22}  target")
    for loop in results[0]["plain"]:
        row = f"{loop:<24}{statistics.median(r['plain'][loop] for r in results) * 1e6:>6.1f} us"
        for mode in ("--hostmem", "--hostmem-cuda"):
            ratios = [result[mode][loop] / result["plain"][loop] for result in results]
            ratio = statistics.median(ratios)
            row += f"{f'{ratio:.3f}x ({min(ratios):.2f}-{max(ratios):.2f})':>22}"
        if loop in TARGETS:
            row += f"  {TARGETS[loop]}x {'met' if ratio <= TARGETS[loop] else 'MISSED'}"
        print(row)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5)
