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


def test_a_graph_that_many_locals_share_is_walked_for_them_once(suite):
    pytest.importorskip("torch")
    suite.write(COUNTS_CALLS.format("naming.Namer._carrying"), "conftest.py")
    suite.write("""
        import torch

        def test_it():
            layer, state = torch.nn.Linear(128, 128), torch.ones(256, 128)
            for _ in range(100):
                first = layer(state).tanh()
                second = layer(state + first).tanh()
                state = state + first * second
    """)
    result = suite.measure()
    assert ".grad_fn" in result.finding("accumulation")["holder"]
    assert int(result.out.rpartition("calls:")[2]) == 1
