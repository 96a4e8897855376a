"""The allocators of torch, CuPy and JAX, which tell live bytes from cache.

A framework is read only once the user's code has imported it and started CUDA. These are private or
changing interfaces: a framework whose read fails is left out, and the driver's figure stands alone.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from ..._model.sizes import MiB
from ..._native import core
from ..torch_pool import PinnedPool, Pool, PoolKey, Torch, imported
from .driver import Driver


class CuPy:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._peaks: dict[int, int] = {}
        self._watching = contextlib.ExitStack()
        self._is_watching = False

    def pools(self, devices: list[int]) -> dict[PoolKey, Pool]:
        cupy = imported("cupy")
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
        self._peaks.clear()
        pools.update({key: pool._replace(peak=0) for key, pool in pools.items() if key[0] == "cupy"})

    def watch(self) -> None:
        """CuPy keeps no peak and tells nobody of its blocks, so it takes a hook, in the thread that runs the tests."""
        if not self._is_watching and (cupy := imported("cupy")):
            self._is_watching = True
            self._watching.enter_context(_hook(cupy, self._peaks))

    def stop_watching(self) -> None:
        self._watching.close()

    def has_pinned_cache(self) -> bool:
        cupy = imported("cupy")
        if cupy is None or cupy.cuda.runtime.getDevice() not in self._driver.active_devices():
            return False
        cupy.cuda.alloc_pinned_memory(0)  # a finished upload's block goes back only at the next request
        return bool(cupy.get_default_pinned_memory_pool().n_free_blocks())

    def empty_pinned_cache(self) -> None:
        if self.has_pinned_cache():
            sys.modules["cupy"].get_default_pinned_memory_pool().free_all_blocks()


def _hook(cupy: Any, peaks: dict[int, int]) -> Any:
    pool, note = cupy.get_default_memory_pool(), core.note_pool_block if core else lambda address, size: None

    def malloc_postprocess(
        hook: object, *, device_id: int, mem_size: int, mem_ptr: int, **others: object
    ) -> None:
        note(mem_ptr, mem_size)
        if mem_size >= MiB:
            peaks[device_id] = max(peaks.get(device_id, 0), pool.used_bytes())

    def free_postprocess(hook: object, *, mem_ptr: int, **others: object) -> None:
        note(mem_ptr, 0)

    members = {
        "name": "pytest-hostmem",
        "malloc_postprocess": malloc_postprocess,
        "free_postprocess": free_postprocess,
    }
    return type("BlockHook", (cupy.cuda.MemoryHook,), members)()


class Jax:
    def pools(self, devices: list[int]) -> dict[PoolKey, Pool]:
        bridge = imported("jax._src.xla_bridge")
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

    def new_workspaces(self) -> dict[int, int]:
        with contextlib.suppress(Exception):
            return self.torch.new_workspaces()
        return {}

    def hides_pinned_cache(self, pools: dict[PoolKey, Pool]) -> bool:
        """CuPy and JAX stage copies through pinned pools whose free bytes they do not tell."""
        with contextlib.suppress(Exception):
            return any(framework == "jax" for framework, _ in pools) or self.cupy.has_pinned_cache()
        return False
