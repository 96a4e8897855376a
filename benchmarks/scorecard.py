"""Planted faults of known size, and clean sweeps, under this plugin and under pytest-memray.

Both get the same threshold through their own markers: `peak` or `limit_memory`, and `growth` or `limit_leaks`.
"""

import collections
import contextlib
import os
import random
import statistics
import subprocess
import sys
import textwrap

from launch import MiB, header, project, row

MARKERS = {
    "peak": {"--hostmem": "hostmem(peak='100 MiB')", "--memray": "limit_memory('100 MB')"},
    "leak": {"--hostmem": "hostmem(growth='128 KiB')", "--memray": "limit_leaks('128 KB')"},
}
SWEEP = """
import numpy as np
KEPT = []
{setup}
@pytest.mark.{marker}
@pytest.mark.parametrize("n", range(8))
def test_it(n{fixture}):
    {body}
"""
LIBC = "libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p"
FIXTURE = "@pytest.fixture\ndef data(): return np.ones({size}, np.uint8)"
FILE = "open('file', 'wb').write(b'x' * (200 * MiB))"
READ = "mmap.mmap(KEPT[0].fileno(), 0, prot=mmap.PROT_READ)[::4096]"

# The kind, the planted bytes (None for a clean sweep), the module's setup and the test's body.
SCENARIOS = {
    "short spike": ("peak", 128 * MiB, "", "np.ones(128 * MiB, np.uint8)"),
    "comparison temporaries": (
        "peak",
        192 * MiB,
        "",
        "a = np.ones(32 * MiB, np.uint8); (a.astype('f4') > 0).size",
    ),
    "peak in a fixture": ("peak", 128 * MiB, FIXTURE.format(size="128 * MiB"), "pass"),
    "16 MiB kept in a list": ("leak", 16 * MiB, "", "KEPT.append(np.ones(16 * MiB, np.uint8))"),
    "256 KiB kept in a list": ("leak", MiB // 4, "", "KEPT.append(np.ones(MiB // 4, np.uint8))"),
    "fixture's value kept": ("leak", 16 * MiB, FIXTURE.format(size="16 * MiB"), "KEPT.append(data)"),
    "reference cycle": ("leak", 16 * MiB, "", "ring = [np.ones(16 * MiB, np.uint8)]; ring.append(ring)"),
    "malloc through ctypes": ("leak", MiB, LIBC, "ctypes.memset(libc.malloc(MiB), 1, MiB)"),
    "one leak, in one case": ("leak", 2 * MiB, "", "n == 5 and KEPT.append(np.ones(16 * MiB, np.uint8))"),
    "within its budget": ("peak", None, "", "np.ones(64 * MiB, np.uint8)"),
    "untouched reservation": ("peak", None, "", "np.zeros(1024 * MiB, np.uint8)[:MiB] = 1"),
    "mapped file": ("peak", None, f"{FILE}; KEPT.append(open('file', 'rb'))", READ),
    "nothing kept": ("leak", None, "", "np.ones(16 * MiB, np.uint8) * 2"),
    "lazy import": ("leak", None, "", "import torch; torch.ones(MiB).sum()"),
    "table built once": ("leak", None, "", "KEPT or KEPT.append(np.ones(16 * MiB, np.uint8))"),
}


def faults():
    header("Faults and clean sweeps", "Sweep", "Planted", "--hostmem", "Measured", "--memray")
    scores = collections.defaultdict(collections.Counter)
    for name, (kind, planted, setup, body) in SCENARIOS.items():
        words, measured = {}, None
        for mode, marker in MARKERS[kind].items():
            fixture = ", data" * ("fixture" in setup)
            with project(SWEEP.format(setup=setup, marker=marker, fixture=fixture, body=body)) as suite:
                launch, run = suite.measure() if mode == "--hostmem" else (suite.run(mode), None)
            outcomes = ("missed", "found") if planted else ("silent", "false alarm")
            words[mode] = outcomes[launch.code]
            scores[mode][words[mode]] += 1
            if run and run["findings"]:
                measured = run["findings"][0]["bytes"]
        sizes = ["" if size is None else f"{size / MiB:.3g} MiB" for size in (planted, measured)]
        row(name, sizes[0], words["--hostmem"], sizes[1], words["--memray"])
    print()
    for mode, score in scores.items():
        print(
            f"{mode}: {score['found']} found, {score['missed']} missed, {score['false alarm']} false alarms"
        )


PIPELINE = """
    import numpy as np, torch

    def to_torch(x): return x.clone()
    def to_numpy(x): return x.copy()
    def comp_sum(a, b): return (a - b).sum()

    @pytest.mark.parametrize("run", range(4))
    @pytest.mark.parametrize("size", [0.25, 1, 4, 16, 64])
    @pytest.mark.parametrize("library", ["numpy", "torch"])
    def test_it(library, size, run):
        if library == "numpy":
            made = np.ones(int(size * MiB) // 4, np.float32)
            staged = made.copy()
            out = to_numpy(staged)
        else:
            made = torch.ones(int(size * MiB) // 4)
            staged = made.clone()
            out = to_torch(staged)
        comp_sum(made, out)
"""


@contextlib.contextmanager
def busy_cores(count):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def attribution():
    title = "The worst category of a test, as a share of its peak"
    header(title, "Tensors", "Cores", "Median", "Worst", "Within 2% or 160 KiB")
    for cores, spinners in (("free", 0), ("busy", len(os.sched_getaffinity(0)))):
        with project(PIPELINE) as suite, busy_cores(spinners):
            _, run = suite.measure()
        errors = collections.defaultdict(list)
        for test in run["tests"]:
            each = test["params"]["size"] * MiB
            held = collections.Counter(dict.fromkeys(("input", "copy", "readback", "comparison"), -each))
            for site in test["sites"]:
                held[site["category"]] += site["bytes"]
            held.pop("allocator", None)  # the heap's holes are nobody's tensor
            errors[each].append(max(map(abs, held.values())))
        for each, own in errors.items():
            within = sum(error <= max(0.02 * 4 * each, 160 * 1024) for error in own)
            shares = (f"{error / (4 * each):.1%}" for error in (statistics.median(own), max(own)))
            row(f"{each / MiB:g} MiB", cores, *shares, f"{within} of {len(own)}")


CLEAN = """
    import torch
    OPERATIONS = {
        "add": lambda x: x + x,
        "softmax": lambda x: x.softmax(-1),
        "matmul": lambda x: x[:256].float() @ x[:256].float().T,
        "sort": lambda x: x[:512].sort().values,
        "cat": lambda x: torch.cat([x, x]),
    }

    @pytest.mark.parametrize("seed", range(4))
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("rows", [256, 512, 1024, 2048, 4096])
    @pytest.mark.parametrize("name", OPERATIONS)
    def test_clean(name, rows, dtype, seed):
        x = torch.rand(rows, 1024).to(dtype)
        assert torch.equal(OPERATIONS[name](x), OPERATIONS[name](x))
"""


def shuffled(runs):
    header(f"A clean sweep of 200 torch cases, shuffled {runs} times", "Finding", "Runs that had it")
    seen = collections.Counter()
    seeds = random.Random(0)
    with project(CLEAN) as suite:
        for _ in range(runs):
            shuffle = f"""
                import random
                def pytest_collection_modifyitems(items): random.Random({seeds.random()}).shuffle(items)
            """
            (suite.path / "shuffle.py").write_text(textwrap.dedent(shuffle))
            _, run = suite.measure("--hostmem", "-p", "shuffle")
            seen.update(
                {f"{finding['kind']} {finding['cause'] or ''}".strip() for finding in run["findings"]}
                or {"none"}
            )
    for finding, count in seen.most_common():
        row(finding, count)
