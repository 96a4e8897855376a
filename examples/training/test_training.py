"""A training loop that keeps a view of each batch's outputs, and so all of them.

pytest --hostmem examples/training          # the fault
FIX=1 pytest --hostmem examples/training    # the fix
"""

import os

import numpy as np
import pytest

from pytest_hostmem import steps

FIX = os.environ.get("FIX") == "1"


def batches(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        inputs = rng.standard_normal((512, 32), np.float32)
        yield inputs, inputs[:, :1] * np.ones((1, 256), np.float32)


@pytest.mark.hostmem(step_growth="16 KiB")
def test_one_epoch():
    weights, first_outputs = np.zeros((32, 256), np.float32), []
    for inputs, targets in steps(batches(100)):
        outputs = inputs @ weights
        weights -= 0.1 * inputs.T @ (outputs - targets) / len(inputs)
        first_outputs.append(outputs[:, 0].copy() if FIX else outputs[:, 0])
    assert np.abs(first_outputs[-1] - targets[:, 0]).max() < 0.01
