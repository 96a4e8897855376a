"""The costly steps are taken seldom, and leaving them out raises no false alarm and hides no leak."""

import json
import sys

import pytest
from harness import MiB, about, needs_marks

COUNTING = """
    import gc

    def pytest_runtestloop(session):
        gc.callbacks.append(lambda phase, info: full.append(1) if (phase, info["generation"]) == ("start", 2) else 0)

    def pytest_terminal_summary():
        print("full collections:", len(full))

    full = []
"""
# Enough new containers that Python's collector moves whatever the test holds to its oldest generation.
AGEING = "[[] for _ in range(30_000)]"


def full_collections(result):
    return int(result.out.partition("full collections:")[2].split()[0])


@pytest.mark.parametrize("marker", ["", "@pytest.mark.hostmem(growth='100 KiB')"])
def test_refilling_pythons_free_lists_does_not_cost_a_collection_each_time(suite, marker):
    suite.write(COUNTING, "conftest.py")
    suite.write(f"""
        BALLAST = [[] for _ in range(2_000_000)]  # so that Python makes no full collection by itself

        {marker}
        @pytest.mark.parametrize("n", range(40))
        def test_it(n):
            [tuple(range(size)) for size in (2, 3, 4) for _ in range(700)], {AGEING}
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.findings("growth")) == (0, []), result.out
    assert full_collections(result) <= 10


def test_small_garbage_that_has_aged_is_no_growth(suite):
    suite.write(COUNTING, "conftest.py")
    suite.write(f"""
        BALLAST = [[] for _ in range(2_000_000)]

        @pytest.mark.parametrize("n", range(80))
        def test_it(n):
            nodes = [[] for _ in range(1200)]
            for node in nodes:
                node.append(node)
            {AGEING}
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.findings("growth")) == (0, []), result.out
    assert full_collections(result) <= 20


@needs_marks
@pytest.mark.parametrize("order", [(), ("-p", "randomly", "-p", "no:cacheprovider", "--randomly-seed=1")])
def test_garbage_that_has_aged_needs_no_full_collection_and_hides_no_leak(suite, order):
    suite.write(COUNTING, "conftest.py")
    suite.write("""
        import gc
        gc.set_threshold(700, 10, 10**6)
        pytestmark = pytest.mark.parametrize("n", range(7))
        KEPT = []

        def leave_garbage(count):
            first = last = [None]
            for _ in range(count):
                last = [last]
            first[0] = last
            gc.collect(1)

        def test_a_little(n): leave_garbage(6_000)
        def test_much(n): leave_garbage(30_000)

        def test_leak(n):
            leave_garbage(30_000)
            KEPT.append(np.ones(MiB, np.uint8))
    """)
    result = suite.measure(*order)
    leak = result.finding("growth")
    assert (leak["subject"], leak["bytes"]) == ("test_it.py::test_leak", about(MiB))
    assert full_collections(result) == 0


