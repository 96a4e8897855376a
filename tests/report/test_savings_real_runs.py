"""Each saving is made as it is printed, and set beside the peak of pytest without the plugin."""

import re

import pytest
from harness import MiB, about

PRINTS_ITS_PEAK = """
    def pytest_terminal_summary(terminalreporter):
        with open("/proc/self/status") as status:
            terminalreporter.write(status.read())
"""

# glibc would keep a freed block of less than 32 MiB resident in some runs, and not in others.
LEAK = """
    KEPT = []

    @pytest.mark.parametrize("n", range(6))
    def test_keeps(n):
        KEPT.append(np.ones(36 * MiB, "u1"))  # here
        if CURED:
            KEPT.clear()

    def test_large():
        np.ones(40 * MiB, "u1")
"""
GARBAGE = """
    import gc
    gc.disable()

    class Node:
        def __init__(self):
            self.data = np.ones(24 * MiB, "u1")  # here
            self.me = None if CURED else self

    @pytest.mark.parametrize("n", range(6))
    def test_cycle(n):
        Node()
"""
FIXTURE = """
    @pytest.fixture(scope="function" if CURED else "session")
    def table():
        return np.ones(100 * MiB, "u1")  # here

    def test_uses(table): pass

    def test_uses_too(table):
        np.ones(20 * MiB, "u1")

    def test_large():
        np.ones(90 * MiB, "u1")
"""
PARAMETERS = """
    def make():
        return np.ones(24 * MiB, "u1")  # here

    @pytest.mark.parametrize("data", [None if CURED else make() for _ in range(5)])
    def test_each(data):
        data = make() if CURED else data
"""
INPUT_THAT_STAYS = """
    LAST = []

    def test_it():
        LAST.append(np.ones((10 if CURED else 100) * MiB, "u1"))  # here
        LAST[0] * 2
"""
TWO_ROUTES = """
    def by_product(x): return x[:, None] * np.ones(4096)
    def by_sum(x): return x[:, None] + np.ones(4096)

    @pytest.mark.parametrize("evaluate", [by_product, by_sum])
    def test_it(evaluate):
        evaluate(np.ones(400 if CURED else 4000))  # here
"""
IMPORT = """
    sys.path.insert(0, "site-packages")

    def test_imports():
        if not CURED:
            import heavy  # here

    def test_later():
        np.ones(20 * MiB, "u1")
"""
TEMPORARY = """
    def test_largest():
        x = np.ones(20 * MiB, "u1")
        y = x if CURED else np.multiply(x, 2.0)  # here

    def test_next():
        np.ones(100 * MiB, "u1")
"""
BESIDE_ITS_RESULT = """
    def test_it():
        x, n = np.ones(10 * MiB, "u1"), 10 * MiB
        if CURED:
            y = np.empty(n)
            for at in range(0, n, MiB // 8):
                y[at : at + MiB // 8] = np.hypot(x[at : at + MiB // 8] * 2.0, 1)
        else:
            y = np.hypot(x * 2.0, 1)  # here
        np.signbit(y[:MiB])
"""
ORIGINAL = """
    def test_it():
        x = np.ones(15 * MiB, "f4" if CURED else "f8")
        y = x if CURED else x.astype("f4")  # here
"""
CALL = """
    def test_it():
        x = np.ones(MiB if CURED else 10 * MiB, "u1")
        np.kron(x, np.ones(16, "u1"))  # here
"""
INPUT = """
    def test_it():
        x = np.ones(MiB if CURED else 40 * MiB, "u1")  # here
        copies = x.copy(), x.astype("u2")
        unrelated = np.ones(37 * MiB, "u1")
"""
OBJECTS = """
    def test_it():
        rows = [[] for _ in range(0 if CURED else 1_500_000)]  # here
"""
FREE_HEAP = """
    SMALL = []

    def test_holes():
        np.ones(8 * MiB, "u1")
        blocks = [np.ones(4 * MiB, "u1") for _ in range(25)]  # here
        SMALL.extend(np.ones(120_000, "u1") for _ in range(4))

    def test_large():
        np.ones(110 * MiB, "u1")
"""
ACCUMULATION = """
    def test_loop():
        firsts = []
        for _ in range(50):
            block = np.ones(2 * MiB, "u1")  # here
            firsts.append(block[:8].copy() if CURED else block[:8])

    def test_next():
        np.ones(20 * MiB, "u1")
"""
LASTING_ACCUMULATION = """
    KEPT = []

    def test_loop():
        for _ in range(50):
            KEPT.append(np.ones(2 * MiB, "u1"))  # here
            if CURED:
                KEPT.clear()
"""
LEAKING_FIXTURE = """
    KEPT = []

    @pytest.fixture(scope="module", params=range(4))
    def model():
        KEPT.append(np.ones(40 * MiB, "u1"))  # here
        yield
        if CURED:
            KEPT.clear()

    def test_it(model):
        np.ones(10 * MiB, "u1")
"""
REPLACED = """
    SLOT = {}

    @pytest.mark.parametrize("n", range(6))
    def test_replaces(n):
        SLOT["x"] = np.ones(70 * MiB, "u1")  # here
        if CURED:
            SLOT.clear()
"""
BOUNDED_HEAP = """
    import heapq
    BEST = []

    @pytest.mark.parametrize("n", range(10))
    def test_best(n):
        entry = (ORDER * n, np.ones(36 * MiB, "u1"))  # here
        (heapq.heappush if len(BEST) < 3 else heapq.heappushpop)(BEST, entry)
        if CURED:
            BEST.clear()
"""


