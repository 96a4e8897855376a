"""Autotuning frees its buffers, but a communication library's registration cache still refers to them."""

import pytest

MiB = 1 << 20
SIZES = [64 * MiB, 128 * MiB, 256 * MiB]

pytestmark = pytest.mark.hostmem(gpu_retained="16 MiB")


def test_fault(runtime):
    buffers = {runtime.buffer_allocate(size): size for size in SIZES}
    for buffer, size in buffers.items():
        runtime.comm_send(buffer, size)
        runtime.buffer_free(buffer, size)


def test_fix(runtime):
    buffers = {runtime.buffer_allocate(size): size for size in SIZES}
    for buffer, size in buffers.items():
        runtime.comm_send(buffer, size)
        runtime.comm_deregister(buffer)
        runtime.buffer_free(buffer, size)
