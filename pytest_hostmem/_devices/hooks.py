"""Puts the ledger's hooks in place. A library keeps the functions that it has got, so this cannot be too early."""

from __future__ import annotations

import atexit
import functools

from .._host.tracker import obstacle_to_hooks, reads_frames_rightly
from .._native import core


@functools.cache
def hook_devices() -> str | None:
    """Installs the hooks, and returns the reason if it could not."""
    if reason := obstacle_to_hooks():
        return reason
    if not core.is_on():
        core.reset(-1)  # the tables become this process's
    core.read_device_stacks(reads_frames_rightly())
    # No thread may read frames while the interpreter frees them.
    atexit.register(core.read_device_stacks, False)
    return core.hook_devices()
