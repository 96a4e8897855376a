"""What a test did with pinned and GPU memory."""

from __future__ import annotations

from .frozen import frozen
from .place import Place, Site

# The reasons for a missing figure that mean that the machine has no such device.
NO_DRIVER = "no NVIDIA driver found"
NO_CARD = "the NVIDIA driver shows no GPU"
NOT_LINUX = "GPU memory is measured on Linux only"


@frozen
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
    after_copies: int = 0  # page-locking calls with a transfer since the one before: made on the fly


@frozen
class Unreleased:
    """Device memory that the program unmapped and released, and that a second reference keeps."""

    reference: str  # "retained" by cuMemRetainAllocationHandle, or "exported" as a file descriptor
    count: int
    bytes: int
    site: Place | None = None  # who took the reference
    allocated_at: Place | None = None
    approximate: bool = False


@frozen
class Card:
    """One GPU's share of a test's figures."""

    index: int  # among the visible devices
    live_peak: int  # of the blocks in use
    live_retained: int = 0
    rise: int | None = None  # the most that its blocks from the driver rose, with the pools' cache


@frozen
class DeviceUsage:
    gpu_retained: int | None = None
    pinned_retained: int | None = None  # None where a pool does not tell live bytes from cache
    pinned_allocations: int | None = None
    pageable_readback: int | None = None
    calls: tuple[DriverCalls, ...] = ()

    gpu_released: int = 0  # how far GPU memory ended below its level at the start
    pinned_released: int = 0
    gpu_live_peak: int = 0  # of the blocks in use: a pool's without its cache, and any other library's
    gpu_live_retained: int = 0
    gpu_in_children: int = 0  # the part of `gpu_retained` that child processes have
    gpu_collected: int = 0  # tensors that only the garbage collector freed
    gpu_warmup: int = 0  # the context, kernels, libraries' handles and JAX's preallocation
    gpu_remainder: int | None = None  # how far the driver's figure moved beyond its blocks, with warm-up
    gpu_device_wide: int | None = None  # in older runs: the most that all processes held
    pinned_cached: int = 0  # how much the free cache of the frameworks' pinned pools grew
    pinned_rounded: int = 0  # the part of the peak in those pools, whose blocks are powers of two
    pinned_asked: int | None = None  # the bytes requested, before rounding made them `pinned_rounded`
    kept_calls: tuple[DriverCalls, ...] = ()  # allocations outside the frameworks' pools that stayed
    unreleased: tuple[Unreleased, ...] = ()
    dropped_calls: int = 0  # counted, but without a line: the buffer was full
    cards: tuple[Card, ...] = ()
    kept_sites: tuple[Site, ...] = ()  # who allocated the tensors that stayed on the GPU
