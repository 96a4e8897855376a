"""What a tensor cannot hold, whatever pointers lead from it. Tensors on the CPU stand in for those on a device."""

import pytest

from pytest_hostmem._leaks.holders.stale import (
    _is_beyond_a_handle,
    _refuted,
)
from pytest_hostmem._leaks.holders.walker import Reached
from pytest_hostmem._model.allocations import KINDS_A_MEMORY, Block
from pytest_hostmem._model.stack import Stack

torch = pytest.importorskip("torch")


def test_a_leaf_has_only_its_own_block_and_its_gradients():
    weight, other = torch.nn.Parameter(torch.ones(64)), torch.ones(64)
    weight.sum().backward()

    def is_stale(holder, held):
        block = Block(held.data_ptr(), 256, 256, KINDS_A_MEMORY, 0, 2, Stack())
        way = Reached(block, None, [holder], hops=9)
        return _is_beyond_a_handle(way) or bool(_refuted([way]))

    assert [is_stale(weight, each) for each in (weight, weight.grad, other)] == [False, False, True]
    assert is_stale(other, weight)
    assert not is_stale(weight * other, other)  # its graph has saved that
    assert is_stale(torch.Generator(), other)


def test_graphs_that_have_gone_do_not_stop_a_census_from_reading_others(suite):
    suite.write("""
        import torch

        WEIGHT = torch.ones(1, requires_grad=True)
        SUMS, LOSSES = [0], []

        @pytest.mark.parametrize("n", range(4))
        def test_long(n):
            for _ in range(3000):
                SUMS[0] = SUMS[0] + WEIGHT

        def test_frees():
            SUMS.clear()

        @pytest.mark.parametrize("n", range(6))
        def test_keeps(n):
            LOSSES.append((torch.ones(MiB) * WEIGHT).sum() + 1)
    """)
    assert (
        suite.measure("--hostmem-trace=off").by_sweep()["test_keeps"]["holder"].startswith("test_it.LOSSES[")
    )


def test_a_census_leaves_a_long_graph_safe_to_free(suite):
    suite.write("""
        import torch

        WEIGHT = torch.ones(1, requires_grad=True)
        SUMS = [0]

        @pytest.mark.parametrize("n", range(6))
        def test_adds(n):
            for _ in range(15_000):
                SUMS[0] = SUMS[0] + WEIGHT

        def test_frees():
            SUMS.clear()
    """)
    assert suite.measure("--hostmem-trace=off").counts == {"passed": 7}
