"""Time and memory over plain pytest. The modes take turns, and each figure is a median of ratios."""

import statistics
from typing import NamedTuple

from launch import MiB, header, project, row

TRIVIAL = """
    {imports}
    @pytest.mark.parametrize("n", range({count}))
    def test_trivial(n):
        assert n >= 0
"""

CALLS = """
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    @pytest.mark.parametrize("n", range(20))
    def test_calls(n):
        assert fibonacci(30) == 832040
"""

OBJECTS = """
    @pytest.mark.parametrize("n", range(20))
    def test_objects(n):
        rows = [{"id": i, "name": str(i), "tags": (i, n)} for i in range(300_000)]
        assert len({row["name"] for row in rows}) == len(rows)
"""

TENSORS = """
    import torch
    KEPT = []
    {before}

    @pytest.mark.parametrize("seed", range(6))
    @pytest.mark.parametrize("size", [4, 8, 16, 32, 64, 128])
    def test_tensors(size, seed):
        golden = torch.rand(size * MiB // 4)
        out = golden.clone()
        assert torch.allclose(golden, out)
        {after}
"""
TINY_OPERATIONS = """
    import torch

    @pytest.mark.parametrize("n", range(20))
    def test_tiny(n):
        total = torch.zeros(8)
        for _ in range(40_000):
            total = total * 0.5 + 1
        assert total[0] == 2
"""

THREADS = """
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np

    def work(size):
        return sum(np.ones(size).sum() + np.arange(100).sum() for _ in range(1000))

    @pytest.mark.parametrize("n", range(4))
    def test_threads(n):
        with ThreadPoolExecutor(24) as pool:
            assert all(pool.map(work, [1000, 10_000, 30_000, 100_000] * 6))
"""

NATIVE_THREADS = """
    import subprocess
    from concurrent.futures import ThreadPoolExecutor

    SOURCE = r'''
        #include <stdlib.h>
        void work(void) {
            char *held[64] = {0};
            for (unsigned turn = 0, random = 1; turn < 1000000; turn++) {
                random = random * 1664525 + 1013904223;
                free(held[turn % 64]);
                *(held[turn % 64] = malloc(turn % 1024 ? 16 + (random >> 21) : 100000)) = 1;
            }
            for (int index = 0; index < 64; index++)
                free(held[index]);
        }
    '''
    subprocess.run("test -e work.so || cc -O2 -shared -fPIC -xc - -o work.so", shell=True, input=SOURCE.encode())

    @pytest.mark.parametrize("n", range(3))
    def test_threads(n):
        work = ctypes.CDLL("./work.so").work
        with ThreadPoolExecutor(24) as pool:
            list(pool.map(lambda _: work(), range(24)))
"""

OPERATOR_SAMPLES = """
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    OPERATORS = [op for op in op_db if torch.float32 in op.dtypes and "jiterator" not in op.name]

    @pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.formatted_name)
    def test_operator(op):
        for sample in op.sample_inputs("cpu", torch.float32):
            op(sample.input, *sample.args, **sample.kwargs)
"""

MANY_OBJECTS = "OBJECTS = [[number] for number in range(2_500_000)]"
LEAK = "KEPT.append(out[: MiB // 4].clone())"
FRAGMENTS = "BLOCKS = [bytes(bytearray(6000)) for _ in range(100_000)]; del BLOCKS[::2]"

TORCH_TRIVIAL = TRIVIAL.format(imports="import torch", count=2000)


class Workload(NamedTuple):
    target: float
    source: str = ""
    arguments: tuple[str, ...] = ()
    own_options: tuple[str, ...] = ()  # which plain pytest would refuse
    diagnosis: int = 0  # the seconds allowed on top


def shipped(*modules):
    """The tests that come with an installed library."""
    return Workload(1.08, arguments=("-m", "not slow", "-W", "ignore", "--pyargs", *modules))


WORKLOADS = {
    "SciPy: test_signaltools": shipped("scipy.signal.tests.test_signaltools"),
    "SciPy: ndimage, fft": shipped("scipy.ndimage", "scipy.fft"),
    "NumPy: _core": shipped("numpy._core"),
    "NumPy: fft, linalg, random, ma": shipped("numpy.fft", "numpy.linalg", "numpy.random", "numpy.ma"),
    "torch: op_db samples": Workload(1.15, OPERATOR_SAMPLES),
    "2,000 trivial tests, torch imported": Workload(1.12, TORCH_TRIVIAL),
    "2,000 trivial tests, with a budget": Workload(
        1.12, TORCH_TRIVIAL, own_options=("--hostmem-budget=peak=1GiB",)
    ),
    "call-heavy Python": Workload(1.05, CALLS),
    "object-heavy Python": Workload(1.05, OBJECTS),
    "tiny tensor operations": Workload(1.10, TINY_OPERATIONS),
    "24 threads that make arrays": Workload(1.3, THREADS),
    "24 threads that only call malloc": Workload(1.3, NATIVE_THREADS),
    "tensor sweep, 4 to 128 MiB": Workload(1.05, TENSORS.format(before="", after="")),
    "sweep that leaks, beside 5 million objects": Workload(
        1.8, TENSORS.format(before=MANY_OBJECTS, after=LEAK)
    ),
    "sweep that fails": Workload(1.25, TENSORS.format(before="", after="assert seed < 0"), diagnosis=2),
    "sweep on a fragmented heap": Workload(1.25, TENSORS.format(before=FRAGMENTS, after=""), diagnosis=2),
}
TRACED = ("trace=all", "--memray")


