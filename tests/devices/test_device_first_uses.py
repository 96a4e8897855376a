"""What the driver or a compiler needs once is warm-up. Real runs, on the stand-ins of fake_card/."""

import pytest
from harness import MiB
from test_fake_card import libraries, measure, outcomes  # noqa: F401

SUITE = """
    from frameworks import made
    KEPT, budget = [], pytest.mark.hostmem

    def test_starts():
        global torch
        torch = frameworks.start_torch()
        made("cuMemAlloc_v2", ctypes.c_size_t(MiB))

    @pytest.mark.parametrize("n", range(5))
    @budget(gpu_retained=0)
    def test_streams(n):
        made("cuStreamCreate")

    @pytest.mark.parametrize("size", [8, MiB])
    @budget(retained="1 MiB")
    def test_slab(size):
        if size < MiB:
            KEPT.append(ctypes.c_void_p(made("cuMemAllocHost_v2", ctypes.c_size_t(size))))
        else:
            KEPT.append(ctypes.c_void_p(made("cuMemAllocHost_v2", ctypes.c_size_t(size))))

    class Autotuner:
        def _bench(self):
            torch.spike(256 * MiB)

    @pytest.mark.parametrize("whose", ["tritons", "own"])
    @budget(gpu="20 MiB")
    def test_tuning(whose):
        from triton.autotuner import Autotuner as Tritons

        with torch.holding(16 * MiB):
            Tritons()._bench(torch) if whose == "tritons" else Autotuner()._bench()
"""


@pytest.fixture(scope="module")
def result(measure, libraries):  # noqa: F811
    (triton := libraries / "site-packages/triton").mkdir()
    (triton / "__init__.py").touch()
    (triton / "autotuner.py").write_text(
        "class Autotuner:\n    def _bench(self, pool): pool.spike(256 << 20)"
    )
    return measure(SUITE)


def passed(result, sweep):
    return [outcome == "passed" for name, outcome in outcomes(result).items() if name.startswith(sweep)]


def test_only_the_first_rise_of_the_remainder_on_one_path_is_warm_up(result):
    assert passed(result, "test_streams") == [True, False, False, False, False], result.out
    (site,) = result.test("test_streams[4]")["gpu_sites"]
    assert (site["bytes"], site["code"]) == (8 * MiB, "(the driver's own, for streams, graphs and kernels)")


def test_a_slab_is_the_drivers_own_unless_a_pinned_block_is_in_it(result):
    assert passed(result, "test_slab") == [True, False], result.out
    assert result.test(f"test_slab[{MiB}]")["holders"][0]["group"] == "test_it.KEPT"


def test_scratch_space_for_tuning_is_no_part_of_the_peak(result):
    assert passed(result, "test_tuning") == [True, False], result.out
    assert result.test("test_tuning[tritons]")["gpu_peak"] == 16 * MiB
