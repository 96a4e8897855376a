"""What the driver charges on each GPU, from NVML."""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from ..._host.generations import hidden_from_collector
from ..._host.libraries import NativeLibrary
from ..._host.system import getpid, read_bytes
from ..._model.device import NO_CARD
from ..backend import Unavailable

_LIBRARY = "libnvidia-ml.so.1"


def _looks_usable() -> bool:
    """Whether a card may be opened, and NVML's library has the kernel module's version."""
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
    """A private copy of pynvml. Its functions call each other by name, so a test's mock of any would get our calls."""
    path = importlib.metadata.distribution("nvidia-ml-py").locate_file("pynvml.py")
    spec = importlib.util.spec_from_file_location(f"{__package__}._pynvml", str(path))
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # it looks itself up there
    with hidden_from_collector():
        spec.loader.exec_module(module)
    return module


class Nvml:
    """NVML, which may be missing or tell nothing, as on an integrated GPU.

    Raises Unavailable if it knows of no card.
    """

    def __init__(self) -> None:
        self._api: Any = None
        self._devices: dict[str, object] = {}  # the whole cards, by their UUIDs
        self._is_started = False
        if not _looks_usable() and self.start() and not self._devices:
            raise Unavailable(NO_CARD)

    def start(self) -> bool:
        """Starts NVML.

        This waits until CUDA has started, since either leaves a thread for good, and so a warning at each fork.
        """
        if not self._is_started:
            self._is_started = True
            with contextlib.suppress(Exception):
                pynvml = _own_pynvml()
                pynvml.nvmlInit()
                for index in range(pynvml.nvmlDeviceGetCount()):
                    with contextlib.suppress(pynvml.NVMLError):  # a card that this container may not open
                        device = pynvml.nvmlDeviceGetHandleByIndex(index)
                        self._devices[_text(pynvml.nvmlDeviceGetUUID(device))] = device
                self._api = pynvml
        return self._api is not None

    def process_bytes(self, uuids: Iterable[str]) -> int | None:
        """This process's GPU memory.

        It is `None` if NVML does not list the process, as in a container with its own process ids.
        """
        if not self.start():
            return None
        pid = getpid()
        try:
            charged = [
                process.usedGpuMemory
                for device in map(self._device, uuids)
                for process in self._api.nvmlDeviceGetComputeRunningProcesses(device)
                if process.pid == pid
            ]
        except self._api.NVMLError:
            return None
        return None if not charged or None in charged else sum(charged)

    def _device(self, uuid: str) -> object:
        """The device's handle.

        A MIG slice needs its own, since its card lists processes only to a privileged caller.
        """
        return self._devices.get(f"GPU-{uuid}") or self._api.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")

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


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
