"""Sweeps whose memory rises, and that do not leak; and a leak that looks like them."""

import pytest
from harness import MiB, about, needs_marks

CACHE = """
    import collections, functools

    @functools.lru_cache(maxsize={bound})
    def golden(size, seed):
        return np.ones(size * MiB, np.uint8)

    RECENT = collections.deque(maxlen={bound})

    @pytest.mark.parametrize(("size", "seed"), list(zip({sizes}, range(9))))
    def test_it(size, seed):
        {statement}
"""
CACHED, QUEUED = "golden(size, seed)", "RECENT.append(np.ones(size * MiB, np.uint8))"


@pytest.mark.parametrize(
    ("statement", "bound", "sizes", "kinds"),
    [
        (CACHED, 4, [2] * 7, []),
        (QUEUED, 4, [2] * 7, []),
        (CACHED, 2, [1, 2, 4, 8, 16, 32], []),
        (CACHED, 8, [2] * 7, ["growth"]),
    ],
)
def test_a_bounded_container_that_is_full_has_stopped_growing(suite, statement, bound, sizes, kinds):
    suite.write(CACHE.format(statement=statement, bound=bound, sizes=sizes))
    assert [finding["kind"] for finding in suite.measure().findings()] == kinds


def test_a_result_that_each_case_stores_in_one_place_is_no_churn(suite):
    suite.write("""
        class Layer:
            def __call__(self, x):
                self.saved = x * 2

        LAYER = Layer()

        @pytest.mark.parametrize("size", range(4, 10))
        def test_it(size):
            LAYER(np.ones(size * MiB, np.uint8))
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, [finding["kind"] for finding in result.findings()]) == (0, ["growth"])
    assert "If it only follows the size of each case, it is none." in result.finding("growth")["remedy"]


RENEWED = """
    import io, types
    CALLS, SCRATCH, STATE = [], [], types.SimpleNamespace(past=[np.ones(0)] * 2)

    @pytest.fixture(scope="module")
    def file():
        return io.BytesIO()

    def make(size):
        return np.ones(size * MiB, np.uint8)

    def longer(past):
        return [np.pad(each, (0, MiB // 8), constant_values=1) for each in past]

    @pytest.mark.parametrize("n", range(1, 9))
    def test_it(n, file):
        {}
"""


@pytest.mark.parametrize(
    ("body", "is_a_leak"),
    [
        ("CALLS.clear(); CALLS.extend(np.ones(MiB, np.uint8) for _ in range(n))", False),
        ("CALLS.clear(); CALLS.extend(np.ones(n * MiB, np.uint8) for _ in range(3))", False),
        ("STATE.chunks = [np.ones(MiB, np.uint8) for _ in range(n)]", False),
        ("STATE.rows = [float(number) for number in range(n * 30_000)]", False),
        ("STATE.result = np.ones(n * 2 * MiB, np.uint8)", False),
        ("STATE.past = longer(STATE.past)", False),
        ("STATE.past = [np.pad(each, (0, MiB // 8), constant_values=1) for each in STATE.past]", False),
        ("old = STATE.past; STATE.past = [*old, np.ones(MiB, np.uint8)]", True),
        ("SCRATCH.clear(); SCRATCH.append(make(32)); CALLS.append(make(2))", True),
        ("STATE.chunks = [make(4) for _ in range(n)]\n        CALLS.append(make(1))", True),
        ("del CALLS[:1]; CALLS.extend(np.ones(MiB, np.uint8) for _ in range(2))", True),
        ("file.write(bytes([n]) * MiB)", True),
    ],
)
def test_one_value_that_grows_is_told_both_ways_and_only_a_pile_fails(suite, body, is_a_leak):
    suite.write(RENEWED.format(body))
    (finding,) = suite.measure("--hostmem-strict").findings()
    assert (finding["kind"], finding["failed"]) == ("growth", is_a_leak)
    assert ("that is a leak" in finding["remedy"] and "it is none" in finding["remedy"]) != is_a_leak
    assert not (is_a_leak and "chunks" in finding["message"])


def test_what_jax_releases_at_its_next_call_is_no_garbage(suite):
    suite.write(
        """
        import gc
        DEFERRED = []
        def _xla_gc_callback(*args): DEFERRED.clear()
        gc.callbacks.append(_xla_gc_callback)
        def call(array): _xla_gc_callback(); DEFERRED.append(array)
        """,
        "site-packages/jax/_src/lib.py",
    )
    suite.write("""
        from jax._src.lib import call

        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            call(np.ones(8 * MiB, np.uint8))
    """)
    result = suite.measure(env={"PYTHONPATH": str(suite.path / "site-packages")})
    assert max(test["retained"] for test in result.tests) < MiB


def test_polars_pages_fail_a_strict_run_only_where_a_frame_holds_them(suite):
    pytest.importorskip("polars")
    suite.write("""
        import polars
        KEPT = []

        @pytest.mark.parametrize("n", range(1, 9))
        def test_it(n):
            frame = polars.DataFrame({"value": np.random.default_rng(0).random(n * 200_000)}).sort("value")
            KEPT.extend([frame] * ("LEAKS" in os.environ))
    """)
    assert suite.measure("--hostmem-strict").findings("growth", failed=True) == []
    leak = suite.measure("--hostmem-strict", env={"LEAKS": "1"}).finding("growth", failed=True)
    assert leak["holder"].startswith("test_it.KEPT[")


def test_filling_an_array_that_was_made_up_front_is_told_and_fails_nothing(suite):
    suite.write("""
        @pytest.fixture(scope="module")
        def results():
            return (np.ones if "CURED" in os.environ else np.empty)((6, 8 * MiB), np.uint8)

        @pytest.mark.parametrize("row", range(6))
        def test_it(results, row):
            results[row] = 1
    """)
    result = suite.measure("--hostmem-strict")
    finding = result.finding("growth")
    assert (result.code, finding["bytes"], finding["remedy"][:7]) == (0, about(8 * MiB), "No leak")
    assert suite.measure(env={"CURED": "1"}).findings() == []


def test_what_arrows_pool_keeps_free_is_no_leak(suite):
    pytest.importorskip("pyarrow")
    suite.write("""
        import pyarrow, pyarrow.parquet

        @pytest.mark.parametrize("rows", [50_000 << n for n in range(6)])
        def test_it(rows, tmp_path):
            table = pyarrow.table({"key": np.arange(rows), "value": np.linspace(0, 1, rows)})
            pyarrow.parquet.write_table(table, tmp_path / "table")
            assert pyarrow.parquet.read_table(tmp_path / "table").equals(table)
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.findings("fragmentation")) == (0, []), result.out


def test_a_leak_whose_sizes_fall_has_not_levelled_off(suite):
    suite.write("""
        KEPT = []

        @pytest.mark.parametrize("n", [4096 >> shift for shift in range(12)])
        def test_it(n):
            KEPT.append(np.ones((n, n), np.uint8))
    """)
    assert suite.measure().finding("growth")["total"] == about(21 * MiB)


@pytest.mark.parametrize("leaks", [False, True])
def test_a_slot_that_two_sweeps_overwrite_in_turns(suite, leaks):
    suite.write(
        """
        def pytest_collection_modifyitems(items):
            items.sort(key=lambda item: item.callspec.params["n"])
        """,
        "conftest.py",
    )
    suite.write(f"""
        SLOT, KEPT = {{}}, []

        @pytest.mark.parametrize("n", range(8))
        def test_large(n):
            SLOT["last"] = np.ones(24 * MiB, np.uint8)
            if {leaks}:
                KEPT.append(np.ones(8 * MiB, np.uint8))

        @pytest.mark.parametrize("n", range(8))
        def test_small(n):
            SLOT["last"] = np.ones(4 * MiB, np.uint8)
    """)
    result = suite.measure()
    totals = [finding["total"] for finding in result.findings("growth", cause="live")]
    assert totals == [about(64 * MiB)] * leaks
    held = sum(holding["bytes"] for holding in result.run["balances"][0]["holdings"])
    assert held == pytest.approx((4 + 64 * leaks) * MiB, abs=5 * MiB)


def test_a_value_that_grows_inside_a_full_cache_is_a_leak(suite):
    suite.write("""
        import functools

        @functools.lru_cache(maxsize=1)
        def state():
            return {"keys": np.ones(0, np.uint8)}

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            state()["keys"] = np.concatenate([state()["keys"], np.ones(2 * MiB, np.uint8)])
            if "CURED" in os.environ:
                state.cache_clear()
    """)
    assert suite.measure(env={"CURED": "1"}).findings() == []
    finding = suite.measure().finding("growth", cause="live")
    assert (finding["bytes"], "The cache is full" in finding["remedy"]) == (about(2 * MiB), True)


@pytest.mark.parametrize(
    "statement",
    [
        "CHUNKS[-1][n % 2] = 1; n % 2 and CHUNKS.append(np.empty_like(CHUNKS[0]))",
        "LOG[n] = 1; CHUNKS.append(LOG[0] + 1)",
    ],
    ids=["new arrays are filled", "beside one that is filled"],
)
def test_a_leak_is_not_taken_for_the_filling_of_an_array(suite, statement):
    suite.write(f"""
        CHUNKS, LOG = [np.empty((2, 8 * MiB), np.uint8)], np.zeros((8, 8 * MiB), np.uint8)

        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            {statement}
    """)
    finding = suite.measure("--hostmem-strict").finding("growth", cause="live")
    assert finding["failed"] and "CHUNKS" in finding["holder"] and "No leak" not in finding["remedy"]


@pytest.mark.parametrize(
    ("statement", "hook"),
    [
        ("PENDING.append(np.ones(2 * MiB, np.uint8))", "ROWS.extend(map(bytes, PENDING)); PENDING.clear()"),
        ("ROWS.extend(np.ones(4096) for _ in range(64)); PENDING[:] = [np.ones(n % 3 * MiB)]", "pass"),
    ],
    ids=["copied elsewhere between cases", "beside a value that grows and shrinks"],
)
def test_a_leak_breaks_its_budget_although_the_cases_own_blocks_go(suite, statement, hook):
    suite.write(f"PENDING, ROWS = [], []\ndef pytest_runtest_logfinish():\n    {hook}\n", "conftest.py")
    suite.write(f"""
        from conftest import PENDING, ROWS

        @pytest.mark.hostmem(growth="1MiB")
        @pytest.mark.parametrize("n", range(16))
        def test_it(n):
            {statement}
    """)
    result = suite.measure()
    assert result.finding("growth", failed=True)["bytes"] == about(2 * MiB)
    assert result.findings("churn") == []


def test_a_square_input_that_is_gone_by_the_peak_is_no_scaling(suite):
    suite.write("""
        @pytest.mark.parametrize("n", [512, 768, 1024, 1536, 2048])
        def test_it(n):
            weights = np.ones((n, n), np.float32).astype(np.float64)
            doubled = weights * 2
    """)
    result = suite.measure()
    assert (result.findings(), len(result.run["models"])) == ([], 1)


def test_a_square_input_from_a_wide_fixture_is_no_scaling(suite):
    suite.write("""
        @pytest.fixture(scope="module", params=[512, 768, 1024, 1536, 2048])
        def n(request):
            return request.param

        @pytest.fixture(scope="module")
        def matrix(n):
            return np.ones((n, n))

        @pytest.fixture(scope="module")
        def points():
            return np.ones((2048, 1024))

        def test_first(n, matrix):
            matrix * 2

        def test_second(n, matrix):
            matrix * 2

        @pytest.mark.parametrize("count", [512, 768, 1024, 1536, 2048])
        def test_all_pairs(count, points):
            points[:count, :1] - points[:count, 0]
    """)
    assert suite.measure().finding("scaling")["subject"] == "test_it.py::test_all_pairs"


REPLACED = """
    class Model:
        def __init__(self):
            self.me, self.weights = self, {weights}

    CURRENT, KEPT = {{}}, []

    @pytest.mark.parametrize("n", range(12))
    def test_it(n):
        CURRENT["model"] = Model()
        {more}
"""


@needs_marks
def test_a_replaced_value_with_a_cycle_is_garbage_and_hides_no_leak(suite):
    suite.write(
        REPLACED.format(weights="np.ones(4 * MiB, np.uint8)", more="KEPT.append(np.ones(MiB, np.uint8))")
    )
    found = {finding["cause"]: finding for finding in suite.measure().findings()}
    assert {cause: f["total"] for cause, f in found.items()} == {
        "cycle": about(44 * MiB),
        "live": about(12 * MiB),
    }
    assert "a cycle of Model" in found["cycle"]["message"]
    assert "KEPT" in found["live"]["holder"]


@needs_marks
def test_replaced_values_of_small_objects_are_left_to_the_collector(suite):
    suite.write(REPLACED.format(weights="[[] for _ in range(10_000)]", more=""))
    assert suite.measure().findings() == []


def test_what_is_still_held_counts_all_of_a_value_that_took_a_smaller_ones_place(suite):
    suite.write("""
        @pytest.fixture(scope="class", params=[8, 16, 24, 32])
        def bound(request):
            request.cls.data = np.ones(request.param * MiB, np.uint8)

        class TestIt:
            @pytest.mark.parametrize("n", range(2))
            def test_it(self, bound, n): pass
    """)
    (balance,) = suite.measure().run["balances"]
    assert [each["bytes"] for each in balance["holdings"]] == [about(32 * MiB)]


@needs_marks
def test_replaced_garbage_is_not_taken_off_a_leak_of_small_objects(suite):
    more = "KEPT.extend([str(number) * 20 for number in range(10_000)])"
    suite.write(REPLACED.format(weights="[[] for _ in range(10_000)]", more=more))
    assert suite.measure().finding("growth")["holder"].startswith("test_it.KEPT")


@pytest.mark.parametrize(
    ("ageing", "causes"), [("", []), ("gc.collect(1)", ["cycle"]), ("gc.disable()", ["cycle"])]
)
@pytest.mark.parametrize(("every", "size"), [(3, 200_000), (12, 4 * MiB)])
def test_occasional_garbage_adds_up_only_where_it_has_aged(suite, ageing, causes, every, size):
    """Tests as small as these set off a collection only every 40 cases or so, and by then young garbage is a pile."""
    suite.write(f"""
        import gc

        @pytest.mark.parametrize("n", range(60))
        def test_it(n):
            if n % {every} == 0:
                ring = [np.ones({size}, np.uint8)]
                ring.append(ring)
                {ageing}
            elif gc.isenabled():
                gc.collect(0)
    """)
    assert [finding["cause"] for finding in suite.measure().findings()] == causes
