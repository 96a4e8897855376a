"""With no marker and no option, tensors of everyday sizes and small native leaks are measured truly."""

import collections
import shutil
import textwrap

import pytest
from harness import KiB, MiB, Suite, about, import_extension, mib, needs_tool

import_extension()

SIZES = [256 * KiB, 640 * KiB, MiB, 4 * MiB, 16 * MiB]

# At the peak each holds one input, a copy of twice its size, a readback, and a difference of twice its size.
PIPELINES = {
    "numpy": """
        class Device:
            def cpu(self, count):
                return np.full(count, 2, np.float32)

        def check(golden, result):
            return np.subtract(golden, golden).max() < result[0]

        @pytest.mark.parametrize("size", SIZES)
        def test_pipeline(size):
            data = np.ones(size // 4, np.float32)
            golden = data.astype(np.float64)
            result = Device().cpu(size // 4)
            assert check(golden, result)
    """,
    "torch": """
        import torch

        class Device:
            def cpu(self, count):
                return torch.full((count,), 2.0)

        def check(golden, result):
            return torch.sub(golden, golden).max() < result[0]

        @pytest.mark.parametrize("size", SIZES)
        def test_pipeline(size):
            data = torch.ones(size // 4)
            golden = data.to(torch.float64)
            result = Device().cpu(size // 4)
            assert check(golden, result)
    """,
}

RUNTIME = """
    #include <stdlib.h>
    #include <string.h>

    static void *last;

    static void remember_descriptor(void) {
        void **descriptor = memset(malloc(200), 1, 200);
        *descriptor = last;
        last = descriptor;
    }

    void enqueue(size_t bytes) {
        for (size_t i = 0; i < bytes / 200; i++)
            remember_descriptor();
    }

    static char *stage_shard(size_t size) { return memset(malloc(size), 1, size); }

    int gather(size_t size) {
        char *shards[4];
        for (int i = 0; i < 4; i++)
            shards[i] = stage_shard(size);
        for (int i = 0; i < 4; i++)
            free(shards[i]);
        return 1;
    }
"""

LAYERS = """
    import numpy as np

    class Module:
        def __call__(self, x):
            return self._call_impl(x)

        def _call_impl(self, x):
            return self.forward(x)

    class Mlp(Module):
        def forward(self, x):
            return np.exp(x)

    class Network(Module):
        def forward(self, x):
            return Mlp()(x)
"""

CASES = """
    import ctypes, mmap
    from layers import Network

    runtime = ctypes.CDLL("./libruntime.so")

    @pytest.mark.parametrize("case", range(24))
    def test_enqueue(case):
        runtime.enqueue(512 * 1024)

    @pytest.mark.hostmem(peak="8 MiB")
    def test_gather():
        assert runtime.gather(6 * MiB)

    @pytest.mark.hostmem(peak="8 MiB")
    def test_network():
        x = np.ones(2 * MiB)
        assert Network()(x) is not None

    def test_arithmetic():
        x = np.ones(MiB)
        assert (x - 1).max() == 0

    @pytest.mark.hostmem(peak="8 MiB")
    @pytest.mark.parametrize("shape", [(1500, 1000)])
    def test_upcast(shape):
        np.ones(shape, np.float32).astype(np.float64)

    @pytest.mark.hostmem(peak="16 MiB")
    @pytest.mark.parametrize("when", ["before", "while", "after"])
    def test_spike_beside_weights(when):
        def spike_if(now):
            if now == when:
                len(b"x" * (40 * MiB))

        spike_if("before")
        with open("weights", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as weights:
            np.frombuffer(weights, np.uint8)[::4096].sum()
            spike_if("while")
        spike_if("after")
"""


@pytest.fixture(scope="module", params=PIPELINES)
def pipelines(request, tmp_path_factory):
    pytest.importorskip(request.param)
    suite = Suite(tmp_path_factory.mktemp(request.param))
    suite.write(f"SIZES = {SIZES + SIZES[::-1]}" + textwrap.dedent(PIPELINES[request.param]))
    return suite.measure()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    compiler = needs_tool(shutil.which("cc"), "a C compiler")
    suite = Suite(tmp_path_factory.mktemp("runtime"))
    suite.write(RUNTIME, "runtime.c")
    built = suite.command(compiler, "-shared", "-fPIC", "-fno-builtin", "runtime.c", "-o", "libruntime.so")
    assert built.code == 0, built.out
    suite.write(LAYERS, "site-packages/layers.py")
    suite.write(CASES)
    with open(suite.path / "weights", "wb") as weights:
        weights.truncate(128 * MiB)
    return suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")})


def by_category(test):
    totals = collections.Counter()
    for site in test["sites"]:
        totals[site["category"]] += site["bytes"]
    return totals


def test_each_category_is_within_two_percent_of_the_peak(pipelines):
    assert pipelines.counts == {"passed": 2 * len(SIZES)}
    for test in pipelines.tests:
        size, found = test["params"]["size"], by_category(test)
        true = {"input": size, "copy": 2 * size, "readback": size, "comparison": 2 * size}
        error = max(0.02 * 6 * size, 160 * KiB)
        assert test["live_peak"] == pytest.approx(6 * size, abs=error), test["nodeid"]
        for category in {*true, *found}:
            assert found[category] == pytest.approx(true.get(category, 0), abs=error), test["sites"]
        assert not any(site["approximate"] for site in test["sites"] if site["category"] in true)


def test_a_leak_in_small_pieces_has_its_size_library_and_static_function(run):
    leak = run.finding("growth")
    assert (leak["cause"], leak["bytes"]) == ("native", about(512 * KiB))
    assert leak["native"] == {"library": "libruntime.so", "function": "remember_descriptor"}
    assert leak["site"]["code"] == "runtime.enqueue(512 * 1024)"


@pytest.mark.parametrize("when", ["before", "while", "after"])
def test_a_short_spike_beside_a_larger_file_mapping_breaks_the_budget(run, when):
    test = run.test(f"test_spike_beside_weights[{when}]")
    assert (test["over_budget"], test["peak"]) == (True, mib(40))
    assert '"x" * (40 * MiB)' in test["sites"][0]["code"]


def test_beneath_a_native_call_lie_its_function_and_its_blocks(run):
    assert "4 × 6 MiB  in stage_shard (libruntime.so)" in run.out, run.out


def test_beneath_a_model_lie_the_frames_that_tell_something(run):
    (site,) = [site for site in run.test("test_network")["sites"] if "Network" in (site["code"] or "")]
    assert site["beneath"][0]["frames"][-2:] == ["Network.forward", "Mlp.forward"]
    assert "Mlp.forward" in run.out
    assert "_call_impl" not in run.out


def test_a_blocks_size_is_explained_by_the_parameters(run):
    assert "(8 bytes × shape)" in run.out, run.out
    assert "(4 bytes × shape)" in run.out, run.out


@pytest.mark.parametrize(
    ("name", "category", "size"),
    [("test_gather", "compute", 24), ("test_network", "compute", 16), ("test_arithmetic", "comparison", 8)],
)
def test_inside_an_assert_only_arithmetic_is_a_comparison(run, name, category, size):
    assert by_category(run.test(name))[category] == pytest.approx(size * MiB, rel=0.02)
