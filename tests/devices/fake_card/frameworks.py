"""As much of torch, CuPy and JAX as the plugin reads, on the fake driver. Each notes the threads that call it."""

import contextlib
import ctypes
import itertools
import sys
import threading
from ctypes import byref, c_size_t, c_uint64
from types import ModuleType, SimpleNamespace

MiB = 1 << 20
callers = set()

driver = ctypes.CDLL("libcuda.so.1")
_report = ctypes.CDLL("libc10_cuda.so").moved
_report.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t)
_addresses = itertools.count(1 << 44, 1 << 32)


def on_charge(size):
    """Hears of each change in what the card holds."""


def made(name, *arguments):
    """Calls a function of the driver that writes an address or a handle."""
    result = c_uint64()
    assert getattr(driver, name)(byref(result), *arguments) == 0
    return result.value


def start_cuda():
    if driver.cuDeviceGetCount(byref(c_uint64())):
        on_charge(100 * MiB)
    driver.cuInit(0)
    made("cuDevicePrimaryCtxRetain", 0)


def noting_its_caller(function):
    def call(*arguments):
        callers.add(threading.get_ident())
        return function(*arguments)

    return call


class Pool:
    """A caching allocator, which keeps what it has once taken from the driver."""

    def __init__(self, on_move):
        self.live = self.peak = self.reserved = self.handed_out = 0
        self.segments = {}
        self._on_move = on_move

    def _move(self, address, size):
        self.live += size
        self.handed_out += max(size, 0)
        self.peak = max(self.peak, self.live)
        self._on_move(address, size)

    def take(self, size):
        address, missing = next(_addresses), self.live + size - self.reserved
        if missing > 0:
            address = made("cuMemAlloc_v2", c_size_t(missing))
            self.segments[address], self.reserved = missing, self.reserved + missing
            on_charge(missing)
        self._move(address, size)
        return address

    def empty_cache(self):
        while self.segments and not self.live:
            address, size = self.segments.popitem()
            driver.cuMemFree_v2(c_uint64(address))
            self.reserved -= size
            on_charge(-size)

    @contextlib.contextmanager
    def holding(self, *sizes):
        blocks = {self.take(size): size for size in sizes}
        yield
        for address, size in blocks.items():
            self._move(address, -size)

    def spike(self, *sizes):
        with self.holding(*sizes):
            pass

    def reset_peak(self, device=0):
        self.peak = self.live


def _install(name, **members):
    start_cuda()
    vars(sys.modules.setdefault(name, ModuleType(name))).update(members)


def start_torch():
    pool = Pool(lambda address, size: _report(address, size, pool.live, pool.reserved))

    def statistics(device):
        live = {"current": pool.live, "peak": pool.peak, "allocated": pool.handed_out}
        return {"allocated_bytes": {"all": live}, "reserved_bytes": {"all": {"current": pool.reserved}}}

    native = SimpleNamespace(
        _cuda_memoryStats=noting_its_caller(statistics),
        _cuda_resetPeakMemoryStats=pool.reset_peak,
        _cuda_getDeviceCount=noting_its_caller(lambda: 1),
        _cuda_getAllocatorBackend=noting_its_caller(lambda: "native"),
    )
    cuda = SimpleNamespace(
        _initialized=True, memory_snapshot=noting_its_caller(_snapshot), CUDAGraph=CUDAGraph
    )
    _install("torch", _C=native, cuda=cuda)
    CUDAGraph.shared_pool = pool
    return pool


class Tensor:
    """The holder search finds its block through a pointer in native memory, as it does a real one's."""

    def __init__(self, pool, size):
        self._pool, self._size, self._pointer = pool, size, ctypes.c_void_p(pool.take(size))

    def __del__(self):
        self._pool._move(self._pointer.value, -self._size)


class CUDAGraph:
    """Its capture has a temporary of that size."""

    pools = {}  # noqa: RUF012

    def __init__(self, size):
        self._id = (len(self.pools) + 1, 0)
        self.pools[self._id] = Pool(self.shared_pool._on_move)
        self.pools[self._id].spike(size)

    def pool(self):
        return self._id


def _snapshot():
    return [
        {"segment_pool_id": key, "address": address, "total_size": size, "allocated_size": 0}
        for key, pool in CUDAGraph.pools.items()
        for address, size in pool.segments.items()
    ]


def load(name, entrance):
    """As Python loads an extension, and JAX its plugin."""
    getattr(library := ctypes.CDLL(name), entrance)
    library.take.argtypes, library.take.restype = (c_size_t,), ctypes.c_void_p
    library.give_back.argtypes = (ctypes.c_void_p,)
    return library


def start_cupy():
    """Returns a function that makes a pool, whose `malloc` gives a pointer object."""

    class PooledMemory:
        def __init__(self, pool, size):
            self.pool, self.ptr, self.size, self.device_id = pool, pool.take(size), size, 0

        def __del__(self):
            self.pool._move(self.ptr, -self.size)

    class MemoryPointer:
        def __init__(self, memory):
            self.mem = memory

    class MemoryPool(Pool):
        def __init__(self):
            super().__init__(lambda address, size: None)

        def malloc(self, size):
            return MemoryPointer(PooledMemory(self, size))

    _install("cupy.cuda.memory", PooledMemory=PooledMemory, MemoryPointer=MemoryPointer)
    ctypes.CDLL("libc10.so").PyInit_another  # noqa: B018
    return MemoryPool
