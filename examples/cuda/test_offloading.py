"""Activation offloading that pins a new buffer for every layer of every step."""

import pytest

MiB = 1 << 20
LAYERS = 4
LENGTHS = [2 * MiB, 4 * MiB, 8 * MiB, 16 * MiB]  # a curriculum: each step misses torch's pinned cache

pytestmark = pytest.mark.hostmem(pinned_allocations=1)


def forward(torch, length):
    activation = torch.ones(length, device="cuda")
    for _ in range(LAYERS):
        activation = activation * 2
        yield activation


def test_fault(torch):
    for length in LENGTHS:
        offloaded = []
        for activation in forward(torch, length):
            buffer = torch.empty(length, pin_memory=True)
            offloaded.append(buffer.copy_(activation, non_blocking=True))
        torch.cuda.synchronize()
        assert offloaded[-1][0] == 2**LAYERS


def test_fix(torch):
    arena = torch.empty(LAYERS, max(LENGTHS), pin_memory=True)
    for length in LENGTHS:
        for layer, activation in enumerate(forward(torch, length)):
            arena[layer, :length].copy_(activation, non_blocking=True)
        torch.cuda.synchronize()
        assert arena[-1, 0] == 2**LAYERS
