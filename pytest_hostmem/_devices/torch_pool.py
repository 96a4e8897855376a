"""torch's allocators, which tell live bytes from cache. They are read only once the tests have started the device.

torch's statistics are the tests', so they are never reset. A window's peak comes from the totals that the allocator
reports with each block.
"""

from __future__ import annotations

import contextlib
import gc
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._model.sizes import KiB, MiB
from .._native import core

PoolKey = tuple[str, int]  # a framework and a device

UNREPORTED_PEAK = "torch did not report its blocks, so a spike in its cache below an earlier peak is not seen"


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


class _Statistics(NamedTuple):
    """torch's own, for one device."""

    live: int = 0
    peak: int = 0
    handed_out: int = 0  # since the process began


def pinned_pool_from(stats: Mapping[str, Any]) -> PinnedPool:
    if "reserved_bytes" in stats:  # the older names
        names = ("reserved_bytes", "allocated_bytes", "allocation")
    else:
        names = ("allocated_bytes", "active_bytes", "active_requests")
    reserved, handed_out, requests = (stats[name] for name in names)
    return PinnedPool(reserved["current"], handed_out["allocated"], requests["allocated"])


def without_scalars(size: int) -> int:
    """Bytes of torch's pinned pool, less the few that it keeps for `.item()`."""
    return int(size / 256) * 256


def imported(name: str) -> Any:
    """The module, unless it is missing or another thread is still importing it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def _tensors(torch: Any) -> list[Any]:
    """Unlike gc.get_objects, this is safe beside a thread that is building a tuple."""
    kinds = (torch.Tensor, torch.nn.Parameter)
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]


class Torch:
    """Only `reported` may be called from a thread of ours: torch's statistics wait for its lock with the GIL held."""

    def __init__(self) -> None:
        self.read_pinned_statistics: Callable[[], Mapping[str, Any]] | None = None
        self.uses_drivers_pool = False  # with backend:cudaMallocAsync, which reports no blocks
        self._is_hooked = False
        self._latest: dict[int, _Statistics] = {}
        self._at_restart: dict[int, _Statistics] = {}
        self._peaks: dict[int, int] = {}  # since the restart, for the devices where one is known
        self._judged: set[int] = set()
        self._workspaces: Counter[tuple[int, int, int]] = Counter()

    def devices(self) -> list[int]:
        torch = imported("torch")
        return (
            list(range(torch._C._cuda_getDeviceCount()))
            if torch is not None and torch.cuda._initialized
            else []
        )

    def pools(self, devices: list[int]) -> dict[PoolKey, Pool]:
        torch = imported("torch")
        if torch is None or not torch.cuda._initialized:
            return {}
        if core and not self._is_hooked:
            self._is_hooked = True
            core.hook_torchs_pools()
        self.uses_drivers_pool = torch._C._cuda_getAllocatorBackend() == "cudaMallocAsync"
        self.reported(devices)
        pools = {}
        for device in devices:
            stats = torch._C._cuda_memoryStats(device)
            live, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            now = self._latest[device] = _Statistics(live["current"], live["peak"], live["allocated"])
            if now.peak > self._at_restart.get(device, _Statistics()).peak:
                self._note_peak(device, now.peak)
            pools["torch", device] = Pool(now.live, reserved["current"], self._peaks.get(device, 0))
        return pools

    def reported(self, devices: list[int]) -> dict[PoolKey, Pool]:
        """The pools in which a block has moved since the last look."""
        pools = {}
        for device in devices:
            if level := core and core.take_pool_level(device):
                live, reserved, peak = level
                self._note_peak(device, peak)
                pools["torch", device] = Pool(live, reserved, self._peaks[device])
        return pools

    def _note_peak(self, device: int, peak: int) -> None:
        self._peaks[device] = max(self._peaks.get(device, 0), peak)

    def restart_peaks(self) -> None:
        """Ours, from the last call of `pools`."""
        self._at_restart, self._peaks = dict(self._latest), {}

    def unreported_rise(self) -> int:
        """The most that live bytes can have risen since the restart, on the devices that have no known peak."""
        rise = 0
        for device, now in self._latest.items():
            if device not in self._peaks:
                start = self._at_restart.get(device, _Statistics())
                ever = max(now.peak, start.peak) - start.live  # The test may have reset torch's peak.
                rise += ever if self.uses_drivers_pool else now.handed_out - start.handed_out
        return rise

    def pinned_pool(self) -> PinnedPool:
        """It can be in use while `torch.cuda` is not initialised."""
        torch = imported("torch")
        read = self.read_pinned_statistics = getattr(torch and torch._C, "_cuda_hostMemoryStats", None)
        return pinned_pool_from(read()) if read else PinnedPool()

    def empty_pinned_cache(self) -> None:
        torch = imported("torch")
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

    def new_workspaces(self) -> dict[int, int]:
        """cuBLAS's scratch space: torch allocates it like a tensor at a thread's first product, for good.

        The sizes, by address.
        """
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
        found = {}
        for address, key in fresh.items():
            if address not in owned and self._workspaces[key] < 2:
                self._workspaces[key] += 1
                found[address] = key[2]
        return found

    @staticmethod
    def _addresses_of_tensors(torch: Any) -> set[int]:
        addresses = set()
        for tensor in _tensors(torch):
            with contextlib.suppress(Exception), torch._C.DisableTorchFunction():
                addresses.add(torch._C._data_address(tensor))
                if tensor.is_leaf and tensor.grad is not None:
                    addresses.add(torch._C._data_address(tensor.grad))
        return addresses


def _workspace_sizes() -> set[int]:
    """torch's defaults for cuBLAS on new and old cards and for cuBLASLt, and what the environment sets."""
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    return {32 * MiB, 8 * MiB + 128 * KiB, MiB, sum(int(size) * int(count) * KiB for size, count in pairs)}