def verdict(met):
    return "met" if met else "MISSED"


def taking_turns(suite, rounds, turn=0.2):
    """Each mode's launch in each of its rounds. The order turns too, so that no mode always goes first."""
    suite.run(list(rounds)[1], "--collect-only")  # fills the caches
    launches = {mode: [] for mode in rounds}
    for number in range(rounds["plain"]):
        modes = [mode for mode in rounds if number < rounds[mode]]
        first = number % len(modes)
        for mode, launch in suite.race(modes[first:] + modes[:first], turn=turn).items():
            launches[mode].append(launch)
    return launches


def ratios_of(launches, mode, clock="seconds"):
    pairs = zip(launches[mode], launches["plain"], strict=False)
    return [getattr(own, clock) / getattr(plain, clock) for own, plain in pairs]


def with_range(ratios):
    if not ratios:
        return ""
    return f"{statistics.median(ratios):.2f}x" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (
        len(ratios) > 1
    )


def startup(rounds):
    header("Installed, not switched on", "Over plain pytest", "Target", "")
    with project(TRIVIAL.format(imports="", count=1)) as suite:
        launches = taking_turns(suite, dict.fromkeys(["plain", "installed"], 8 * rounds), turn=0.02)
    extra = statistics.median(
        own.seconds - plain.seconds
        for own, plain in zip(launches["installed"], launches["plain"], strict=True)
    )
    row(f"{extra * 1000:.1f} ms", "10 ms", verdict(extra <= 0.010))


def wall_time(rounds, traced_rounds, only=()):
    header(
        "Wall time over plain pytest", "Workload", "Plain", "--hostmem", "In CPU time", *TRACED, "Target", ""
    )
    for name, (target, source, arguments, own_options, diagnosis) in WORKLOADS.items():
        if only and not any(part in name for part in only):
            continue
        with project(source, arguments, own_options) as suite:
            launches = taking_turns(
                suite, {"plain": rounds, "--hostmem": rounds, **dict.fromkeys(TRACED, traced_rounds)}
            )
        plain = statistics.median(launch.seconds for launch in launches["plain"])
        ratios = [with_range(ratios_of(launches, mode)) for mode in ("--hostmem", *TRACED)]
        ratios.insert(1, with_range(ratios_of(launches, "--hostmem", "cpu_seconds")))
        met = statistics.median(ratios_of(launches, "--hostmem")) <= target + diagnosis / plain
        row(
            name,
            f"{plain:.1f} s",
            *ratios,
            f"{target:.2f}x" + f" + {diagnosis} s" * bool(diagnosis),
            verdict(met),
        )


def many_tests():
    header("Many tests", "Tests", "Time a test", "Over plain pytest", "Memory", "Target", "")
    for count in (10_000, 100_000):
        with project(TRIVIAL.format(imports="", count=count)) as suite:
            plain, measured = suite.race(["plain", "--hostmem"]).values()
        extra, allowed = measured.rss - plain.rss, 20 * MiB + 1024 * count
        each = (measured.seconds - plain.seconds) / count
        row(
            f"{count:,}",
            f"+{each * 1e6:.0f} µs",
            f"{measured.seconds / plain.seconds:.2f}x",  # the machine's speed can differ between the rows
            f"+{extra / MiB:.0f} MiB",
            f"{allowed / MiB:.0f} MiB",
            verdict(extra <= allowed),
        )


def many_reported():
    header("50,000 trivial tests, with JSON and HTML", "Figure", "Measured", "Target", "")
    outputs = ("--hostmem-json=run.json", "--hostmem-html=run.html")
    with project(TRIVIAL.format(imports="", count=50_000), own_options=outputs) as suite:
        plain, measured = suite.race(["plain", "--hostmem"]).values()
        saved = (suite.path / "run.json").stat().st_size
    extra = measured.highest_rss - plain.highest_rss
    for name, size, target in (("peak over plain pytest's", extra, 100), ("the JSON", saved, 20)):
        row(name, f"{size / MiB:.0f} MiB", f"{target} MiB", verdict(size <= target * MiB))


def long_test(seconds):
    header(
        f"One test of {seconds} s",
        "Allocations",
        "Memory",
        "Dropped",
        "Samples kept",
        "Spike of 256 MiB on the timeline",
        "",
    )
    turns = seconds * 5 // 3  # of 100,000 allocations each: a hundred million in ten minutes
    source = f"""
        import numpy as np
        def test_long():
            end, spike = time.monotonic() + {seconds}, time.monotonic() + {seconds} / 3
            for turn in range({turns}):
                np.ones(40 * MiB, np.uint8).copy()
                for size in range(1000, 1100):
                    [bytes(size) for _ in range(1000)], np.ones(size * 100 + turn, np.uint8)
                time.sleep(max(end - time.monotonic(), 0) / ({turns} - turn))
                if time.monotonic() > spike:
                    np.ones(256 * MiB, np.uint8)
                    spike = end + 1
    """
    with project(source) as suite:
        launch, run = suite.measure()
        before = suite.run("plain", "--collect-only")
    (test,) = run["tests"]
    extra = launch.rss - before.rss
    top = max(sample[1] for sample in test["timeline"]) - test["host_start"]
    row(
        f"{turns * 100_000:,}",
        f"+{extra / MiB:.0f} MiB",
        f"{test['dropped']:,}",
        len(test["timeline"]),
        f"{top / MiB:.0f} MiB",
        verdict(extra < 20 * MiB and top > 250 * MiB),
    )
