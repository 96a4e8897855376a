"""What can be known where nothing can be hooked: torch's own counts, which are the tests' and are never reset."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from .._model.capture import DeviceFigures
from .._model.device import DeviceUsage
from .._model.retained import RetainedMemory
from .backend import NOTHING_RETAINED, DeviceWindow, Locate
from .frameworks import imported


class Counts(NamedTuple):
    """torch's counts for all cards together."""

    live: int = 0
    peak: int = 0
    reserved: int = 0


def read_counts() -> Counts:
    torch = imported("torch")
    if torch is None or not torch.cuda._initialized:
        return Counts()
    cards = [torch._C._cuda_memoryStats(card) for card in range(torch._C._cuda_getDeviceCount())]
    names = (("allocated_bytes", "current"), ("allocated_bytes", "peak"), ("reserved_bytes", "current"))
    return Counts(*(sum(card[kind]["all"][which] for card in cards) for kind, which in names))


class StatisticsWindow(DeviceWindow):
    """A window on torch's counts alone.

    They are lower bounds, so they can break a budget but never prove that it held.
    """

    def __init__(self, locked: int, reason: str) -> None:
        super().__init__(locked)
        self._reason = f"only torch's own counts are seen, since {reason}"
        self._start: Counts | None = read_counts()
        self._peak = self._change = 0

    def _end(self) -> None:
        start, end, self._start = self._start, read_counts(), None
        if start is not None:
            highest = end.peak if end.peak > start.peak else end.live
            self._peak = max(self._peak, self._change + highest - start.live)
            self._change += end.live - start.live

    def pause(self) -> None:
        super().pause()
        self._end()

    def resume(self) -> None:
        super().resume()
        self._start = self._start or read_counts()

    def figures_if_unused(self) -> DeviceFigures | None:
        return None

    def finish_if_idle(self, locked: int, locate: Locate) -> DeviceFigures | None:
        is_idle = self._start == read_counts() and not self._change
        return self.finish(locked, locate, NOTHING_RETAINED) if is_idle else None

    def finish(self, locked: int, locate: Locate, retained: RetainedMemory) -> DeviceFigures:
        self._end()
        figures, stayed = super().finish(locked, locate, retained), max(self._change, 0)
        usage = replace(
            figures.usage or DeviceUsage(),
            gpu_retained=stayed,
            gpu_released=stayed - self._change,
            gpu_live_peak=self._peak,
            gpu_live_retained=stayed,
        )
        bounds = dict.fromkeys(("gpu_peak", "gpu_retained", "pinned"), self._reason)
        return replace(figures, gpu_peak=self._peak, usage=usage, lower_bounds=bounds)
