"""The same sweep with torch. The outputs live on the GPU where there is one, and else on the simulated device.

pytest --hostmem examples/all_gather/test_ccl_torch.py          # the fault
FIX=1 pytest --hostmem examples/all_gather/test_ccl_torch.py    # the fix
"""

import contextlib
import os

import numpy as np
import pytest
from simulated_device import Mesh

from pytest_hostmem import compare, nbytes

torch = pytest.importorskip("torch")


def comp_pcc(golden, calculated):
    """The fault: NumPy has no bfloat16, so both tensors become float32, and then float64 in corrcoef."""
    return np.corrcoef(golden.float().flatten(), calculated.float().flatten())[0, 1]


if os.environ.get("FIX"):
    comp_pcc = compare.pcc


@pytest.fixture
def all_gather(num_devices):
    def on_cuda(host, lossy):
        bits = host.view(torch.int16).cuda()
        return [bits & -2 if lossy else bits.clone() for _ in range(num_devices)]

    with contextlib.closing(Mesh(num_devices)) as mesh:

        def simulated(host, lossy):
            return mesh.all_gather(host.view(torch.int16).numpy(), lossy=lossy)

        yield on_cuda if torch.cuda.is_available() else simulated


def to_torch(out):
    bits = out.cpu() if isinstance(out, torch.Tensor) else torch.from_numpy(out.to_numpy())
    return bits.view(torch.bfloat16)


@pytest.mark.hostmem(expected=lambda shape, num_devices: (1 + num_devices) * nbytes(shape, torch.bfloat16))
@pytest.mark.parametrize(
    ("shape", "num_devices", "lossy"),
    [
        pytest.param((2048, 4096), 4, False, id="2k-exact"),
        pytest.param((4096, 4096), 4, False, id="4k-exact"),
        pytest.param((4096, 4096), 4, True, id="4k-lossy"),
    ],
)
def test_all_gather(all_gather, shape, num_devices, lossy):
    golden = torch.rand(shape).bfloat16()
    outputs = [to_torch(out) for out in all_gather(golden, lossy)]
    for out in outputs:
        if lossy:
            assert comp_pcc(golden, out) > 0.999
        else:
            assert torch.equal(golden, out)
