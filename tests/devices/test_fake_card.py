"""The plugin is invisible to frameworks, mocks and profilers. Real runs, on the stand-ins of fake_card/."""

import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from harness import ROOT, MiB, Suite, import_extension

import_extension()
SOURCES = Path(__file__).with_name("fake_card")

HAS_A_DRIVER = "from pytest_hostmem._devices import early\nearly._SIGNS_OF_A_DRIVER = (__file__,)\n"
ON_ROCM = """
from pytest_hostmem._devices import meter, rocm
meter.has_driver = lambda: False
rocm._SIGNS_OF_A_CARD = (__file__,)
"""
WITHOUT_THE_EXTENSION = "import sys\nsys.modules['pytest_hostmem._native._core'] = None\n" + HAS_A_DRIVER


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")

    def build(source, name, *options):
        command = [
            "c++" if source.endswith(".cpp") else "cc",
            "-shared",
            "-fPIC",
            SOURCES / source,
            "-o",
            name,
            "-L.",
            *options,
        ]
        subprocess.run(command, cwd=folder, check=True)

    build("driver.c", "libcuda.so.1", "-Wl,-Bsymbolic")
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    for version, copy in enumerate(("libolder.so", "libcupti.so.13", "libnewer.so"), start=12):
        build("cupti.c", copy, f"-DVERSION={version}", "-Wl,-Bsymbolic", "-l:libcuda.so.1")
    build("c10.c", "libc10.so")
    build("c10.c", "libc10_cuda.so", "-DALLOCATOR", "-lc10")
    build(str(ROOT / "tests/children/runtime.c"), "libcublas.so", "-ldl")
    for name, *options in (
        ("libtorch_cuda.so",),
        ("libtorch_older.so", "-DBEFORE_2_8", "-Wl,-soname,libtorch_cuda.so"),
        ("xla_cuda_plugin.so", "-DXLA"),
        ("stripped_cuda_plugin.so", "-DXLA", "-s"),
    ):
        build("pools.cpp", name, "-std=c++17", "-Wl,-z,relro", "-l:libcuda.so.1", *options)
    (folder / "site-packages").mkdir()  # so that their lines are not the user's
    shutil.copy(SOURCES / "frameworks.py", folder / "site-packages")
    return folder


