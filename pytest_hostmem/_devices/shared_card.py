"""A card that several processes share: what each holds of it, and this one's cache on it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from .._host.system import getpid
from .._model.device import NO_DRIVER
from .._model.sizes import MiB
from .backend import Unavailable
from .cuda.nvml import Nvml
from .early import has_driver
from .frameworks import imported

# A context with its first kernels and cuBLAS's handle takes more on a larger card: about 700 MiB on an H100.
_LARGEST_CONTEXT = 768 * MiB
_CONTEXTS_A_CARD = 32


class SharedCard(Nvml):
    """The card that this process uses most, or would use first. No context is made to find out."""

    def __init__(self) -> None:
        if not has_driver():
            raise Unavailable(NO_DRIVER)
        super().__init__()
        if not self.start():
            raise Unavailable("NVML, which tells what each process holds, cannot be used")
        self.name = ""
        self.choose()

    def choose(self) -> None:
        visible = self._visible()
        if not visible:
            raise Unavailable("CUDA_VISIBLE_DEVICES hides every card")
        held = {name: self._holdings(name).get(getpid(), 0) for name in visible}
        torch = _started_torch()
        current = visible[min(torch.cuda.current_device() if torch else 0, len(visible) - 1)]
        self.name = max(visible, key=lambda name: (held[name], name == current))
        self.has_siblings = len(visible) > 1
        self.capacity: int = self._api.nvmlDeviceGetMemoryInfo(self._handle(self.name)).total
        self.likely_context = min(self.capacity // _CONTEXTS_A_CARD, _LARGEST_CONTEXT)

    def holdings(self) -> dict[int, int]:
        """The memory of each process on the card.

        In a container with its own process ids, none of them matches the run's.
        """
        return self._holdings(self.name)

    def _holdings(self, name: str) -> dict[int, int]:
        try:
            processes = self._api.nvmlDeviceGetComputeRunningProcesses(self._handle(name))
        except self._api.NVMLError:
            return {}
        return {each.pid: each.usedGpuMemory for each in processes if each.usedGpuMemory}

    def _handle(self, name: str) -> object:
        return self._devices.get(name) or self._api.nvmlDeviceGetHandleByUUID(name)  # a MIG slice's

    def _visible(self) -> list[str]:
        """The visible cards. Like CUDA, it reads the variable up to the first entry that names no card."""
        names, listed = list(self._devices), os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            return names
        visible = []
        for entry in map(str.strip, listed.split(",")):
            if entry.isdigit():
                found = names[int(entry) :][:1]
            else:
                found = (
                    [entry] if entry.startswith("MIG-") else [n for n in names if n.startswith(entry or "-")]
                )
            if not found:
                break
            visible.append(found[0])
        return visible

    @contextlib.contextmanager
    def capped(self, room: int) -> Iterator[None]:
        """Has torch refuse more than `room` on top of what it has. Other libraries have no such setting."""
        torch, before, is_over = imported("torch"), {}, False

        def cap() -> None:
            if not is_over:
                device = torch.cuda.current_device()
                # Before torch 2.6 the fraction cannot be read.
                before[device] = getattr(torch._C, "_cuda_getMemoryFraction", lambda device: 1.0)(device)
                allowed = (torch.cuda.memory_reserved(device) + room) / self.capacity
                torch._C._cuda_setMemoryFraction(min(allowed, before[device]), device)

        if torch is not None:
            torch.cuda._lazy_call(cap)  # now, or when the test starts CUDA
        try:
            yield
        finally:
            is_over = True
            for device, fraction in before.items():
                torch._C._cuda_setMemoryFraction(fraction, device)


def give_cache_back() -> int:
    """Empties the frameworks' caches, and returns what their pools still hold. JAX's cannot give anything back."""
    held = 0
    if torch := _started_torch():
        torch._C._cuda_emptyCache()
        held += torch.cuda.memory_reserved()
    if cupy := imported("cupy"):
        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()
        held += pool.total_bytes()
    return held


def _started_torch() -> Any:
    torch = imported("torch")
    return torch if torch is not None and torch.cuda._initialized else None
