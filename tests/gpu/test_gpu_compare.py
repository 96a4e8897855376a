import pytest
from gpu_harness import needs, needs_gpu

pytestmark = needs_gpu

# Each array is 512 MiB, and half of it is masked.
TORCH = """
    import torch
    expected = torch.randn(1 << 14, 1 << 14, dtype=torch.bfloat16, device="cuda")
    expected.masked_fill_(torch.ones_like(expected, dtype=torch.bool).triu_(1), -torch.inf)
    actual = expected * 2
    largest = float(expected.nan_to_num(neginf=0).abs().max())
    torch.cuda.reset_peak_memory_stats()
    device_peak = torch.cuda.max_memory_allocated
"""
CUPY = """
    import cupy as cp
    expected = cp.linspace(1, 9, 1 << 27, dtype=cp.float32).reshape(1 << 13, -1)
    expected[:, 1 << 13 :] = -cp.inf
    actual = expected * 2
    largest = float(expected.max())
    device_peak = cp.get_default_memory_pool().total_bytes
"""
CHECK = """
    from pytest_hostmem.compare import assert_pcc, stats

    def test_first_use():
        assert_pcc(actual[:64], expected[:64])

    @pytest.mark.hostmem(peak="64 MiB")
    def test_whole():
        before = device_peak()
        found = stats(actual.T, expected.T)
        assert (found.pcc, found.max_abs, found.max_rel) == pytest.approx((1, largest, 1))
        assert found.nonfinite_mismatches == 0
        assert_pcc(actual, expected, 0.9999)
        actual[5, 2] = float("nan")
        with pytest.raises(AssertionError, match=r"at \\(5, 2\\)"):
            assert_pcc(actual, expected)
        assert device_peak() - before < 64 * MiB
"""


@pytest.mark.parametrize(
    "arrays",
    [
        pytest.param(TORCH, marks=needs("torch"), id="torch"),
        pytest.param(CUPY, marks=needs("cupy"), id="cupy"),
    ],
)
def test_device_arrays_are_compared_in_bounded_memory(suite, arrays):
    suite.write(arrays + CHECK)
    result = suite.measure()
    assert result.counts == {"passed": 2}, result.out
