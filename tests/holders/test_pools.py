"""A library's own allocator keeps freed pages, and they are no leak."""

import shutil
import sys
from dataclasses import replace

import pytest
from harness import MiB, Suite, about, needs_tool
from records import case, judged

from pytest_hostmem._model.place import NativeFunction
from pytest_hostmem._model.pools import pool_of
from pytest_hostmem._model.records import Kept

# It has jemalloc's names and counters, and exports none of them. What is dropped stays resident, and is not reused.
ALLOCATOR = r"""
    #include <string.h>
    #include <sys/mman.h>

    static char *next;
    static size_t active;

    static char *_rjem_je_pages_map(void) {
        return mmap(0, 1 << 30, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    }

    __attribute__((used))
    static int _rjem_mallctl(const char *name, size_t *old, size_t *size, void *new, size_t length) {
        if (strcmp(name, "epoch") != 0)
            *old = strcmp(name, "arenas.page") == 0 ? 4096 : active / 4096;
        return 0;
    }

    void take(int size) {
        next = (char *)memset(next ? next : _rjem_je_pages_map(), 1, size) + size;
        active += size;
    }

    void drop(int size) { active -= size; }
"""

TESTS = """
    import ctypes
    FRAMES = ctypes.CDLL("./libframes.so")
    pytestmark = pytest.mark.parametrize("n", range(6))

    @pytest.mark.hostmem(retained="1 MiB")
    def test_freed(n):
        FRAMES.take(16 * MiB)
        FRAMES.drop(16 * MiB)

    def test_used(n):
        FRAMES.take(8 * MiB)
        FRAMES.drop(4 * MiB)
"""

LOOP = """
    import ctypes
    FRAMES = ctypes.CDLL("./libframes.so")

    def test_loop():
        for _ in range(20):
            FRAMES.take(5 * MiB)
            for _ in range(40):
                np.ones(MiB // 4, np.uint8)
            FRAMES.drop(5 * MiB)
"""


def build_allocator(suite):
    suite.write(ALLOCATOR, "frames.c")
    built = suite.command(
        needs_tool(shutil.which("cc"), "cc"), "-shared", "-fPIC", "frames.c", "-o", "libframes.so"
    )
    assert built.code == 0, built.out


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("pools"))
    build_allocator(suite)
    suite.write(TESTS)
    suite.write(LOOP, "test_loop.py")
    return suite.measure()


def test_free_pages_break_no_budget_and_get_the_allocators_setting(result):
    assert result.counts == {"passed": 13}, result.out
    finding = result.finding("growth", subject="test_it.py::test_freed")
    assert (finding["cause"], finding["bytes"]) == ("allocator", about(16 * MiB))
    assert finding["remedy"].startswith("Set _RJEM_MALLOC_CONF=dirty_decay_ms:0")


def test_what_one_loop_leaves_free_is_the_pools_and_not_holes_in_the_heap(result):
    finding = result.finding("fragmentation")
    assert (finding["subject"], finding["bytes"]) == ("test_loop.py::test_loop", about(100 * MiB))
    assert finding["remedy"].startswith("Set _RJEM_MALLOC_CONF=")
    assert result.test("test_loop")["sites"][0]["category"] != "allocator"


def test_the_case_that_fills_a_pool_is_no_outlier():
    filling = case("a[0]", 60, kept=Kept(allocator=60 * MiB, pool="Arrow's pool"))
    siblings = [case(f"a[{n}]", 0.1) for n in range(1, 25)]
    assert [each.kind for each in judged(replace(filling, kept=Kept()), *siblings).findings] == ["outlier"]
    assert not judged(filling, *siblings).findings


def test_only_the_pages_in_use_are_a_leak(result):
    finding = result.finding("growth", subject="test_it.py::test_used")
    assert (finding["cause"], finding["bytes"]) == ("unknown", about(4 * MiB))
    assert finding["remedy"].startswith("It is in use in the jemalloc")


def test_what_polars_has_freed_is_not_retained(suite):
    pytest.importorskip("polars")
    suite.write("""
        import polars as pl
        pl.select(pl.int_range(1000)).sum()

        @pytest.mark.parametrize("n", range(1, 4))
        def test_it(n):
            assert pl.select(pl.int_range(n * 4 * MiB)).height
    """)
    tests = suite.measure().tests
    assert max(test["peak"] for test in tests) > 24 * MiB
    # Each of its threads caches a few MiB, which count as in use.
    assert max(test["retained"] for test in tests) < max(test["peak"] for test in tests) / 2


@pytest.mark.parametrize(
    ("library", "function", "setting"),
    [
        ("libc10.so", "unix_mmap_prim", "MIMALLOC_PURGE_DELAY"),
        ("libarrow.so.2700", "unix_mmap", "ARROW_DEFAULT_MEMORY_POOL"),
        ("_duckdb.so", "duckdb_je_pages_map", "allocator_background_threads"),
        ("libray.so", "TCMalloc_SystemAlloc", "TCMALLOC_"),
    ],
)
def test_an_allocator_is_known_by_its_functions(library, function, setting):
    assert setting in pool_of(NativeFunction(library, function)).setting


def test_under_pythons_mimalloc_freed_objects_pass_and_kept_ones_leak(suite):
    environment = {"PYTHONMALLOC": "mimalloc"}
    if suite.command(sys.executable, "-c", "", env=environment).code:
        pytest.skip("this Python has no mimalloc")
    suite.write("""
        KEPT = []

        @pytest.mark.hostmem(retained="1 MiB")
        @pytest.mark.parametrize("n", range(1, 7))
        def test_clean(n):
            assert len([b"x" * MiB for _ in range(8 * n)] + [str(each) for each in range(100_000 * n)])
            pytest.raises(MemoryError, bytes, 1 << 62)

        @pytest.mark.parametrize("n", range(6))
        def test_leak(n):
            KEPT.append(b"x" * (2 * MiB + n))
    """)
    result = suite.measure(env=environment)
    assert result.counts == {"passed": 12}, result.out
    finding = result.finding("growth", cause="live")
    assert (finding["holder"], finding["bytes"]) == ("test_it.KEPT[5]", about(2 * MiB))


def test_a_pool_that_an_import_has_mapped_is_filled_by_the_tests(suite):
    build_allocator(suite)
    suite.write("import ctypes\nFRAMES = ctypes.CDLL('./libframes.so')\nFRAMES.take(1 << 20)", "mapper.py")
    for number in range(6):
        suite.write("", f"plugin_{number}.py")
    suite.write("""
        import importlib, mapper

        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            importlib.import_module(f"plugin_{n}")
            mapper.FRAMES.take(4 * MiB)
    """)
    result = suite.measure()
    assert result.test("[3]")["retained"] == about(4 * MiB)
    assert result.finding("growth")["remedy"].startswith("It is in use in the jemalloc")
