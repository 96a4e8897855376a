"""Each example shows its fault, and is silent with its fix. The package works outside the checkout."""

import shutil
import sys

import pytest
from harness import ROOT, mib, needs_tool, with_startup_file

FAULTS = {
    "all_gather/test_ccl.py": "Compare in chunks: pytest_hostmem.compare.assert_pcc",
    "all_gather/test_ccl_torch.py": "the expected 160 MiB (allowed: 216 MiB)",
    "creep": "a view of 8 KiB keeps all 16 MiB alive",
    "cycles": "a cycle of Layer",
    "program_cache": "device::compile_scale (libruntime.so)",
    "ranks": "each at its own peak: rank",
    "staging": "Allocate 24 MiB once",
    "training": "held by local first_outputs",
}


@pytest.mark.parametrize("example", FAULTS)
def test_the_fault_and_the_fix(suite, example):
    if "torch" in example or example == "ranks":
        pytest.importorskip("torch")
    if example == "program_cache":
        needs_tool(shutil.which("c++"), "a C++ compiler")
    shutil.copytree(ROOT / "examples", suite.path, dirs_exist_ok=True)
    env = with_startup_file(suite.path)
    faulty, fixed = suite.measure(example, env=env), suite.measure(example, env=env | {"FIX": "1"})
    assert (faulty.code, FAULTS[example] in faulty.out) == (1, True), faulty.out
    assert (fixed.code, fixed.findings()) == (0, [])
    if "all_gather" in example:
        sites = [(site["category"], site["bytes"]) for site in faulty.test("[4k-lossy]")["sites"][:3]]
        assert sites[1:] == [("readback", mib(128, within=1)), ("copy", mib(32, within=1))]


def test_from_a_wheel(suite):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "__pycache__")
    shutil.copytree(ROOT, suite.path / "source", ignore=ignored)
    installed = suite.command(
        sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target=site", "./source"
    )
    assert installed.code == 0, installed.out
    shutil.rmtree(suite.path / "source")
    suite.write("import pytest_hostmem\ndef test_it(): print(pytest_hostmem.__file__)")
    result = suite.measure(
        "-s", "--hostmem-html=run.html", "test_it.py", env={"PYTHONPATH": str(suite.path / "site")}
    )
    assert str(suite.path / "site" / "pytest_hostmem") in result.out
    assert (result.code, result.run["warnings"]) == (0, [])
    assert "test_it.py::test_it" in (suite.path / "run.html").read_text(encoding="utf-8")

    # Loaded by its entry point, it must run from the bytecode that pip compiled.
    suite.write("""
        from importlib.machinery import SourceFileLoader
        from pytest_hostmem._plugin import runner
        def test_it(): assert type(runner.__loader__) is SourceFileLoader
    """)
    environment = {"PYTHONPATH": str(suite.path / "site"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""}
    result = suite.command(sys.executable, "-m", "pytest", "--hostmem", "test_it.py", env=environment)
    assert result.counts == {"passed": 1}, result.out
