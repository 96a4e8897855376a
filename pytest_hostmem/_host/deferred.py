"""JAX's threads let go of a call's inputs after it has returned, and leave the last step to its next call."""

from __future__ import annotations

import contextlib
import os
import sys

from . import system

_PATIENCE = 0.05  # seconds; one of the test's own threads may never sleep


def drop_deferred_references() -> None:
    """Has JAX drop them now.

    Any collection would do so through this callback, and they would then count as garbage.
    """
    jax = sys.modules.get("jax._src.lib")
    if jax is not None and (drop := vars(jax).get("_xla_gc_callback")):
        deadline = system.now() + _PATIENCE
        while _running_threads() > 1 and system.now() < deadline:
            os.sched_yield()
        drop()


def _running_threads() -> int:
    running = 0
    with contextlib.suppress(OSError):  # one has just ended, or there is no /proc
        for task in system.listdir("/proc/self/task"):
            running += system.read_bytes(f"/proc/self/task/{task}/stat").rpartition(b") ")[2].startswith(b"R")
    return running
