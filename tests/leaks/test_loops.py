"""What piles up inside one test is found with no marker, and what only looks like it is not."""

import pytest
from harness import MiB, Suite, about, mib

LIBRARY = """
    import collections
    import numpy as np

    class Metric:
        def __init__(self):
            self.seen = []
        def update(self, batch):
            self.seen.append(batch * 2)
        def update_by_copying(self, batch):
            self.seen = [each.copy() for each in self.seen] + [batch * 2]
        def reset(self):
            self.seen = []

    TABLE, OTHER_TABLE = [], []
    RECENT, MANY = collections.deque(maxlen=3000), collections.deque(maxlen=40_000)
    def make_ring(n):
        ring = ["y" * 400 + str(n)]
        ring.append(ring)
        return ring
    RINGS = collections.deque(maxlen=35_000)
    def keep_ring(n):
        RINGS.append(make_ring(n))
    def beside_garbage(n, keep=TABLE.append):
        for _ in range(4):
            make_ring(n)
        keep("x" * 300 + str(n))
    def beside_a_cache(n, keep):
        RECENT.append(make_ring(n) if n % 2 else "z" * 900 + str(n))
        keep("x" * 300 + str(n))

    KERNELS = []
    def compile_all(count):
        for _ in range(count):
            KERNELS.append(np.ones(1 << 17).cumsum())
"""

