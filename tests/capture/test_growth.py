"""Real sweeps that creep, for each cause, and their clean twins."""

import pytest
from harness import KiB, MiB, about, mib

SMALL_LEAKS = {
    "array": ("KEPT.append(np.ones(256 * 1024, np.uint8))", "live"),
    "objects": ("KEPT.append([float(i) for i in range(6554)])", "live"),
    "malloc": ("ctypes.memset(libc.malloc(256 * 1024), 1, 256 * 1024)", "native"),
}


@pytest.mark.parametrize("kind", SMALL_LEAKS)
def test_a_small_leak_among_large_tensors(suite, kind):
    statement, cause = SMALL_LEAKS[kind]
    suite.write(f"""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        KEPT = []

        @pytest.mark.parametrize("seed", range(4))
        @pytest.mark.parametrize("size", [24, 2, 48, 9])
        def test_mixed(size, seed):
            data = np.ones(size * MiB, np.uint8) + seed
            {statement}
    """)
    finding = suite.measure().finding("growth")
    within = 0.4 if kind == "objects" else 0.2  # a case has four samples of them, and the mean varies by 9%
    assert (finding["cause"], finding["bytes"]) == (cause, pytest.approx(256 * KiB, rel=within))
    assert finding["site"]["line"] == suite.line_of(statement)


def test_a_leaks_line_needs_no_memray(suite):
    suite.write("raise ImportError('not for this platform')", "stubs/memray.py")
    suite.write("""
        KEPT = []
        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            KEPT.append(np.ones(256 * 1024, np.uint8))
    """)
    finding = suite.measure(env={"PYTHONPATH": str(suite.path / "stubs")}).finding("growth")
    assert (finding["bytes"], finding["site"]["line"]) == (about(256 * KiB), suite.line_of("KEPT.append"))


@pytest.mark.parametrize("outer", ["dtype", "seed"])
def test_a_leak_in_one_dtype_of_three(suite, outer):
    marks = [
        '@pytest.mark.parametrize("seed", range(4))',
        '@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])',
    ]
    first, second = marks if outer == "dtype" else marks[::-1]
    suite.write(f"""
        KEPT = []
        {first}
        {second}
        def test_it(dtype, seed):
            data = np.ones(3 * MiB, dtype)
            if dtype == "float32":
                KEPT.append(data)
    """)
    assert suite.measure().finding("growth")["bytes"] == about(4 * MiB)


def test_cycles_and_a_second_cause(suite):
    suite.write("""
        KEPT = []

        class Engine:
            def __init__(self):
                self.weights = np.ones(32 * MiB, np.uint8)
                self.callback = self.step
            def step(self): pass

        @pytest.mark.parametrize("n", range(6))
        def test_both(n):
            Engine()
            KEPT.append(np.ones(4 * MiB, np.uint8))
    """)
    result = suite.measure()
    cycle, live = result.finding("growth", cause="cycle"), result.finding("growth", cause="live")
    assert (cycle["bytes"], live["bytes"]) == (about(32 * MiB), about(4 * MiB))
    assert "Engine" in cycle["holder"]
    assert (cycle["site"]["line"], live["site"]["line"]) == (
        suite.line_of("self.weights"),
        suite.line_of("KEPT.app"),
    )


def test_garbage_is_growth_only_where_pythons_collector_falls_behind(suite):
    suite.write("""
        import gc
        pytestmark = pytest.mark.parametrize("n", range(5))
        BALLAST = [[] for _ in range(2_000_000)]  # so that Python makes no full collection by itself

        class Node:
            def __init__(self, parent, data):
                self.parent, self.data = parent, data

        def test_many_objects(n):
            root = Node(None, np.ones(2 * MiB, np.uint8))
            root.children = [Node(root, [index]) for index in range(50_000)]

        def test_numbers_which_it_does_not_count(n):
            root = Node(None, [float(index) for index in range(300_000)])
            root.parent = root
            gc.collect(1)  # which makes it old, or it would be a matter of chance whether it waits
    """)
    result = suite.measure()
    finding = result.finding("growth")
    assert (finding["subject"], finding["cause"]) == (
        "test_it.py::test_numbers_which_it_does_not_count",
        "cycle",
    )
    assert not result.findings("accumulation")


def test_classes_and_code_in_new_modules_are_not_native(suite):
    suite.write("""
        import types
        SOURCE = "".join(f"class C{n}:\\n    def text(self): return '{n}' '{'x' * 2000}'\\n" for n in range(20))

        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            for index in range(20):
                module = sys.modules[f"made_{n}_{index}"] = types.ModuleType("made")
                exec(SOURCE.replace("xx", f"x {index} "), vars(module))
    """)
    (finding,) = suite.measure().findings()
    assert (finding["cause"], finding["holder"][:17]) == ("live", "sys.modules['made")


