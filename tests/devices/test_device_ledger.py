"""The ledger of GPU and pinned memory, whoever takes them. Real runs, on the stand-ins of fake_card/."""

import pytest
from harness import MiB
from test_fake_card import libraries, measure, outcomes  # noqa: F401

SUITE = """
    import threading
    from ctypes import c_int, c_size_t, c_uint64
    from frameworks import CUDAGraph, Tensor, driver, made

    KEPT, GRAPHS, MODELS, OUTPUTS = [], {}, [], []
    budget = pytest.mark.hostmem

    def from_pool(kind, location, size, *, times=1):
        pool = c_uint64(made("cuMemPoolCreate", (c_int * 4)(kind, 0, location, 0)))
        for _ in range(times):
            driver.cuMemFreeAsync(c_uint64(made("cuMemAllocFromPoolAsync", c_size_t(size), pool)))
        return pool

    @budget(gpu="70 MiB", gpu_retained=0, retained="8 MiB")
    def test_starts():
        global torch, pinned, xla
        torch = frameworks.start_torch()
        pinned = frameworks.load("libtorch_cuda.so", "PyInit__C")
        xla = frameworks.load("xla_cuda_plugin.so", "GetPjrtApi")
        xla.give_back(xla.take(64 * MiB))

    def test_fills_the_caches():
        torch.spike(512 * MiB)
        pinned.give_back(pinned.take(256 * MiB))

    def test_xla():
        temporary = xla.take(48 * MiB)  # in XLA
        xla.give_back(temporary)

    def test_own_cupy_pool():
        pool = frameworks.start_cupy()()
        pool.malloc(256 * MiB)
        KEPT.append(pool)

    @budget(gpu="16 MiB")
    def test_cupys_cache():
        (thread := threading.Thread(target=lambda: KEPT[0].malloc(100 * MiB))).start()
        thread.join()

    @budget(pinned="200 MiB")
    def test_pinned_cache():
        pinned.give_back(pinned.take(129 * MiB))  # pins

    @pytest.mark.parametrize("mib", [1, 2, 4, 8, 16, 32])
    def test_clean_pinning(mib):
        pinned.give_back(pinned.take(mib * MiB))

    @budget(gpu="8 MiB")
    def test_managed():
        driver.cuMemFree_v2(c_uint64(made("cuMemAllocManaged", c_size_t(32 * MiB))))

    @budget(gpu="64 MiB", gpu_retained=0)
    def test_drivers_pool():
        from_pool(1, 1, 64 * MiB, times=16)

    @budget(gpu=0, pinned="1 MiB")
    def test_host_pool():
        driver.cuMemPoolDestroy(from_pool(1, 3, 64 * MiB))

    @budget(gpu_retained=0)
    def test_destroyed_pool():
        driver.cuMemPoolDestroy(from_pool(1, 1, 64 * MiB))

    @budget(gpu_retained="16 MiB")
    def test_texture():
        made("cuArrayCreate_v2", (c_uint64 * 3)(8192, 4096, 1 << 32 | 0x20))  # a texture

    @budget(gpu_retained="16 MiB")
    def test_remainder():
        driver.charge(ctypes.c_int64(40 * MiB))

    @pytest.mark.parametrize("again", range(3))
    @budget(gpu=0, gpu_retained=0)
    def test_workspace(again):
        pinned.multiply(ctypes.CFUNCTYPE(None)(lambda: KEPT.append(Tensor(torch, 32 * MiB))))

    @budget(gpu="1 MiB")
    def test_after_an_error_in_cublas():
        pinned.multiply(None)
        torch.spike(8 * MiB)

    @budget(gpu="1 MiB", gpu_retained=0)
    def test_first_call_of_cublas():
        ctypes.CDLL("libcublas.so").allocate(c_size_t(64 * MiB))

    @pytest.mark.parametrize("n", range(5))
    def test_cublas_goes_on(n):
        ctypes.CDLL("libcublas.so").allocate(c_size_t(8 * MiB))

    @pytest.mark.parametrize("n", range(5))
    def test_never_freed(n):
        made("cuMemAlloc_v2", c_size_t(6 * MiB))

    @pytest.mark.parametrize("n", range(5))
    def test_graphs(n):
        GRAPHS[n] = CUDAGraph(24 * MiB)

    @budget(gpu_retained=0)
    def test_graph_with_a_workspace():
        pinned.multiply(ctypes.CFUNCTYPE(None)(lambda: GRAPHS.update(last=CUDAGraph(32 * MiB))))

    @pytest.mark.parametrize("n", range(5))
    @budget(gpu_retained=0)
    def test_dropped_graphs(n):
        CUDAGraph(24 * MiB)

    @pytest.fixture(scope="class")
    def model():
        MODELS.append(Tensor(torch, 48 * MiB))

    class TestA:
        def test_model(self, model): pass
    class TestB(TestA): pass
    class TestC(TestA): pass
    class TestD(TestA): pass

    def test_loop():
        for _ in range(60):
            OUTPUTS.append(Tensor(torch, 4 * MiB))

    def test_small_blocks():
        held = []
        for _ in range(2048):
            held.append(torch.take(4096))
            held.append(torch.take(4096))
        for address in held:
            torch._move(address, -4096)

    @budget(gpu_retained="1 MiB")
    def test_a_scalar_from_each_thread():
        for _ in range(200):
            (thread := threading.Thread(target=lambda: KEPT.append(Tensor(torch, 512)))).start()
            thread.join()

    @budget(gpu="300 MiB")
    def test_resets():
        for _ in range(3):
            made("cuMemAlloc_v2", c_size_t(256 * MiB))
            driver.cuDevicePrimaryCtxReset_v2(0)
            frameworks.start_cuda()
"""
BROKEN = {"cupys_cache", "pinned_cache", "managed", "host_pool", "texture", "after_an_error_in_cublas"}


