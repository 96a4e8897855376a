"""Earlier releases ran this as test_faults.py, and wrote the folders beside it. Only paths and the host were edited."""

import ctypes
import os
import signal
import time

import numpy as np
import pytest

MiB = 1 << 20
KEPT, LOG, STAGING = [], [], {}
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def hold(mib):
    data = np.ones(mib * MiB, np.uint8)
    time.sleep(0.05)  # the first release sampled
    return data


@pytest.fixture(scope="session")
def model():
    return hold(70)


class Node:
    def __init__(self):
        self.data, self.me = hold(4), self


@pytest.mark.hostmem(expected="32 MiB")
def test_over_budget(model):
    data = hold(32)
    copy = data.astype(np.uint16)
    time.sleep(0.05)
    assert copy[0] == 1


@pytest.mark.parametrize("n", range(5))
def test_leak(n):
    KEPT.append(hold(4))


@pytest.mark.parametrize("n", range(5))
def test_cycle(n):
    Node()


@pytest.mark.parametrize("n", range(5))
def test_native(n):
    ctypes.memset(libc.malloc(4 * MiB), 1, 4 * MiB)


@pytest.mark.parametrize("mib", [8, 16, 24, 32, 40, 48])
def test_outlier(mib):
    hold(4 * mib if mib == 24 else mib)


@pytest.mark.parametrize("mib", [8, 12, 16, 20, 24, 28])
def test_regrown(mib):
    STAGING["buffer"] = hold(mib)


def test_loop():
    for _ in range(24):
        LOG.append(np.ones(MiB // 2, np.uint8))


def test_skipped():
    pytest.skip()


def test_last():
    data = hold(int(os.environ.get("LAST", "8")))
    if len(data) > 100 * MiB:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
