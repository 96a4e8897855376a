"""A C++ runtime that caches a program for every case. No Python object holds that memory.

pytest --hostmem examples/program_cache          # the fault
FIX=1 pytest --hostmem examples/program_cache    # the fix
"""

import os

import numpy as np
import pytest


@pytest.fixture
def device(runtime):
    yield runtime
    if os.environ.get("FIX"):
        runtime.clear_program_cache()


@pytest.mark.hostmem(growth="1 MiB")
@pytest.mark.parametrize("factor", [0.25, 0.5, 2, 3, 4, 8])
def test_scale(device, factor):
    values = np.ones((1024, 1024), dtype=np.float32)
    device.scale(values.ctypes.data, values.size, factor)
    assert values[-1, -1] == factor
