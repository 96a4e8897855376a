"""What an installation must do. `make dist` and cibuildwheel run these on each wheel, with NumPy alone beside it."""

import sysconfig
from pathlib import Path

import pytest
from harness import ROOT, import_extension, mib

import pytest_hostmem

import_extension()

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
with_the_gil = pytest.mark.skipif(IS_FREE_THREADED, reason="free-threaded Python has no tracker")
free_threaded = pytest.mark.skipif(not IS_FREE_THREADED, reason="needs a free-threaded Python")

LEAK = """
    KEPT = []

    @pytest.mark.hostmem(retained="1 MiB")
    def test_leak():
        KEPT.append(np.ones(32 * MiB, "u1"))
"""


def test_a_leak_fails_with_its_holder_and_the_report_is_written(suite):
    suite.write(LEAK)
    result = suite.measure("--hostmem-html=run.html")
    assert result.counts == {"failed": 1}, result.out
    assert "test_it.KEPT[0]" in result.out
    assert "test_it.py::test_leak" in (suite.path / "run.html").read_text(encoding="utf-8")


@with_the_gil
def test_the_tracker_reads_this_pythons_frames(suite):
    suite.write(LEAK)
    (test,) = suite.measure().tests
    assert (test["attribution"], test["retained"]) == ("tracker", mib(32))
    assert (test["sites"][0]["line"], test["sites"][0]["bytes"]) == (suite.line_of("np.ones"), mib(32))


@with_the_gil
def test_a_new_interpreter_is_followed(suite):
    if not Path(sysconfig.get_path("purelib"), "pytest_hostmem.pth").exists():
        assert ROOT in Path(pytest_hostmem.__file__).parents, "the wheel lacks its start-up file"
        pytest.skip("runs from a checkout that pip has not installed")
    suite.write("data = bytearray(b'x') * (32 << 20)", "child.py")
    suite.write("import subprocess\ndef test_it(): subprocess.run([sys.executable, 'child.py'], check=True)")
    site = suite.measure().tests[0]["child_sites"][0]
    assert (site["file"], site["line"], site["bytes"]) == ("child.py", 1, mib(32))


@with_the_gil
def test_without_memray_one_line_says_so_and_the_tests_are_measured(suite):
    suite.write("import sys\nsys.modules['memray'] = None", "conftest.py")
    suite.write("""
        @pytest.mark.parametrize("case", range(3))
        def test_it(case): np.ones(32 * MiB, "u1")
    """)
    result = suite.measure("--hostmem-trace=all")
    assert [test["peak"] for test in result.tests] == [mib(32)] * 3
    (line,) = [line for line in result.out.splitlines() if "memray" in line.split()]
    assert "pip install memray" in line


@free_threaded
def test_free_threaded_python_keeps_the_gil_off(suite):
    suite.write("def test_it(): assert not sys._is_gil_enabled()")
    result = suite.measure("-W", "error")
    assert result.counts == {"passed": 1}, result.out


@free_threaded
def test_objects_that_free_threaded_python_has_freed_are_not_retained(suite):
    suite.write("""
        @pytest.mark.hostmem(retained="1 MiB", growth="256 KiB")
        @pytest.mark.parametrize("size", range(20, 26))
        def test_it(size):
            b"x" * (size * MiB), [str(number) for number in range(size * 10_000)]
    """)
    result = suite.measure("-o", "hostmem_unmeasured=warn")
    assert (result.counts, result.findings()) == ({"passed": 6}, []), result.out
    assert "`retained` budget was not checked in 6 tests" in result.out
    assert "mimalloc" in result.run["unmeasured"]["retained_objects"]