LOOPS = """
    import collections, ctypes, functools, gc, io, itertools, threading, timeit
    from unittest import mock
    import library

    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    BY_THREAD, BY_SLOW_THREAD, LATE, TIMED = [], [], [], []
    COLLECTOR, LATER, MAY_END = [], [], threading.Event()
    KEPT, TEXTS, RECENT = [], {}, collections.deque(maxlen=50)

    # Native memory of three tests is growth of their file, and one stray sample can be the third.
    alone = pytest.mark.parametrize("row", [0])

    def block(size=MiB):
        return np.ones(size, np.uint8)

    @functools.cache
    def table(n): return block()

    @functools.lru_cache(maxsize=40)
    def recent_table(n): return block()

    class Node:
        def __init__(self):
            self.data, self.itself = block(), self

    def test_global():
        for _ in range(40):
            KEPT.append(block())

    def test_views():
        columns = []
        for _ in range(40):
            columns.append(block()[:100])

    def test_views_of_each_epoch():
        for epoch in range(3):
            heads = []
            for _ in range(40):
                heads.append(block()[:100])

    def test_cache():
        for n in range(40):
            table(n)

    def test_small_objects():
        for n in range(300):
            TEXTS[n] = ["ab" * count for count in itertools.repeat(15, 1500)]  # temporaries would scatter the samples

    @alone
    def test_native(row):
        for _ in itertools.repeat(None, 40_000):
            libc.malloc(1000)

    def test_library_object():
        metric = library.Metric()
        for _ in range(40):
            metric.update(block())

    def test_library_object_that_copies():
        copier = library.Metric()
        for _ in range(40):
            copier.update_by_copying(block())

    def in_a_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    def test_thread():
        def work():
            for _ in range(40):
                BY_THREAD.append(block())
        in_a_thread(work)

    def test_slow_thread():
        def work():
            for _ in range(40):
                BY_SLOW_THREAD.append(block())
                time.sleep(0.01)
        in_a_thread(work)

    @alone
    def test_native_in_a_thread(row):
        def work():
            for _ in range(400):
                ctypes.memset(libc.malloc(100_000), 1, 100_000)
        in_a_thread(work)

    def test_after_many_stacks():
        untouched = [eval("\\n" * line + "np.empty(1 << 17, np.uint8)") for line in range(6000)]
        for _ in range(40):
            LATE.append(block())

    def test_ends_while_a_thread_collects():
        class Slow:
            def __del__(self):
                has_begun.set()
                MAY_END.wait()
        def collect():
            (cycle := [Slow()]).append(cycle)
            del cycle
            gc.collect()
        results, has_begun = [block() for _ in range(10)], threading.Event()
        COLLECTOR.append(threading.Thread(target=collect))
        COLLECTOR[0].start()
        has_begun.wait()

    def test_after_that_collection():
        MAY_END.set()
        COLLECTOR[0].join()
        for _ in range(40):
            LATER.append(block())

    def test_loop_of_a_library():
        timeit.timeit(lambda: TIMED.append(block()), number=40)

    def test_beside_garbage():
        for n in range(60_000):
            library.beside_garbage(n)

    def test_beside_a_cache():
        for n in range(60_000):
            library.beside_a_cache(n, library.OTHER_TABLE.append)

    def test_clean_cache_beside_garbage():
        for n in range(60_000):
            library.beside_garbage(n, library.MANY.append)

    def test_clean_cache_of_cycles():
        for n in range(60_000):
            library.keep_ring(n)

    def test_clean_garbage_beside_a_cache():
        for n in range(60_000):
            library.beside_a_cache(n, id)

    SINK, BY_LINES, COLUMNS, FLUSHED = io.BytesIO(), bytearray(), [bytearray() for _ in range(8)], bytearray()
    CHUNK, LATEST = b"x" * 10_000, [None]

    def test_buffer():
        for _ in range(4000):
            SINK.write(CHUNK)

    def test_buffer_of_two_lines():
        for _ in range(2000):
            BY_LINES.extend(CHUNK)
            BY_LINES.extend(CHUNK)

    def test_several_buffers():
        for n in range(4000):
            COLUMNS[n % 8].extend(CHUNK)

    def test_clean_buffer_that_goes():
        sink = io.BytesIO()
        for _ in range(4000):
            sink.write(CHUNK)

    def test_clean_buffer_that_is_flushed():
        for n in range(3500):
            FLUSHED.extend(CHUNK)
            if len(FLUSHED) > 12 * MiB:
                FLUSHED.clear()

    def test_clean_buffer_that_is_rebuilt():
        for n in range(1, 15):
            LATEST[0] = rebuilt = bytearray()
            for _ in range(100 * n):
                rebuilt.extend(CHUNK)

    def test_mock():
        send = mock.Mock()
        for _ in range(40):
            send(block())

    def test_clean_deque_in_a_thread():
        recent = collections.deque(maxlen=30)
        KEPT.append(recent)
        in_a_thread(lambda: [recent.append(block()) for _ in range(60)])

    def test_clean_results_in_a_pool():
        from concurrent.futures import ThreadPoolExecutor
        turns = threading.Barrier(3)
        def collect(_=None):
            results = []
            for _ in range(20):
                results.append(block())
                turns.wait()
        with ThreadPoolExecutor(2) as pool:
            pool.map(collect, range(2))
            collect()

    def test_clean_compile_in_a_thread():
        in_a_thread(lambda: library.compile_all(40))

    def test_garbage():
        gc.collect()
        for _ in range(40):
            Node()

    def test_cycle_without_a_name():
        for n, _ in enumerate(itertools.cycle(np.ones(MiB, np.uint8) for _ in range(100)), 1):
            if n == 40:
                break

    def test_views_in_a_comprehension():
        np.stack([np.ones(MiB, np.uint8)[:4] for _ in range(40)])

    def test_clean_rows_in_a_comprehension():
        np.stack([row for _ in range(40) for row in np.ones((4, MiB // 4), np.uint8)])

    def test_chained_exceptions():
        def attempt(last):
            work = np.ones(MiB, np.uint8)
            raise ValueError from last
        last = None
        for _ in range(40):
            try:
                attempt(last)
            except ValueError as error:
                last = error
        del last
        gc.collect()

    def test_tee():
        ahead, behind = itertools.tee(np.ones(MiB, np.uint8) for _ in range(40))
        for _ in ahead:
            pass

    def test_garbage_that_is_collected_at_last():
        gc.collect()
        for _ in range(40):
            Node()
        gc.collect()

    def test_clean_results():
        results = []
        for _ in range(40):
            results.append(block())
        by_name = {str(n): block() for n in range(40)}
        np.stack([block() for _ in range(40)])

    def test_clean_results_beside_an_exception():
        results = []
        for _ in range(40):
            results.append(block())
        with pytest.raises(ZeroDivisionError) as excinfo:
            1 / 0

    def test_clean_temporaries():
        for n in range(1, 60):
            latest = block(n * MiB // 4) + 1

    def test_clean_latest_of_a_rising_size():
        for n in range(1, 40):
            TEXTS["latest"] = [block() for _ in range(n)]

    def test_clean_deque():
        for _ in range(60):
            RECENT.append(block())

    def test_clean_cache():
        for n in range(100):
            recent_table(n)

    def test_clean_library_object():
        metric = library.Metric()
        for epoch in range(3):
            for _ in range(20):
                metric.update(block())
            metric.reset()

    def test_clean_compile():
        library.compile_all(40)

    def test_clean_garbage():
        for _ in range(40):
            Node()
            gc.collect(0)
"""