def test_a_childs_line_is_a_saving_by_itself(suite):
    suite.write("""
        import multiprocessing

        def work():
            x = np.ones(20 * MiB, "u1")
            y = x if "CURED" in os.environ else np.multiply(x, 2.0)
            time.sleep(0.5)

        def test_it():
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
    """)
    result = suite.measure()
    saving = result.run["savings"][0]
    assert (saving["site"]["line"], "child" in saving["message"]) == (suite.line_of("np.multiply"), True)
    assert saving["bytes"] == about(result.run["peak"] - suite.measure(env={"CURED": "1"}).run["peak"])


def plain_peak(suite, **env):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", suite.pytest(env=env).out)[1])


def test_garbage_whose_pages_stay_resident_counts_once(suite):
    suite.write(PRINTS_ITS_PEAK, "conftest.py")
    suite.write("""
        import gc
        gc.disable()
        SMALL = []

        def test_garbage():
            np.ones(8 * MiB, "u1")
            blocks = [np.ones(4 * MiB, "u1") for _ in range(25)]
            blocks.append(blocks)
            SMALL.extend(np.ones(120_000, "u1") for _ in range(4))

        def test_large():
            np.ones(110 * MiB, "u1")
    """)
    savings = suite.measure().run["savings"]
    assert not [each for each in savings if "MALLOC" in each["remedy"]]
    (garbage,) = (each for each in savings if "garbage" in each["message"])
    assert garbage["at_most"]
    assert garbage["peak"] < plain_peak(suite) + 40 * MiB


@pytest.mark.parametrize(
    ("source", "subject", "cure"),
    [
        pytest.param(LEAK, "test_it.py::test_keeps", "KEPT", id="leak"),
        pytest.param(GARBAGE, "test_it.py::test_cycle", "cycle", id="garbage"),
        pytest.param(FIXTURE, "table", "Narrow the scope", id="fixture"),
        pytest.param(PARAMETERS, "test_it.py", "Parametrize with shapes", id="parameters"),
        pytest.param(IMPORT, "heavy", "without the import", id="import"),
        pytest.param(TEMPORARY, "test_it.py::test_largest", "in pieces", id="temporary"),
        pytest.param(BESIDE_ITS_RESULT, "test_it.py::test_it", "in pieces", id="temporary beside a result"),
        pytest.param(ORIGINAL, "test_it.py::test_it", "final dtype", id="original"),
        pytest.param(CALL, "test_it.py::test_it", "that this call gets", id="call"),
        pytest.param(INPUT, "test_it.py::test_it", "a tenth of this data", id="input"),
        pytest.param(INPUT_THAT_STAYS, "test_it.py::test_it", "a tenth of this data", id="input that stays"),
        pytest.param(TWO_ROUTES, "test_it.py::test_it", "that this call gets", id="two routes"),
        pytest.param(OBJECTS, "test_it.py::test_it", "many small objects", id="objects"),
        pytest.param(FREE_HEAP, "test_it.py::test_holes", "MALLOC_MMAP_THRESHOLD_=131072", id="free heap"),
        pytest.param(ACCUMULATION, "test_it.py::test_loop", ".copy()", id="accumulation"),
        pytest.param(
            LASTING_ACCUMULATION,
            "test_it.py::test_loop",
            "at the end of each turn",
            id="lasting accumulation",
        ),
        pytest.param(REPLACED, "test_it.py::test_replaces", "Let go of test_it.SLOT", id="replaced"),
        *(
            pytest.param(BOUNDED_HEAP.replace("ORDER", order), "test_it.py::test_best", "Let go of", id=name)
            for order, name in (("1", "heap that drops the old"), ("-1", "heap that drops the new"))
        ),
        pytest.param(LEAKING_FIXTURE, "model", "KEPT", id="leaking fixture"),
    ],
)
def test_a_saving_is_what_its_cure_gives_back(suite, source, subject, cure):
    suite.write(PRINTS_ITS_PEAK, "conftest.py")
    suite.write("TABLE = b'x' * (70 << 20)", "site-packages/heavy.py")
    suite.write('    CURED = "CURED" in os.environ' + source)
    result = suite.measure()
    saving = next((each for each in result.run["savings"] if cure in each["remedy"]), None)
    assert saving, result.out
    assert (saving["subject"], saving["site"]["line"]) == (subject, suite.line_of("# here"))
    assert saving["site"]["code"]
    assert f"{subject}: {saving['message']}" in result.out

    change = {"MALLOC_MMAP_THRESHOLD_": "131072"} if "MALLOC" in cure else {"CURED": "1"}
    assert saving["bytes"] == about(plain_peak(suite) - plain_peak(suite, **change))
    assert saving["bytes"] > 50 * MiB


