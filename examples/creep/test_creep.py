"""A sweep that keeps one row of each result, and with it the whole result.

pytest --hostmem examples/creep          # the fault
FIX=1 pytest --hostmem examples/creep    # the fix
"""

import os

import numpy as np
import pytest

FIRST_ROWS = {}


def softmax(x):
    exponentials = np.exp(x - x.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


@pytest.mark.hostmem(growth="1 MiB")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rows", [1024, 2048])
def test_softmax(rows, seed):
    result = softmax(np.random.default_rng(seed).random((rows, 2048), dtype=np.float32))
    FIRST_ROWS[rows, seed] = result[0].copy() if os.environ.get("FIX") else result[0]
    assert result[0].sum() == pytest.approx(1)