# The cause, the start of the holder, MiB at its highest, and whether it stays.
EXPECTED = {
    "global": ("live", "test_it.KEPT[", 40, True),
    "views": ("live", "local columns[", 40, False),
    "views_of_each_epoch": ("live", "local heads[", 40, False),
    "cache": ("live", "test_it.table", 40, True),
    "small_objects": ("live", "test_it.TEXTS[", 36, True),
    "native": ("native", "", 38, True),
    "library_object": ("live", "local metric", 40, False),
    "library_object_that_copies": ("live", "local copier", 40, False),
    "thread": ("live", "test_it.BY_THREAD[", 40, True),
    "slow_thread": ("live", "test_it.BY_SLOW_THREAD[", 40, True),
    "after_many_stacks": ("live", "test_it.LATE[", 40, True),
    "after_that_collection": ("live", "test_it.LATER[", 40, True),
    "native_in_a_thread": ("native", "", 38, True),
    "loop_of_a_library": ("live", "test_it.TIMED[", 40, True),
    "buffer": ("live", "test_it.SINK", 38, True),
    "buffer_of_two_lines": ("live", "test_it.BY_LINES", 38, True),
    "several_buffers": ("live", "test_it.COLUMNS", 38, True),
    "cycle_without_a_name": ("live", "local <iterator of the loop>", 40, False),
    "views_in_a_comprehension": ("live", "local <unfinished result>[", 40, False),
    "chained_exceptions": ("live", "local last", 40, False),
    "tee": ("live", "local ", 40, False),
    "mock": ("live", "local send", 40, False),
    "garbage": ("cycle", "a cycle of Node", 40, True),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("loops"))
    suite.write(LIBRARY, "site-packages/library.py")
    suite.write(LOOPS)
    return suite


@pytest.fixture(scope="module")
def run(project):
    return project.measure("--hostmem-strict", env={"PYTHONPATH": str(project.path / "site-packages")})


@pytest.mark.parametrize("name", EXPECTED)
def test_the_cause_the_holder_and_the_sizes(run, name):
    cause, holder, size, stays = EXPECTED[name]
    (finding,) = (
        each
        for each in run.findings("accumulation")
        if each["subject"].removesuffix("[0]") == f"test_it.py::test_{name}"
    )
    assert (finding["cause"], (finding["holder"] or "")[: len(holder)]) == (cause, holder), finding["message"]
    assert (finding["bytes"], finding["stays"]) == (about(size * MiB), about(size * MiB * stays))
    assert finding["failed"] == stays


