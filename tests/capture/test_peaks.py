"""The peak is true, whatever came before and whatever else is mapped."""

import json
import sys

import pytest
from harness import MiB, mib


def test_short_spikes(suite):
    suite.write("""
        def test_without_the_gil():
            np.ones(48 * MiB, np.uint8)

        def test_holding_the_gil():
            len(b"x" * (48 * MiB))

        def test_nothing():
            pass
    """)
    peaks = [test["peak"] for test in suite.measure().tests]
    assert peaks == [mib(48), mib(48), mib(0, within=1)]


def test_every_kind_of_test_is_measured_once(suite):
    suite.write("""
        import unittest

        def spike():
            print("BODY")
            np.ones(40 * MiB, np.uint8)

        def test_function(): spike()
        class TestClass:
            def test_method(self): spike()
        class Case(unittest.TestCase):
            def test_unittest(self): spike()
            def test_unittest_fails(self): spike(); self.fail()
        @pytest.mark.asyncio
        async def test_async(): spike()
        def test_fails(): spike(); assert False
        def test_skips(): spike(); pytest.skip()
        @pytest.mark.xfail
        def test_xfails(): spike(); assert False
        @pytest.mark.xfail
        def test_xpasses(): spike()
        @pytest.fixture
        def broken(): spike(); raise RuntimeError
        def test_errors(broken): pass
    """)
    result = suite.measure("-p", "asyncio", "-s", "--tb=no", "-rN")
    assert [test["peak"] for test in result.tests] == [mib(40)] * 10
    outcomes = " ".join(test["outcome"] for test in result.tests)
    assert outcomes == "passed passed passed failed passed failed skipped xfailed xpassed error"
    assert result.out.count("BODY") == 10


