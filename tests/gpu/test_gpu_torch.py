import pytest
from gpu_harness import calls, gpu_mib, needs, needs_gpu, retained, run, summary
from harness import MiB, Suite

pytestmark = [needs_gpu, needs("torch")]

SOURCE = """
import torch
from pytest_hostmem import compare
CACHE, PINNED = [], []

def device(size):
    return torch.empty(size * MiB, dtype=torch.uint8, device="cuda")

def test_first():
    device(1024).fill_(1)[0].item()

def test_spike_inside_the_cache():
    device(256)

@pytest.mark.parametrize("library", ["matmul", "backward", "conv", "fft", "inverse"])
@pytest.mark.hostmem(gpu_retained="8 MiB", retained="16 MiB")
def test_first_call(library):
    a = torch.randn(256, 256, device="cuda", requires_grad=True)
    if library == "conv":
        torch.nn.functional.conv2d(a.view(1, 4, 128, 128), torch.ones(4, 4, 3, 3, device="cuda"))
    elif library == "backward":
        (a @ a).sum().backward()
    else:
        {"matmul": lambda a: a @ a, "fft": torch.fft.fft, "inverse": torch.linalg.inv}[library](a)

@pytest.mark.hostmem(gpu_retained="8 MiB")
def test_keeps_a_tensor_of_a_workspaces_size():
    CACHE.append(device(32))

@pytest.mark.hostmem(gpu="100 MiB")
def test_over_gpu():
    device(200)

@pytest.mark.hostmem(pinned="200 MiB")
def test_rounded():
    torch.empty(129 * MiB, dtype=torch.uint8, pin_memory=True)

def test_pinned_from_the_cache():
    torch.empty(200 * MiB, dtype=torch.uint8, pin_memory=True)

def test_snapshots(hostmem):
    torch.cuda.empty_cache()
    before = hostmem.snapshot()
    held = device(2048), torch.empty(512 * MiB, dtype=torch.uint8, pin_memory=True)
    rise = hostmem.snapshot() - before
    assert abs(rise.gpu - 2048 * MiB) <= 4 * MiB
    assert rise.pinned == 512 * MiB

@pytest.mark.hostmem(pinned_allocations=0, pageable_readback="1 GiB")
def test_transfers():
    tensor = device(48)
    for _ in range(3):
        tensor.cpu()
    for _ in range(1000):
        tensor[0].item()
    torch.ones(5 * MiB, dtype=torch.uint8).cuda()

def test_graph_capture():
    tensor, graph = torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):
            tensor.copy_(tensor + 1)
            time.sleep(0.005)
    graph.replay()
    assert tensor[0].item() == 20

def test_compare_on_the_device():
    a = torch.randn(64 * MiB, device="cuda")
    compare.assert_close(a, a.clone())
    assert compare.pcc(a, 2 * a) == pytest.approx(1)
    with pytest.raises(AssertionError):
        compare.assert_close(a, a + 1)

@pytest.mark.parametrize("size", [3, 9, 20, 50, 90, 200, 700])
def test_clean(size):
    device(size).to("cpu", non_blocking=True)
    torch.cuda.synchronize()

@pytest.mark.parametrize("case", range(6))
def test_leak(case):
    CACHE.append(device(24))

@pytest.mark.parametrize("case", range(6))
def test_pinned_leak(case):
    PINNED.append(torch.empty(8 * MiB, dtype=torch.uint8, pin_memory=True))

@pytest.mark.parametrize("case", range(6))
def test_cycle(case):
    node = {"tensor": device(40)}
    node["self"] = node
"""


@pytest.fixture(scope="module", params=["--hostmem", "--hostmem-cuda"])
def result(request, tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("torch"))
    suite.write(SOURCE)
    result = run(suite, request.param)
    result.line_of = suite.line_of
    return result


def test_only_the_broken_budgets_fail(result):
    failed = {test["nodeid"].split("::")[1] for test in result.tests if test["outcome"] != "passed"}
    assert failed == {"test_keeps_a_tensor_of_a_workspaces_size", "test_over_gpu", "test_rounded"}, result.out


def test_the_first_test_pays_for_its_tensor_only(result):
    first = result.test("::test_first")
    assert (first["gpu_peak"], retained(first), first["pinned_peak"]) == (gpu_mib(1024), 0, 0)
    assert first["retained"] < 4 * MiB < first["warmup"]


def test_the_caches_hide_nothing(result):
    assert result.test("test_spike_inside_the_cache")["gpu_peak"] == gpu_mib(256)
    assert result.test("test_pinned_from_the_cache")["pinned_peak"] == 256 * MiB