@pytest.mark.parametrize(("name", "holder"), [("garbage", "TABLE"), ("a_cache", "OTHER_TABLE")])
def test_what_the_same_call_lets_go_of_hides_no_leak(run, name, holder):
    finding = run.finding("accumulation", subject=f"test_it.py::test_beside_{name}")
    assert finding["holder"].startswith(f"library.{holder}[") and finding["failed"], finding["message"]


def test_garbage_counts_although_the_test_collects_it_in_the_end(run):
    (pile,) = run.test("test_garbage_that_is_collected_at_last")["accumulations"]
    assert (pile["sites"][0]["cause"], pile["bytes"], pile["stays"]) == ("cycle", mib(40), 0)


def test_the_storing_line_and_the_remedy(project, run):
    finding = run.finding("accumulation", subject="test_it.py::test_views")
    assert finding["stored_at"]["line"] == project.line_of("columns.append")
    assert "Keep a copy" in finding["remedy"]


def test_the_clean_twins_are_silent(run):
    assert [each["nodeid"] for each in run.tests if "clean" in each["nodeid"] and each["accumulations"]] == []


def test_what_a_loop_keeps_is_no_warm_up(run):
    assert run.test("test_native[0]")["retained"] == about(38 * MiB)


def test_a_sweep_whose_cases_all_have_it_is_one_finding(suite):
    suite.write("""
        KEPT = []
        pytestmark = pytest.mark.parametrize("n", range(4))

        def test_views(n):
            columns = []
            for _ in range(20):
                columns.append(np.ones(MiB, np.uint8)[:9])

        def test_leak(n):
            for _ in range(20):
                KEPT.append(np.ones(MiB, np.uint8))
    """)
    found = {
        (each["kind"], each["subject"].partition("[")[0]): each["count"]
        for each in suite.measure().findings()
    }
    assert found == {("accumulation", "test_it.py::test_views"): 4, ("growth", "test_it.py::test_leak"): 4}


@pytest.mark.parametrize("line", ["accumulation test_it.py::test_it", "accumulation test_it.KEPT"])
def test_it_can_be_accepted(suite, line):
    suite.write("KEPT = []\ndef test_it():\n    for _ in range(20): KEPT.append(np.ones(MiB, np.uint8))")
    result = suite.measure("--hostmem-strict", "-o", f"hostmem_accept={line}")
    assert (result.code, result.finding("accumulation")["accepted"]) == (0, True)


def test_the_tests_own_local_is_named_when_another_thread_looks(suite):
    suite.write("""
        import threading

        def test_views():
            heads = []
            views = (np.ones(MiB, np.uint8)[:4] for _ in range(40))
            thread = threading.Thread(target=heads.extend, args=[views])
            thread.start()
            thread.join()
    """)
    assert suite.measure().finding("accumulation")["holder"].startswith("local heads[")


def test_no_pile_of_small_objects_seems_to_have_lost_its_oldest(suite):
    names = [f"KEPT_{letter}" for letter in "ABCDEFGHIJKLMNOP"]
    lists = "".join(f"{name} = []\n" for name in names)
    stores = "".join(f"        {name}.append('x' * 400 + str(n))\n" for name in names)
    suite.write(f"{lists}def test_it():\n    for n in range(40_000):\n{stores}")
    held = {each["holder"].partition("[")[0] for each in suite.measure().findings("accumulation")}
    assert held == {f"test_it.{name}" for name in names}


def test_garbage_is_named_beside_another_thread_too(suite):
    suite.write("""
        import gc, threading
        threading.Thread(target=threading.Event().wait, daemon=True).start()

        class Node:
            def __init__(self): self.me, self.data = self, np.ones(MiB, np.uint8)

        def test_it():
            gc.collect()
            gc.set_threshold(10**6)
            for _ in range(40):
                Node()
            gc.set_threshold(gc.get_count()[0] + 500)

        def test_the_collector_is_as_it_was():
            assert gc.isenabled() and gc.get_count()[0] >= 0
    """)
    result = suite.measure()
    assert result.counts == {"passed": 2} and result.finding("accumulation")["cause"] == "cycle"


