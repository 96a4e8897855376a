"""Picks the back end for this machine's devices."""

from __future__ import annotations

from collections.abc import Iterator

from .._host.generations import hidden_from_collector
from .._model.device import NO_DRIVER, NOT_LINUX
from .backend import (
    HAS_LOCKED,
    NOTHING_RETAINED,
    DeviceBackend,
    DeviceLevels,
    DeviceNeeds,
    DeviceWindow,
    Unavailable,
)
from .early import has_driver


def _backends() -> Iterator[type[DeviceBackend]]:
    """The back ends to try. The first that does not refuse is used."""
    if has_driver():  # spares other machines the imports
        with hidden_from_collector():
            from .cuda.backend import Cuda

        yield Cuda
    from .rocm import Rocm

    yield Rocm


class DeviceMeter:
    def __init__(self, *, trace_driver: bool) -> None:
        self.backend: DeviceBackend | None = None
        self._wants_events = trace_driver
        self._unused: tuple[DeviceWindow, int, DeviceNeeds] | None = None  # with how it was opened
        self._reasons = [] if has_driver() else [NO_DRIVER if HAS_LOCKED else NOT_LINUX]
        for backend in _backends():
            try:
                self.backend = backend(trace_driver=trace_driver)
                break
            except Unavailable as error:
                self._reasons.append(str(error))
            except Exception as error:  # it must not cost the host's figures
                self._reasons.append(f"reading the GPU failed: {type(error).__name__}: {error}")

    @property
    def is_in_use(self) -> bool:
        return self.backend is not None and self.backend.is_in_use

    def levels(self, locked: int) -> DeviceLevels:
        return self.backend.levels(locked) if self.backend else (locked if HAS_LOCKED else None, None)

    def open(self, locked: int, needs: DeviceNeeds) -> DeviceWindow:
        if self._unused:
            (window, base, _), self._unused = self._unused, None
            window.finish(base, lambda frames: None, NOTHING_RETAINED)
        self._wants_events |= needs.calls
        return self.backend.open(locked, needs) if self.backend else DeviceWindow(locked)

    def open_unused(self, locked: int, needs: DeviceNeeds) -> DeviceWindow | None:
        """While nobody uses the device, one window serves test after test, until `open` or `give_away` is called."""
        if self.backend and self.backend.is_in_use:
            return None
        if self._unused is None or self._unused[1:] != (locked, needs):
            self._unused = self.open(locked, needs), locked, needs
        return self._unused[0]

    def give_away(self, window: DeviceWindow) -> None:
        """Stops sharing this window between tests, since its test is about to pause or finish it."""
        if self._unused and self._unused[0] is window:
            self._unused = None

    def unmeasured(self) -> dict[str, str]:
        if self.backend:
            return self.backend.unmeasured()
        reasons = dict.fromkeys(["gpu", "cuda"] if self._wants_events else ["gpu"], self._reasons[0])
        return reasons if HAS_LOCKED else {"pinned": "pinned memory is measured on Linux only", **reasons}

    def machine(self) -> dict[str, str]:
        return self.backend.machine() if self.backend else {}

    def close(self) -> None:
        if self.backend:
            self.backend.close()
