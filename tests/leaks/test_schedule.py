"""How often a run pays for a search."""

import pytest
from harness import MiB, about

COUNTS_CALLS = """
    from pytest_hostmem._leaks.holders import naming, search

    counted, calls = {0}, []
    {0} = lambda *given, **named: calls.append(1) or counted(*given, **named)

    def pytest_unconfigure(): print("calls:", len(calls))
"""


def test_a_holder_that_took_a_full_search_is_not_searched_for_again_in_each_case(suite):
    """Each case also keeps something on a new line, which makes a look due. A compiler's sweep does both."""
    suite.write(COUNTS_CALLS.format("search.BlockSearch.everywhere"), "conftest.py")
    suite.write("""
        import ctypes
        TABLES = []

        @pytest.mark.parametrize("n", range(16))
        def test_it(n):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object([np.ones(3 * MiB, "u1")]))
            exec(compile("\\n" * n + "TABLES.append(np.ones(MiB, 'u1'))", __file__, "exec"))
    """)
    result = suite.measure()
    assert int(result.out.rpartition("calls:")[2]) <= 3
    assert sum(each["bytes"] for each in result.findings("growth")) == about(4 * MiB)
    assert "only C code refers to" in result.out


def test_a_librarys_global_table_takes_one_full_search_for_all_its_sweeps(suite):
    source = """
        #include <stdlib.h>
        #include <string.h>
        static void *volatile table[100];
        static int count;
        void remember(void) { table[count++] = memset(malloc(1 << 20), 1, 1 << 20); }
    """
    suite.build_library("table", source)
    suite.write(COUNTS_CALLS.format("search.BlockSearch.everywhere"), "conftest.py")
    suite.write("""
        import ctypes
        library, pytestmark = ctypes.CDLL("./libtable.so"), pytest.mark.parametrize("n", range(5))

        def test_first(n): library.remember()
        def test_second(n): library.remember()
        def test_third(n): library.remember()
    """)
    result = suite.measure()
    finding = result.finding("growth", cause="native")
    assert ("table of libtable.so" in finding["message"], len(finding["also"])) == (True, 2)
    assert int(result.out.rpartition("calls:")[2]) == 1


def test_a_graph_that_several_locals_share_is_named_once_but_a_later_one_anew(suite):
    pytest.importorskip("torch")
    suite.write(COUNTS_CALLS.format("naming.Namer._proven"), "conftest.py")
    suite.write("""
        import torch

        def test_it():
            layer, state = torch.nn.Linear(128, 128), torch.ones(256, 128)
            for _ in range(100):
                first = layer(state).tanh()
                loss = layer(state + first).tanh()
                state = state + first * loss
            del state, first
            loss = 0
            for _ in range(200):
                loss = loss + layer(torch.ones(256, 128)).tanh().sum()  # the running sum
    """)
    result = suite.measure()
    lines = [each["stored_at"] and each["stored_at"]["line"] for each in result.findings("accumulation")]
    assert (len(lines), lines.count(suite.line_of("# the running sum"))) == (2, 1)
    assert int(result.out.rpartition("calls:")[2]) == 2


def test_in_a_large_checkout_a_loops_holder_is_found_close_at_hand(suite):
    for number in range(30):
        suite.write("", f"part_{number}.py")
    suite.write(COUNTS_CALLS.format("search.BlockSearch._close_at_hand"), "conftest.py")
    suite.write("""
        for number in range(30):
            __import__(f"part_{number}")

        def test_it():
            heads = []
            for _ in range(60):
                heads.append(np.ones(MiB, "u1")[:10])  # stored
    """)
    result = suite.measure()
    finding = result.finding("accumulation")
    assert finding["holder"].startswith("local heads[")
    assert finding["stored_at"]["line"] == suite.line_of("# stored")
    assert int(result.out.rpartition("calls:")[2]) > 0
