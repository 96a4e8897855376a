"""A pool is a pool whoever made it, and free cache is only what could be given back."""

import pytest
from gpu_harness import gpu_mib, needs, needs_gpu, retained, run
from harness import MiB, Suite

pytestmark = needs_gpu

DRIVER = """
    import ctypes
    from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

    library, budget = ctypes.CDLL("libcuda.so.1"), pytest.mark.hostmem

    def call(name, *arguments):
        assert getattr(library, name)(*arguments) == 0

    def made(name, *arguments):
        call(name, byref(handle := c_void_p()), *arguments)
        return handle

    def start():
        global stream
        call("cuInit", 0)
        call("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", 0))
        stream = made("cuStreamCreate", 1)

    def use_a_pool(kind, location, mib):
        pool = made("cuMemPoolCreate", (c_int * 32)(kind, 0, location, 0))
        call("cuMemPoolSetAttribute", pool, 4, byref(c_uint64(2**64 - 1)))  # it keeps what is freed
        for _ in range(4):
            call("cuMemFreeAsync", made("cuMemAllocFromPoolAsync", c_size_t(mib * MiB), pool, stream), stream)
            call("cuStreamSynchronize", stream)
        return pool

    def test_start():
        start()
        use_a_pool(1, 1, 1)

    def test_managed(): call("cuMemFree_v2", made("cuMemAllocManaged", c_size_t(32 * MiB), 1))
    def test_managed_pool(): call("cuMemPoolDestroy", use_a_pool(2, 0, 16))
    def test_host_pool(): call("cuMemPoolDestroy", use_a_pool(1, 3, 64))
    def test_created_pool(): use_a_pool(1, 1, 256)
    def test_texture(): made("cuArrayCreate_v2", (c_uint64 * 3)(8192, 4096, 1 << 32 | 0x20))

    def test_graph():
        call("cuStreamBeginCapture_v2", stream, 0)
        for _ in range(16):
            call("cuMemFreeAsync", made("cuMemAllocAsync", c_size_t(64 * MiB), stream), stream)
        call("cuStreamEndCapture", stream, byref(graph := c_void_p()))
        call("cuGraphLaunch", runnable := made("cuGraphInstantiateWithFlags", graph, c_uint64(0)), stream)
        call("cuStreamSynchronize", stream)
        call("cuGraphExecDestroy", runnable)

    def test_resets():
        for _ in range(2):
            made("cuMemAlloc_v2", c_size_t(512 * MiB))
            call("cuDevicePrimaryCtxReset_v2", 0)
            start()
"""


@pytest.mark.parametrize("option", ["--hostmem", "--hostmem-cuda"])
def test_the_drivers_own_kinds_of_memory(suite, option):
    suite.write(DRIVER)
    result = run(suite, option)
    assert result.code == 0, result.out
    figures = {
        test["nodeid"].partition("::test_")[2]: (test["gpu_peak"], retained(test), test["pinned_peak"])
        for test in result.tests[1:]
    }
    expected = {
        "managed": (32, 0, 0),
        "managed_pool": (16, 0, 0),
        "host_pool": (0, 0, 64),
        "created_pool": (256, 0, 0),
        "texture": (128, 128, 0),
        "graph": (64, 0, 0),
        "resets": (512, 0, 0),
    }
    assert figures == {name: tuple(map(gpu_mib, sizes)) for name, sizes in expected.items()}


TORCH = """
    import torch
    GRAPHS, MODELS, BATCHES = {}, [], []

    def model():
        layers = torch.nn.Linear(256, 4096), torch.nn.Tanh(), torch.nn.Linear(4096, 1)
        return torch.nn.Sequential(*layers).cuda()

    @pytest.mark.parametrize("step", ["product", "clear"] * 3)
    @pytest.mark.hostmem(gpu_retained="4 MiB")
    def test_workspaces(step):
        if step == "clear":
            torch._C._cuda_clearCublasWorkspaces()
        else:
            model()(torch.ones(8, 256, device="cuda")).sum().backward()

    def test_spike():
        torch.ones(256 * MiB, dtype=torch.uint8, device="cuda")  # the spike

    def capture():
        x, graph = torch.ones(8 * MiB, device="cuda"), torch.cuda.CUDAGraph()
        x.exp().sum()
        with torch.cuda.graph(graph):
            x.exp().sum()
        return graph

    @pytest.mark.parametrize("n", range(5))
    def test_kept_graphs(n): GRAPHS[n] = capture()

    @pytest.mark.parametrize("n", range(5))
    @pytest.mark.hostmem(gpu_retained="4 MiB")
    def test_dropped_graphs(n): capture().replay()

    @pytest.fixture(scope="class")
    def registered():
        MODELS.append(torch.nn.Linear(4096, 4096, device="cuda"))

    class TestA:
        def test_model(self, registered): pass
    class TestB(TestA): pass
    class TestC(TestA): pass
    class TestD(TestA): pass

    def train(keep):
        net, total = model(), 0
        optimizer = torch.optim.SGD(net.parameters(), 0.001)
        for _ in range(60):
            x = torch.randn(256, 256).pin_memory().cuda(non_blocking=True)
            optimizer.zero_grad()
            net(x).pow(2).mean().backward()
            optimizer.step()
            total += keep(net(x).pow(2).mean())

    def test_running_loss(): train(lambda loss: loss)
    def test_running_number(): train(lambda loss: loss.item())

    def test_pinned_batches():
        for _ in range(60):
            BATCHES.append(torch.ones(MiB).pin_memory())

    def test_pins_its_data():
        batches = [torch.ones(MiB // 2).pin_memory() for _ in range(60)]
        assert sum(batch.cuda().sum() for batch in batches)
"""


