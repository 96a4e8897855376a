"""One fake card of 8 GiB for several processes. Each keeps what it holds in a file, and notes the highest total."""

import fcntl
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import frameworks

from pytest_hostmem._devices.cuda import nvml

MiB = 1 << 20
CAPACITY = 8192 * MiB
CARD = Path("card")
CARD.mkdir(exist_ok=True)
_pool, _fraction, _queued = None, 1.0, []


def _holdings():
    sizes = {int(file.name): file.stat().st_size for file in CARD.iterdir()}
    return {pid: size * MiB for pid, size in sizes.items() if Path(f"/proc/{pid}").exists()}


def _charge(size):
    with open(CARD / str(os.getpid()), "ab") as file:
        file.truncate(file.tell() + size // MiB)
    with open("totals", "a") as file:
        print(sum(_holdings().values()), file=file)


def _processes(card):
    offset = 10**7 * ("HIDES_PIDS" in os.environ)
    return [SimpleNamespace(pid=pid + offset, usedGpuMemory=size) for pid, size in _holdings().items()]


def _set_fraction(fraction, device):
    global _fraction
    _fraction = fraction


def work(mib, seconds=0.2):
    global _pool
    if _pool is None:
        _pool = frameworks.start_torch()
        torch = sys.modules["torch"]
        vars(torch._C).update(_cuda_emptyCache=_pool.empty_cache, _cuda_setMemoryFraction=_set_fraction)
        vars(torch.cuda).update(
            current_device=int,
            memory_reserved=lambda device=0: _pool.reserved,
            _lazy_call=lambda call: call(),
        )
    with open("lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if mib * MiB > min(_fraction * CAPACITY, CAPACITY - sum(_holdings().values()) + _pool.reserved):
            raise type("OutOfMemoryError", (RuntimeError,), {})()
        address = _pool.take(mib * MiB)
    time.sleep(seconds)
    _pool._move(address, -mib * MiB)


frameworks.on_charge = _charge
vars(nvml._own_pynvml()).update(
    nvmlDeviceGetComputeRunningProcesses=_processes,
    nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(total=CAPACITY, used=sum(_holdings().values())),
)
