"""An all-gather sweep. One case should need the input and one output for each device, and one needs far more.

pytest --hostmem examples/all_gather/test_ccl.py          # the fault
FIX=1 pytest --hostmem examples/all_gather/test_ccl.py    # the fix
"""

import os

import numpy as np
import pytest
from simulated_device import Mesh

from pytest_hostmem import compare, nbytes


def comp_pcc(golden, calculated):
    """The fault: corrcoef stacks both tensors in float64, and copies them on the way."""
    return np.corrcoef(golden.ravel(), calculated.ravel())[0, 1]


if os.environ.get("FIX"):
    comp_pcc = compare.pcc


@pytest.fixture
def mesh(num_devices):
    mesh = Mesh(num_devices)
    yield mesh
    mesh.close()


@pytest.mark.hostmem(expected=lambda shape, dtype, num_devices: (1 + num_devices) * nbytes(shape, dtype))
@pytest.mark.parametrize(
    ("shape", "dtype", "num_devices", "lossy"),
    [
        pytest.param((1024, 4096), np.float16, 2, False, id="1k-exact"),
        pytest.param((2048, 4096), np.float16, 4, False, id="2k-exact"),
        pytest.param((4096, 4096), np.float16, 4, False, id="4k-exact"),
        pytest.param((4096, 4096), np.float16, 4, True, id="4k-lossy"),
    ],
)
def test_all_gather(mesh, shape, dtype, num_devices, lossy):
    golden = np.random.default_rng(0).random(shape, dtype=np.float32).astype(dtype)
    gathered = mesh.all_gather(golden, lossy=lossy)
    outputs = [out.to_numpy() for out in gathered]
    for out in outputs:
        if lossy:
            assert comp_pcc(golden, out) > 0.999
        else:
            assert np.array_equal(golden, out)
