"""Sweeps whose cases are methods, with the real packages, and ids that have no file."""

import pytest
from harness import mib

BODY = """
        KEPT.append(np.ones(2 * MiB, np.uint8))
        data = np.ones((size + 100 * (size == 24)) * MiB, np.uint8)
"""
SIZES = "KEPT = []\nSIZES = [8, 16, 24, 32, 40, 48]\n"
PARAMETERIZED = (
    "import unittest\nfrom parameterized import param, parameterized\nclass TestIt(unittest.TestCase):"
)
ABSL = "from absl.testing import parameterized\nclass TestIt(parameterized.TestCase):"
TORCH = """
import torch
from torch.testing._internal.common_device_type import dtypes, instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase, instantiate_parametrized_tests, parametrize
class TestIt(TestCase):
    @parametrize("size", SIZES)
    {marker}
    def test_plain(self, size): pass
instantiate_parametrized_tests(TestIt)
class TestDevice(TestCase):
    def test_alone(self, device): pass
"""
MARKER = "@pytest.mark.hostmem(peak=lambda size: size * 2**30)"


@pytest.mark.parametrize(
    ("package", "head", "decorator"),
    [
        ("parameterized", PARAMETERIZED, "parameterized.expand([(n,) for n in SIZES])"),
        ("parameterized", PARAMETERIZED, "parameterized.expand([param(size=n) for n in SIZES])"),
        ("absl", ABSL, "parameterized.parameters(*SIZES)"),
        ("absl", ABSL, "parameterized.product(size=SIZES)"),
        ("absl", ABSL, "parameterized.named_parameters((f'of_{n}', n) for n in SIZES)"),
    ],
    ids=["expand", "expand by name", "absl", "absl product", "absl named"],
)
def test_generated_methods_are_one_sweep(suite, package, head, decorator):
    pytest.importorskip(package)
    suite.write(f"{SIZES}{head}\n    @{decorator}\n    {MARKER}\n    def test_it(self, size, axis=0):{BODY}")
    check(suite.measure(), "test_it.py::TestIt::test_it")


def test_torchs_methods_are_one_sweep(suite):
    for package in ("torch", "expecttest"):
        pytest.importorskip(package)
    method = "    @parametrize('size', SIZES)\n    @dtypes(torch.uint8)\n"
    method += f"    {MARKER}\n    def test_it(self, device, dtype, size):{BODY}"
    suite.write(
        SIZES + TORCH.format(marker=MARKER) + method + "instantiate_device_type_tests(TestDevice, globals())"
    )
    result = suite.measure("-k", "not cuda")
    check(result, "test_it.py::TestDeviceCPU::test_it")
    assert result.test("test_plain_size_8")["sweep"] == "test_it.py::TestIt::test_plain"
    assert result.test("test_alone_cpu")["sweep"].endswith("test_alone_cpu")


def check(result, sweep):
    assert result.code == 0, result.out
    cases = [test for test in result.tests if test["sweep"] == sweep]
    assert sorted(test["params"]["size"] for test in cases) == [8, 16, 24, 32, 40, 48]
    assert all(test["budgets"]["peak"] == test["params"]["size"] * 2**30 for test in cases)
    assert result.finding("growth", subject=sweep)["bytes"] == mib(2, within=0.5)
    assert result.test(result.finding("outlier")["subject"])["params"]["size"] == 24
    (model,) = result.run["models"]
    assert (model["sweep"], model["slope"]) == (sweep, mib(1, within=0.1))


def test_same_named_tests_of_two_installed_modules_are_two_sweeps(suite):
    suite.write("", "site/pack/__init__.py")
    for name, size in (("leaky", 8), ("clean", 0)):
        source = "KEPT = []\n@pytest.mark.parametrize('n', range(4))\n"
        suite.write(
            f"{source}def test_x(n): KEPT.append(np.ones({size} * MiB, 'u1'))", f"site/pack/test_{name}.py"
        )
    suite.write("[pytest]", "elsewhere/pytest.ini")
    modules = ("--pyargs", "pack.test_leaky", "pack.test_clean")
    result = suite.measure("--rootdir=elsewhere", *modules, env={"PYTHONPATH": str(suite.path / "site")})
    assert len({test["nodeid"] for test in result.tests}) == 8
    finding = result.finding("growth", subject="pack/test_leaky.py::test_x")
    assert (finding["bytes"], finding["count"]) == (mib(8, within=1), 4)