def test_small_objects_at_a_files_top_level_are_resident_and_no_warm_up(suite):
    suite.write("""
        import decimal, xml.dom.minidom
        TABLE = [(float(n), float(n)) for n in range(700_000)]
        def test_it(): pass
    """)
    finding = suite.measure().finding("resident")
    assert (finding["holder"], finding["bytes"]) == ("test_it.TABLE", about(700_000 * 136))


def test_what_pytest_holds_fails_nothing(suite):
    suite.write("""
        import logging
        pytestmark = pytest.mark.hostmem(retained="1 MiB", growth="1 MiB")
        four = pytest.mark.parametrize("n", range(4))

        @four
        @pytest.mark.xfail
        def test_fails(n):
            out = np.ones(32 * MiB, np.uint8)
            assert out[0] == 0

        @four
        def test_skips(n):
            out = np.ones(32 * MiB, np.uint8)
            pytest.skip()

        @pytest.fixture
        def breaks():
            data = np.ones(32 * MiB, np.uint8)
            yield
            raise KeyError

        @four
        @pytest.mark.xfail
        def test_teardown_fails(n, breaks): pass

        @four
        def test_prints(n):
            print("x" * (8 * MiB))

        @four
        def test_logs(n):
            for _ in range(64):
                logging.warning("x" * (MiB // 8))
    """)
    result = suite.measure()
    assert result.code == 0
    found = {
        name: (finding["cause"], round(finding["bytes"] / MiB)) for name, finding in result.by_sweep().items()
    }
    sizes = {"test_fails": 32, "test_skips": 32, "test_teardown_fails": 32, "test_prints": 8, "test_logs": 8}
    assert found == {name: ("pytest", size) for name, size in sizes.items()}


def test_other_threads_arenas_are_the_allocators(suite):
    suite.write("""
        from concurrent.futures import ThreadPoolExecutor
        POOLS = []
        bytearray(30 * MiB)  # once this is freed, glibc keeps up to twice as much at the top of an arena

        def work():
            [np.ones(MiB, np.uint8) for _ in range(20)]

        @pytest.mark.hostmem(retained="2 MiB")
        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            POOLS.append(ThreadPoolExecutor(1))
            POOLS[-1].submit(work).result()
    """)
    result = suite.measure()
    assert result.counts == {"passed": 5}
    assert (result.finding("growth")["cause"], result.finding("growth")["bytes"]) == (
        "allocator",
        about(20 * MiB),
    )


def test_clean_sweeps_are_silent(suite):
    suite.write("""
        import functools
        LAST, RESERVED = [None], []

        @functools.lru_cache(maxsize=3)
        def table(n):
            return np.ones(4 * MiB, np.uint8)

        @pytest.mark.parametrize("n", range(12))
        def test_bounded_cache(n): table(n)

        @pytest.mark.parametrize("size", [8, 20, 4, 28, 12, 2, 24, 6])
        def test_last_result(size): LAST[0] = np.ones(size * MiB, np.uint8)

        @pytest.mark.parametrize("size", [1, 2, 4, 8, 16, 30])
        def test_ascending(size): np.ones(size * MiB, np.uint8) * 2

        @pytest.mark.parametrize("n", range(5))
        def test_untouched(n): RESERVED.append(np.empty(64 * MiB, np.uint8))

        @pytest.mark.parametrize("n", range(8))
        def test_small_garbage(n):
            for _ in range(3000):
                ring = []
                ring.append(ring)
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.findings(), result.code) == ([], 0)


def test_creep_over_a_files_unparametrized_tests(suite):
    suite.write("KEPT = []\n" + "".join(f"def test_{n}(): KEPT.append(np.ones(MiB))\n" for n in range(6)))
    finding = suite.measure().finding("growth")
    assert (finding["subject"], finding["bytes"], finding["holder"]) == (
        "test_it.py",
        about(8 * MiB),
        "test_it.KEPT[5]",
    )


def test_skipped_shuffled_and_interleaved_cases(suite):
    suite.write(
        "import random\ndef pytest_collection_modifyitems(items): random.Random(1).shuffle(items)",
        "conftest.py",
    )
    suite.write("""
        KEPT = []

        @pytest.mark.parametrize("n", range(12))
        def test_leak(n):
            if n % 2:
                pytest.skip()
            KEPT.append(np.ones(8 * MiB, np.uint8))

        @pytest.mark.parametrize("n", range(12))
        def test_clean(n):
            np.ones(12 * MiB, np.uint8)
    """)
    (finding,) = suite.measure().findings()
    assert (finding["subject"], finding["bytes"]) == ("test_it.py::test_leak", mib(8, within=0.5))


def test_settling_can_be_switched_off(suite):
    suite.write("""
        import gc, weakref
        gc.disable()
        class Node: pass
        NODES = []

        @pytest.mark.parametrize("n", range(3))
        def test_it(n):
            assert all(node() is not None for node in NODES)
            node = Node()
            node.me, node.data = node, np.ones(8 * MiB, np.uint8)
            NODES.append(weakref.ref(node))
    """)
    result = suite.measure("-o", "hostmem_settle=false")
    assert result.counts == {"passed": 3}
    assert [(test["peak"], test["lower_bound"]) for test in result.tests] == [(mib(8, within=1), None)] * 3
    untracked = suite.measure("-o", "hostmem_settle=false", "--hostmem-trace=off")
    assert {test["lower_bound"] for test in untracked.tests} == {"settling is switched off"}


def test_a_kept_sqlite_database_is_not_warm_up(suite):
    suite.write("""
        KEPT = []

        @pytest.mark.hostmem(retained="10 MiB")
        @pytest.mark.parametrize("keeps", [True, False])
        def test_database(keeps):
            import sqlite3

            database = sqlite3.connect(":memory:")
            database.execute("create table rows (data)")
            database.executemany("insert into rows values (zeroblob(4000))", [()] * 12_000)
            KEPT.append(database) if keeps else database.close()
    """)
    kept, closed = suite.measure().tests
    assert (kept["over_budget"], closed["over_budget"]) == (True, False)
    assert (kept["retained"], kept["warmup"]) == (about(50 * MiB), mib(0))


def test_the_long_names_that_pytest_puts_into_the_environment_are_no_growth(suite):
    suite.write("""
        @pytest.mark.parametrize("n", range(32), ids=lambda n: f"{n}" + "x" * 100_000)
        def test_it(n):
            pass
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.findings("growth")) == (0, [])


