"""Questions to the CUDA driver that neither initialise it nor create a context.

The names from ctypes are bound here, where a test's mock does not reach.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from ctypes import addressof, byref, c_int, c_uint, c_uint64, c_void_p, create_string_buffer

from ..._host.libraries import NativeLibrary
from ..backend import Unavailable

LIBRARY = "libcuda.so.1"
_HOST = 1  # CUmemorytype
_MEMORY_TYPE, _RANGE_START, _RANGE_SIZE = 2, 11, 12  # CUpointer_attribute
_POOL_RESERVED = 5  # CUmemPool_attribute
_GRAPHS_RESERVED = 2  # CUgraphMem_attribute
_UUID = struct.Struct("4s2s2s2s6s")


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Driver:
    def __init__(self) -> None:
        try:
            self._library = NativeLibrary(LIBRARY)
        except OSError:
            raise Unavailable(f"the NVIDIA driver cannot be used: {LIBRARY} could not be loaded") from None

    def device_count(self) -> int:
        """The visible devices; 0 until somebody has initialised the driver."""
        count = c_int()
        return count.value if self._library.cuDeviceGetCount(byref(count)) == 0 else 0

    def active_devices(self) -> list[int]:
        """The devices with a primary context, which is the one that the CUDA runtime uses."""
        return [device for device in range(self.device_count()) if self._is_active(device)]

    def _is_active(self, device: int) -> bool:
        flags, active = c_uint(), c_int()
        self._library.cuDevicePrimaryCtxGetState(device, byref(flags), byref(active))
        return bool(active.value)

    def uuid(self, device: int) -> str:
        """The UUID as NVML spells it after its prefix. For a MIG slice, only the `_v2` call gives the slice's own."""
        raw = create_string_buffer(16)
        getattr(self._library, "cuDeviceGetUuid_v2", self._library.cuDeviceGetUuid)(raw, device)
        return "-".join(part.hex() for part in _UUID.unpack(raw.raw))

    def pinned_size_at(self, address: int) -> int:
        """The size of the pinned block that starts there, or 0."""
        answers = (c_uint64 * 3)()
        slots = (c_void_p * 3)(*(addressof(answers) + 8 * index for index in range(3)))
        attributes = (c_int * 3)(_MEMORY_TYPE, _RANGE_START, _RANGE_SIZE)
        self._library.cuPointerGetAttributes(3, attributes, slots, c_uint64(address))
        return answers[2] if answers[:2] == [_HOST, address] else 0

    def in_pools(self, pools: Iterable[int], devices: Iterable[int]) -> int:
        """What the driver's own pools have taken, in use or not. Each device has one for graphs' allocations."""
        sizes = []
        for pool in pools:
            sizes.append(c_uint64())
            self._library.cuMemPoolGetAttribute(c_void_p(pool), _POOL_RESERVED, byref(sizes[-1]))
        for device in devices:
            sizes.append(c_uint64())
            self._library.cuDeviceGetGraphMemAttribute(device, _GRAPHS_RESERVED, byref(sizes[-1]))
        return sum(size.value for size in sizes)