def test_function_fixtures_count_through_setup_and_teardown(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def scale():
            return 2

        @pytest.fixture(params=range(4))
        def data(request, scale):
            yield np.full(64 * MiB, request.param * scale, np.uint8)

        def test_setup(data):
            assert data[0] % 2 == 0

        @pytest.fixture
        def late():
            yield
            np.ones(48 * MiB, np.uint8)

        def test_teardown(late):
            pass
    """)
    result = suite.measure()
    assert [test["peak"] for test in result.tests] == [mib(64)] * 4 + [mib(48)]
    assert [test["retained"] for test in result.tests] == [0] * 5
    assert result.findings() == []


def test_holes_in_the_heap_hide_nothing(suite):
    suite.write("""
        PINS = []

        @pytest.mark.parametrize("count", [24, 48, 72, 96, 6])
        def test_blocks(count):
            bytearray(5 * MiB)  # once this is freed, glibc serves smaller blocks from the heap
            blocks = [np.ones(2 * MiB, np.uint8) for _ in range(count)]
            PINS.append(np.ones(2 * MiB + 8192, np.uint8))
    """)
    result = suite.measure()
    assert [test["peak"] for test in result.tests] == [mib(size) for size in (50, 98, 146, 194, 14)]
    assert result.finding("growth", cause="live")["bytes"] == mib(2, within=0.2)
    assert result.finding("growth", cause="allocator")["total"] == mib(192)


def test_an_earlier_failure_or_garbage_hides_nothing(suite):
    suite.write("""
        import gc

        def test_fails():
            big = np.ones(96 * MiB, np.uint8)
            assert big[0] == 0

        def test_after_failure():
            gc.collect()
            np.ones(64 * MiB, np.uint8)

        def test_garbage():
            ring = [np.ones(96 * MiB, np.uint8)]
            ring.append(ring)

        def test_after_garbage():
            gc.collect()
            np.ones(64 * MiB, np.uint8)
    """)
    assert [test["peak"] for test in suite.measure().tests] == [mib(96), mib(64), mib(96), mib(64)]


def test_untouched_and_file_backed_mappings_are_not_memory(suite):
    (suite.path / "data").write_bytes(b"x" * (96 * MiB))
    suite.write("""
        import mmap

        def read_through(pause):
            with open("data", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
                mapped[::4096]
                if pause:
                    time.sleep(pause)

        def test_untouched():
            reserved = np.zeros(2048 * MiB, np.uint8)
            reserved[: 16 * MiB] = 1

        def test_file_held(): read_through(0.05)
        def test_file_gone_at_once(): read_through(0)

        def test_spike_after_a_file():
            read_through(0.02)
            time.sleep(0.02)
            np.ones(48 * MiB, np.uint8)

        def test_shared():
            with mmap.mmap(-1, 48 * MiB) as shared:
                for offset in range(0, len(shared), 4096):
                    shared[offset] = 1
    """)
    peaks = [test["peak"] for test in suite.measure().tests]
    assert peaks == [mib(16), mib(0), mib(0), mib(48), mib(48)]


@pytest.mark.alone
def test_freeing_older_memory_hides_nothing_or_makes_the_peak_a_lower_bound(suite):
    suite.write("""
        CACHE = [np.ones(64 * MiB, np.uint8)]

        def test_replaces():
            CACHE.clear()
            time.sleep(0.02)
            np.ones(48 * MiB, np.uint8)
    """)
    (test,) = suite.measure().tests
    assert (test["peak"], test["live_peak"], test["lower_bound"]) == (48 * MiB, 48 * MiB, None)
    (test,) = suite.measure("--hostmem-trace=off").tests
    assert (test["peak"], test["live_peak"]) == (mib(0), None)
    assert "freed 6" in test["lower_bound"]


def test_another_threads_arena_hides_nothing(suite):
    suite.write("""
        from concurrent.futures import ThreadPoolExecutor
        POOL = ThreadPoolExecutor(1)

        def work():
            data = np.ones(28 * MiB, np.uint8)
            time.sleep(0.1)

        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            POOL.submit(work).result()
    """)
    assert [(test["peak"], test["retained"] < MiB) for test in suite.measure().tests] == [(mib(28), True)] * 5


def test_pythons_free_pools_hide_nothing_and_are_not_retained(suite):
    suite.write("""
        @pytest.mark.hostmem(retained="1 MiB")
        @pytest.mark.parametrize("n", range(4))
        def test_objects(n):
            rows = [(i, str(i)) for i in range(400_000)]
            time.sleep(0.05)
    """)
    result = suite.measure("--hostmem-strict")
    assert result.counts == {"passed": 4}
    assert [test["peak"] for test in result.tests] == [mib(result.tests[0]["peak"] / MiB, within=10)] * 4


def test_wide_fixtures_and_collection_have_their_own_names(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def pool():
            yield np.ones(96 * MiB, np.uint8)
            np.ones(80 * MiB, np.uint8)

        @pytest.fixture(autouse=True)
        def wiring(pool):
            pass

        @pytest.fixture(scope="module", params=[1, 2])
        def table(request):
            return np.ones(24 * MiB, np.uint8)

        @pytest.mark.parametrize("data", [np.ones(40 * MiB, np.uint8) for _ in range(2)])
        def test_small(data, table):
            np.ones(8 * MiB, np.uint8)
    """)
    result = suite.measure()
    assert [(test["peak"], test["retained"]) for test in result.tests] == [(mib(8, within=2), 0)] * 4
    fixture, collection = result.findings()
    assert (fixture["kind"], fixture["subject"], fixture["bytes"]) == ("resident", "pool", mib(96))
    assert "pulled in by wiring (autouse)" in fixture["message"]
    assert (collection["subject"], collection["bytes"]) == ("test_it.py", mib(80))
    assert collection["holder"] == "the parametrize values of test_small"


def test_a_lazy_import_is_warm_up_and_a_kept_tensor_is_not(suite):
    pytest.importorskip("torch")
    suite.write("""
        KEPT = []

        @pytest.mark.hostmem(peak="72 MiB")
        def test_first():
            np.ones(64 * MiB, np.uint8)
            import torch
            KEPT.append(torch.ones(16 * MiB, dtype=torch.uint8))

        @pytest.mark.hostmem(retained="1 MiB")
        def test_first_calls():
            import torch
            a = torch.ones(512, 512)
            torch.testing.assert_close(a @ a, a @ a)
    """)
    result = suite.measure()
    first = result.test("test_first")
    assert result.counts == {"passed": 2}
    assert (first["peak"], first["retained"]) == (mib(64), mib(16, within=1))
    assert first["warmup"] > 50 * MiB


def test_rss_and_its_parts(suite):
    suite.write("""
        KEPT = []
        def test_keeps():
            KEPT.append(np.ones(32 * MiB, np.uint8))
    """)
    (test,) = suite.measure().tests
    parts = test["rss_parts"]
    assert test["rss_end"] - test["rss_start"] == mib(32)
    assert test["rss_end"] == parts["anonymous"] + parts["shared"] + parts["file"]


@pytest.mark.alone
def test_without_proc_the_peak_is_sampled_and_says_so(suite):
    suite.write(
        """
        from pytest_hostmem._host import system

        opens = system.open_aside
        system.open_aside = lambda path, flags: opens(path.replace("/proc/", "/nowhere/"), flags)
        """,
        "conftest.py",
    )
    suite.write("""
        def test_holds():
            data = np.ones(64 * MiB, np.uint8)
            time.sleep(0.2)
    """)
    result = suite.measure()
    assert result.tests[0]["peak"] == mib(64)
    assert "sampled" in result.run["unmeasured"]["exact_peak"]
    assert "not measured: " in result.out


def test_odd_parameters_become_short_text(suite):
    suite.write("""
        class Unprintable:
            def __repr__(self): raise RuntimeError

        ODD = [Unprintable(), "x" * 10**6, list(range(10**5)), float("nan"), np.ones(3), {1: {2: {3: 4}}}, 10**999]

        @pytest.mark.parametrize("value", ODD, ids=range(len(ODD)))
        def test_any(value):
            pass
    """)
    result = suite.measure()
    assert result.counts == {"passed": 7}
    assert all(len(json.dumps(test["params"], allow_nan=False)) < 120 for test in result.tests)


def test_polls_of_a_large_reservation_leave_the_blocks_beside_it_exact(suite):
    suite.write("""
        def test_it():
            reserved = np.zeros(4096 * MiB, np.uint8)
            first, second = np.ones(32 * MiB, np.uint8), np.empty(96 * MiB, np.uint8)
            for start in range(0, second.size, MiB):
                second[start : start + MiB] = 1
                time.sleep(0.003)
    """)
    assert suite.measure().tests[0]["live_peak"] == mib(128)


def test_objects_that_reuse_an_earlier_cases_pools_count_without_a_budget(suite):
    suite.write("""
        PINS = []

        @pytest.mark.parametrize("n", range(9))
        def test_it(n):
            data = [str(number) * 8 for number in range(100_000, 400_000)]
            PINS[:] = PINS or data[::2000]  # which keeps the arenas, and too little to be looked into
    """)
    peaks = [test["peak"] for test in suite.measure().tests]
    # The samples scatter by a twentieth. Unseen, the later cases would be a tenth of the first.
    assert peaks == [pytest.approx(300_000 * (112 + 8), rel=0.4)] * 9


def test_small_blocks_of_a_users_module_keep_the_category_of_who_imports_it(suite):
    suite.write('ROWS = [bytes(2000) + b"x" for _ in range(10_000)]', "table.py")
    suite.write("""
        def check_against_golden():
            import table

        def test_it():
            check_against_golden()
    """)
    assert suite.measure().tests[0]["category_peaks"]["comparison"] == mib(19, within=6)


def test_small_blocks_that_importlib_takes_for_a_module_are_warm_up(suite):
    suite.write("".join(f"TEXT_{number} = '{number:>2000}'\n" for number in range(5000)), "texts.py")
    suite.command(sys.executable, "-m", "py_compile", "texts.py")
    suite.write("def test_it(): import texts")
    (test,) = suite.measure().tests
    assert (test["warmup_parts"]["imports"], test["retained"]) == (mib(10, within=2), mib(0, within=1))