def test_a_kept_tensor_is_named(result):
    finding = result.finding("budget", budget="gpu_retained")
    assert finding["bytes"] == gpu_mib(32)
    assert "CACHE" in finding["holder"]


def test_rounding_is_named_as_the_cause(result):
    message = result.finding("budget", budget="pinned")["message"]
    assert "129 MiB asked, 256 MiB pinned" in message


def test_a_budget_switches_tracing_on(result):
    test, line = result.test("test_transfers"), result.line_of
    assert test["device"]["pageable_readback"] == 3 * 48 * MiB
    assert summary(calls(test, "device_to_host")) == [
        (line("tensor.cpu()"), 3, 144 * MiB),
        (line("        tensor[0].item()"), 1000, 1000),
    ]
    assert summary(calls(test, "host_to_device")) == [(line(".cuda()"), 1, 5 * MiB)]


def test_growth_has_its_memory_cause_and_holder(result):
    live = result.finding("growth", memory="gpu", cause="live")
    assert (live["subject"], live["bytes"]) == ("test_it.py::test_leak", 24 * MiB)
    assert "CACHE" in live["holder"]
    pinned = result.finding("growth", memory="pinned")
    assert (pinned["subject"], pinned["cause"]) == ("test_it.py::test_pinned_leak", "live")
    assert "PINNED" in pinned["holder"]
    assert result.finding("growth", memory="gpu", cause="cycle")["subject"] == "test_it.py::test_cycle"


def test_a_clean_sweep_that_fills_the_caches_raises_no_alarm(result):
    assert [f for f in result.findings(subject="test_it.py::test_clean") if f["cause"] != "allocator"] == []


@pytest.mark.parametrize("mode", ["off", "auto", pytest.param("all", marks=needs("memray"))])
def test_device_memory_is_never_host_memory(suite, mode):
    suite.write("""
        import torch
        KEPT = []

        def test_start():
            torch.ones(1, device="cuda")

        @pytest.mark.parametrize("case", range(8))
        def test_it(case):
            KEPT.append(torch.ones(1024 * MiB, dtype=torch.uint8, device="cuda"))
            host = torch.ones(64 * MiB, dtype=torch.uint8)
            time.sleep(0.05)
    """)
    result = run(suite, f"--hostmem-trace={mode}")
    for test in result.tests[1:]:
        assert 60 * MiB < test["peak"] < 72 * MiB
        # Without the tracker, the poll that sees the end of the rise can find the test on its next line.
        lines = range(suite.line_of("host = "), suite.line_of("host = ") + 1 + (mode == "off"))
        assert (test["sites"][0]["line"] in lines, test["sites"][0]["approximate"]) == (True, mode == "off")
        assert all(site["bytes"] < 4 * MiB for site in test["kept_sites"])
    assert [finding["memory"] for finding in result.findings("growth")] == ["gpu"]


def test_expandable_segments_are_cache_and_not_unreleased(suite):
    suite.write("""
        import torch

        @pytest.mark.parametrize("size", [100, 400, 1000, 2000, 400])
        @pytest.mark.hostmem(gpu_retained="4 MiB")
        def test_it(size):
            torch.ones(size * MiB, dtype=torch.uint8, device="cuda")
            if size == 1000:
                torch.cuda.empty_cache()
    """)
    result = run(suite, "--hostmem-cuda", env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert (result.code, result.findings()) == (0, []), result.out
    assert [test["gpu_peak"] for test in result.tests] == [gpu_mib(n) for n in (100, 400, 1000, 2000, 400)]


def test_a_training_loop_with_forked_loaders_raises_no_alarm(suite):
    suite.write("""
        import torch
        from torch.utils.data import DataLoader

        @pytest.mark.parametrize("seed", range(5))
        @pytest.mark.hostmem(gpu_retained="4 MiB", pageable_readback=0)
        def test_it(seed):
            model = torch.nn.Sequential(torch.nn.Linear(4096, 512), torch.nn.Linear(512, 1)).cuda()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for batch in DataLoader(torch.ones(2048, 4096), batch_size=256, num_workers=2, pin_memory=True):
                model(batch.cuda(non_blocking=True)).sum().backward()
                optimizer.step()
    """)
    result = run(suite, "--hostmem-cuda")
    assert result.code == 0, result.out
    assert [finding for finding in result.findings() if finding["memory"] != "host"] == []
    for test in result.tests:
        assert summary(calls(test, "host_to_device", pageable=False)) == [
            (suite.line_of("batch.cuda"), 8, 32 * MiB)
        ]
