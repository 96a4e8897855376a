"""Pinned memory through real mlock, and what is said where there is no GPU."""

import os
import shutil
import sys
import zipfile

import pytest
from harness import ROOT, KiB, MiB

resource = pytest.importorskip("resource")

can_lock = pytest.mark.skipif(
    sys.platform != "linux" or 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 6 * MiB,
    reason="needs Linux and a limit on locked memory of 6 MiB or more",
)
no_driver = pytest.mark.skipif(
    sys.platform != "linux" or os.path.exists("/dev/nvidiactl"), reason="needs Linux without an NVIDIA driver"
)

LOCKING = """
import ctypes, mmap
libc = ctypes.CDLL(None)
KEPT = []

def locked(size):
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    assert libc.mlock(ctypes.c_void_p(address), ctypes.c_size_t(size)) == 0
    return block
"""


@can_lock
def test_mlock_counts_toward_the_pinned_budget(suite):
    suite.write(LOCKING, "locking.py")
    suite.write("""
        from locking import locked

        @pytest.fixture(scope="module")
        def wide():
            return locked(MiB)

        @pytest.mark.hostmem(pinned="3 MiB")
        @pytest.mark.parametrize("size", [2, 4])
        def test_it(hostmem, wide, size):
            before = hostmem.snapshot()
            with locked(size * MiB):
                assert (hostmem.snapshot() - before).pinned == size * MiB
                time.sleep(0.3)
    """)
    result = suite.measure()
    assert [(test["outcome"], test["pinned_peak"]) for test in result.tests] == [
        ("passed", 2 * MiB),
        ("failed", 4 * MiB),
    ]
    assert "pinned peak 4 MiB, over the budget of 3 MiB" in result.out


@can_lock
def test_locked_memory_that_stays_is_growth(suite):
    suite.write(LOCKING, "locking.py")
    suite.write("""
        from locking import KEPT, locked

        @pytest.mark.parametrize("case", range(8))
        def test_it(case):
            KEPT.append(locked(512 * 1024))
    """)
    assert suite.measure().finding("growth", memory="pinned")["bytes"] == 512 * KiB


@no_driver
def test_without_a_driver_gpu_budgets_warn_and_nothing_fails(suite):
    suite.write("""
        @pytest.mark.hostmem(gpu=0, gpu_retained=0, pinned_allocations=0, pageable_readback=0)
        def test_it(hostmem):
            assert hostmem.snapshot().gpu is None
            assert "pynvml" not in sys.modules
    """)
    result = suite.measure("--hostmem-cuda")
    assert result.code == 0, result.out
    assert (result.tests[0]["pinned_peak"], result.tests[0]["gpu_peak"]) == (0, None)
    assert result.run["unmeasured"]["gpu"] == result.run["unmeasured"]["cuda"] == "no NVIDIA driver found"
    assert "no NVIDIA driver found" in result.out
    assert suite.measure("--hostmem-strict").code == 0


@no_driver
def test_a_driver_whose_library_cannot_be_used_is_one_line(suite):
    suite.write(
        "from pytest_hostmem._devices import early\nearly._SIGNS_OF_A_DRIVER = (__file__,)", "conftest.py"
    )
    suite.write("def test_it(): pass")
    result = suite.measure("--hostmem-cuda")
    assert (result.code, result.tests[0]["gpu_peak"]) == (0, None)
    assert result.run["unmeasured"]["gpu"].startswith("the NVIDIA driver cannot be used: ")


@pytest.mark.skipif(sys.platform != "linux", reason="the extension is built on Linux only")
def test_the_package_builds_without_a_compiler(suite):
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", "pytest_hostmem.pth"):
        shutil.copy(ROOT / name, suite.path)
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "pytest_hostmem", suite.path / "pytest_hostmem", ignore=unbuilt)
    pytest.importorskip("setuptools", minversion="77")
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    result = suite.command(sys.executable, "-c", build, env={"CC": str(suite.path / "no-such-compiler")})
    assert result.code == 0, result.out
    names = zipfile.ZipFile(next((suite.path / "dist").iterdir())).namelist()
    assert "pytest_hostmem/_devices/cuda/cupti.py" in names
    assert not [name for name in names if name.endswith(".so")]
