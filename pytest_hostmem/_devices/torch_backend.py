"""A back end that knows torch's pool and nothing of a driver, for cards without NVML, such as ROCm's."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from .._model.accuracy import PEAK_ACCURACY
from .._model.capture import DeviceEvidence, DeviceFigures
from .._model.device import Card, DeviceUsage
from .._model.place import Place
from .._model.stack import Frames
from .backend import UNTOUCHED, DeviceLevels, DeviceNeeds, DeviceWindow, Unavailable
from .pool_blocks import PoolWindow
from .torch_pool import UNREPORTED_PEAK, Pool, Torch

_SIGNS_OF_A_CARD = ("/dev/kfd",)  # ROCm's driver
_ONLY_TORCH = "without NVML only torch's tensors are seen on this card, and none of its transfers"


class TorchBackend:
    def __init__(self, *, trace_driver: bool) -> None:
        if not any(map(os.path.exists, _SIGNS_OF_A_CARD)):
            raise Unavailable("no ROCm driver found")
        self.torch = Torch()

    @property
    def is_in_use(self) -> bool:
        return bool(self.pools())

    def pools(self) -> dict[int, Pool]:
        return {device: pool for (_, device), pool in self.torch.pools(self.torch.devices()).items()}

    def levels(self, locked: int) -> DeviceLevels:
        return locked, sum(pool.reserved for pool in self.pools().values())

    def open(self, locked: int, needs: DeviceNeeds) -> DeviceWindow:
        return TorchWindow(self, locked)

    def unmeasured(self) -> dict[str, str]:
        return {"cuda": _ONLY_TORCH}

    def machine(self) -> dict[str, str]:
        return {}

    def close(self) -> None:
        """It holds nothing."""


class TorchWindow(DeviceWindow):
    def __init__(self, backend: TorchBackend, locked: int) -> None:
        super().__init__(locked)
        self._backend = backend
        self._unreported = 0
        self._was_unused = not backend.is_in_use
        self._peaks: dict[int, int] = {}
        self._changes: dict[int, int] = {}
        self._blocks = PoolWindow()
        self._begin()

    def _begin(self) -> None:
        self._start = self._backend.pools()
        self._backend.torch.restart_peaks()

    def _end(self) -> None:
        for device, pool in self._backend.pools().items():
            start, earlier = self._start.get(device, Pool()), self._changes.get(device, 0)
            highest = max(pool.peak, pool.live)
            self._peaks[device] = max(self._peaks.get(device, 0), earlier + highest - start.live)
            self._changes[device] = earlier + pool.live - start.live
        self._unreported = max(self._unreported, self._backend.torch.unreported_rise())

    def pause(self) -> None:
        super().pause()
        self._end()
        self._blocks.pause()

    def resume(self) -> None:
        super().resume()
        self._begin()
        self._blocks.resume()

    def figures_if_unused(self) -> DeviceFigures | None:
        return UNTOUCHED if self._was_unused and not self._backend.is_in_use else None

    def finish_if_idle(self, locked: int) -> DeviceFigures | None:
        return None if self.stayed() else self.finish(locked, lambda frames: None)

    def stayed(self) -> int:
        now, start = (
            sum(pool.live for pool in pools.values()) for pools in (self._backend.pools(), self._start)
        )
        return max(sum(self._changes.values()) + now - start, 0)

    def started_runtime(self) -> bool:
        return self._was_unused and self._backend.is_in_use

    def finish(self, locked: int, locate: Callable[[Frames], Place | None]) -> DeviceFigures:
        self._end()
        figures, (log, left) = super().finish(locked, locate), self._blocks.close()
        workspaces = self._backend.torch.new_workspaces() if sum(self._changes.values()) > 0 else {}
        peak, change = (sum(own.values()) - sum(workspaces.values()) for own in (self._peaks, self._changes))
        if self._unreported > peak + PEAK_ACCURACY:
            figures = replace(figures, lower_bounds={"gpu_peak": UNREPORTED_PEAK})
        if peak <= 0 and not change:
            return replace(figures, gpu_peak=0)
        usage = replace(
            figures.usage or DeviceUsage(),
            gpu_retained=max(change, 0),
            gpu_released=max(-change, 0),
            gpu_live_peak=max(peak, 0),
            gpu_live_retained=max(change, 0),
            gpu_warmup=sum(workspaces.values()),
            cards=tuple(Card(n, size, max(self._changes[n], 0)) for n, size in self._peaks.items() if size),
        )
        evidence = DeviceEvidence(log, left, frozenset(workspaces))
        return replace(figures, gpu_peak=max(peak, 0), usage=usage, evidence=evidence)