@pytest.fixture(scope="module")
def result(measure):  # noqa: F811
    return measure(SUITE)


def failed(result):
    return {name.removeprefix("test_") for name, outcome in outcomes(result).items() if outcome != "passed"}


def test_only_the_broken_budgets_fail(result):
    assert failed(result) == BROKEN | {"remainder"}, result.out
    assert result.finding("budget", subject="test_it.py::test_host_pool")["budget"] == "pinned"


@pytest.mark.parametrize(
    ("name", "mib"),
    [("starts", 64), ("xla", 48), ("own_cupy_pool", 256), ("cupys_cache", 100), ("drivers_pool", 64)],
)
def test_a_peak_is_that_of_the_blocks_in_any_pool_and_has_its_line(result, name, mib):
    test = result.test(f"::test_{name}")
    assert (test["gpu_peak"], test["device"]["gpu_retained"]) == (mib * MiB, 0)
    assert [(site["bytes"], site["approximate"]) for site in test["gpu_sites"]] == [(mib * MiB, False)]


def test_a_pinned_block_from_the_cache_has_its_line_and_the_size_that_was_asked_for(result):
    finding = result.finding("budget", subject="test_it.py::test_pinned_cache")
    assert "129 MiB asked, 256 MiB pinned" in finding["message"]
    assert result.test("test_pinned_cache")["pinned_sites"][0]["line"] == result.line_of("# pins")


def test_small_blocks_count_exactly_and_are_sampled_out_of_step_with_a_loop(result):
    test = result.test("test_small_blocks")
    assert test["gpu_peak"] == 16 * MiB
    assert [site["bytes"] for site in test["gpu_sites"][:2]] == [pytest.approx(8 * MiB, rel=0.25)] * 2


def test_the_remainder_is_a_figure_of_its_own(result):
    remainders = [
        result.test(f"::test_{name}")["device"]["gpu_remainder"] for name in ("starts", "remainder")
    ]
    assert remainders == [100 * MiB, 40 * MiB]
    assert result.test("::test_starts")["device"]["gpu_warmup"] == (100 + 8192) * MiB


