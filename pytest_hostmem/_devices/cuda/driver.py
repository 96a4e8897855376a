"""Questions to the CUDA driver that neither initialise it nor create a context.

The poller asks them too, so the names from ctypes are bound here, where a test's mock does not reach.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator
from ctypes import addressof, byref, c_int, c_uint, c_uint64, c_void_p, cast, create_string_buffer
from typing import NamedTuple

from ..._host.libraries import NativeLibrary
from ..._native import core
from ..backend import Unavailable

LIBRARY = "libcuda.so.1"
_ALIGNMENT = 512  # of the blocks within a page
HOST, DEVICE = 1, 2  # CUmemorytype
_MEMORY_TYPE, _IS_MANAGED, _RANGE_START, _RANGE_SIZE = 2, 8, 11, 12  # CUpointer_attribute
_POOL_RESERVED, _POOL_USED = 5, 7  # CUmemPool_attribute
_BLOCK = struct.Struct("Q?7x2Q")
_UUID = struct.Struct("4s2s2s2s6s")


class DriverBlock(NamedTuple):
    """One allocation that the driver knows."""

    memory: int
    managed: bool
    start: int
    size: int

    @property
    def end(self) -> int:
        """Where the next one can start."""
        return round_up(self.start + self.size, _ALIGNMENT)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Driver:
    """Not thread-safe: the answers to pointer queries share one buffer."""

    def __init__(self) -> None:
        try:
            self._library = library = NativeLibrary(LIBRARY)
        except OSError:
            raise Unavailable(f"the CUDA driver's library, {LIBRARY}, could not be loaded") from None
        self._query = library.cuPointerGetAttributes
        self._query.argtypes = (c_uint, c_void_p, c_void_p, c_uint64)
        self._attributes = (c_int * 4)(_MEMORY_TYPE, _IS_MANAGED, _RANGE_START, _RANGE_SIZE)
        self._answers = (c_uint64 * 4)()
        first = addressof(self._answers)
        self._slots = (c_void_p * 4)(*range(first, first + 32, 8))

    @functools.cached_property
    def pointer_query_address(self) -> int:
        return cast(self._query, c_void_p).value or 0

    @property
    def device_count_address(self) -> int:
        return cast(self._library.cuDeviceGetCount, c_void_p).value or 0

    def device_count(self) -> int:
        """The visible devices; 0 until somebody has initialised the driver."""
        count = c_int()
        return count.value if self._library.cuDeviceGetCount(byref(count)) == 0 else 0

    def active_devices(self) -> list[int]:
        """Those with a primary context, which is the one that the CUDA runtime uses."""
        return [device for device in range(self.device_count()) if self._is_active(device)]

    def _is_active(self, device: int) -> bool:
        flags, active = c_uint(), c_int()
        self._library.cuDevicePrimaryCtxGetState(device, byref(flags), byref(active))
        return bool(active.value)

    def uuid(self, device: int) -> str:
        """As NVML spells it, which numbers the devices differently."""
        raw = create_string_buffer(16)
        self._library.cuDeviceGetUuid(raw, device)
        return "-".join(["GPU", *(part.hex() for part in _UUID.unpack(raw.raw))])

    def block_at(self, address: int) -> DriverBlock | None:
        answers = self._answers
        answers[0] = answers[1] = 0  # the driver writes only the low half of these
        if self._query(4, self._attributes, self._slots, address) != 0 or not answers[0]:
            return None
        return DriverBlock(answers[0], bool(answers[1]), answers[2], answers[3])

    def blocks_in(self, start: int, end: int, stride: int) -> list[DriverBlock]:
        """After a gap, the next block is expected at a multiple of `stride`."""
        if core:
            table = core.driver_blocks(self.pointer_query_address, start, end, _ALIGNMENT, stride)
            return list(map(functools.partial(tuple.__new__, DriverBlock), _BLOCK.iter_unpack(table)))
        blocks = []
        while start < end:
            if block := self.block_at(start):
                blocks.append(block)
            start = max(block.end, start + 1) if block else round_up(start + 1, stride)
        return blocks

    def async_pool_cache(self, device: int) -> int:
        """What cudaFreeAsync has freed and the device's pool still holds."""
        pool, reserved, used = c_void_p(), c_uint64(), c_uint64()
        if self._library.cuDeviceGetMemPool(byref(pool), device) == 0:
            self._library.cuMemPoolGetAttribute(pool, _POOL_RESERVED, byref(reserved))
            self._library.cuMemPoolGetAttribute(pool, _POOL_USED, byref(used))
        return reserved.value - used.value

    @contextlib.contextmanager
    def current(self, device: int) -> Iterator[None]:
        """Makes an active device current. Switching back with cudaSetDevice could create a context."""
        context = c_void_p()
        if self._library.cuDevicePrimaryCtxRetain(byref(context), device) != 0:
            raise RuntimeError(f"device {device} has no usable context")
        self._library.cuCtxPushCurrent_v2(context)
        try:
            yield
        finally:
            self._library.cuCtxPopCurrent_v2(byref(context))
            self._library.cuDevicePrimaryCtxRelease_v2(device)
