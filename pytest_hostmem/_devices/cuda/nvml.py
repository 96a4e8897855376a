"""What the driver charges on each GPU, from NVML."""

from __future__ import annotations

import array
import functools
import glob
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Sequence
from ctypes import c_void_p, cast
from typing import Any

from ..._host.generations import hidden_from_collector
from ..._host.libraries import NativeLibrary
from ..._host.system import getpid, read_bytes
from ..._model.device import NO_CARD
from ..backend import Unavailable

_LIBRARY = "libnvidia-ml.so.1"
_SIGNS_OF_A_DRIVER = ("/dev/nvidiactl", "/proc/driver/nvidia/version", "/dev/dxg")  # the last on WSL


def has_driver() -> bool:
    return sys.platform == "linux" and any(map(os.path.exists, _SIGNS_OF_A_DRIVER))


def _looks_usable() -> bool:
    """A card may be opened, and NVML's library is of the kernel module's version."""
    try:
        NativeLibrary(_LIBRARY)
        module = read_bytes("/proc/driver/nvidia/version").split()
        library = re.search(rb"libnvidia-ml\.so\.(\d+\.[\d.]+)", read_bytes("/proc/self/maps"))
    except OSError:
        return False
    has_card = any(os.access(card, os.R_OK | os.W_OK) for card in glob.glob("/dev/nvidia[0-9]*"))
    return has_card and library is not None and library[1] in module


@functools.cache
def _own_pynvml() -> Any:
    """A second copy of the module. Its functions call each other by name, so a mock of any would get our calls."""
    try:
        path = importlib.metadata.distribution("nvidia-ml-py").locate_file("pynvml.py")
    except importlib.metadata.PackageNotFoundError:
        raise Unavailable("the package nvidia-ml-py is not installed") from None
    spec = importlib.util.spec_from_file_location(f"{__package__}._pynvml", str(path))
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # it looks itself up there
    with hidden_from_collector():
        spec.loader.exec_module(module)
    return module


class Nvml:
    def __init__(self) -> None:
        self._api = _own_pynvml()
        self._devices: dict[str, object] = {}
        if not _looks_usable():
            self.start()  # to learn why not

    def start(self) -> None:
        """It leaves a thread for good, and so a warning at each fork. That can wait until CUDA has done the same."""
        pynvml = self._api
        if self._devices:
            return
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise Unavailable(f"the NVIDIA driver cannot be used: {error}") from None
        for index in range(count):
            try:
                device = pynvml.nvmlDeviceGetHandleByIndex(index)
                self._devices[_text(pynvml.nvmlDeviceGetUUID(device))] = device
            except pynvml.NVMLError:  # a card that this container may not open
                continue
        if not self._devices:
            raise Unavailable(NO_CARD)

    def process_bytes(self, uuids: Collection[str]) -> int | None:
        """None if NVML does not list this process, as in a container with process ids of its own."""
        pid = getpid()
        try:
            charged = [
                process.usedGpuMemory
                for device in self._chosen(uuids)
                for process in self._api.nvmlDeviceGetComputeRunningProcesses(device)
                if process.pid == pid
            ]
        except self._api.NVMLError:
            return None
        return None if not charged or None in charged else sum(charged)

    def bytes_by_card(self, uuids: Sequence[str]) -> tuple[int | None, ...]:
        """This process's, in the order of the visible devices."""
        return tuple(self.process_bytes([uuid]) if uuid in self._devices else None for uuid in uuids)

    def device_bytes(self, uuids: Collection[str]) -> int | None:
        """All processes together."""
        try:
            return sum(self._api.nvmlDeviceGetMemoryInfo(device).used for device in self._chosen(uuids))
        except self._api.NVMLError:
            return None

    def addresses(self, uuids: Collection[str]) -> tuple[int, bytes] | None:
        """Of the function that lists a card's processes, and of the cards, for polling them from C."""
        try:
            function = self._api.nvmlLib.nvmlDeviceGetComputeRunningProcesses_v3
            return _address_of(function), array.array("Q", map(_address_of, self._chosen(uuids))).tobytes()
        except (AttributeError, ValueError):
            return None

    def _chosen(self, uuids: Collection[str]) -> list[object]:
        """Every card where none matches: a MIG slice has an id of its own."""
        return [self._devices[uuid] for uuid in uuids if uuid in self._devices] or [*self._devices.values()]

    def machine(self) -> dict[str, str]:
        if not self._devices:
            return {}
        try:
            names = [_text(self._api.nvmlDeviceGetName(device)) for device in self._devices.values()]
            driver = _text(self._api.nvmlSystemGetDriverVersion())
        except self._api.NVMLError:
            return {}
        cards = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
        return {"gpu": cards, "gpu_driver": driver}


def _address_of(pointer: Any) -> int:
    return cast(pointer, c_void_p).value or 0


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