def test_what_grows_has_its_cause_and_holder_and_nothing_else_does(result):
    found = {
        finding["subject"].partition("::")[2] or finding["subject"]: finding
        for finding in result.findings()
        if finding["kind"] in ("growth", "accumulation")
    }
    told = {
        name: (each["cause"], each["holder"] and each["holder"].partition("[")[0])
        for name, each in found.items()
    }
    assert told == {
        "test_never_freed": ("native", None),
        "test_cublas_goes_on": ("native", None),
        "test_graphs": ("live", "test_it.GRAPHS"),
        "model": ("live", "test_it.MODELS"),
        "test_loop": ("live", "test_it.OUTPUTS"),
    }, result.out
    assert {each["memory"] for each in found.values()} == {"gpu"}
    assert "(libcublas.so)" in found["test_cublas_goes_on"]["message"]
    assert found["test_graphs"]["bytes"] == 24 * MiB


def test_a_small_budget_sees_each_small_block(measure):  # noqa: F811
    result = measure("""
        from pytest_hostmem import steps
        torch, KEPT = frameworks.start_torch(), []

        @pytest.mark.hostmem(step_growth="2 KiB")
        @pytest.mark.parametrize("size", [1024, 4096])
        def test_it(size):
            for _ in steps(range(16)):
                KEPT.append(torch.take(size))
    """)
    assert [test["steps"]["growth"]["gpu"] for test in result.tests] == [1024, 4096]
    assert [test["outcome"] for test in result.tests] == ["passed", "failed"]


def test_a_handle_of_torchs_that_remembers_an_address_is_no_holder(measure):  # noqa: F811
    result = measure("""
        from frameworks import Tensor
        Event = type("Event", (ctypes.c_void_p,), {"__module__": "torch"})
        EVENTS, MODELS, torch = [], [], frameworks.start_torch()

        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            MODELS.append([Tensor(torch, 48 * MiB)])
            EVENTS.extend(Event(MODELS[-1][0]._pointer.value) for _ in range(20))
    """)
    assert result.finding("growth")["holder"].startswith("test_it.MODELS"), result.out


@pytest.mark.parametrize(("card", "remainder"), [("integrated", None), ("slice", 40 * MiB)])
def test_budgets_hold_and_break_alike_on_other_kinds_of_card(measure, card, remainder):  # noqa: F811
    result = measure(SUITE, "-k", "not (loop or graphs or model)", env={"FAKE_CARD": card})
    assert failed(result) == BROKEN | ({"remainder"} if remainder else set()), result.out
    test = result.test("test_remainder")
    assert test["device"]["gpu_remainder"] == remainder
    assert remainder or "NVML" in test["unmeasured"]["gpu_remainder"]


def test_jaxs_error_gets_the_live_blocks_and_their_holders_too(measure):  # noqa: F811
    result = measure("""
        KEPT = []

        def test_keeps(): KEPT.append(frameworks.Tensor(frameworks.start_torch(), 64 * MiB))

        def test_runs_out(): raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1GiB")
    """)
    finding = result.finding("out_of_memory")
    assert "64 MiB in tensors from earlier tests" in finding["message"] and "KEPT" in finding["holder"]


def test_the_pinned_pool_of_an_older_torch_is_cache_too(measure):  # noqa: F811
    result = measure(SUITE.replace("libtorch_cuda.so", "libtorch_older.so"), "-k", "starts or pinning")
    assert (result.code, result.findings()) == (0, []), result.out
    assert [test["pinned_peak"] // MiB for test in result.tests[1:]] == [1, 2, 4, 8, 16, 32]


def test_no_budget_holds_where_a_pool_cannot_be_hooked(measure):  # noqa: F811
    result = measure(
        SUITE.replace("xla_cuda_plugin.so", "stripped_cuda_plugin.so"), "-k", "starts or destroyed"
    )
    assert result.counts["failed"] == 2
    assert "does not tell its blocks from its cache" in result.out
