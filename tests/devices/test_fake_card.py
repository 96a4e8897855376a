"""The plugin is invisible to frameworks, mocks and profilers. Real runs, on the stand-ins of fake_card/."""

import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from harness import MiB, Suite, import_extension

import_extension()
SOURCES = Path(__file__).with_name("fake_card")

HAS_A_DRIVER = "from pytest_hostmem._devices.cuda import nvml\nnvml._SIGNS_OF_A_DRIVER = (__file__,)\n"
WITHOUT_NVML = """
from pytest_hostmem._devices import meter, torch_backend
meter.has_driver = lambda: False
torch_backend._SIGNS_OF_A_CARD = (__file__,)
"""
WITHOUT_THE_EXTENSION = "import sys\nsys.modules['pytest_hostmem._native._core'] = None\n" + HAS_A_DRIVER


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")

    def build(source, name, *options):
        command = ["cc", "-shared", "-fPIC", SOURCES / source, "-o", name, "-L.", *options]
        subprocess.run(command, cwd=folder, check=True)

    build("driver.c", "libcuda.so.1")
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    for version, copy in enumerate(("libolder.so", "libcupti.so.13", "libnewer.so"), start=12):
        build("cupti.c", copy, f"-DVERSION={version}", "-Wl,-Bsymbolic", "-l:libcuda.so.1")
    build("c10.c", "libc10.so")
    build("c10.c", "libc10_cuda.so", "-DALLOCATOR", "-lc10")
    shutil.copy(SOURCES / "frameworks.py", folder)
    return folder


@pytest.fixture(scope="module")
def measure(libraries, tmp_path_factory):
    def measure(source, *options, conftest=HAS_A_DRIVER):
        suite = Suite(tmp_path_factory.mktemp("suite"))
        suite.write(conftest + "import ctypes\nctypes.CDLL('libcupti.so.13')\n", "conftest.py")
        suite.write("import ctypes, frameworks\n" + textwrap.dedent(source))
        env = dict.fromkeys(("LD_LIBRARY_PATH", "PYTHONPATH"), str(libraries))
        result = suite.measure(*options, env=env | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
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
    [(HAS_A_DRIVER, "auto"), (HAS_A_DRIVER, "off"), (WITHOUT_NVML, "auto")],
    ids=["tracker", "no_tracker", "no_nvml"],
)
def test_peaks_are_exact_and_torchs_own_is_the_tests(measure, conftest, trace):
    result = measure(SPIKES_IN_TORCHS_CACHE, f"--hostmem-trace={trace}", conftest=conftest)
    assert list(outcomes(result).values()) == ["passed", "passed", "passed", "failed"], result.out
    assert [test["gpu_peak"] for test in result.tests] == [512 * MiB, 128 * MiB, 0, 256 * MiB]
    assert [scope["gpu_peak"] for scope in result.run["scopes"] if scope["name"] == "trained"] == [64 * MiB]
    assert not any("gpu_peak" in test["lower_bounds"] for test in result.tests)


def test_a_peak_that_torch_did_not_report_is_a_lower_bound(measure):
    result = measure(SPIKES_IN_TORCHS_CACHE, conftest=WITHOUT_THE_EXTENSION)
    assert ["gpu_peak" in test["lower_bounds"] for test in result.tests] == [False, True, False, True]
    assert "torch did not report its blocks" in result.out


@pytest.fixture(scope="module")
def beside_the_poller(measure):
    return measure("""
        import threading
        from unittest import mock

        pools = {name: getattr(frameworks, f"start_{name}")() for name in ("torch", "cupy", "jax")}

        def test_fills_the_caches():
            for pool in pools.values():
                pool.spike(512 * MiB)

        @pytest.mark.parametrize("name", pools)
        def test_inside_the_cache(name):
            with pools[name].holding(*[MiB // 4] * 400):
                time.sleep(0.5)

        def test_one_after_the_other():
            for pool in reversed(pools.values()):
                with pool.holding(100 * MiB):
                    time.sleep(0.3)

        def test_a_debugger_sees_nothing():
            seen = []
            sys.setprofile(lambda frame, event, argument: seen.append(frame.f_code.co_filename))
            time.sleep(0.2)
            sys.setprofile(None)
            assert set(seen) == {__file__}

        @pytest.fixture(scope="class")
        def mocks():
            import pynvml
            names = [name for name in vars(pynvml) if name.startswith(("nvml", "_nvml"))]
            with mock.patch.multiple(pynvml, **dict.fromkeys(names, mock.DEFAULT)) as mocks:
                yield mocks

        class TestMocks:
            @pytest.mark.parametrize("again", range(2))
            def test_of_nvml(self, mocks, again):
                with pools["torch"].holding((600 + again) * MiB):
                    time.sleep(0.2)
                assert [name for name, each in mocks.items() if each.called] == []

            def test_of_ctypes(self):
                with mock.patch("ctypes.CDLL") as load, mock.patch("ctypes.byref") as byref:
                    time.sleep(0.2)
                assert not load.called and not byref.called

        @pytest.fixture(scope="module")
        def mocked_statistics():
            pools["jax"].device.memory_stats = mock.Mock(wraps=pools["jax"].device.memory_stats)
            return pools["jax"].device.memory_stats

        def test_a_mock_of_jax(mocked_statistics):
            mocked_statistics.reset_mock()
            time.sleep(0.2)
            assert not mocked_statistics.called

        def test_only_this_thread_has_called():
            assert frameworks.callers == {threading.get_ident()}
    """)


def test_no_thread_of_ours_calls_a_framework_or_a_mock(beside_the_poller):
    assert set(outcomes(beside_the_poller).values()) == {"passed"}, beside_the_poller.out
    assert "gpu" not in beside_the_poller.run["unmeasured"]
    assert beside_the_poller.test("test_of_nvml[0]")["gpu_peak"] == 600 * MiB


@pytest.mark.parametrize("name", ["[torch]", "[cupy]", "[jax]", "test_one_after_the_other"])
def test_peaks_inside_a_cache_are_seen_all_the_same(beside_the_poller, name):
    assert beside_the_poller.test(name)["gpu_peak"] == 100 * MiB


def test_jaxs_arrays_have_an_approximate_line(beside_the_poller):
    site = beside_the_poller.test("[jax]")["gpu_sites"][0]
    assert site["approximate"]
    assert site["line"] - beside_the_poller.line_of("* 400") in (0, 1)


def test_a_block_from_torchs_pinned_cache_is_not_lost_among_later_small_ones(measure):
    result = measure("""
        take = frameworks.start_torchs_pinned_pool(cached=512 * MiB)

        def test_it():
            take(256 * MiB)
            for _ in range(100):
                time.sleep(0.01)
            take(8000, requests=1000)
    """)
    assert result.tests[0]["pinned_peak"] == 256 * MiB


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
