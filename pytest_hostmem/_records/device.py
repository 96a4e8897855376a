"""What a test did with pinned and GPU memory."""

from __future__ import annotations

from dataclasses import dataclass

from .place import Place


@dataclass(frozen=True, slots=True)
class DriverCalls:
    """The driver calls of one kind that one line made."""

    # pinned_allocation, pinned_registration, device_allocation, device_free,
    # device_to_host, host_to_device or device_to_device
    kind: str
    count: int
    bytes: int
    pageable: bool | None = None  # for copies that touch the host
    site: Place | None = None
    approximate: bool = False  # the line comes from matching times, not from the call's own stack


@dataclass(frozen=True, slots=True)
class DeviceUsage:
    gpu_retained: int | None = None
    pinned_retained: int | None = None
    pinned_allocations: int | None = None
    pageable_readback: int | None = None
    calls: tuple[DriverCalls, ...] = ()
