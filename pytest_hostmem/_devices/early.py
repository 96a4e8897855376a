"""What must be done before the first conftest.py. It imports nothing more on a machine without a GPU."""

from __future__ import annotations

import contextlib
import os
import sys

# The last two are those of WSL and of Jetson.
_SIGNS_OF_A_DRIVER = ("/dev/nvidiactl", "/proc/driver/nvidia/version", "/dev/dxg", "/dev/nvmap")


def has_driver() -> bool:
    return sys.platform == "linux" and any(map(os.path.exists, _SIGNS_OF_A_DRIVER))


def hook_early() -> None:
    """Hooks the driver before any of the user's code can start CUDA. The back end reports what goes wrong here."""
    if has_driver():
        from .._host.generations import hidden_from_collector

        with contextlib.suppress(Exception), hidden_from_collector():
            from .cuda.backend import hook_the_driver

            hook_the_driver()
