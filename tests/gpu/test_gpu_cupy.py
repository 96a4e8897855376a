import pytest
from gpu_harness import calls, gpu_mib, needs, needs_gpu, retained, run, summary
from harness import MiB, Suite

pytestmark = [needs_gpu, needs("cupy")]

SOURCE = """
import cupy as cp
CACHE = []

def test_first():
    cp.ones(512 * MiB, cp.uint8)

def test_spike_inside_the_cache():
    cp.empty(100 * MiB, cp.uint8)

@pytest.mark.hostmem(gpu_retained="8 MiB")
def test_first_product():
    cp.ones((256, 256)) @ cp.ones((256, 256))

@pytest.mark.hostmem(pinned="200 MiB", pinned_allocations=1)
def test_transfers():
    array = cp.asarray(np.ones(129 * MiB, np.uint8))
    array.get()

@pytest.mark.parametrize("size", [3, 9, 21, 51, 131, 601, 901])
def test_clean(size):
    cp.asarray(np.ones(size * MiB + 1, np.uint8))
    cp.cuda.Device().synchronize()

@pytest.mark.parametrize("case", range(6))
def test_leak(case):
    CACHE.append(cp.empty(24 * MiB, cp.uint8))
"""


@pytest.fixture(scope="module", params=["--hostmem", "--hostmem-cuda"])
def result(request, tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("cupy"))
    suite.write(SOURCE)
    result = run(suite, request.param)
    result.line_of = suite.line_of
    return result


def test_gpu_bytes(result):
    first = result.test("::test_first")
    assert (first["gpu_peak"], retained(first)) == (gpu_mib(512), 0)
    assert result.test("test_spike_inside_the_cache")["gpu_peak"] == gpu_mib(100)
    assert result.test("test_first_product")["outcome"] == "passed", result.out


def test_staging_and_copies(result):
    test, upload = result.test("test_transfers"), result.line_of("array = cp.asarray")
    assert test["pinned_peak"] == 256 * MiB
    assert summary(calls(test, "pinned_allocation")) == [(upload, 1, 256 * MiB)]
    assert summary(calls(test, "host_to_device", pageable=False)) == [(upload, 1, 129 * MiB)]
    assert test["device"]["pageable_readback"] == 129 * MiB
    assert "129 MiB asked, 256 MiB pinned" in result.finding("budget")["message"]


def test_only_the_leak_grows(result):
    (growth,) = [finding for finding in result.findings("growth") if finding["cause"] != "allocator"]
    assert (growth["memory"], growth["cause"], growth["bytes"]) == ("gpu", "live", 24 * MiB)
    assert "CACHE" in growth["holder"]


def test_views_that_overlap_keep_more_than_they_show(suite):
    suite.write("""
        import cupy as cp

        @pytest.mark.parametrize("step", [0, 1])
        def test_rows(step):
            kept = []
            for _ in range(20):
                whole = cp.ones((256, 1024))
                kept += [whole[row * step] for row in range(256)]
    """)
    (finding,) = run(suite).findings("accumulation")
    assert (finding["subject"], finding["memory"]) == ("test_it.py::test_rows[0]", "gpu")
    assert "Keep a copy" in finding["remedy"]
