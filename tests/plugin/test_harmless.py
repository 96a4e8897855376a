"""With no budget, every test ends as it does without the plugin."""

import glob
import sys

import pytest
from harness import MiB, mib

# It creeps, so that settling, the holder search and the tracers all run.
MIXED = """
    import unittest
    KEPT = []

    @pytest.mark.parametrize("n", range(5))
    def test_leak(n):
        KEPT.append(np.ones(8 * MiB, np.uint8))

    def test_spike():
        '''
        >>> np.ones(3).size
        3
        '''
        np.ones(48 * MiB, np.uint8)

    def test_fails(): assert np.ones(MiB)[0] == 0
    def test_skips(): pytest.skip()
    @pytest.mark.xfail
    def test_xfails(): assert False

    class Case(unittest.TestCase):
        def test_subtests(self):
            for n in range(2):
                with self.subTest(n=n):
                    self.assertLess(n, 2)
"""


def skip_if_broken(suite, options):
    if "--forked" in options:
        suite.write("def test_it(): pass", prelude="")
        if suite.pytest(*options.split()).code:
            pytest.skip("this pytest-forked cannot run a test under this pytest, with or without the plugin")


def assert_same_end(suite, *options, **how):
    plain, measured = suite.pytest(*options, **how), suite.measure(*options, **how)
    assert (measured.code, measured.counts) == (plain.code, plain.counts), measured.out
    assert measured.run["warnings"] == []
    return measured


@pytest.mark.parametrize("trace", ["auto", "all"])
@pytest.mark.parametrize(
    "options",
    [
        "-p pytest_cov --cov=.",
        "-p timeout --timeout=60",
        "-p timeout --timeout=60 --timeout-method=thread",
        "-p rerunfailures --reruns=1",
        "-p randomly",
        "-p pytest_forked --forked",
        "-p memray --memray",
        "--doctest-modules",
        "-W error --setup-show -p no:cacheprovider --import-mode=importlib",
    ],
)
def test_beside_other_plugins(suite, options, trace):
    skip_if_broken(suite, options)
    suite.write(MIXED)
    result = assert_same_end(suite, *options.split(), "-o", f"hostmem_trace={trace}")
    (spike,) = [test for test in result.tests if test["nodeid"].endswith("::test_spike")]
    assert spike["peak"] == mib(48, within=8)


@pytest.mark.parametrize(
    "options", ["-p rerunfailures --reruns=1", "-p pytest_forked --forked", "-p xdist -n1"]
)
def test_a_late_verdict_counts_once_under_plugins_that_run_tests(suite, options):
    skip_if_broken(suite, options)
    suite.write("""
        KEPT = []
        @pytest.mark.hostmem(retained="1 MiB")
        def test_it(): KEPT.append(np.ones(MiB))
    """)
    result = suite.measure(*options.split())
    assert {**result.counts, "rerun": 1} == {"failed": 1, "rerun": 1}
    assert result.finding("budget")["failed"]


