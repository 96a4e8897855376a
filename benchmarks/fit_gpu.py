"""Measures --hostmem-fit-gpu against its targets, on an NVIDIA card with CuPy or torch. Exits with 1 on a miss.

Runs under the cap go side by side, as many as the card has room for, and NVML is read from outside for each.
"""

import argparse
import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pynvml
from fit import Watched, finish, judged, start
from launch import MiB, header, project

WORKERS, CAP = 3, 6144 * MiB
FRAMEWORKS = {
    "torch": 'import torch\ndef ones(mib): return torch.ones(mib * MiB, dtype=torch.uint8, device="cuda")\n',
    "cupy": 'import cupy\ndef ones(mib): return cupy.empty(mib * MiB, "u1")\n',
}
SWEEP = """
@pytest.mark.hostmem(gpu=lambda mib: (mib + 32) * MiB)
@pytest.mark.parametrize("mib", [3000, 64, 256, 512, 128, 1024])
@pytest.mark.parametrize("seed", range({seeds}))
def test_mixed(mib, seed):
    block = ones(mib)
    end = time.thread_time() + {seconds}  # as a reference on the CPU takes
    while time.thread_time() < end:
        pass
"""
XDIST = ("-p", "xdist", f"-n{WORKERS}")
FIT = f"--hostmem-fit-gpu={CAP}"


def watched(source, *options):
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    with project(source) as suite:
        began, peak, pids = time.perf_counter(), 0, set()
        process = start(suite, "-o", "hostmem_unmeasured=warn", *options)
        while process.poll() is None:
            if len(pids) <= WORKERS:
                with contextlib.suppress(psutil.Error):
                    pids = {process.pid, *(each.pid for each in process.children())}
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            peak = max(peak, sum(each.usedGpuMemory or 0 for each in listed if each.pid in pids))
            time.sleep(0.02)
        finish(process)
        return Watched(time.perf_counter() - began, peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="under the cap (default: 20)")
    parser.add_argument("--framework", choices=FRAMEWORKS, default="torch")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    pynvml.nvmlInit()
    free = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).free
    at_once = max(min(free // (CAP + 512 * MiB), os.cpu_count() * 2 // WORKERS), 1)
    short, long = (
        FRAMEWORKS[options.framework] + SWEEP.format(seeds=3, seconds=seconds) for seconds in (0.1, 0.5)
    )
    with ThreadPoolExecutor(3 if at_once > 3 else 1) as pool:
        single, unmanaged, managed = pool.map(lambda own: watched(long, *own), [(), XDIST, (*XDIST, FIT)])
    header("Fitting a card", "What", "Measured", "Target", "")
    if not unmanaged.peak:
        sys.exit("NVML does not list this container's processes: run it with --pid=host")
    past, ratio = unmanaged.peak / CAP, managed.seconds / single.seconds
    times = f"{ratio:.2f}x ({managed.seconds:.1f} s, {single.seconds:.1f} s)"
    results = [
        judged(f"Unmanaged `-n{WORKERS}`, over the cap", f"{past:.2f}x", "over 1.25x", past > 1.25),
        judged("Time over a single process of plain pytest", times, "under 1x", ratio < 1),
    ]
    with ThreadPoolExecutor(at_once) as pool:
        fitted = list(pool.map(lambda _: watched(short, *XDIST, FIT), range(options.runs)))
    under, most = sum(0 < run.peak <= CAP for run in fitted), max(run.peak for run in fitted)
    figure = f"{under} of {options.runs}, at most {most / CAP:.2f}x"
    results.append(judged("Runs under the cap", figure, "all", under == options.runs))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
