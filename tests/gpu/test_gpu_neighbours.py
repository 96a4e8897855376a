"""The plugin leaves CUDA as it found it, and says so when it cannot measure."""

import shutil
import sys

import pytest
from gpu_harness import gpu_mib, needs, needs_gpu, run
from harness import MiB

pytestmark = needs_gpu

READBACK = """
@pytest.mark.hostmem(pageable_readback="1 GiB")
def test_{name}():
    import torch
    torch.ones(MiB, dtype=torch.uint8, device="cuda").cpu()
"""
PROFILED = """
def test_profiled():
    import torch
    with torch.profiler.profile() as profile:
        torch.ones(MiB, device="cuda").cpu()
    assert any("Memcpy DtoH" in event.name for event in profile.events())
    assert any("cudaLaunchKernel" in event.name for event in profile.events())
"""


def test_cuda_is_never_started(suite):
    suite.write("""
        import ctypes

        @pytest.mark.parametrize("again", range(2))
        def test_it(hostmem, again):
            assert hostmem.snapshot().gpu == 0
            time.sleep(0.1)
            count = ctypes.c_int()
            assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) == 3  # not initialised
            assert not {"torch", "jax", "cupy"} & set(sys.modules)
    """)
    result = run(suite, "--hostmem-cuda")
    assert (result.code, result.run["unmeasured"].get("cuda")) == (0, None), result.out


@needs("torch", "cupy", "jax")
def test_importing_frameworks_creates_no_context(suite):
    suite.write("""
        import cupy, jax, torch

        @pytest.mark.parametrize("again", range(2))
        @pytest.mark.hostmem(pinned=0, gpu=0)
        def test_it(hostmem, again):
            assert torch.cuda.is_available()
            time.sleep(0.1)
            assert hostmem.snapshot().gpu == 0
            assert not torch._C._cuda_hasPrimaryContext(0)
    """)
    result = run(suite, "--hostmem-cuda")
    assert result.code == 0, result.out


@needs("torch")
@pytest.mark.parametrize("first", [False, True], ids=["after_tracing", "imported_in_the_test"])
def test_torch_profiler_keeps_its_events(suite, first):
    suite.write(("" if first else READBACK.format(name="before")) + PROFILED + READBACK.format(name="after"))
    result = run(suite, "--hostmem-cuda")
    assert result.code == 0, result.out
    assert first or result.test("test_before")["device"]["pageable_readback"] == MiB
    after = result.test("test_after")
    assert after["device"]["pageable_readback"] is None
    assert "a profiler holds CUPTI" in after["unmeasured"]["cuda"]
    assert "libtorch" in result.test("test_profiled")["unmeasured"]["cuda"]
    assert "took over CUPTI" in result.out


@needs("torch")
def test_a_profiler_that_came_first_keeps_cupti(suite):
    suite.write(PROFILED + READBACK.format(name="after"))
    result = run(suite)
    assert result.code == 0, result.out
    assert "a profiler holds CUPTI" in result.test("test_after")["unmeasured"]["cuda"]