@pytest.mark.parametrize("collects", [True, False])
def test_garbage_that_each_next_case_collects_does_not_pile_up(suite, collects):
    suite.write(f"""
        import gc

        @pytest.fixture(autouse=True)
        def clean_start():
            if {collects}:
                gc.collect()

        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            loop = [np.ones((n + 1) * 4 * MiB, np.uint8)]
            loop.append(loop)
    """)
    assert [each["cause"] for each in suite.measure().findings("growth")] == ([] if collects else ["cycle"])


def test_what_goes_between_two_cases_is_no_growth(suite):
    suite.write(
        """
        IN_FLIGHT = []

        def pytest_runtest_logstart():
            IN_FLIGHT.clear()
    """,
        "conftest.py",
    )
    suite.write("""
        from conftest import IN_FLIGHT

        @pytest.mark.hostmem(growth="1MiB")
        @pytest.mark.parametrize("n", range(12))
        def test_it(n):
            if n % 3:
                IN_FLIGHT.append(np.ones(4 * MiB, np.uint8))
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.findings()) == (0, [])
    assert sum(each["bytes"] for each in result.run["balances"][0]["holdings"]) <= 5 * MiB


def test_the_frames_of_skipped_subtests_are_named(suite):
    if not hasattr(pytest, "Subtests"):
        pytest.skip("needs pytest 9")
    suite.write("""
        def total():
            return np.ones(8 * MiB, np.uint8).sum()

        @pytest.mark.parametrize("n", range(6))
        def test_it(n, subtests):
            data = total() if "CURED" in os.environ else np.ones(8 * MiB, np.uint8)
            with subtests.test():
                pytest.skip("not supported")
    """)
    assert "skipped subtests" in suite.measure().finding("growth", cause="pytest")["message"]
    assert suite.measure(env={"CURED": "1"}).findings() == []


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (
            """
            class Base:
                def setup_method(self):
                    self.receiver = Receiver()

            class TestIt(Base):
                def test_it(self, n):
                    assert self.receiver.chunks
            """,
            "self.receiver = Receiver()",
        ),
        (
            """
            LOOP, CLOSED = asyncio.new_event_loop(), asyncio.Event()

            async def until_closed(receiver):
                await CLOSED.wait()

            async def call():
                await next(iter(asyncio.as_completed([asyncio.sleep(0), until_closed(Receiver())])))

            def test_it(n):
                LOOP.run_until_complete(call())
            """,
            "as_completed",
        ),
    ],
    ids=["a base class's setup", "a task that a library makes"],
)
def test_a_storing_line_that_the_test_does_not_show(suite, source, line):
    common = """
            import asyncio
            pytestmark = pytest.mark.parametrize("n", range(5))

            class Receiver:
                def __init__(self):
                    self.chunks = [np.ones(MiB, np.uint8) for _ in range(2)]
    """
    suite.write(common + source)
    assert suite.measure().finding("growth")["stored_at"]["line"] == suite.line_of(line)
