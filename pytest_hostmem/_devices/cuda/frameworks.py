"""The allocators of torch, CuPy and JAX, which tell live bytes from cache.

A framework is read only once the user's code has imported it and started CUDA. These are private or
changing interfaces: a framework whose read fails is left out, and the driver's figure stands alone.
"""

from __future__ import annotations

import contextlib
import gc
import os
import re
import sys
from collections import Counter
from typing import Any, NamedTuple

from ..._model.sizes import KiB, MiB
from .driver import Driver

PoolKey = tuple[str, int]  # a framework and a device


class Pool(NamedTuple):
    live: int = 0
    reserved: int = 0
    peak: int = 0  # the most that was live, where the framework keeps count
    upfront: int = 0  # reserved at the first allocation, whatever its size


class PinnedPool(NamedTuple):
    """torch's. Its count of live bytes never falls in some versions, so only these are used."""

    reserved: int = 0
    handed_out: int = 0  # since the process began
    requests: int = 0


def without_scalars(size: int) -> int:
    """Bytes of torch's pinned pool, less the few that it keeps for `.item()`."""
    return int(size / 256) * 256


def _imported(name: str) -> Any:
    """The module, unless it is missing or another thread is still importing it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def _tensors(torch: Any) -> list[Any]:
    """Unlike gc.get_objects, this is safe beside a thread that is building a tuple."""
    kinds = (torch.Tensor, torch.nn.Parameter)
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]


class Torch:
    def __init__(self) -> None:
        self._judged: set[int] = set()
        self._workspaces: Counter[tuple[int, int, int]] = Counter()

    def pools(self, devices: list[int]) -> dict[PoolKey, Pool]:
        torch = _imported("torch")
        if torch is None or not torch.cuda._initialized:
            return {}
        pools = {}
        for device in devices:
            stats = torch._C._cuda_memoryStats(device)
            live, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            pools["torch", device] = Pool(live["current"], reserved["current"], live["peak"])
        return pools

    def restart_peaks(self, pools: dict[PoolKey, Pool]) -> None:
        """Otherwise a short spike inside the cache, below an earlier test's peak, leaves no trace."""
        for (framework, device), pool in pools.items():
            if framework == "torch" and pool.peak > pool.live:
                sys.modules["torch"]._C._cuda_resetPeakMemoryStats(device)
                pools[framework, device] = pool._replace(peak=pool.live)

    def pinned_pool(self) -> PinnedPool:
        torch = _imported("torch")
        if torch is None or not hasattr(torch._C, "_cuda_hostMemoryStats"):
            return PinnedPool()
        stats = torch._C._cuda_hostMemoryStats()
        if "reserved_bytes" in stats:  # the older names
            names = ("reserved_bytes", "allocated_bytes", "allocation")
        else:
            names = ("allocated_bytes", "active_bytes", "active_requests")
        reserved, handed_out, requests = (stats[name] for name in names)
        return PinnedPool(reserved["current"], handed_out["allocated"], requests["allocated"])

    def empty_pinned_cache(self) -> None:
        torch = _imported("torch")
        if torch is not None and hasattr(torch._C, "_host_emptyCache"):
            torch._C._host_emptyCache()

    def pinned_requests(self) -> dict[int, int]:
        """The size that was asked for, by address, of each pinned tensor that is alive. Tens of ms."""
        torch = sys.modules["torch"]
        requests = {}
        for tensor in _tensors(torch):
            with contextlib.suppress(Exception):  # sparse and traced tensors have no storage
                if tensor.is_cpu and tensor.is_pinned():
                    storage = tensor.untyped_storage()
                    requests[storage.data_ptr()] = storage.nbytes()
        return requests

    def new_workspaces(self) -> int:
        """cuBLAS's scratch space: torch allocates it like a tensor at a thread's first product, for good."""
        torch = sys.modules["torch"]
        sizes = _workspace_sizes()
        candidates = {
            block["address"]: (segment["device"], segment["stream"], block["requested_size"])
            for segment in torch.cuda.memory_snapshot()
            for block in segment["blocks"]
            if block["state"] == "active_allocated" and block["requested_size"] in sizes
        }
        fresh = {
            address: key
            for address, key in candidates.items()
            if address not in self._judged and self._workspaces[key] < 2  # the test's thread and autograd's
        }
        self._judged = set(candidates)
        owned = self._addresses_of_tensors(torch) if fresh else set()
        total = 0
        for address, key in fresh.items():
            if address not in owned and self._workspaces[key] < 2:
                self._workspaces[key] += 1
                total += key[2]
        return total

    @staticmethod
    def _addresses_of_tensors(torch: Any) -> set[int]:
        addresses = set()
        for tensor in _tensors(torch):
            with contextlib.suppress(Exception):
                addresses.add(tensor.untyped_storage().data_ptr())
                if tensor.is_leaf and tensor.grad is not None:
                    addresses.add(tensor.grad.untyped_storage().data_ptr())
        return addresses