@needs("jax")
def test_jax_profiler_keeps_its_events(suite):
    suite.write("""
        import jax
        from jax.profiler import ProfileData, trace

        def test_profiled(tmp_path):
            with trace(tmp_path):
                np.asarray(jax.numpy.ones(MiB) + 1)
            profile = ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
            on_gpu = [plane for plane in profile.planes if "GPU" in plane.name]
            assert any("Memcpy" in e.name for plane in on_gpu for line in plane.lines for e in line.events)
    """)
    result = run(suite, "--hostmem-cuda", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    assert result.code == 0, result.out
    assert "took over CUPTI" in result.test("test_profiled")["unmeasured"]["cuda"]


@needs("torch")
@pytest.mark.skipif(shutil.which("ncu") is None, reason="needs Nsight Compute")
def test_nsight_compute_keeps_its_kernels(suite):
    suite.write(READBACK.format(name="it"))
    ncu = ["ncu", "--clock-control=none", "--metrics=launch__grid_size"]
    options = ("-p", "hostmem", "--hostmem-cuda", "-o", "hostmem_unmeasured=warn")
    result = suite.command(*ncu, sys.executable, "-m", "pytest", *options)
    assert result.code == 0, result.out
    assert "launch__grid_size" in result.out
    assert "Nsight Compute needs CUPTI" in result.out


@needs("torch")
def test_only_the_remainder_is_missing_where_nvml_cannot_find_the_process(suite):
    # In a container, NVML lists the host's process ids.
    suite.write("from pytest_hostmem._devices.cuda import nvml\nnvml.getpid = lambda: -1", "conftest.py")
    suite.write("""
        import torch

        @pytest.mark.hostmem(gpu="100 MiB", gpu_retained=0)
        @pytest.mark.parametrize("size", [10, 200])
        def test_it(size):
            torch.empty(size * MiB, dtype=torch.uint8, device="cuda")
    """)
    result = run(suite)
    small = result.test("[10]")
    assert (small["outcome"], small["gpu_peak"], small["device"]["gpu_remainder"]) == (
        "passed",
        gpu_mib(10),
        None,
    )
    assert "NVML" in small["unmeasured"]["gpu_remainder"]
    assert result.finding("budget")["bytes"] == gpu_mib(200)


@needs("torch")
def test_without_the_extension_torchs_own_counts_are_left(suite):
    suite.write("import sys\nsys.modules['pytest_hostmem._native._core'] = None", "unbuilt.py")
    suite.write(READBACK.format(name="it"))
    result = run(suite, "--hostmem-cuda", "-p", "unbuilt")
    assert result.code == 0, result.out
    assert result.test("test_it")["gpu_peak"] == gpu_mib(1)
    assert "without its C extension" in result.run["unmeasured"]["cuda"]


@needs("torch", "xdist")
def test_each_xdist_worker_counts_its_own_memory(suite):
    suite.write("""
        import torch

        @pytest.mark.parametrize("size", [100, 200, 300, 400])
        def test_it(size):
            torch.ones(size * MiB, dtype=torch.uint8, device="cuda")
    """)
    result = run(suite, "--hostmem-cuda", "-p", "xdist", "-n", "2")
    for size in (100, 200, 300, 400):
        assert result.test(f"[{size}]")["gpu_peak"] == gpu_mib(size)


@needs("torch")
def test_snapshots_are_real_with_the_plugin_off(suite):
    suite.write("""
        import torch

        def test_it(hostmem):
            torch.ones(1, device="cuda")
            before = hostmem.snapshot()
            held = torch.empty(64 * MiB, device="cuda"), torch.empty(8 * MiB, pin_memory=True)
            rise = hostmem.snapshot() - before
            assert (rise.gpu, rise.pinned) == (256 * MiB, 32 * MiB)
    """)
    result = suite.pytest()
    assert result.code == 0, result.out


@needs("torch")
def test_a_conftest_may_start_cuda(suite):
    suite.write("import torch\nKEPT = torch.ones(8, device='cuda')", "conftest.py")
    suite.write("""
        import torch

        def test_it():
            torch.empty(64 * MiB, dtype=torch.uint8, pin_memory=True).cuda()
    """)
    (test,) = run(suite).tests
    assert (test["gpu_peak"], test["pinned_peak"], test["lower_bounds"]) == (gpu_mib(64), 64 * MiB, {})


def test_the_pollers_thread_is_not_noticed(suite):
    suite.write("""
        import threading, warnings

        @pytest.mark.parametrize("again", range(3))
        def test_it(again):
            assert threading.active_count() == 1
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if os.fork() == 0:
                    os._exit(0)
            assert os.wait()[1] == 0 and not caught
    """)
    result = run(suite, env={"OPENBLAS_NUM_THREADS": "1"})
    assert result.code == 0, result.out


@needs("torch")
def test_a_budget_from_the_tests_body_counts_from_its_start(suite):
    suite.write("""
        import torch

        def test_it(hostmem):
            out = torch.ones(8 * MiB, dtype=torch.uint8, device="cuda").cpu()
            hostmem.budget(pageable_readback=out.nbytes // 2)
    """)
    assert run(suite).finding("pageable_readback", failed=True)["bytes"] == 8 * MiB
