"""Finds CUPTI and subscribes the C callback to the driver's memory calls.

CUPTI takes one subscriber. subscription.c gives our place up as soon as anybody else asks for it.
"""

from __future__ import annotations

import ctypes
import glob
import os
import re
import struct
import sys
from collections.abc import Iterator

from ..._host.libraries import NativeLibrary
from ..._host.stacks import stack_with
from ..._host.system import read_bytes
from ..._native import core
from ..backend import Unavailable
from .events import Event

_DRIVER_DOMAIN = 1
_ALREADY_SUBSCRIBED = 39
_EVENT = struct.Struct("5QqQ")
_NO_CUPTI = "libcupti was not found: install nvidia-cuda-cupti for your CUDA version, or set CUDA_HOME"

# These tools start the process, and attach to the driver as it is initialised. They never ask CUPTI, so we cannot
# make way for them later.
_LAUNCHERS = {
    "NSYS_PROFILING_SESSION_ID": "Nsight Systems",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR": "Nsight Compute",
    "NV_SANITIZER_INJECTION_PORT_BASE": "Compute Sanitizer",
    "CUDA_INJECTION64_PATH": "the tool in CUDA_INJECTION64_PATH",
}


def launcher_with_cupti() -> str | None:
    tools = (tool for variable, tool in _LAUNCHERS.items() if os.environ.get(variable))
    return next((f"{tool} needs CUPTI, which takes one subscriber" for tool in tools), None)


class Cupti:
    """Raises Unavailable where tracing cannot work."""

    def __init__(self) -> None:
        if reason := launcher_with_cupti():
            raise Unavailable(reason)
        self._library = _load_library()
        self._callback = ctypes.c_void_p(core.driver_callback_address())

    def subscribe(self) -> None:
        subscriber = ctypes.c_void_p()
        result = self._library.cuptiSubscribe(ctypes.byref(subscriber), self._callback, None)
        if result == _ALREADY_SUBSCRIBED:
            raise Unavailable("a profiler holds CUPTI, which takes one subscriber")
        if result != 0:
            raise Unavailable(f"CUPTI refused to trace: {self._name_of(result)}")
        # An older CUPTI rejects the ids of functions that are newer than it.
        results = [
            self._library.cuptiEnableCallback(1, subscriber, _DRIVER_DOMAIN, callback_id)
            for callback_id in core.driver_callback_ids()
        ]
        core.hold_subscription(self._library.handle, subscriber.value or 0)
        if all(results):
            self.unsubscribe()
            raise Unavailable(f"CUPTI refused to trace: {self._name_of(results[0])}")

    def unsubscribe(self) -> None:
        core.end_subscription()

    @property
    def is_subscribed(self) -> bool:
        return core.has_subscription()

    def why_given_up(self) -> str:
        if not (taker := core.subscription_taker()):
            return "CUPTI's code cannot be written to here, so tracing could not make way for a profiler"
        library = core.library_at(taker)
        name = os.path.basename(os.fsdecode(library[3])) if library else ""
        return f"a profiler{name and f', from {name},'} took over CUPTI, which takes one subscriber"

    def _name_of(self, result: int) -> str:
        name = ctypes.c_char_p()
        self._library.cuptiGetResultString(result, ctypes.byref(name))
        return name.value.decode() if name.value else f"error {result}"


def drain() -> tuple[list[Event], int]:
    """The calls since the last time, and how many of them found the buffer full."""
    rows, dropped = core.drain_driver_calls()
    events = []
    for kind, calls, size, pageable, address, detail, key in _EVENT.iter_unpack(rows):
        stack = stack_with(key)
        events.append(Event(kind, calls, size, bool(pageable), address, detail, stack.frames, stack.running))
    return events, dropped


def _load_library() -> NativeLibrary:
    for candidate in _candidates():
        try:
            library = NativeLibrary(candidate)
        except OSError:
            continue
        if hasattr(library, "cuptiSubscribe"):
            return library
    raise Unavailable(_NO_CUPTI)


def _candidates() -> Iterator[str]:
    """The copies of CUPTI to try.

    The frameworks' comes first, since one imported later binds to whichever is loaded.
    """
    yield from re.findall(r"/\S*/libcupti[^/\s]*\.so\S*", os.fsdecode(read_bytes("/proc/self/maps")))
    for folder in sys.path:
        yield from _newest_first(folder, "nvidia/*/lib")
    toolkits = (sys.prefix, os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    for toolkit in filter(None, toolkits):
        for folder in ("extras/CUPTI/lib64", "lib64", "lib"):
            yield from _newest_first(toolkit, folder)
    yield from ("libcupti.so", "libcupti.so.13", "libcupti.so.12")


def _newest_first(root: str, folder: str) -> list[str]:
    found = glob.glob(os.path.join(glob.escape(root), folder, "libcupti.so*"))
    return sorted(found, key=os.path.basename, reverse=True)
