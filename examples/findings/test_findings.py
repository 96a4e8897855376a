"""One small test for each finding that docs/findings.md shows. Run `pytest --hostmem -v examples/findings`."""

import ctypes
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

MiB = 2**20
RESULTS = []
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


@pytest.mark.parametrize("seed", range(4))
def test_live(seed):
    result = np.full(MiB, seed)
    RESULTS.append(result)


class Layer:
    def __init__(self):
        self.weights = np.ones(MiB)
        self.callback = self.forward

    def forward(self):
        return self.weights.sum()


@pytest.mark.parametrize("seed", range(4))
def test_cycle(seed):
    assert Layer().forward() == MiB


@pytest.mark.parametrize("seed", range(4))
def test_native(seed):
    ctypes.memset(libc.malloc(4 * MiB), seed, 4 * MiB)


def test_accumulation():
    previews = []
    for step in range(20):
        batch = np.full(MiB, step, np.float32)
        previews.append(batch[:8])


@pytest.mark.parametrize("reduce", [np.sum, np.min, np.max, np.mean, np.any, np.std])
def test_outlier(reduce):
    data = np.ones(8 * MiB, np.int8)
    reduce(data)


@pytest.mark.parametrize("points", [500, 1000, 1500, 2000, 3000])
def test_scaling(points):
    x = np.ones(points)
    distances = x[:, None] - x
    assert not distances.any()


class Stage:
    buffer = np.empty(0, np.uint8)

    def put(self, size):
        if size > self.buffer.size:
            self.buffer = np.ones(size, np.uint8)


def test_churn():
    stage = Stage()
    for size in range(1, 13):
        stage.put(size * MiB)


@pytest.fixture(scope="module")
def table():
    return np.ones(10 * MiB)


def test_resident(table):
    assert table[0] == 1


def test_out_of_memory():
    data = np.ones(4 * MiB)
    np.outer(data, data)


def test_shared_memory():
    segment = SharedMemory(create=True, size=8 * MiB)
    np.frombuffer(segment.buf, np.uint8).fill(1)
    segment.close()
