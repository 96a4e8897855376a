"""What a back end for one kind of device offers."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple, Protocol

from .._host.system import read_bytes
from .._model.capture import DeviceFigures
from .._model.device import DeviceUsage
from .._model.place import Place
from .._model.retained import RetainedMemory
from .._model.stack import Frames

DeviceLevels = tuple[int | None, int | None]  # absolute pinned and GPU bytes
Locate = Callable[[Frames], Place | None]

HAS_LOCKED = sys.platform == "linux"


class Unavailable(Exception):
    """A source cannot be used here. The message is the one line that the report shows."""


class DeviceNeeds(NamedTuple):
    calls: bool = False  # a budget counts the driver's calls
    levels: bool = False  # a budget is on GPU or pinned memory, so no call may be missed


_NOTHING_LOCKED = DeviceFigures(pinned_peak=0)
UNTOUCHED = DeviceFigures(pinned_peak=0, gpu_peak=0)
NOTHING_RETAINED = RetainedMemory()


def _locked_now() -> int:
    _, found, rest = read_bytes("/proc/self/status").partition(b"\nVmLck:") if HAS_LOCKED else (b"",) * 3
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
        return (locked if HAS_LOCKED else None), None

    def pause(self) -> None:
        """Stops counting. What happens until `resume` is not this window's."""
        self._paused_at = _locked_now()
        self._locked_peak = max(self._locked_peak, self._paused_at - self._locked_base)

    def resume(self) -> None:
        """Go on from the present levels."""
        if self._paused_at is not None:
            self._locked_base += _locked_now() - self._paused_at
            self._paused_at = None

    def figures_if_unused(self) -> DeviceFigures | None:
        """The figures if the device has not been used so far. This ignores `mlock`, and leaves the window open."""
        return _NOTHING_LOCKED

    def finish_if_idle(self, locked: int, locate: Locate) -> DeviceFigures | None:
        """Finishes a window in which no host memory moved. After `None` the window is still open."""
        return (
            _NOTHING_LOCKED if HAS_LOCKED and not self._locked_peak and locked == self._locked_base else None
        )

    def settle(self) -> None:
        """Called after teardown, before anybody asks what has stayed."""

    def started_runtime(self) -> bool:
        """Whether the window started the device's runtime, whose host memory is warm-up."""
        return False

    def pinned_cache(self) -> int:
        """How much the free cache of the pinned pools has grown. It is host memory too."""
        return 0

    def finish(self, locked: int, locate: Locate, retained: RetainedMemory) -> DeviceFigures:
        """`retained` is what the cohorts say of the window, for every kind of memory."""
        if not HAS_LOCKED:
            return DeviceFigures()
        change = locked - self._locked_base
        peak = max(self._locked_peak, change)
        if not peak and not change:
            return _NOTHING_LOCKED
        return DeviceFigures(
            peak, usage=DeviceUsage(pinned_retained=max(change, 0), pinned_released=max(-change, 0))
        )


class DeviceBackend(Protocol):
    """Its constructor detects the device, and raises Unavailable if there is none. It never starts a runtime."""

    def __init__(self, *, trace_driver: bool) -> None: ...

    @property
    def is_in_use(self) -> bool: ...

    def levels(self, locked: int) -> DeviceLevels:
        """For snapshots, with or without an open window."""

    def open(self, locked: int, needs: DeviceNeeds) -> DeviceWindow:
        """A `LedgerWindow`, if the device's blocks reach the ledger."""

    def unmeasured(self) -> dict[str, str]:
        """Reasons that hold for the whole run: under "pinned" and "gpu", and under "cuda" for the driver's events."""

    def machine(self) -> dict[str, str]:
        """The cards and the driver."""

    def close(self) -> None: ...
