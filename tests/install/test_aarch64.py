"""The whole plugin on aarch64, under qemu. `make test-aarch64` sets up that Python, and runs this."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import ROOT, MiB, mib

PREFIX = os.environ.get("HOSTMEM_AARCH64")

pytestmark = pytest.mark.skipif(not PREFIX, reason="needs the Python that `make test-aarch64` sets up")

SOURCE = """
    KEPT = []

    def test_peak():
        golden = np.ones(32 * MiB, "u1")
        golden.copy()

    def test_untouched():
        np.zeros(256 * MiB, "u1")

    @pytest.mark.hostmem(growth="1 MiB")
    @pytest.mark.parametrize("case", range(6))
    def test_leak(case):
        KEPT.append(np.ones(4 * MiB, "u1"))
"""


def cross_compile(prefix, folder):
    package = folder / "pytest_hostmem"
    shutil.copytree(ROOT / "pytest_hostmem", package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    (headers,) = prefix.glob("include/python3*")
    command = [
        "aarch64-linux-gnu-gcc",
        "-O2",
        "-std=gnu11",
        "-D_GNU_SOURCE",
        "-Wall",
        "-Werror",
        f"-I{headers}",
    ]
    command += ["-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,now", *package.rglob("*.c")]
    subprocess.run([*command, "-o", package / "_native/_core.so"], check=True)


def test_peaks_have_their_lines_and_a_leak_its_holder(suite, tmp_path_factory):
    prefix, site = Path(PREFIX).resolve(), tmp_path_factory.mktemp("site")
    cross_compile(prefix, site)
    suite.write(SOURCE)
    python = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", prefix / "bin/python3"]
    options = ["-p", "pytest_hostmem.plugin", "--hostmem-json=run.json"]
    path = f"{site}:{prefix / 'packages'}"
    result = suite.command(*python, "-m", "pytest", *options, env={"PYTHONPATH": path}, timeout=600)
    assert result.counts == {"passed": 8, "failed": 1}, result.out
    result.run = json.loads((suite.path / "run.json").read_text(encoding="utf-8"))

    peak = result.test("test_peak")
    assert (peak["attribution"], peak["peak"]) == ("tracker", mib(64))
    sites = {site["category"]: (site["line"], site["bytes"]) for site in peak["sites"]}
    assert sites["copy"] == (suite.line_of("golden.copy"), mib(32))
    assert result.test("test_untouched")["peak"] < 16 * MiB
    leak = result.finding("growth")
    assert leak["holder"].startswith("test_it.KEPT")
    assert leak["site"]["line"] == suite.line_of("KEPT.append")