def test_benchmarks_hypothesis_async_and_timeouts(suite):
    suite.write("""
        import asyncio
        from hypothesis import given, settings, strategies

        def test_benchmark(benchmark): benchmark.pedantic(np.ones, [MiB], rounds=3)

        @settings(max_examples=20, derandomize=True, deadline=None)
        @given(strategies.integers(0, 100))
        def test_property(n): assert n < 50

        @pytest.mark.asyncio
        async def test_async(): await asyncio.sleep(0.01)

        @pytest.mark.timeout(0.3)
        def test_hangs(): time.sleep(30)
    """)
    plugins = ["-p", "benchmark", "-p", "hypothesispytest", "-p", "asyncio", "-p", "timeout"]
    assert assert_same_end(suite, *plugins, "-o", "hostmem_trace=all").counts == {"passed": 2, "failed": 2}


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="the subtests fixture came with pytest 9")
def test_the_locals_of_skipped_subtests_do_not_pile_up(suite):
    suite.write("""
        import weakref

        def test_it(subtests):
            made = []
            def check():
                made.append(weakref.ref(data := np.ones(2 * MiB, np.uint8)))
                pytest.skip("not supported")
            for n in range(30):
                with subtests.test(n=n):
                    check()
            assert sum(each() is not None for each in made) <= 1
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.findings()) == (0, []), result.out


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="the subtests fixture came with pytest 9")
def test_subtests_under_a_budget(suite):
    suite.write("""
        pytestmark = pytest.mark.hostmem(peak="16 MiB")

        def test_over(subtests):
            for size in (1, 40):
                with subtests.test(size=size):
                    np.ones(size * MiB, np.uint8)

        def test_own_failure(subtests):
            with subtests.test():
                assert not np.ones(40 * MiB, np.uint8)[0]
            with subtests.test():
                pass

        def test_one_skips(subtests):
            with subtests.test():
                pytest.skip()
    """)
    result = suite.measure()
    assert [(test["outcome"], test["over_budget"]) for test in result.tests] == [
        ("failed", True),
        ("failed", False),
        ("passed", False),
    ]


def test_pdb_sees_the_failed_tests_locals(suite):
    suite.write("def test_it():\n    answer = np.ones(MiB).size + 1\n    assert False")
    result = suite.measure("--pdb", stdin="p answer\ncontinue\n")
    assert str(MiB + 1) in result.out
    assert result.counts == {"failed": 1}


def test_under_gevents_patches(suite):
    pytest.importorskip("gevent")
    suite.write("from gevent import monkey\nmonkey.patch_all()", "conftest.py")
    suite.write("def test_it():\n    data = np.ones(64 * MiB, np.uint8)\n    time.sleep(0.05)")
    result = suite.measure(timeout=60)
    assert (result.code, result.run["warnings"]) == (0, [])
    assert result.tests[0]["sites"][0]["code"] == "np.ones(64 * MiB, np.uint8)"


def test_under_cprofile(suite):
    suite.write(MIXED)
    command = [sys.executable, "-m", "cProfile", "-o", "profile", "-m", "pytest", "-p", "hostmem"]
    result = suite.command(*command, "--hostmem-trace=all")
    assert result.counts == suite.command(*command).counts
    assert "grows by 8 MiB a case" in result.out


@pytest.mark.parametrize("trace", ["auto", "all"])
def test_tests_that_meddle_with_the_process(suite, trace):
    suite.write("""
        import builtins, gc, threading, warnings
        from unittest import mock
        KEPT = []
        pytestmark = pytest.mark.parametrize("n", range(4))

        @pytest.fixture(autouse=True)
        def leak():
            yield
            KEPT.append(np.ones(4 * MiB, np.uint8))

        def test_fork(n):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if (pid := os.fork()) == 0:
                    os._exit(7)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7 and not caught
            np.ones(40 * MiB, np.uint8)

        def test_chdir(n, tmp_path): os.chdir(tmp_path)
        def test_threads(n): assert threading.active_count() == 1

        def test_collector(n):
            assert gc.isenabled() == (n == 0)
            gc.disable()

        class TestPatched:
            @pytest.fixture(scope="class")
            @staticmethod
            def patched():
                names = ["time.perf_counter", "time.monotonic", "time.sleep", "builtins.open", "os.write", "os.getpid"]
                patches = [mock.patch(name, side_effect=AssertionError(name)) for name in names]
                yield [patch.start() for patch in patches]
                mock.patch.stopall()

            def test_patched(self, n, patched):
                np.ones(40 * MiB, np.uint8)
                assert not any(patch.called for patch in patched)
    """)
    suite.write(
        """
        import tracemalloc
        KEPT = []
        @pytest.mark.parametrize("n", range(4))
        def test_tracemalloc(n):
            assert not tracemalloc.is_tracing()
            tracemalloc.start()
            KEPT.append(np.ones(MiB))
            assert tracemalloc.get_traced_memory()[0] >= 8 * MiB
            tracemalloc.stop()
        """,
        "test_traced.py",
    )
    result = assert_same_end(suite, "-o", f"hostmem_trace={trace}", env={"OPENBLAS_NUM_THREADS": "1"})
    assert result.counts == {"passed": 24}
    for name in ("test_patched[2]", "test_fork[2]"):
        assert result.test(name)["sites"][0]["code"] == "np.ones(40 * MiB, np.uint8)"


FAULTS = {
    "a full disk": """
        import resource, signal
        def pytest_collection_finish():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    """,
    "a folder that cannot be written": "open('.hostmem', 'w').close()",
    "an unreadable /proc file": """
        import os
        def pytest_collection_finish():
            for name in os.listdir("/proc/self/fd"):
                if os.path.realpath(f"/proc/self/fd/{name}").endswith("/status"):
                    os.dup2(os.open(os.devnull, os.O_RDONLY), int(name))
    """,
    "a fault of our own": """
        from pytest_hostmem._capture.settling import Settler
        Settler.settle = None
    """,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gives_one_warning_and_the_tests_own_exit_code(suite, fault):
    suite.expects_faults = True
    suite.write(FAULTS[fault], "conftest.py")
    suite.write("@pytest.mark.parametrize('n', range(4))\ndef test_it(n): np.ones(MiB)")
    result = suite.pytest("--hostmem", "-p", "no:cacheprovider")
    assert (result.code, result.counts) == (0, {"passed": 4})
    assert result.out.count("warning: ") == 1, result.out


def test_a_failed_memray_leaves_the_trackers_answer(suite):
    suite.write("raise ImportError('broken')", "stubs/memray.py")
    suite.write("@pytest.mark.parametrize('n', range(2))\ndef test_it(n): np.ones(48 * MiB, np.uint8)")
    result = suite.measure("--hostmem-trace=all", env={"PYTHONPATH": str(suite.path / "stubs")})
    assert (result.code, result.out.count("warning: ")) == (0, 1)
    assert [(test["attribution"], test["sites"][0]["bytes"]) for test in result.tests] == [
        ("tracker", mib(48))
    ] * 2
    assert "memray failed to start" in result.tests[0]["unmeasured"]["trace"]


def test_under_jemalloc(suite):
    libraries = glob.glob("/usr/lib/*/libjemalloc.so.2")
    if not libraries:
        pytest.skip("jemalloc is not installed")
    suite.write("""
        KEPT = []

        @pytest.mark.parametrize("count", [8, 24, 4, 16] * 2)
        def test_clean(count):
            blocks = [np.ones(4 * MiB, np.uint8) for _ in range(count)]

        @pytest.mark.parametrize("n", range(6))
        def test_leak(n):
            KEPT.append(np.ones(2 * MiB, np.uint8))
    """)
    result = suite.measure(env={"LD_PRELOAD": libraries[0]})
    assert [test["peak"] for test in result.tests[:4]] == [mib(size) for size in (32, 96, 16, 64)]
    (finding,) = result.findings()
    assert (finding["holder"], finding["bytes"]) == ("test_it.KEPT[5]", mib(2, within=0.3))


@pytest.mark.parametrize("options", [[], ["--hostmem", "--hostmem-html=run.html"]], ids=["off", "on"])
def test_no_heavy_import_and_when_off_no_thread(suite, options):
    heavy = {"numpy", "torch", "jax", "cupy"} | (
        set() if options else {"psutil", "memray", "jinja2", "ctypes"}
    )
    suite.write(
        f"import sys\ndef pytest_unconfigure(): print('HEAVY', {heavy} & set(sys.modules))", "conftest.py"
    )
    suite.write("import os\ndef test_it(): print('THREADS', len(os.listdir('/proc/self/task')))", prelude="")
    result = suite.pytest("-s", *options)
    assert "HEAVY set()" in result.out
    assert ("THREADS 1\n" in result.out) == (not options)