def test_a_leak_that_begins_late_and_fits_in_free_pools_is_found(suite):
    suite.write("""
        HOLES = [str(number) * 8 for number in range(600_000)][::40]
        KEPT = []

        @pytest.mark.parametrize("n", range(240))
        def test_it(n):
            if n >= 160:
                KEPT.append([str(number) * 8 for number in range(100_000, 104_000)])
    """)
    leak = suite.measure().finding("growth")
    each = 8 + -(-sys.getsizeof("100000" * 8) // 16) * 16
    assert (leak["holder"].partition("[")[0], leak["total"]) == ("test_it.KEPT", about(80 * 4000 * each))


MODEL = """
    import gc

    class Model:
        def __init__(self):
            self.me = self
"""


def test_garbage_that_the_test_itself_has_aged_is_collected(suite):
    suite.write(f"""{MODEL}
    @pytest.mark.hostmem(retained="1 MiB")
    @pytest.mark.parametrize("n", range(6))
    def test_it(n):
        model = Model()
        model.data = b"x" * (8 * MiB)
        gc.collect()
    """)
    assert [test["kept"]["cycle"] for test in suite.measure().tests] == [about(8 * MiB)] * 6


def test_a_new_block_in_an_old_cycle_is_garbage(suite):
    suite.write(f"""{MODEL}
    @pytest.fixture(scope="module")
    def models():
        made = [Model() for _ in range(6)]
        gc.collect()
        return made

    @pytest.mark.parametrize("n", range(6))
    def test_it(models, n):
        models.pop().data = b"x" * (8 * MiB)
    """)
    growth = suite.measure().finding("growth")
    assert (growth["cause"], growth["bytes"]) == ("cycle", about(8 * MiB))


def test_objects_kept_late_in_a_long_sweep_count_in_full(suite):
    """They make some 200 samples. A few dozen could be off by a quarter."""
    suite.write("""
        KEPT = []

        @pytest.mark.parametrize("n", range(700))
        def test_it(n):
            for number in range(150_000 * (n == 690)):
                KEPT[:] = [(*KEPT, number + 1000)]
    """)
    assert sum(test["retained"] for test in suite.measure().tests[600:]) == about(150_000 * 96)


def test_the_search_finishes_among_frozen_objects(suite):
    suite.write("""
        import ctypes, gc
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        RING = [[]]
        RING[0].append([RING[0]])
        gc.freeze()

        def test_it():
            ctypes.memset(libc.malloc(8 * MiB), 1, 8 * MiB)
    """)
    assert suite.measure().tests[0]["kept"]["native"] == about(8 * MiB)


def test_each_value_of_a_wide_fixture_is_counted_from_after_the_last_ones_teardown(suite):
    suite.write("""
        PINS = []

        @pytest.fixture(scope="module", params=range(3))
        def table():
            data = [str(number) * 8 for number in range(100_000, 400_000)]
            PINS[:] = PINS or data[::50]  # so that its pools stay resident
            return data

        def test_it(table): pass
    """)
    sizes = [scope["retained"] for scope in suite.measure().run["scopes"] if scope["name"] == "table"]
    assert sizes == [about(300_000 * 112)] * 3


@needs_marks
def test_cases_that_leave_only_garbage_are_not_searched_each_time_and_hide_no_holder(suite):
    suite.write(
        """
        from pytest_hostmem._leaks.holders.search import BlockSearch

        def near(*arguments, search=BlockSearch.near):
            print("searched")
            return search(*arguments)

        BlockSearch.near = near
        """,
        "conftest.py",
    )
    suite.write("""
        KEPT = []

        def leave_garbage():
            ring = [bytes(1000) + b"x" for _ in range(100)]
            ring.append(ring)

        @pytest.mark.parametrize("n", range(30))
        def test_garbage(n):
            leave_garbage()

        def test_keeper():
            leave_garbage()
            KEPT.append(np.ones(MiB, np.uint8))
    """)
    result = suite.measure("-s")
    assert 1 <= result.out.count("searched") <= 6, result.out
    assert result.test("test_keeper")["kept"]["live"] == about(MiB)


def test_small_blocks_that_are_kept_beside_larger_garbage_keep_their_holder(suite):
    suite.write("""
        KEPT = []
        pytestmark = pytest.mark.parametrize("n", range(4))

        def leave_garbage():
            ring = [bytes(2000) + b"x" for _ in range(900)]
            ring.append(ring)

        def test_garbage(n):
            leave_garbage()

        def test_both(n):
            KEPT.append([bytes(2000) + b"y" for _ in range(1000)])
            leave_garbage()
            leave_garbage()
    """)
    cases = [f"test_it.py::test_{name}[{n}]" for n in range(4) for name in ("garbage", "both")]
    kept = [test["kept"] for test in suite.measure(*cases).tests[1::2]]
    assert [each["live"] for each in kept] == [pytest.approx(2 * MiB, rel=0.6)] * 4  # from 30 samples


def test_garbage_is_not_unknown_however_near_pythons_next_collection_is(suite):
    suite.write("""
        import gc

        @pytest.mark.parametrize("room", range(50, 700, 25))
        def test_it(room):
            gc.collect(1)
            gc.set_threshold(room, 10**6)
            ring = [bytes(5000) + b"x" for _ in range(300)]
            ring.append(ring)
    """)
    assert [test["nodeid"] for test in suite.measure().tests if test["kept"]["unknown"] > MiB / 8] == []


def test_a_small_peak_has_its_line_only_where_somebody_can_read_it(suite):
    suite.write("""
        @pytest.mark.parametrize("size", [600 * 1024, 8 * MiB])
        def test_it(size):
            assert b"x" * size
    """)
    saved = suite.measure().tests
    assert suite.pytest("--hostmem").code == 0
    assert suite.hostmem("report", "--json", "run.json").code == 0
    small, large = json.loads((suite.path / "run.json").read_text())["tests"]
    assert [bool(test["sites"][0].get("line")) for test in (*saved, small, large)] == [
        True,
        True,
        False,
        True,
    ]
    assert 600 * 1024 <= small["peak"] < MiB
