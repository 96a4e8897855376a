"""Which line took the GPU's memory."""

import collections
import json
import os
import shutil
from pathlib import Path

import pytest
from gpu_harness import gpu_mib, needs, needs_gpu, run
from harness import MiB

pytestmark = needs_gpu

LIBRARIES = {
    "torch": "import torch as xp\nones = lambda n: xp.ones(n, dtype=xp.uint8, device='cuda')\ncopy = xp.clone",
    "cupy": "import cupy as xp\nones = lambda n: xp.ones(n, 'uint8')\ncopy = xp.copy",
}


def categories(sites):
    totals = collections.Counter()
    for site in sites:
        totals[site["category"]] += site["bytes"]
    return totals


@pytest.mark.parametrize("library", [pytest.param(name, marks=needs(name)) for name in LIBRARIES])
def test_each_category_of_the_peak_also_from_a_full_cache(suite, library):
    suite.write(
        LIBRARIES[library]
        + """
def test_starts(): copy(ones(8)) + 1

@pytest.mark.parametrize("mib", [256, 64, 32])
def test_it(mib):
    a = ones(mib * MiB)
    staged = [a + 2 for _ in range(2)]
    del staged
    b, c, d = copy(a), a + 1, a == 3

def test_a_million_blocks():
    a = ones(1024)
    for _ in range(1_000_000 if xp.__name__ == "torch" else 100_000):
        a + 1
"""
    )
    _, *tests, many = run(suite).tests
    for test, size in zip(tests, (256, 64, 32), strict=True):
        found, share = categories(test["gpu_sites"]), pytest.approx(size * MiB, abs=0.02 * test["gpu_peak"])
        assert [found[name] for name in ("input", "copy", "compute", "comparison")] == [share] * 4
        assert found.total() == test["gpu_peak"] == gpu_mib(4 * size)
        assert not any(site["approximate"] for site in test["gpu_sites"])
    assert max(many["gpu_peak"], many["peak"]) < 8 * MiB


@needs("torch")
def test_failures_and_leaks_name_their_lines(suite):
    suite.write("""
        import torch
        KEPT = []

        def test_starts(): (torch.ones(8, device="cuda") + 1).isclose(torch.ones(8, device="cuda")).all().item()

        @pytest.mark.hostmem(gpu="256 MiB")
        def test_compares():
            out = torch.ones(32 * MiB, device="cuda")
            assert torch.allclose(out, out)

        @pytest.mark.parametrize("n", range(4))
        def test_leaks(n):
            activations = torch.zeros(16 * MiB, device="cuda")
            KEPT.append(activations[:4])

        @pytest.mark.hostmem(pinned="16 MiB")
        def test_pins():
            torch.empty(64 * MiB, dtype=torch.uint8, pin_memory=True)

        def test_runs_out():
            held = torch.full((1024 * MiB,), 1, dtype=torch.uint8, device="cuda")
            torch.empty(1 << 42, device="cuda")

        def test_own_history():
            torch.cuda.memory._record_memory_history()
            torch.ones(24 * MiB, device="cuda")
            actions = [event["action"] for event in torch.cuda.memory._snapshot()["device_traces"][0]]
            torch.cuda.memory._record_memory_history(None)
            assert actions.count("alloc") == 1
    """)
    result = run(suite)
    over = result.finding("budget", budget="gpu")
    assert over["site"]["line"] == suite.line_of("torch.allclose")
    assert "pytest_hostmem.compare" in over["remedy"]
    leak = result.finding("growth", memory="gpu")
    assert leak["site"]["line"] == suite.line_of("activations =")
    assert "keeps all 64 MiB alive" in leak["message"]
    assert result.test("test_pins")["pinned_sites"][0]["line"] == suite.line_of("pin_memory")
    held = result.out.partition("who held the GPU's memory")[2]
    assert "1 GiB in tensors from this test" in held
    assert "256 MiB in tensors from earlier tests" in held
    own = result.test("test_own_history")
    assert (own["outcome"], own["gpu_sites"][0]["bytes"]) == ("passed", 96 * MiB)
    assert own["device"]["cards"][0]["live_peak"] == 96 * MiB
    if folder := os.environ.get("HOSTMEM_RECORD_TO"):  # for tests/data
        shutil.copy(suite.path / "run.json", Path(folder, "gpu-run.json"))


@pytest.mark.parametrize("marker", ["", "@pytest.mark.hostmem(gpu='1 GiB')"], ids=["wrapped", "traced"])
def test_a_plain_librarys_line(suite, plain_library, marker):
    suite.write(plain_library, "plain.py")
    suite.write(f"""
        from plain import lib
        def test_starts(): lib.device_free(lib.device_alloc(MiB))

        {marker}
        def test_it():
            block = lib.device_alloc(256 * MiB)
            lib.device_free(block)
    """)
    site = run(suite).tests[1]["gpu_sites"][0]
    assert (site["line"], site["bytes"], site["approximate"]) == (suite.line_of("block ="), 256 * MiB, False)


@needs("torch")
def test_torchs_pool_alone_as_on_an_amd_card(suite):
    suite.write(
        """
        from pytest_hostmem._devices import meter, rocm
        meter.has_driver = lambda: False
        rocm._SIGNS_OF_A_CARD = (__file__,)
        """,
        "conftest.py",
    )
    suite.write("""
        import torch
        KEPT = []

        @pytest.mark.parametrize("n", range(4))
        def test_it(n):
            KEPT.append(torch.ones(8 * MiB, device="cuda").clone())
    """)
    result = run(suite)
    assert [dict(categories(test["gpu_sites"])) for test in result.tests] == [
        {"input": 32 * MiB, "copy": 32 * MiB}
    ] * 4
    assert (result.finding("growth", memory="gpu")["holder"], result.run["warnings"]) == (
        "test_it.KEPT[3]",
        [],
    )
    assert json.dumps(result.run["unmeasured"]).count("only the blocks of torch") == 1


def test_outliers_scaling_and_a_marker_from_gpu_peaks(suite):
    suite.write("""
        import torch

        @pytest.mark.parametrize("n", [1024, 2048, 3072, 4096, 5120, 6144])
        def test_one_blows_up(n):
            data = torch.ones(n, 4096, device="cuda")
            if n == 2048:
                data.repeat(8, 1)

        @pytest.mark.parametrize("n", [2048, 4096, 6144, 8192])
        def test_all_pairs(n):
            x = torch.ones(n, device="cuda")
            x[:, None] - x[None, :]
    """)
    result = suite.measure()
    found = [(f["kind"], f["site"]["line"]) for f in result.findings() if f["memory"] == "gpu"]
    assert found == [("outlier", suite.line_of("data.repeat")), ("scaling", suite.line_of("x[:, None]"))]

    file, marker = suite.path / "test_it.py", result.run["gpu_models"][0]["marker"]
    file.write_text(file.read_text().replace("def test_one", f"{marker}\ndef test_one"))
    assert suite.measure("-k", "blows").counts == {"passed": 5, "failed": 1, "deselected": 4}