def test_a_line_saves_only_down_to_the_tests_next_highest_moment(suite):
    suite.write("""
        def test_it():
            np.ones(60 * MiB, "u1") + np.uint16(1)
            data = np.ones(100 * MiB, "u1")  # the input
            data + np.uint16(1)  # the larger sum
            np.maximum(data, 1).sum()
    """)
    found = {each["site"]["line"]: each["bytes"] for each in suite.measure().run["savings"]}
    assert found == {
        suite.line_of("# the input"): about(120 * MiB),
        suite.line_of("# the larger"): about(100 * MiB),
    }


def test_a_result_that_a_later_line_finds_is_no_saving(suite):
    suite.write("""
        def test_it():
            table = np.ones((10_000, 1), "u1") * np.ones(10_000, "u1")
            np.maximum(table, 2)  # the temporary
    """)
    found = [each["site"]["line"] for each in suite.measure().run["savings"]]
    assert found == [suite.line_of("# the temporary")]


@pytest.mark.parametrize(("scope", "saves"), [("session", [100]), ("class", [])])
def test_a_wide_fixtures_server_is_a_saving_while_it_runs(suite, scope, saves):
    suite.write(f"""
        import subprocess, sys

        SERVER = "data = b'x' * (96 << 20); print(flush=True); input()"

        @pytest.fixture(scope="{scope}")
        def server():
            with subprocess.Popen([sys.executable, "-c", SERVER], stdin=-1, stdout=-1) as process:
                process.stdout.readline()
                yield
                process.kill()

        class TestServer:
            def test_ping(self, server): pass

        def test_large():
            np.ones(150 * MiB, "u1")
    """)
    found = [each["bytes"] for each in suite.measure().run["savings"] if each["subject"] == "server"]
    assert found == [about(size * MiB) for size in saves]


@pytest.mark.parametrize(("maker", "is_offered"), [("heavy", False), ("np", True)])
def test_an_import_is_no_saving_where_the_largest_test_works_in_that_library(suite, maker, is_offered):
    suite.write(
        "TABLE = b'x' * (80 << 20)\ndef ones(size, dtype): return b'x' * size", "site-packages/heavy.py"
    )
    suite.write(f"""
        sys.path.insert(0, "site-packages")

        def test_it():
            import heavy
            {maker}.ones(40 * MiB, "u1")
    """)
    messages = [each["message"] for each in suite.measure().run["savings"]]
    assert any("the import of heavy" in each for each in messages) == is_offered


