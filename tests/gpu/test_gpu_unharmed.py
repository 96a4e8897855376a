"""Suites that pass without the plugin pass with it, and their peaks are exact all the same."""

import pytest
from gpu_harness import gpu_mib, needs, needs_gpu, run
from harness import MiB

pytestmark = needs_gpu

TORCH = """
import torch

def device(mib):
    return torch.empty(mib * MiB, dtype=torch.uint8, device="cuda")

def test_fills_the_cache():
    device(512)
"""
BACKENDS = {
    "native": {},
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
}


def outcomes(result):
    return [test["outcome"] for test in result.tests]


@needs("torch")
@pytest.mark.parametrize(("backend", "trace"), [*((name, "auto") for name in BACKENDS), ("native", "off")])
def test_torchs_peaks_are_the_tests_and_ours_are_exact(suite, backend, trace):
    suite.write(
        TORCH
        + """
@pytest.fixture(scope="module")
def trained():
    device(64)

def test_reads_them(trained):
    first, second = device(100), device(28)
    assert torch.cuda.max_memory_allocated() == 512 * MiB

@pytest.mark.hostmem(gpu="1 GiB")
def test_reads_them_under_a_budget():
    device(32)
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_allocated() == 512 * MiB <= torch.cuda.max_memory_reserved()
    device(300)

@pytest.mark.hostmem(gpu="64 MiB")
def test_resets_them():
    device(256)
    torch.cuda.reset_peak_memory_stats()
"""
    )
    result = run(suite, f"--hostmem-trace={trace}", env=BACKENDS[backend])
    assert outcomes(result) == ["passed", "passed", "passed", "failed"], result.out
    peaks = [test["device"]["gpu_live_peak"] for test in result.tests]
    assert peaks == [gpu_mib(size) for size in (512, 128, 300, 256)]
    assert not any("gpu_peak" in test["lower_bounds"] for test in result.tests)


@needs("torch")
def test_an_allocator_that_runs_python_under_torchs_lock(suite):
    suite.write(
        TORCH
        + """
import ctypes
from ctypes import c_int, c_size_t, c_void_p

driver = ctypes.CDLL("libcuda.so.1")

@ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
def take(size, device, stream):
    time.sleep(0.02)  # several polls fall into this
    assert driver.cuMemAlloc_v2(ctypes.byref(address := c_void_p()), c_size_t(size)) == 0
    return address.value

@ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
def give_back(address, size, device, stream):
    driver.cuMemFree_v2(c_void_p(address))

def test_pins():
    torch.empty(16 * MiB, pin_memory=True)

def test_it():
    allocator = torch._C._cuda_customAllocator(*(ctypes.cast(f, c_void_p).value for f in (take, give_back)))
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        held = [device(16) for _ in range(30)]
    del held, pool
"""
    )
    result = run(suite, timeout=90)
    assert result.code == 0, result.out
    assert result.test("::test_it")["gpu_peak"] == gpu_mib(480)


@needs("torch")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_slow_graph_capture(suite, backend):
    suite.write(
        TORCH
        + """
def test_pins():
    torch.empty(16 * MiB, pin_memory=True)
    (torch.zeros(8, device="cuda") + device(16)[0]).sum().item()

def test_it():
    total, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(40):
            total += device(64).fill_(1)[0]
            time.sleep(0.02)
    graph.replay()
    assert total.item() == 40
"""
    )
    result = run(suite, env=BACKENDS[backend])
    assert result.code == 0, result.out
    assert result.test("::test_it")["device"]["gpu_live_peak"] == gpu_mib(64)


@needs("torch", "pynvml")
def test_a_mock_of_nvml_gets_no_call_during_a_test_or_between_two(suite):
    suite.write(
        TORCH
        + """
from unittest import mock
import pynvml

@pytest.fixture(scope="module")
def mocks():
    names = [name for name in vars(pynvml) if name.startswith(("nvml", "_nvml"))]
    with mock.patch.multiple(pynvml, **dict.fromkeys(names, mock.DEFAULT)) as mocks:
        yield mocks

@pytest.mark.parametrize("mib", [600, 700])
def test_it(mocks, mib):
    device(mib)
    time.sleep(0.6)
    assert [name for name, each in mocks.items() if each.called] == []
"""
    )
    result = run(suite)
    assert result.code == 0, result.out
    assert [test["gpu_peak"] for test in result.tests] == [gpu_mib(size) for size in (512, 600, 700)]


@needs("jax")
@pytest.mark.parametrize("option", ["--hostmem", "--hostmem-cuda"])
def test_mosaics_profiler_gets_cupti_and_tracing_goes_on_after_it(suite, option):
    suite.write("""
        import jax.numpy as jnp
        from jax.experimental.mosaic.gpu import profiler

        @pytest.mark.hostmem(gpu="1 GiB")
        @pytest.mark.parametrize("again", range(2))
        def test_profiles(again):
            assert profiler.measure(jnp.sin)(jnp.ones(4096))[1] > 0

        @pytest.mark.hostmem(pageable_readback="1 GiB")
        def test_copies():
            np.asarray(jnp.ones(8 * MiB, jnp.uint8))
    """)
    result = run(suite, option, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    assert result.code == 0, result.out
    assert all("took over CUPTI" in test["unmeasured"]["cuda"] for test in result.tests[:2])
    copies = [line for line in result.tests[2]["device"]["calls"] if line["kind"] == "device_to_host"]
    assert sum(line["bytes"] for line in copies) == 8 * MiB


@needs("torch", "triton")
def test_tritons_profiler_after_a_test_with_a_budget(suite):
    suite.write(
        TORCH
        + """
@pytest.mark.hostmem(gpu="1 GiB")
def test_traced():
    device(1).fill_(1)

def test_profiles(tmp_path):
    import triton.profiler as proton
    proton.start(str(tmp_path / "profile"))
    device(1).fill_(1)
    proton.finalize()
    assert "FillFunctor" in (tmp_path / "profile.hatchet").read_text()
"""
    )
    result = run(suite)
    assert result.code == 0, result.out


@needs("torch")
def test_a_profiler_with_a_copy_of_cupti_of_its_own(suite):
    suite.write(
        TORCH
        + """
import ctypes, shutil

@pytest.mark.hostmem(gpu="1 GiB")
def test_it(tmp_path):
    ours = next(line.split()[-1] for line in open("/proc/self/maps") if "/libcupti.so" in line)
    cupti, handle = ctypes.CDLL(shutil.copy(ours, tmp_path)), ctypes.c_void_p()
    calls = []
    callback = ctypes.CFUNCTYPE(None)(lambda: calls.append(1))
    assert cupti.cuptiSubscribe(ctypes.byref(handle), callback, None) == 0
    assert cupti.cuptiEnableDomain(1, handle, 1) == 0
    torch.cuda.synchronize()
    assert cupti.cuptiUnsubscribe(handle) == 0
    assert calls
"""
    )
    result = run(suite)
    assert result.code == 0, result.out
