"""The allocators of torch, CuPy and JAX, which tell live bytes from cache.

A framework is read only once the user's code has imported it and started CUDA. These are private or
changing interfaces: a framework whose read fails is left out, and the driver's figure stands alone.

Only the thread that runs the tests calls a framework. A call from another can deadlock with an allocator that is
written in Python, or break a graph's capture. The poller has what hooks reported, and the answers to its questions.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType, WrapperDescriptorType
from typing import Any, NamedTuple

from ..._host.stacks import as_running_line, stack_with
from ..._model.sizes import MiB
from ..._model.stack import Stack
from ..._native import core
from ..torch_pool import PinnedPool, Pool, PoolKey, Torch, imported, pinned_pool_from
from .driver import Driver

_note_block = core.note_pool_block if core else lambda address, size: None


class CuPy:
    """It keeps no peak and tells nobody of its blocks, so it takes a hook, in the thread that runs the tests."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._pool: Any = None  # the default one, once it is watched
        self._watching = contextlib.ExitStack()
        self._peaks: dict[int, int] = {}
        self._reported: dict[int, Pool] = {}  # by the hook, since the last call of `pools`
        self._moved = 0  # since the pool was last asked, which is too slow to do for each small block

    def pools(self, devices: list[int]) -> dict[PoolKey, Pool]:
        cupy = imported("cupy")
        if cupy is None:
            return {}
        self._reported, self._moved = {}, 0
        pool, pools = cupy.get_default_memory_pool(), {}
        for device in devices:
            is_current = cupy.cuda.runtime.getDevice() == device  # the pool answers for that one only
            with contextlib.nullcontext() if is_current else self._driver.current(device):
                pools["cupy", device] = Pool(
                    pool.used_bytes(), pool.total_bytes(), self._peaks.get(device, 0)
                )
        return pools

    def reported(self) -> dict[PoolKey, Pool]:
        freed = max(-self._moved, 0)
        return {
            ("cupy", device): pool._replace(live=max(pool.live - freed, 0))
            for device, pool in self._reported.copy().items()
        }

    def restart_peaks(self) -> None:
        self._peaks.clear()

    def watch(self) -> None:
        if self._pool is None and (cupy := imported("cupy")):
            self._pool = cupy.get_default_memory_pool()
            members = {
                "name": "pytest-hostmem",
                "malloc_postprocess": self._allocated,
                "free_postprocess": self._freed,
            }
            self._watching.enter_context(type("BlockHook", (cupy.cuda.MemoryHook,), members)())

    def _allocated(self, *, device_id: int, mem_size: int, mem_ptr: int, **others: object) -> None:
        _note_block(mem_ptr, mem_size)
        self._moved += mem_size
        if mem_size >= MiB or self._moved >= MiB:
            live = self._pool.used_bytes()
            peak = self._peaks[device_id] = max(self._peaks.get(device_id, 0), live)
            self._reported[device_id], self._moved = Pool(live, self._pool.total_bytes(), peak), 0

    def _freed(self, *, mem_size: int, mem_ptr: int, **others: object) -> None:
        """The collector can call this while the pool's lock is held, so it must not ask the pool."""
        _note_block(mem_ptr, 0)
        self._moved -= mem_size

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


class Jax:
    """It reports nothing, and its peak cannot be restarted."""

    def __init__(self) -> None:
        self.read_statistics: dict[int, Callable[[], Mapping[str, int] | None]] = {}  # by device
        self._preallocates = False

    def pools(self, devices: list[int]) -> dict[PoolKey, Pool]:
        bridge = imported("jax._src.xla_bridge")
        client = None if bridge is None else bridge._backends.get("cuda")  # jax.devices() would start it
        self.read_statistics = (
            {each.id: each.memory_stats for each in client.local_devices()} if client else {}
        )
        self._preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() not in ("false", "0")
        return self.pools_from(read() for read in self.read_statistics.values())

    def pools_from(self, statistics: Iterable[Mapping[str, int] | None]) -> dict[PoolKey, Pool]:
        pools = {}
        for device, stats in zip(self.read_statistics, statistics, strict=False):
            if stats and "pool_bytes" in stats:  # the platform allocator has no pool
                reserved = stats["pool_bytes"]
                live, peak = stats["bytes_in_use"], stats["peak_bytes_in_use"]
                pools["jax", device] = Pool(live, reserved, peak, reserved if self._preallocates else 0)
        return pools


def _is_native(function: object) -> bool:
    """A test's mock is not."""
    function = function.__func__ if isinstance(function, MethodType) else function
    kind = type(function)
    return kind is not FunctionType and isinstance(kind.__call__, WrapperDescriptorType)


class Answer(NamedTuple):
    line: Stack  # where the test was
    pools: dict[PoolKey, Pool]
    pinned_pool: PinnedPool | None


class Frameworks:
    def __init__(self, driver: Driver) -> None:
        self.torch, self.cupy, self.jax = Torch(), CuPy(driver), Jax()
        self._answers: list[tuple[int, list[Any]]] = []

    def pools(self, devices: list[int]) -> dict[PoolKey, Pool]:
        pools: dict[PoolKey, Pool] = {}
        self._answers = []  # One that is still to come may be to an older question.
        for framework in (self.torch, self.cupy, self.jax):
            with contextlib.suppress(Exception):
                pools |= framework.pools(devices)
        return pools

    def reported(self, devices: list[int]) -> dict[PoolKey, Pool]:
        """The pools that have moved, as their hooks saw them. Any thread may ask."""
        return self.torch.reported(devices) | self.cupy.reported()

    def ask(self, *, for_pinned_pool: bool) -> None:
        """Has the main thread read what no hook reports. These reads take no lock that Python runs under."""
        functions: tuple[Callable[[], object], ...] = tuple(self.jax.read_statistics.values())
        if for_pinned_pool and self.torch.read_pinned_statistics:
            functions += (self.torch.read_pinned_statistics,)
        if core and functions and all(map(_is_native, functions)):
            core.ask_main_thread(functions, self._answers)

    def answers(self) -> Iterator[Answer]:
        while self._answers:
            stack, results = self._answers.pop(0)
            of_torch = results[len(self.jax.read_statistics) :]
            pinned_pool = pinned_pool_from(*of_torch) if of_torch else None
            yield Answer(as_running_line(stack_with(stack)), self.jax.pools_from(results), pinned_pool)

    def restart_peaks(self, pools: dict[PoolKey, Pool]) -> dict[PoolKey, Pool]:
        """The same pools, as they read afterwards. No framework's own statistics are touched."""
        self.torch.restart_peaks()
        self.cupy.restart_peaks()
        return {key: pool if key[0] == "jax" else pool._replace(peak=0) for key, pool in pools.items()}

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
