"""An optimizer step in C++ that copies 500 MB of gradients to the host to compute their norm."""

import pytest

COUNT = 125_000_000
STEPS = 3

pytestmark = pytest.mark.hostmem(pageable_readback="1 MiB")


def train(torch, runtime, *, norm_on_device):
    weights, gradients = torch.zeros(COUNT, device="cuda"), torch.ones(COUNT, device="cuda")
    for _ in range(STEPS):
        runtime.optimizer_step(weights.data_ptr(), gradients.data_ptr(), COUNT, norm_on_device)
    assert weights[0].item() == pytest.approx(-STEPS / COUNT**0.5, rel=1e-4)


def test_fault(torch, runtime):
    train(torch, runtime, norm_on_device=False)


def test_fix(torch, runtime):
    train(torch, runtime, norm_on_device=True)
