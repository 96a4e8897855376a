"""What the driver holds for this process beyond the ledger: contexts, kernels, streams and graphs."""

from __future__ import annotations

import array
import contextlib
import re
from dataclasses import dataclass
from typing import NamedTuple

from ..._host.device_levels import Levels
from ..._host.procfs import read_bytes
from ..._model.accuracy import TRACKER_ACCURACY
from ..._model.lifetimes import DRIVERS_FIRST_USE
from ..._model.retained import RetainedMemory
from ..._model.sizes import KiB, MiB
from ..._native import core
from .driver import Driver
from .nvml import Nvml

_NEW_CODE = 64 * KiB
_BOOKKEEPING = 4 * MiB  # streams, events and small kernels take a page or two now and then


class CardReading(NamedTuple):
    is_initialised: bool = False
    contexts: int = 0
    remainder: int | None = 0  # None where NVML does not tell this process's figure
    unlisted: int = 0  # what NVML counts beyond the driver's blocks, also in the driver's own pools
    code: int = (
        0  # the resident pages of files, which rise when a kernel or a library runs for the first time
    )


BEFORE_CUDA = CardReading()


def read_card(driver: Driver, nvml: Nvml, levels: Levels, *, sees_the_driver: bool) -> CardReading:
    """Reads the card.

    A remainder needs the driver's calls: else caches would count in it, and a known pool may be gone.
    """
    if not (count := driver.device_count()):
        return BEFORE_CUDA
    devices = driver.active_devices()
    total = nvml.process_bytes(list(map(driver.uuid, range(count))))
    if total is None or not sees_the_driver:
        return CardReading(True, len(devices), None if devices else 0)
    pools = core.pools_of_driver()
    in_pools = 0 if pools is None else driver.in_pools(array.array("Q", pools), devices)
    contexts = max(len(devices), 1)  # NVML also sees those that are not primary
    return CardReading(True, contexts, total - levels.charged - in_pools, total - levels.gpu.taken, _code())


def _code() -> int:
    with contextlib.suppress(OSError):  # a test may have used up the descriptors
        if match := re.search(rb"RssFile:\s+(\d+)", read_bytes("/proc/self/status")):
            return int(match[1]) * KiB
    return 0


@dataclass(slots=True)
class Remainder:
    """How the remainder has moved over the stretches of a window."""

    change: int | None = 0
    warmup: int = 0  # the part of that which came with a context, with new code, or with a first use
    has_started: bool = False

    def add(self, start: CardReading, end: CardReading) -> None:
        has_started = end.is_initialised > start.is_initialised or end.contexts > start.contexts
        self.has_started |= has_started
        if self.change is None or start.remainder is None or end.remainder is None:
            self.change = None
            return
        step = end.remainder - start.remainder
        self.change += step
        if has_started or end.code - start.code >= _NEW_CODE or step <= _BOOKKEEPING:
            self.warmup += max(step, 0)

    def note_first_uses(self, retained: RetainedMemory) -> None:
        """The driver's first use of a path takes memory on both sides, as when torch makes its pool of streams."""
        on_host = sum(size for site, size in retained.warmup if site.library == DRIVERS_FIRST_USE)
        if on_host >= TRACKER_ACCURACY:
            self.warmup += max(self.kept, 0)

    @property
    def kept(self) -> int:
        """The change without warm-up; negative if it has fallen."""
        return 0 if self.change is None else self.change - self.warmup
