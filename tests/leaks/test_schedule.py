"""How often a sweep pays for a full search."""

from harness import MiB, about

COUNTS_SEARCHES = """
    from pytest_hostmem._leaks.holders.search import BlockSearch

    everywhere, searches = BlockSearch.everywhere, []
    BlockSearch.everywhere = lambda *given, **named: searches.append(1) or everywhere(*given, **named)

    def pytest_unconfigure(): print("full searches:", len(searches))
"""


def test_a_holder_that_took_a_full_search_is_not_searched_for_again_in_each_case(suite):
    """Each case also keeps something on a new line, which makes a look due. A compiler's sweep does both."""
    suite.write(COUNTS_SEARCHES, "conftest.py")
    suite.write("""
        import ctypes
        TABLES = []

        @pytest.mark.parametrize("n", range(16))
        def test_it(n):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object([np.ones(3 * MiB, "u1")]))
            exec(compile("\\n" * n + "TABLES.append(np.ones(MiB, 'u1'))", __file__, "exec"))
    """)
    result = suite.measure()
    assert int(result.out.rpartition("full searches:")[2]) <= 3
    assert sum(each["bytes"] for each in result.findings("growth")) == about(4 * MiB)
    assert "only C code refers to" in result.out
