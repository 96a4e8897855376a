"""Pinned and GPU memory around a test."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from .._attribution.stack import Stack
from .._records.device import DeviceUsage
from .._records.place import Place

Levels = tuple[int | None, int | None]  # absolute pinned and GPU bytes


@dataclass(frozen=True, slots=True)
class DeviceFigures:
    pinned_peak: int | None = None
    gpu_peak: int | None = None
    usage: DeviceUsage | None = None
    unmeasured: dict[str, str] = field(default_factory=dict)
    started_cuda: bool = False  # the context was made in this window, so host memory that stays is warm-up
    readbacks: frozenset[Stack] = frozenset()  # where the driver really copied from the device to the host


class DeviceWindow:
    """One test or wide fixture. A window is paused while a nested one is open."""

    def sample(self, locked: int, stack: Callable[[], Stack]) -> Levels:
        """Called on each of the sampler's ticks. `locked` is VmLck; `stack` gives the test's stack."""
        return None, None

    def pause(self) -> None:
        """What happens until `resume` is not this window's."""

    def resume(self) -> None:
        """Go on from the present levels."""

    def stayed(self) -> int:
        """Pinned and device bytes above the start, so that the meter knows whether to collect garbage."""
        return 0

    def finish(self, locked: int, locate: Callable[[Stack], Place | None]) -> DeviceFigures:
        """Called after teardown and settling."""
        return DeviceFigures()


class DeviceMeter:
    def __init__(self, *, trace_driver: bool) -> None:
        self._trace_driver = trace_driver

    def levels(self, locked: int) -> Levels:
        """For snapshots, with or without an open window."""
        return None, None

    def open(self, locked: int, *, trace_driver: bool) -> DeviceWindow:
        """`trace_driver`: this test has a budget that needs the driver's events."""
        return DeviceWindow()

    def unmeasured(self) -> dict[str, str]:
        """Reasons that hold for the whole run, under "pinned", "gpu" and "cuda"."""
        return {}

    def machine(self) -> dict[str, str]:
        """The cards and the driver."""
        return {}

    def close(self) -> None:
        """Undo every change to the process."""