def _workspace_sizes() -> set[int]:
    """torch's defaults for cuBLAS on new and old cards and for cuBLASLt, and what the environment sets."""
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    return {32 * MiB, 8 * MiB + 128 * KiB, MiB, sum(int(size) * int(count) * KiB for size, count in pairs)}


class CuPy:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._peaks: dict[int, int] = {}
        self._watching = contextlib.ExitStack()

    def pools(self, devices: list[int]) -> dict[PoolKey, Pool]:
        cupy = _imported("cupy")
        if cupy is None:
            return {}
        pool, pools = cupy.get_default_memory_pool(), {}
        for device in devices:
            is_current = cupy.cuda.runtime.getDevice() == device  # the pool answers for that one only
            with contextlib.nullcontext() if is_current else self._driver.current(device):
                pools["cupy", device] = Pool(
                    pool.used_bytes(), pool.total_bytes(), self._peaks.get(device, 0)
                )
        return pools

    def restart_peaks(self, pools: dict[PoolKey, Pool]) -> None:
        """CuPy keeps no peak. A hook slows allocations, so it is set only while cache could hide one."""
        self.stop_watching()
        self._peaks.clear()
        own = {key: pool._replace(peak=0) for key, pool in pools.items() if key[0] == "cupy"}
        pools.update(own)
        if any(pool.reserved - pool.live >= 4 * MiB for pool in own.values()):
            self._watching.enter_context(_peak_hook(sys.modules["cupy"], self._peaks))

    def stop_watching(self) -> None:
        self._watching.close()

    def has_pinned_cache(self) -> bool:
        cupy = _imported("cupy")
        if cupy is None or cupy.cuda.runtime.getDevice() not in self._driver.active_devices():
            return False
        cupy.cuda.alloc_pinned_memory(0)  # a finished upload's block goes back only at the next request
        return bool(cupy.get_default_pinned_memory_pool().n_free_blocks())

    def empty_pinned_cache(self) -> None:
        if self.has_pinned_cache():
            sys.modules["cupy"].get_default_pinned_memory_pool().free_all_blocks()


def _peak_hook(cupy: Any, peaks: dict[int, int]) -> Any:
    pool = cupy.get_default_memory_pool()

    def malloc_postprocess(hook: object, *, device_id: int, mem_size: int, **others: object) -> None:
        if mem_size >= MiB:
            peaks[device_id] = max(peaks.get(device_id, 0), pool.used_bytes())

    members = {"name": "pytest-hostmem", "malloc_postprocess": malloc_postprocess}
    return type("PeakHook", (cupy.cuda.MemoryHook,), members)()


class Jax:
    def pools(self, devices: list[int]) -> dict[PoolKey, Pool]:
        bridge = _imported("jax._src.xla_bridge")
        client = None if bridge is None else bridge._backends.get("cuda")  # jax.devices() would start it
        if client is None:
            return {}
        preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() not in ("false", "0")
        pools = {}
        for device in client.local_devices():
            stats = device.memory_stats() or {}
            if "pool_bytes" in stats:  # the platform allocator has no pool
                reserved = stats["pool_bytes"]
                live, peak = stats["bytes_in_use"], stats["peak_bytes_in_use"]
                pools["jax", device.id] = Pool(live, reserved, peak, reserved if preallocates else 0)
        return pools


class Frameworks:
    def __init__(self, driver: Driver) -> None:
        self.torch, self.cupy, self.jax = Torch(), CuPy(driver), Jax()

    def pools(self, devices: list[int]) -> dict[PoolKey, Pool]:
        pools: dict[PoolKey, Pool] = {}
        for framework in (self.torch, self.cupy, self.jax):
            with contextlib.suppress(Exception):
                pools |= framework.pools(devices)
        return pools

    def restart_peaks(self, pools: dict[PoolKey, Pool], *, of_torch: bool) -> dict[PoolKey, Pool]:
        """The same pools, as they read afterwards. JAX's peak cannot be reset."""
        pools = dict(pools)
        for framework in (self.torch, self.cupy) if of_torch else (self.cupy,):
            with contextlib.suppress(Exception):
                framework.restart_peaks(pools)
        return pools

    def empty_pinned_caches(self) -> None:
        for framework in (self.torch, self.cupy):
            with contextlib.suppress(Exception):
                framework.empty_pinned_cache()

    def pinned_pool(self) -> PinnedPool:
        with contextlib.suppress(Exception):
            return self.torch.pinned_pool()
        return PinnedPool()

    def pinned_requests(self) -> dict[int, int]:
        with contextlib.suppress(Exception):
            return self.torch.pinned_requests()
        return {}

    def new_workspaces(self) -> int:
        with contextlib.suppress(Exception):
            return self.torch.new_workspaces()
        return 0

    def hides_pinned_cache(self, pools: dict[PoolKey, Pool]) -> bool:
        """CuPy and JAX stage copies through pinned pools whose free bytes they do not tell."""
        with contextlib.suppress(Exception):
            return any(framework == "jax" for framework, _ in pools) or self.cupy.has_pinned_cache()
        return False
