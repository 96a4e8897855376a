import shutil

import pytest
from gpu_harness import gpu_mib, needs, needs_gpu, run
from harness import ROOT, MiB, Suite

pytestmark = [needs_gpu, needs("torch"), pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]


def examples(path, *options):
    shutil.copytree(ROOT / "examples" / "cuda", path, dirs_exist_ok=True)
    suite = Suite(path)
    return suite, run(suite, *options)


def test_each_fault_fails_with_its_line_and_each_fix_passes(tmp_path):
    suite, result = examples(tmp_path)
    outcomes = [(test["nodeid"].split("::")[1], test["outcome"]) for test in result.tests]
    assert outcomes == [("test_fault", "failed"), ("test_fix", "passed")] * 3, result.out

    pinning = result.finding("pinned_allocations")
    assert (pinning["count"], pinning["bytes"]) == (16, 480 * MiB)
    assert pinning["site"]["line"] == suite.line_of("buffer = torch.empty", "test_offloading.py")

    readback = result.finding("pageable_readback")
    assert (readback["count"], readback["bytes"]) == (3, 1_500_000_000)
    assert readback["site"]["line"] == suite.line_of("runtime.optimizer_step", "test_optimizer.py")

    kept = result.finding("budget")
    assert kept["bytes"] == gpu_mib(448)
    assert kept["site"]["line"] == suite.line_of("runtime.comm_send", "test_autotuning.py")


def test_each_fault_is_found_without_a_budget(tmp_path):
    (tmp_path / "unmark.py").write_text(
        "def pytest_itemcollected(item):\n    item.parent.own_markers.clear()\n"
    )
    _, result = examples(tmp_path, "--hostmem-cuda", "-p", "unmark")
    assert result.code == 0, result.out
    kinds = ("gpu_unreleased", "pinned_allocations", "pageable_readback")
    assert [result.finding(kind)["subject"] for kind in kinds] == [
        "test_autotuning.py::test_fault",
        "test_offloading.py::test_fault",
        "test_optimizer.py::test_fault",
    ]


@pytest.mark.parametrize("fix", ["", "1"], ids=["fault", "fix"])
def test_the_all_gather_sweep_on_cuda(suite, fix):
    shutil.copytree(ROOT / "examples" / "all_gather", suite.path, dirs_exist_ok=True)
    result = run(suite, "test_ccl_torch.py", env={"FIX": fix})
    outcomes = [test["outcome"] for test in result.tests]
    assert outcomes == ["passed", "passed", "passed" if fix else "failed"], result.out
    assert result.test("[4k-exact]")["gpu_peak"] == gpu_mib(160)
    assert result.test("[4k-lossy]")["sites"][0]["category"] == ("readback" if fix else "comparison")
