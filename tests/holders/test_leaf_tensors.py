"""What a tensor on a device cannot hold, whatever pointers lead from it. Tensors on the CPU stand in."""

import pytest

from pytest_hostmem._leaks.holders.stale import _is_beyond_its_tensor
from pytest_hostmem._leaks.holders.walker import Reached
from pytest_hostmem._model.allocations import KINDS_A_MEMORY, Block
from pytest_hostmem._model.stack import Stack

torch = pytest.importorskip("torch")


def test_a_leaf_has_only_its_own_block_and_its_gradients():
    weight, other = torch.nn.Parameter(torch.ones(64)), torch.ones(64)
    weight.sum().backward()

    def is_stale(holder, held):
        block = Block(held.data_ptr(), 256, 256, KINDS_A_MEMORY, 0, 2, Stack())
        return _is_beyond_its_tensor(Reached(block, None, [holder], hops=9))

    assert [is_stale(weight, each) for each in (weight, weight.grad, other)] == [False, False, True]
    assert is_stale(other, weight)
    assert not is_stale(weight * other, other)  # its graph has saved that
    assert is_stale(torch.Generator(), other)