@pytest.mark.parametrize(("call", "is_offered"), [("generate", False), ("describe", True)])
def test_an_import_is_no_saving_where_a_test_uses_it_through_another_library(suite, call, is_offered):
    pytest.importorskip("torch")
    library = """
        CACHE = []

        def generate():
            import torch
            CACHE.append(torch.arange(1 << 19) + 1)

        def describe(): pass
    """
    suite.write(library, "site-packages/models.py")
    suite.write(f"""
        sys.path.insert(0, "site-packages")
        import torch
        import models

        def test_it():
            models.{call}()
    """)
    messages = [each["message"] for each in suite.measure().run["savings"]]
    assert any("the import of torch" in each for each in messages) == is_offered


def test_garbage_that_one_test_left_is_not_assumed_to_reach_a_much_later_peak(suite):
    suite.write("""
        def test_garbage():
            cycle = [np.ones(60 * MiB, "u1")]
            cycle.append(cycle)

        def test_that_makes_python_collect():
            rows = [[] for _ in range(100_000)]

        def test_large():
            np.ones(100 * MiB, "u1")  # here
    """)
    (saving,) = suite.measure().run["savings"]
    assert (saving["site"]["line"], saving["bytes"]) == (suite.line_of("# here"), about(40 * MiB))


@pytest.mark.parametrize("beside", ["pass", "np.ones(MiB, 'u1')"], ids=["alone", "beside a large block"])
def test_the_holes_that_threads_small_blocks_leave_are_not_for_mallocs_threshold(suite, beside):
    suite.write(f"""
        import threading
        PINS = []

        def work(done, end):
            blocks = [np.ones(30_000, "u1") for _ in range(700)]
            PINS.append(blocks.pop())
            del blocks
            done.set()
            end.wait()

        def test_it():
            {beside}
            end = threading.Event()
            # Each has a heap of its own while the others live, and a stack of its own too.
            calls = [
                lambda done: work(done, end),
                lambda done: work(done, end),
                lambda done: work(done, end),
                lambda done: work(done, end),
            ]
            for call in calls:
                threading.Thread(target=call, args=(done := threading.Event(),)).start()
                done.wait()
            end.set()
    """)
    result = suite.measure(env={"MALLOC_ARENA_MAX": "8"})
    (test,) = result.run["tests"]
    assert (test["sites"][0]["category"], test["sites"][0]["bytes"]) == ("allocator", about(60 * MiB))
    assert result.findings("fragmentation") == []
    assert not [each for each in result.run["savings"] if "MALLOC_MMAP" in each["remedy"]]


@pytest.mark.parametrize(
    ("name", "saves"), [("table", []), ("view", []), ("tmp_path", [90])], ids=["itself", "beneath", "not"]
)
def test_a_fixture_that_a_test_gets_by_name_is_in_use(suite, name, saves):
    suite.write(f"""
        @pytest.fixture(scope="session")
        def table():
            return np.ones(100 * MiB, "u1")

        @pytest.fixture(scope="session")
        def view(request):
            return request.getfixturevalue("table")[1:]

        def test_first(view): pass

        def test_second(table): pass

        def test_large(request):
            request.getfixturevalue("{name}")
            np.ones(90 * MiB, "u1")
    """)
    found = [each["bytes"] for each in suite.measure().run["savings"] if "Narrow" in each["remedy"]]
    assert found == [about(size * MiB) for size in saves]


WORKER = """
    import concurrent.futures, multiprocessing
    KEPT = []

    def job():
        KEPT.append(np.ones(36 * MiB, "u1"))  # here
        if "CURED" in os.environ:
            KEPT.clear()
        time.sleep(0.1)

    @pytest.fixture(scope="class")
    def pool():
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            yield pool

    class TestJobs:
        @pytest.mark.parametrize("n", range(8))
        def test_job(self, pool, n):
            pool.submit(job).result()
"""


def test_a_leak_in_a_lasting_worker_is_a_saving(suite):
    suite.write(WORKER)
    result = suite.measure()
    saving = result.run["savings"][0]
    assert (saving["site"]["line"], "test_it.KEPT" in saving["remedy"]) == (suite.line_of("# here"), True)
    assert saving["bytes"] == about(result.run["peak"] - suite.measure(env={"CURED": "1"}).run["peak"])


def test_workers_that_a_fixture_has_ended_are_not_in_a_later_peak(suite):
    suite.write(WORKER + "\n    def test_large(): np.ones(500 * MiB, 'u1')")
    run = suite.measure().run
    assert [(each["subject"], each["peak"]) for each in run["savings"]] == [
        ("test_it.py::test_large", about(run["peak"]))
    ]
