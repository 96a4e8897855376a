"""What the frameworks must be asked, since no event tells it. No thread of ours calls them."""

from __future__ import annotations

import collections
import contextlib
import gc
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from .._host.ownership import package_of
from .._model.sizes import MiB
from .._model.stack import Stack
from .._native import core

PoolId = tuple[int, int]

_sleep = partial(time.sleep)
_WAITS = (0.002, 0.008, 0.04)  # seconds
_SHARED_POOL = (0, 0)
# Functions, with their packages.
_GETTING_READY = {
    # With `cuda_async`, JAX fills the driver's pool as it starts, by briefly taking most of the card.
    "_init_backend": "jax",
    # These time a new kernel's variants on copies of its arguments, and flush the card's cache in between.
    "backend_compile_and_load": "jax",
    "Autotuner._bench": "triton",
    "CachingAutotuner.bench": "torch",
}


def imported(name: str) -> Any:
    """The module, unless it is missing or another thread is still importing it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def is_getting_ready(stack: Stack) -> bool:
    """Whether the block is scratch space that a framework needs once, and no later test does."""
    frames = stack.frames or stack.running
    known = (frame for frame in frames if frame.function in _GETTING_READY)
    return any(package_of(frame.file) == _GETTING_READY[frame.function] for frame in known)


def jax_arrays() -> dict[int, tuple[int, int]]:
    """By the address of its block on a card, the address and the length of each array's object."""
    # `jax.live_arrays` would start the CUDA client, so look it up without that.
    client = getattr(imported("jax._src.xla_bridge"), "_backends", {}).get("cuda")
    found = {}
    for array in client.live_arrays() if client else ():
        with contextlib.suppress(Exception):  # it is sharded, deleted or has failed
            if array.is_ready():  # else the next call would wait
                found[array.unsafe_buffer_pointer()] = id(array), object.__basicsize__
    return found


def wait_for_queued_frees(stayed: Callable[[], tuple[bool, bool]]) -> None:
    """JAX frees an array, and CuPy an upload's buffer, only once the work that was queued on it is done.

    Numba frees only when ten blocks are waiting.
    `stayed` says whether GPU memory has stayed, and whether pinned memory has.
    """
    if numba := imported("numba.cuda.cudadrv.driver"):
        for device in list(numba.driver.devices.values()):
            with contextlib.suppress(Exception):  # it has no context, or a plugin manages its memory
                device.primary_context.memory_manager.deallocations.clear()
    jax, cupy = imported("jax"), imported("cupy")
    for wait in _WAITS if jax or cupy else ():
        if cupy and stayed()[1]:
            with contextlib.suppress(Exception):
                cupy.cuda.alloc_pinned_memory(0)  # it looks for finished uploads only at a request
        on_gpu, pinned = stayed()
        if not (pinned or (jax and on_gpu)):
            return
        _sleep(wait)


class _Claim(NamedTuple):
    pool: PoolId
    bytes: int
    owner: weakref.ref[Any]


class PrivatePools:
    """torch's CUDA graphs and `MemPool`s. Their free blocks are no cache: `empty_cache()` cannot give them back."""

    def __init__(self) -> None:
        self._claims: dict[int, _Claim] = {}  # by their owners' ids
        self._abandoned: set[PoolId] = set()
        self._seen: set[tuple[PoolId, int]] = set()  # segments, by their addresses

    def update(self) -> None:
        """Enters each pool's free bytes in the ledger, as a block that lives as long as the pool's owner."""
        torch = imported("torch")
        if torch is None or not torch.cuda._initialized:
            return
        free, newest = self._free_bytes(torch)
        for claim in list(self._claims.values()):
            free[claim.pool] -= claim.bytes
        grown = {pool for pool in newest if free[pool] >= MiB} - self._abandoned
        owners = list(_owners(torch)) if grown else []
        for pool in grown:
            # Of the graphs that share a pool, the one that has made it grow has no claim yet.
            own = [each for its_pool, each in owners if its_pool == pool]
            if own:
                self._claim(
                    min(own[::-1], key=lambda each: id(each) in self._claims), pool, newest[pool], free[pool]
                )
            else:
                self._abandoned.add(pool)

    def _free_bytes(self, torch: Any) -> tuple[collections.Counter[PoolId], dict[PoolId, int]]:
        """The free bytes of each pool, and the address of a new segment in each that has grown."""
        try:
            segments = [
                each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] != _SHARED_POOL
            ]
        except Exception:  # another allocator than its own has no snapshot
            segments = []
        # Inductor frees cuBLAS's workspace after a capture, and its segment stays in the pool.
        segments = [each for each in segments if not core.is_set_aside(each["address"])]
        free, newest, seen = collections.Counter[PoolId](), {}, self._seen
        self._seen = {(each["segment_pool_id"], each["address"] + each["total_size"]) for each in segments}
        for each in sorted(segments, key=lambda each: each["total_size"]):
            pool, end = each["segment_pool_id"], each["address"] + each["total_size"]
            free[pool] += each["total_size"] - each["allocated_size"]
            if (pool, end) not in seen:
                newest[pool] = end - 1
        return free, newest

    def _claim(self, owner: object, pool: PoolId, segment: int, size: int) -> None:
        key = id(owner)
        size += self._claims[key].bytes if key in self._claims else 0
        self._claims[key] = _Claim(pool, size, weakref.ref(owner, partial(self._release, key)))
        core.note_reserved(key, segment, size)

    def _release(self, key: int, _: object) -> None:
        self._claims.pop(key, None)
        core.note_reserved(key, 0, 0)


def _owners(torch: Any) -> Iterator[tuple[PoolId, object]]:
    """The pools' owners. Unlike gc.get_objects, this search is safe beside a thread that is building a tuple."""
    graph, mem_pool = torch.cuda.CUDAGraph, getattr(torch.cuda, "MemPool", torch.cuda.CUDAGraph)
    kinds = (graph, mem_pool, *graph.__subclasses__())
    for found in gc.get_referrers(*kinds):
        with contextlib.suppress(RuntimeError):  # a graph has no pool before its capture, or after a reset
            if type(found) in kinds:
                yield tuple(found.id if type(found) is mem_pool is not graph else graph.pool(found)), found
