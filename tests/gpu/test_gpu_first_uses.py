"""What a framework needs once breaks no budget, and what it goes on keeping has its own cure."""

import pytest
from gpu_harness import gpu_mib, needs, needs_gpu, run

pytestmark = needs_gpu


def failed(result):
    return [test["nodeid"].partition("::")[2] for test in result.tests if test["outcome"] != "passed"]


@needs("torch")
def test_streams_and_handles_beside_a_kept_graph(suite):
    suite.write("""
        import ctypes, torch
        LOSSES, budget = [], pytest.mark.hostmem(gpu="48 MiB", gpu_retained="4 MiB")

        def test_keeps_graphs():
            layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))).cuda()
            LOSSES.extend(layers(torch.ones(512, 512, device="cuda")).sum() for _ in range(30))

        @pytest.mark.hostmem(retained="1 MiB")
        def test_first_scalar(): LOSSES[0].item()

        @budget
        def test_first_stream():
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.ones(8, device="cuda")

        @budget
        def test_first_solver(): torch.linalg.svd(torch.ones(64, 64, device="cuda"))

        @pytest.mark.hostmem(gpu_retained="1 MiB")
        def test_first_dropout(): torch.nn.LSTM(8, 8, 2, dropout=0.2).cuda()(torch.ones(4, 2, 8, device="cuda"))

        @pytest.mark.parametrize("n", range(6))
        def test_leaks_modules(n):
            code = b".version 7.0\\n.target sm_52\\n.address_size 64\\n.global .b8 table[33554432];"
            assert ctypes.CDLL("libcuda.so.1").cuModuleLoadData(ctypes.byref(ctypes.c_void_p()), code) == 0
    """)
    result = run(suite, env={"CUDA_MODULE_LOADING": "LAZY", "CUDA_MODULE_DATA_LOADING": "EAGER"})
    assert failed(result) == [], result.out
    leak = result.finding("growth", subject="test_it.py::test_leaks_modules", memory="gpu")
    assert (leak["cause"], leak["holder"]) == ("native", None)
    site = result.test("test_leaks_modules[5]")["gpu_sites"][0]
    assert (site["bytes"], site["code"][:17]) == (gpu_mib(32), "(the driver's own")


@needs("torch")
def test_the_start_of_cuda_inside_a_sweep_is_no_lost_reference(suite):
    suite.write("""
        import torch

        @pytest.mark.hostmem(growth="64 KiB")
        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            layer, values = torch.nn.Linear(512, 512).cuda(), torch.randn(256, 512, device="cuda")
            for _ in range(100):
                values = values + layer(values).tanh()
            values.sum().backward()
    """)
    result = run(suite)
    assert (failed(result), result.findings("growth")) == ([], []), result.out


TUNED = {
    "triton": """
        import torch, triton, triton.language as tl

        @triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 1024)], key=[])
        @triton.jit
        def double(values, BLOCK: tl.constexpr):
            places = values + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(places, 2 * tl.load(places))

        def work():
            values = torch.ones(4 * MiB, device="cuda")
            double[lambda meta: (4 * MiB // meta["BLOCK"],)](values)
    """,
    "torch": """
        import torch
        compiled = torch.compile(lambda values: values.relu() + 1)

        def work(): compiled(torch.ones(4 * MiB, device="cuda"))
    """,
    "jax": """
        import jax.numpy as jnp

        def work(): jnp.ones((2048, 2048)).sum().block_until_ready()
    """,
}


@pytest.mark.parametrize("compiler", [pytest.param(name, marks=needs(name)) for name in TUNED])
def test_the_case_that_tunes_a_kernel_has_its_siblings_peak(suite, compiler):
    suite.write(f"""{TUNED[compiler]}
        @pytest.mark.parametrize("n", range(8))
        def test_it(n): work()
    """)
    caches = dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(suite.path / "cache"))
    result = run(suite, env={"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02", **caches})
    first, *_, last = result.tests
    assert (result.code, first["gpu_peak"]) == (0, gpu_mib(last["gpu_peak"] >> 20)), result.out
    assert {site["file"] for site in first["gpu_sites"]} - {None} == {"test_it.py"}


@needs("cupy")
def test_cupys_plans(suite):
    suite.write("""
        import cupy

        @pytest.mark.parametrize("n", range(6))
        def test_it(n): cupy.fft.fft(cupy.ones((16, 100_003 + 2 * n), "c8"))
    """)
    result = run(suite)
    growth = result.finding("growth", memory="gpu", cause="live")
    assert growth["holder"] == "CuPy's cache of FFT plans", result.out
    assert "get_plan_cache()" in growth["remedy"]