def test_a_wide_fixtures_loop_is_reported_only_for_what_it_keeps_by_accident(suite):
    suite.write("""
        @pytest.fixture(scope="module", params=[1, 2])
        def previews():
            heads = []
            for _ in range(40):
                heads.append(np.ones(2 * MiB, np.uint8)[:4])
            return heads

        @pytest.fixture(scope="module")
        def rows():
            whole = []
            for _ in range(40):
                whole.append(np.ones(2 * MiB, np.uint8))
            return whole

        def test_it(previews, rows): pass
    """)
    result = suite.measure("--hostmem-strict")
    assert sorted((each["kind"], each["subject"]) for each in result.findings()) == [
        ("accumulation", "previews"),
        ("resident", "rows"),
    ]
    finding = result.finding("accumulation")
    assert result.code == 0 and "not a view" in finding["remedy"] and "fixture's setup" in finding["message"]


def test_a_native_library_is_named(suite):
    suite.build_library("leaky", "#include <stdlib.h>\nvoid *lose(void) { return calloc(1, 500); }")
    suite.write("""
        import ctypes
        def test_it():
            lose = ctypes.CDLL("./libleaky.so").lose
            for _ in range(40_000):
                lose()
    """)
    assert suite.measure().finding("accumulation")["native"] == {"library": "libleaky.so", "function": "lose"}


def test_a_native_leak_is_found_beside_more_results_of_the_same_call(suite):
    suite.build_library("leaky", "#include <stdlib.h>\nvoid *lose(void) { return calloc(1, 1000); }")
    library = """
        import ctypes, numpy
        lose = ctypes.CDLL("./libleaky.so").lose
        def work():
            lose()
            return numpy.ones(3000, "u1")
    """
    suite.write(library, "site-packages/library.py")
    suite.write("""
        import library
        def test_it():
            results = []
            for _ in range(16_000):
                results.append(library.work())
    """)
    finding = suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")}).finding("accumulation")
    assert (finding["native"]["function"], finding["stays"]) == ("lose", mib(15))


def test_the_test_does_not_notice(suite):
    suite.write("""
        import gc, signal, threading
        from unittest import mock

        def pile_up():
            columns = []
            for _ in range(40):
                columns.append(np.ones(MiB, np.uint8)[:9])

        def test_profiler():
            files = set()
            sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
            pile_up()
            sys.setprofile(None)
            assert not [each for each in files if "pytest_hostmem" in each]

        @pytest.mark.parametrize("hook", ["settrace", "setprofile"])
        def test_hook_of_a_thread(hook):
            files, after = set(), []
            def note(frame, *_): files.add(frame.f_code.co_filename)
            def work():
                getattr(sys, hook)(note)
                pile_up()
                after.extend([sys.gettrace(), sys.getprofile()])
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
            assert set(after) == {note, None} and __file__ in files
            assert not [each for each in files if "pytest_hostmem" in each]

        def test_mocks():
            with mock.patch("builtins.open") as opened, mock.patch("os.stat") as stat, mock.patch("time.time") as now:
                pile_up()
            assert not (opened.called or stat.called or now.called)

        def test_at_the_recursion_limit():
            def descend():
                try:
                    descend()
                except RecursionError:
                    pile_up()
            descend()

        @pytest.mark.parametrize("case", range(8))
        def test_alarm(case):
            def ring(*_): raise TimeoutError
            signal.signal(signal.SIGALRM, ring)
            for delay in range(200, 3000, 10):  # some ring just as our code takes its lock
                with pytest.raises(TimeoutError):
                    signal.setitimer(signal.ITIMER_REAL, delay / 1e6)
                    for _ in range(1000):
                        pile_up()

        def test_callbacks_are_as_before():
            assert gc.callbacks == []
    """)
    result = suite.measure()
    assert (result.counts, result.run["warnings"]) == ({"passed": 14}, []), result.out