@pytest.fixture(scope="module", params=["native", "cudaMallocAsync"])
def result(request, tmp_path_factory):
    pytest.importorskip("torch")
    suite = Suite(tmp_path_factory.mktemp("torch"))
    suite.write(TORCH)
    result = run(suite, env={"PYTORCH_CUDA_ALLOC_CONF": f"backend:{request.param}"})
    result.line_of, result.backend = suite.line_of, request.param
    return result


def test_workspaces_and_dropped_graphs_break_no_budget(result):
    assert result.code == 0, result.out


def test_the_peak_has_its_line(result):
    site = result.test("test_spike")["gpu_sites"][0]
    assert (site["line"], site["bytes"], site["category"]) == (
        result.line_of("# the spike"),
        256 * MiB,
        "input",
    )


def test_what_grows_has_its_holder_and_nothing_else_does(result):
    found = {
        f["subject"].rpartition("::")[2]: f for f in result.findings("growth") if f["cause"] != "allocator"
    }
    expected = {"registered": ("test_it.MODELS", 64)}
    if result.backend == "native":  # the driver's graphs share one pool, which can be trimmed
        expected["test_kept_graphs"] = ("test_it.GRAPHS", 34)
    assert {
        name: (f["memory"], (f["holder"] or "").partition("[")[0], f["bytes"]) for name, f in found.items()
    } == {name: ("gpu", holder, gpu_mib(size)) for name, (holder, size) in expected.items()}, result.out


def test_what_piles_up_in_a_loop(result):
    found = [
        (f["subject"].partition("::")[2], f["memory"], f["holder"]) for f in result.findings("accumulation")
    ]
    assert sorted(each[:2] for each in found) == [
        ("test_pinned_batches", "pinned"),
        ("test_running_loss", "gpu"),
    ]
    assert all(name in holder for name, (*_, holder) in zip(("BATCHES", "total"), sorted(found), strict=True))


@needs("numba", "cupy")
def test_pending_frees_and_loaded_kernels_fail_no_strict_run(suite):
    suite.write("""
        import cupy
        from numba import cuda

        @pytest.mark.parametrize("n", range(6))
        @pytest.mark.hostmem(gpu_retained="4 MiB")
        def test_numba(n): cuda.to_device(np.ones(2 * MiB)).copy_to_host()

        def test_loads_kernels(): cupy.linalg.svd(cupy.ones((300, 300)))
    """)
    result = run(suite, "--hostmem-strict")
    assert (result.code, result.findings()) == (0, []), result.out


@needs("cupy")
def test_any_pool_of_cupys_in_any_thread_from_its_import_on(suite):
    suite.write("""
        import concurrent.futures

        def test_imports_it():
            global cupy
            import cupy
            cupy.ones(256 * MiB, "u1")

        def test_own_pool():
            cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)
            cupy.ones(128 * MiB, "u1")

        def test_in_a_thread():
            with concurrent.futures.ThreadPoolExecutor() as threads:
                threads.submit(lambda: cupy.ones(100 * MiB, "u1").size).result()
    """)
    tests = run(suite).tests
    assert [(test["gpu_peak"], retained(test)) for test in tests] == [
        (gpu_mib(n), 0) for n in (256, 128, 100)
    ]
    assert [test["gpu_sites"][0]["line"] for test in tests] == [
        suite.line_of(f"cupy.ones({size}") for size in (256, 128, 100)
    ]