@pytest.fixture(scope="module")
def measure(libraries, tmp_path_factory):
    def measure(source, *options, conftest=HAS_A_DRIVER, env=()):
        suite = Suite(tmp_path_factory.mktemp("suite"))
        suite.write(conftest + "import ctypes\nctypes.CDLL('libcupti.so.13')\n", "conftest.py")
        suite.write("import ctypes, frameworks\n" + textwrap.dedent(source))
        paths = {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": str(libraries / "site-packages")}
        result = suite.measure(*options, env=paths | dict(env))
        result.line_of = suite.line_of
        return result

    return measure


def outcomes(result):
    return {test["nodeid"].split("::")[1]: test["outcome"] for test in result.tests}


SPIKES_IN_TORCHS_CACHE = """
    pool = frameworks.start_torch()

    @pytest.fixture(scope="module")
    def trained():
        pool.spike(64 * MiB)

    def test_fills_the_cache():
        pool.spike(512 * MiB)

    @pytest.mark.hostmem(gpu="1 GiB")
    def test_finds_torchs_peak(trained):
        pool.spike(100 * MiB, 28 * MiB)
        assert pool.peak == 512 * MiB

    @pytest.mark.hostmem(gpu=0)
    def test_idle():
        time.sleep(0.2)

    @pytest.mark.hostmem(gpu="64 MiB")
    def test_resets_it():
        pool.spike(256 * MiB)
        pool.reset_peak()
"""


@pytest.mark.parametrize(
    ("conftest", "trace"),
    [(HAS_A_DRIVER, "auto"), (HAS_A_DRIVER, "off"), (ON_ROCM, "auto")],
    ids=["tracker", "no_tracker", "rocm"],
)
def test_peaks_are_exact_and_torchs_own_is_the_tests(measure, conftest, trace):
    result = measure(SPIKES_IN_TORCHS_CACHE, f"--hostmem-trace={trace}", conftest=conftest)
    assert list(outcomes(result).values()) == ["passed", "passed", "passed", "failed"], result.out
    assert [test["gpu_peak"] for test in result.tests] == [512 * MiB, 128 * MiB, 0, 256 * MiB]
    assert [scope["gpu_peak"] for scope in result.run["scopes"] if scope["name"] == "trained"] == [64 * MiB]
    assert not any("gpu_peak" in test["lower_bounds"] for test in result.tests)


def test_without_the_extension_torchs_counts_break_a_budget_and_hold_none(measure):
    result = measure(SPIKES_IN_TORCHS_CACHE, conftest=WITHOUT_THE_EXTENSION)
    assert [test["gpu_peak"] for test in result.tests] == [512 * MiB, 0, 0, 0]
    assert list(outcomes(result).values()) == ["passed", "failed", "failed", "failed"]
    assert "only torch's own counts are seen" in result.out


def test_where_cuda_was_started_first_an_untraced_peak_is_a_lower_bound(measure):
    result = measure(
        SPIKES_IN_TORCHS_CACHE, conftest=HAS_A_DRIVER + "import frameworks\nframeworks.start_cuda()\n"
    )
    assert [test["gpu_peak"] for test in result.tests] == [512 * MiB, 128 * MiB, 0, 256 * MiB]
    assert ["gpu_peak" in test["lower_bounds"] for test in result.tests] == [True, False, False, False]


def test_no_thread_of_ours_calls_a_framework_and_no_mock_gets_a_call(measure):
    result = measure("""
        import threading
        from unittest import mock

        pool = frameworks.start_torch()

        @pytest.fixture(scope="module")
        def mocks():
            import pynvml
            names = [name for name in vars(pynvml) if name.startswith(("nvml", "_nvml"))]
            with mock.patch.multiple(pynvml, **dict.fromkeys(names, mock.DEFAULT)) as mocks:
                yield [*mocks.values()]

        @pytest.mark.parametrize("again", range(2))
        def test_it(mocks, again):
            with mock.patch("ctypes.CDLL") as load, mock.patch("ctypes.byref") as byref:
                with pool.holding((600 + 2 * again) * MiB):
                    time.sleep(0.2)
            assert not any(each.called for each in (*mocks, load, byref))
            assert frameworks.callers <= {threading.get_ident()}
    """)
    assert result.counts == {"passed": 2}, result.out
    assert [(test["gpu_peak"] // MiB, test["device"]["gpu_remainder"]) for test in result.tests] == [
        (600, 0),
        (602, 0),
    ]


PROFILERS = """
    from ctypes import byref, c_void_p

    frameworks.start_torch()
    cupti, handle, CALLBACK = ctypes.CDLL("libcupti.so.13"), c_void_p(), c_void_p(1)
    saved = cupti.cuptiSubscribe

    def subscriber():
        return c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "subscriber").value

    WAYS = {
        "saved": lambda: saved(byref(handle), CALLBACK, None),
        "v2": lambda: cupti.cuptiSubscribe_v2(byref(handle), CALLBACK, c_void_p(7), c_void_p(7)),
        "copy": lambda: ctypes.CDLL("libolder.so").cuptiSubscribe(byref(handle), CALLBACK, None),
    }

    @pytest.mark.hostmem(gpu="1 GiB")
    @pytest.mark.parametrize("way", WAYS)
    def test_profiles(way):
        assert subscriber() not in (None, CALLBACK.value)
        assert WAYS[way]() == 0
        assert subscriber() == CALLBACK.value
        assert cupti.cuptiUnsubscribe(handle) == 0

    @pytest.mark.hostmem(gpu="1 GiB")
    def test_finalizes():
        assert cupti.cuptiFinalize() == 0

    @pytest.mark.hostmem(pageable_readback=0)
    def test_is_traced_again():
        pass

    @pytest.mark.hostmem(gpu="1 GiB")
    def test_keeps_it():
        assert WAYS["saved"]() == 0

    @pytest.mark.hostmem(gpu="1 GiB")
    def test_after_that():
        assert subscriber() == CALLBACK.value
"""


@pytest.mark.parametrize("option", ["--hostmem", "--hostmem-cuda"])
def test_any_profiler_gets_cupti_and_tracing_goes_on_when_it_is_free(measure, option):
    result = measure(PROFILERS, option)
    assert result.code == 0, result.out
    *taken, again, kept, after = (test["unmeasured"].get("cuda") for test in result.tests)
    assert len(taken) == 4
    assert all("took over CUPTI" in reason for reason in (*taken, kept))
    assert (again, result.test("test_is_traced_again")["device"]["pageable_readback"]) == (None, 0)
    assert "a profiler holds CUPTI" in after


def test_only_a_copy_of_cupti_that_ours_can_stand_in_for_is_replaced(measure):
    result = measure("""
        def versions():
            found = [ctypes.c_uint(), ctypes.c_uint()]
            for name, version in zip(("libolder.so", "libnewer.so"), found):
                ctypes.CDLL(name).cuptiGetVersion(ctypes.byref(version))
            return [version.value for version in found]

        def test_before_any_tracing():
            assert versions() == [12, 14]

        @pytest.mark.hostmem(gpu=0)
        def test_traces():
            pass

        def test_afterwards():
            assert versions() == [13, 14]
    """)
    assert result.counts == {"passed": 3}, result.out


def test_a_profiler_gets_cupti_also_without_the_tracker(measure):
    result = measure(PROFILERS, "--hostmem-trace=off", "-k", "not copy")
    assert result.counts == {"passed": 6, "deselected": 1}, result.out
