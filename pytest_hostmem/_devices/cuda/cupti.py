"""Finds CUPTI and subscribes the C callback to the driver's memory calls."""

from __future__ import annotations

import ctypes
import glob
import os
import re
import sys
from collections.abc import Iterator

from ..._host.lookout import BELL
from ..._host.system import read_bytes
from . import Unavailable
from .driver import Driver
from .events import Event

_DRIVER_DOMAIN = 1
_ALREADY_SUBSCRIBED = 39
_NO_EXTENSION = (
    "pytest-hostmem was installed without its C extension: "
    "reinstall it where a C compiler and Python's headers are present"
)
_NO_CUPTI = "libcupti was not found: install nvidia-cuda-cupti for your CUDA version, or set CUDA_HOME"


class Cupti:
    """Raises Unavailable where tracing cannot work."""

    def __init__(self) -> None:
        try:
            from . import _event_buffer
        except ImportError:
            raise Unavailable(_NO_EXTENSION) from None
        self._library = _load_library()
        callback = _event_buffer.arm(Driver().pointer_query_address, ctypes.addressof(BELL))
        self._callback = ctypes.c_void_p(callback)
        self._subscriber: ctypes.c_void_p | None = None
        self._buffer = _event_buffer
        self.should_drain = _event_buffer.should_drain
        self.foreign_call_running = _event_buffer.foreign_call_running
        self.set_test_thread = _event_buffer.set_test_thread

    def subscribe(self) -> None:
        if self._subscriber is not None:
            return
        subscriber = ctypes.c_void_p()
        result = self._library.cuptiSubscribe(ctypes.byref(subscriber), self._callback, None)
        if result == _ALREADY_SUBSCRIBED:
            raise Unavailable("a profiler holds CUPTI, which takes one subscriber")
        if result != 0:
            raise Unavailable(f"CUPTI refused to trace: {self._name_of(result)}")
        self._subscriber = subscriber
        # An older CUPTI rejects the ids of functions that are newer than it.
        results = [
            self._library.cuptiEnableCallback(1, subscriber, _DRIVER_DOMAIN, callback_id)
            for callback_id in self._buffer.callback_ids()
        ]
        if all(results):
            self.unsubscribe()
            raise Unavailable(f"CUPTI refused to trace: {self._name_of(results[0])}")

    def unsubscribe(self) -> None:
        subscriber, self._subscriber = self._subscriber, None
        if subscriber is not None:
            self._library.cuptiUnsubscribe(subscriber)

    def drain(self) -> tuple[list[Event], int]:
        """The calls since the last time, and how many of them found the buffer full."""
        rows, dropped = self._buffer.drain()
        return list(map(Event._make, rows)), dropped

    def _name_of(self, result: int) -> str:
        name = ctypes.c_char_p()
        self._library.cuptiGetResultString(result, ctypes.byref(name))
        return name.value.decode() if name.value else f"error {result}"


def _load_library() -> ctypes.CDLL:
    for candidate in _candidates():
        try:
            library = ctypes.CDLL(candidate)
        except OSError:
            continue
        if hasattr(library, "cuptiSubscribe"):
            return library
    raise Unavailable(_NO_CUPTI)


def _candidates() -> Iterator[str]:
    """The frameworks' copy comes first: one that is imported later binds to whichever is loaded."""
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
