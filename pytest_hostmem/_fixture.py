"""What the `hostmem` fixture gives a test."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _regions
from ._host import system

if TYPE_CHECKING:
    from ._devices.meter import DeviceMeter
    from ._host.process import ProcessProbe


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Bytes at one moment, or `None` where not measured. Subtract two for the change between them."""

    rss: int | None
    host: int | None
    pinned: int | None
    gpu: int | None

    def __sub__(self, earlier: Snapshot) -> Snapshot:
        pairs = ((getattr(self, name), getattr(earlier, name)) for name in ("rss", "host", "pinned", "gpu"))
        return Snapshot(*(None if new is None or old is None else new - old for new, old in pairs))


class HostMem:
    """The `hostmem` fixture."""

    region = _regions.region

    def __init__(self, snapshot: Callable[[], Snapshot], budget: Callable[[dict[str, Any]], None]) -> None:
        self._snapshot = snapshot
        self._budget = budget

    def snapshot(self) -> Snapshot:
        """The memory in use now. It is measured with or without --hostmem."""
        return self._snapshot()

    def budget(self, **keys: Any) -> None:
        """Takes the marker's keys, for sizes that only the test's body knows."""
        __tracebackhide__ = True
        self._budget(keys)


@functools.cache
def _process_of(pid: int) -> ProcessProbe:
    from ._host.process import open_process

    return open_process()


@functools.cache
def _idle_device() -> DeviceMeter:
    from ._devices.meter import DeviceMeter

    return DeviceMeter(trace_driver=False)


def take_snapshot(device: DeviceMeter | None = None) -> Snapshot:
    from ._host.signals import Hold

    with Hold():  # or a TimeoutError from a signal handler would be caught below as an OSError
        device = device or _idle_device()
        try:
            reading = _process_of(system.getpid()).read()
        except OSError:
            return Snapshot(None, None, None, None)
        return Snapshot(reading.rss, reading.host, *device.levels(reading.locked))
