"""Real sweeps whose leak a net figure would hide, beside their bounded twins."""

import pytest
from harness import KiB, MiB, Suite, about

SWEEPS = """
    import collections

    cases = pytest.mark.parametrize("n", range(12))
    MOVED, NAMES, BY_CASE, NEWEST, LAST = [], [], {}, collections.OrderedDict(), {}
    CRUMBS, MODELS, RING = [], [], collections.deque(maxlen=3)

    def block(size=2 * MiB):
        return np.ones(size, np.uint8)

    @pytest.fixture(scope="module")
    def queue():
        return [block(3 * MiB) for _ in range(12)]

    @cases
    def test_beside_a_list_that_shrinks(n, queue):
        del queue[0]
        MOVED.append(block())

    @cases
    def test_in_two_places(n):
        BY_CASE[n] = array = block()
        NAMES.append(("case", array))

    @cases
    def test_cache_with_a_bound(n):
        NEWEST[n] = block()
        while len(NEWEST) > 5:
            del NEWEST[next(iter(NEWEST))]

    @cases
    def test_value_that_is_replaced(n):
        LAST["parts"] = [block(MiB) for _ in range(n)]

    @pytest.mark.hostmem(growth="1 KiB")
    @pytest.mark.parametrize("n", range(40))
    def test_over_a_tiny_budget(n):
        CRUMBS.append(bytearray(4096))

    @pytest.mark.hostmem(growth="1 KiB")
    @pytest.mark.parametrize("n", range(40))
    def test_within_a_tiny_budget(n):
        RING.append(bytearray(4096))
        sorted(str(each) for each in range(2000))

    @pytest.fixture(scope="module", params=range(5))
    def model():
        MODELS.append(block(8 * MiB))

    @pytest.mark.hostmem(growth="1 MiB")
    def test_with_a_fixture_that_leaks(model):
        pass
"""

BESIDE_THREADS = """
    import itertools, threading

    cases = pytest.mark.parametrize("n", range(15))
    KEPT = []

    @pytest.fixture(scope="module", autouse=True)
    def busy_threads():
        stop = threading.Event()
        def work():
            for size in itertools.cycle([3 * MiB, 1000, MiB, 2 * MiB, 70_000]):
                batch = np.ones(size, np.uint8)
                if stop.wait(0.001):
                    return
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        yield
        stop.set()
        for thread in threads:
            thread.join()

    @pytest.mark.hostmem(retained="1 MiB")
    @cases
    def test_keeps(n):
        KEPT.append(np.ones(2 * MiB, np.uint8))
        time.sleep(0.003)

    @pytest.mark.hostmem(retained="1 MiB")
    @cases
    def test_clean(n):
        time.sleep(0.003)
"""


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("sweeps"))
    suite.write(SWEEPS)
    return {
        name: each for name, each in suite.measure("--hostmem-strict").by_sweep().items() if each["failed"]
    }


@pytest.mark.parametrize(
    ("name", "size", "holders"),
    [
        ("test_beside_a_list_that_shrinks", 2 * MiB, {"test_it.MOVED"}),
        ("test_in_two_places", 2 * MiB, {"test_it.NAMES", "test_it.BY_CASE"}),
        ("test_over_a_tiny_budget", 4 * KiB, {"test_it.CRUMBS"}),
        ("test_with_a_fixture_that_leaks", 8 * MiB, {"test_it.MODELS"}),
    ],
)
def test_a_leak_has_its_size_and_its_holders(failures, name, size, holders):
    assert failures[name]["bytes"] == about(size)
    assert {path.partition("[")[0] for path in failures[name]["holders"]} == holders


def test_the_bounded_twins_pass(failures):
    assert len(failures) == 4, list(failures)


def test_other_threads_neither_hide_a_leak_nor_make_one(suite):
    suite.write(BESIDE_THREADS)
    tests = suite.measure().tests
    assert [test["retained"] > MiB for test in tests] == [True] * 15 + [False] * 15


def test_what_another_thread_is_working_on_is_no_regrown_buffer(suite):
    suite.write("""
        import threading

        def test_it():
            at_the_largest = threading.Event()
            def work():
                for size in range(4, 12):
                    batch = np.ones(size * MiB, np.uint8)
                at_the_largest.set()
                threading.Event().wait()
            threading.Thread(target=work, daemon=True).start()
            at_the_largest.wait()
    """)
    assert suite.measure().findings("churn") == []


def test_a_leak_across_many_small_files_is_one_finding(suite):
    suite.write("RESULTS = []", "registry.py")
    for n in range(12):
        source = "import registry\ndef test_it():\n    registry.RESULTS.append(np.ones(2 * MiB, np.uint8))"
        suite.write(source, f"test_{n}.py")
    (finding,) = suite.measure("--hostmem-strict").findings()
    assert (finding["total"], finding["failed"]) == (about(24 * MiB), True)
    assert finding["holder"].startswith("registry.RESULTS")


def test_a_failed_tests_closure_is_pytests_and_one_that_lives_on_keeps_its_values(suite):
    suite.write("""
        def make(value):
            def check():
                raise ImportError(value)
            return check
        CHECK = make("still here")

        @pytest.mark.xfail(raises=ImportError)
        @pytest.mark.parametrize("n", range(6))
        def test_own(n):
            data = np.ones(2 * MiB)
            def inner():
                raise ImportError(len(data))
            inner()

        @pytest.mark.xfail(raises=ImportError)
        def test_shared():
            CHECK()

        def test_later():
            with pytest.raises(ImportError, match="still here"):
                CHECK()
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.finding("growth")["cause"]) == (0, "pytest")
