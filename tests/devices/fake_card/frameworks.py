"""As much of torch, CuPy and JAX as the plugin reads, on the fake driver. Each notes the threads that call it."""

import contextlib
import ctypes
import itertools
import sys
import threading
from types import ModuleType, SimpleNamespace

MiB = 1 << 20
callers = set()

_charge = ctypes.CDLL("libcuda.so.1").charge
_charge.argtypes = (ctypes.c_int64,)
_report = ctypes.CDLL("libc10_cuda.so").moved
_report.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t)
_addresses = itertools.count(1 << 44, 1 << 32)


def noting_its_caller(function):
    def call(*arguments):
        callers.add(threading.get_ident())
        return function(*arguments)

    return call


class Pool:
    """A caching allocator, which keeps what it has once taken from the driver."""

    def __init__(self, on_move):
        self.live = self.peak = self.reserved = self.handed_out = 0
        self._on_move = on_move

    def _move(self, address, size):
        self.live += size
        self.handed_out += max(size, 0)
        self.peak = max(self.peak, self.live)
        _charge(max(self.live - self.reserved, 0))
        self.reserved = max(self.reserved, self.live)
        self._on_move(address, size)

    @contextlib.contextmanager
    def holding(self, *sizes):
        blocks = {next(_addresses): size for size in sizes}
        for address, size in blocks.items():
            self._move(address, size)
        yield
        for address, size in blocks.items():
            self._move(address, -size)

    def spike(self, *sizes):
        with self.holding(*sizes):
            pass

    def reset_peak(self, device=0):
        self.peak = self.live


def _install(name, **members):
    _charge(100 * MiB)  # the context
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
    _install("torch", _C=native, cuda=SimpleNamespace(_initialized=True))
    return pool


def start_torchs_pinned_pool(cached):
    """Returns a function that takes a block from its cache. As in torch, that leaves `torch.cuda` uninitialised."""
    statistics = {"allocated_bytes": {"current": cached}}

    def take(size, requests=1):
        for name, more in (("active_bytes", size), ("active_requests", requests)):
            statistics[name] = {"allocated": statistics.get(name, {"allocated": 0})["allocated"] + more}

    take(0, requests=0)
    native = SimpleNamespace(_cuda_hostMemoryStats=statistics.copy)
    _install("torch", _C=native, cuda=SimpleNamespace(_initialized=False))
    return take


def start_cupy():
    hooks = []

    class MemoryHook:
        def __enter__(self):
            hooks.append(self)

        def __exit__(self, *error):
            hooks.remove(self)

    def tell_hooks(address, size):
        for hook in hooks:
            tell = hook.malloc_postprocess if size > 0 else hook.free_postprocess
            tell(device_id=0, mem_size=abs(size), mem_ptr=address, pmem_id=0)

    pool = Pool(tell_hooks)
    pool.used_bytes = noting_its_caller(lambda: pool.live)
    pool.total_bytes = noting_its_caller(lambda: pool.reserved)
    cuda = SimpleNamespace(MemoryHook=MemoryHook, runtime=SimpleNamespace(getDevice=noting_its_caller(int)))
    _install("cupy", cuda=cuda, get_default_memory_pool=noting_its_caller(lambda: pool))
    return pool


def start_jax():
    statistics = {}

    def update(address=0, size=0):
        statistics.update(bytes_in_use=pool.live, peak_bytes_in_use=pool.peak, pool_bytes=pool.reserved)

    pool = Pool(update)
    update()
    pool.device = SimpleNamespace(id=0, memory_stats=statistics.copy)  # native, as JAX's is
    client = SimpleNamespace(local_devices=noting_its_caller(lambda: [pool.device]))
    _install("jax._src.xla_bridge", _backends={"cuda": client})
    return pool
