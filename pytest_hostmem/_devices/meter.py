"""Pinned and GPU memory around a test."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from .._host.system import read_bytes
from .._model.capture import DeviceFigures
from .._model.device import DeviceUsage
from .._model.place import Place
from .._model.stack import Frames
from .cuda import Unavailable
from .cuda.nvml import require_driver

if TYPE_CHECKING:
    from .cuda.backend import Cuda

DeviceLevels = tuple[int | None, int | None]  # absolute pinned and GPU bytes

_HAS_LOCKED = sys.platform == "linux"


class DeviceNeeds(NamedTuple):
    calls: bool = False  # a budget counts the driver's calls
    pinned: bool = False  # a `pinned` budget, which no cached or registered block may slip past
    retained: bool = False  # a `gpu_retained` budget, which memory that is freed but not released must break
    keep_peaks: bool = False  # the test reads torch's peak statistics, so they must not be reset


_NOTHING_LOCKED = DeviceFigures(pinned_peak=0)


def _locked_now() -> int:
    _, found, rest = read_bytes("/proc/self/status").partition(b"\nVmLck:") if _HAS_LOCKED else (b"",) * 3
    return int(rest.split(None, 1)[0]) * 1024 if found else 0


class DeviceWindow:
    """One test or wide fixture. A window is paused while a nested one is open.

    This class sees `mlock` alone, which is all there is on a machine without a GPU.
    """

    def __init__(self, locked: int) -> None:
        self._locked_base = locked
        self._locked_peak = 0
        self._paused_at: int | None = None

    def sample(self, locked: int) -> DeviceLevels:
        """Called with each poll of the host, and when the back end has woken the watcher. `locked` is VmLck."""
        if self._paused_at is None:
            self._locked_peak = max(self._locked_peak, locked - self._locked_base)
        return (locked if _HAS_LOCKED else None), None

    def pause(self) -> None:
        """What happens until `resume` is not this window's."""
        self._paused_at = _locked_now()
        self._locked_peak = max(self._locked_peak, self._paused_at - self._locked_base)

    def resume(self) -> None:
        """Go on from the present levels."""
        if self._paused_at is not None:
            self._locked_base += _locked_now() - self._paused_at
            self._paused_at = None

    def finish_if_idle(self, locked: int) -> DeviceFigures | None:
        """The short way for a window in which no host memory moved. `None` leaves it open."""
        return (
            _NOTHING_LOCKED if _HAS_LOCKED and not self._locked_peak and locked == self._locked_base else None
        )

    def stayed(self) -> int:
        """Pinned and device bytes above the start, so that the meter knows whether to collect garbage."""
        return 0

    def started_cuda(self) -> bool:
        """By the time of `stayed`. Host memory that stays from that is warm-up."""
        return False

    def pinned_cache(self) -> int:
        """How much the frameworks' pinned pools had grown at `stayed`. They are host memory too."""
        return 0

    def finish(self, locked: int, locate: Callable[[Frames], Place | None]) -> DeviceFigures:
        """Called after teardown and settling."""
        if not _HAS_LOCKED:
            return DeviceFigures()
        change = locked - self._locked_base
        peak = max(self._locked_peak, change)
        if not peak and not change:
            return _NOTHING_LOCKED
        return DeviceFigures(
            peak, usage=DeviceUsage(pinned_retained=max(change, 0), pinned_released=max(-change, 0))
        )


class DeviceMeter:
    def __init__(self, *, trace_driver: bool) -> None:
        self._trace_all = self._wants_trace = trace_driver
        self._cuda: Cuda | None = None
        self._reason: str | None = None
        try:
            require_driver()
            from .cuda.backend import Cuda

            self._cuda = Cuda(trace_whole_run=trace_driver)
        except Unavailable as error:
            self._reason = str(error)
        except Exception as error:  # it must not cost the host's figures
            self._reason = f"reading the GPU failed: {type(error).__name__}: {error}"

    @property
    def is_in_use(self) -> bool:
        return self._cuda is not None and self._cuda.monitor.latest.contexts > 0

    def levels(self, locked: int) -> DeviceLevels:
        """For snapshots, with or without an open window."""
        if self._cuda is None:
            return (locked if _HAS_LOCKED else None), None
        return self._cuda.levels(locked)

    def open(self, locked: int, needs: DeviceNeeds) -> DeviceWindow:
        self._wants_trace |= needs.calls
        if self._cuda is None:
            return DeviceWindow(locked)
        trace = self._trace_all or needs.calls or needs.pinned or needs.retained
        return self._cuda.open(locked, needs, trace=trace)

    def unmeasured(self) -> dict[str, str]:
        """Reasons that hold for the whole run, under "pinned", "gpu" and "cuda"."""
        if self._cuda is not None:
            return self._cuda.unmeasured()
        missing = ["gpu", "cuda"] if self._wants_trace else ["gpu"]
        reasons = dict.fromkeys(missing, self._reason or "")
        return reasons if _HAS_LOCKED else {"pinned": "pinned memory is measured on Linux only", **reasons}

    def machine(self) -> dict[str, str]:
        """The cards and the driver."""
        return {} if self._cuda is None else self._cuda.monitor.nvml.machine()

    def close(self) -> None:
        """Stops the polling thread and lets go of CUPTI."""
        if self._cuda is not None:
            self._cuda.close()
