"""A back end that knows the frameworks' pools and nothing of the driver, for AMD's cards."""

from __future__ import annotations

import os

from .backend import DeviceLevels, DeviceNeeds, DeviceWindow, Unavailable
from .frameworks import PrivatePools
from .hooks import hook_devices
from .torch_statistics import StatisticsWindow, read_counts
from .window import LedgerWindow

_SIGNS_OF_A_CARD = ("/dev/kfd",)
_ONLY_POOLS = "on this card only the blocks of torch and CuPy are seen, and no transfers"


class Rocm:
    def __init__(self, *, trace_driver: bool) -> None:
        if not any(map(os.path.exists, _SIGNS_OF_A_CARD)):
            raise Unavailable("no ROCm driver found")
        self._private_pools = PrivatePools()

    @property
    def is_in_use(self) -> bool:
        return any(read_counts())

    def levels(self, locked: int) -> DeviceLevels:
        return locked, read_counts().reserved

    def open(self, locked: int, needs: DeviceNeeds) -> DeviceWindow:
        reason = hook_devices()
        return StatisticsWindow(locked, reason) if reason else LedgerWindow(self._private_pools, locked)

    def unmeasured(self) -> dict[str, str]:
        return {"cuda": _ONLY_POOLS}

    def machine(self) -> dict[str, str]:
        return {}

    def close(self) -> None:
        """It holds nothing."""
