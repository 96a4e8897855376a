"""Windows on a machine with an NVIDIA driver: the ledger, the remainder beyond it, and the copies where wanted."""

from __future__ import annotations

import functools
from dataclasses import replace

from ..._host.device_levels import read_levels
from ..._model.capture import DeviceEvidence, DeviceFigures
from ..._model.device import DeviceUsage
from ..._model.retained import RetainedMemory
from ..backend import UNTOUCHED, DeviceLevels, DeviceNeeds, DeviceWindow, Locate
from ..frameworks import PrivatePools
from ..hooks import hook_devices
from ..torch_statistics import StatisticsWindow
from ..window import LedgerWindow
from .account import Account, kept_calls
from .driver import Driver
from .handles import is_still_kept
from .nvml import Nvml
from .pinned_blocks import pinned_bytes
from .remainder import BEFORE_CUDA, CardReading, Remainder, read_card
from .tracer import Tracer

_TOO_LATE = (
    "CUDA was started before the plugin, so only the frameworks' blocks are seen unless the driver is traced"
)
_NOT_LISTED = "NVML does not tell this process's memory, as in some containers and on integrated GPUs"


@functools.cache
def hook_the_driver() -> bool:
    """Hooks the driver, and returns whether that was done before anybody started it."""
    return not Driver().device_count() and not hook_devices()


class Cuda:
    """What the windows of one process share. Raises Unavailable where the driver cannot be used."""

    def __init__(self, *, trace_driver: bool) -> None:
        self.driver, self.nvml = Driver(), Nvml()
        self.private_pools = PrivatePools()
        self.tracer = Tracer(whole_run=trace_driver)
        self.traced_windows = 0  # open or paused
        self.latest = BEFORE_CUDA
        self._has_ledger = False

    @property
    def is_in_use(self) -> bool:
        return self.latest.contexts > 0

    @property
    def sees_the_driver(self) -> bool:
        """Whether its allocations pass our wrappers."""
        return hook_the_driver() and (read_levels().has_driver_events or not self.driver.device_count())

    def machine(self) -> dict[str, str]:
        return self.nvml.machine()

    def read(self) -> CardReading:
        self.latest = read_card(self.driver, self.nvml, read_levels(), sees_the_driver=self.sees_the_driver)
        return self.latest

    def open(self, locked: int, needs: DeviceNeeds) -> DeviceWindow:
        hook_the_driver()
        if reason := hook_devices():
            self.tracer.refuse(reason, is_wanted=needs.calls)
            return StatisticsWindow(locked, reason)
        if not self._has_ledger:
            self._has_ledger = True
            self.read()
        # Tracing goes on through a nested fixture, or the test would miss what that does.
        trace = self.tracer.is_for_whole_run or any(needs) or self.traced_windows > 0
        return CudaWindow(self, locked, trace=trace)

    def levels(self, locked: int) -> DeviceLevels:
        if not (count := self.driver.device_count()):
            return locked, 0
        gpu = self.nvml.process_bytes(list(map(self.driver.uuid, range(count))))
        if self._has_ledger and self.sees_the_driver:
            levels = read_levels()
            return locked + levels.pinned.taken, levels.gpu.taken if gpu is None else gpu
        return locked + pinned_bytes(self.driver), gpu if self.driver.active_devices() else gpu or 0

    def unmeasured(self) -> dict[str, str]:
        return {"cuda": self.tracer.reason} if self.tracer.reason else {}

    def close(self) -> None:
        self.tracer.close()


class CudaWindow(LedgerWindow):
    """A window on an NVIDIA card. NVML is asked only as a stretch ends, and the next begins with that reading."""

    def __init__(self, cuda: Cuda, locked: int, *, trace: bool) -> None:
        super().__init__(cuda.private_pools, locked)
        self._cuda = cuda
        self._account = Account() if trace else None
        self._remainder = Remainder()
        self._card: CardReading | None = None  # at the start of the present stretch
        self._had_reserve = bool(self._start and self._start.gpu.aside)
        cuda.traced_windows += trace
        self._begin_on_card()

    def _begin_on_card(self) -> None:
        self._card = self._cuda.latest
        if self._account is not None:
            self._cuda.tracer.begin(self._account)

    def _end_on_card(self) -> None:
        start, self._card = self._card, None
        if start is not None:
            self._remainder.add(start, self._cuda.read())
            if self._account is not None:
                self._cuda.tracer.end()

    def sample(self, locked: int) -> DeviceLevels:
        pinned, gpu = super().sample(locked)
        if self._account is not None:
            self._cuda.tracer.drain()
        return pinned, (gpu or 0) + self._cuda.latest.unlisted

    def pause(self) -> None:
        super().pause()
        self._end_on_card()

    def resume(self) -> None:
        super().resume()
        if self._card is None:
            self._begin_on_card()

    def figures_if_unused(self) -> DeviceFigures | None:
        """The figures of an unused card. Until somebody starts the driver, finding that out takes one call."""
        start = self._card
        if self._account is not None or start is None or start.contexts or self._remainder.has_started:
            return None
        driver = self._cuda.driver
        is_unused = not driver.device_count() or (start.is_initialised and not driver.active_devices())
        return UNTOUCHED if is_unused and (not start.is_initialised or super().figures_if_unused()) else None

    def started_runtime(self) -> bool:
        """Whether CUDA was started.

        JAX does most of its starting at its first array, which may come long after its context.
        """
        start, driver = self._card or self._cuda.latest, self._cuda.driver
        has_context = len(driver.active_devices()) > start.contexts
        is_initialised = not start.is_initialised and driver.device_count() > 0
        has_reserve = not self._had_reserve and self._changes()[0].aside > 0
        return self._remainder.has_started or is_initialised or has_context or has_reserve

    def finish(self, locked: int, locate: Locate, retained: RetainedMemory) -> DeviceFigures:
        self._end_on_card()
        cuda, account = self._cuda, self._account
        if account is not None:
            cuda.traced_windows -= 1
            if not cuda.traced_windows and cuda.sees_the_driver:  # else the ledger would miss later frees
                cuda.tracer.rest()
        figures = super().finish(locked, locate, retained)
        is_blind = cuda.is_in_use and not cuda.sees_the_driver and (account is None or account.gap)
        if figures is UNTOUCHED and account is None and not (self._remainder.change or is_blind):
            return figures
        self._remainder.note_first_uses(retained)
        figures = self._with_remainder(figures, locate)
        if account is not None:
            figures = _with_calls(figures, account, locate)
        bounds = dict.fromkeys(("gpu_peak", "gpu_retained", "pinned"), _TOO_LATE) if is_blind else {}
        return replace(figures, lower_bounds=figures.lower_bounds | bounds)

    def _with_remainder(self, figures: DeviceFigures, locate: Locate) -> DeviceFigures:
        remainder, evidence = self._remainder, figures.evidence
        usage = figures.usage or DeviceUsage(gpu_retained=0, pinned_retained=0)
        kept, left = max(remainder.kept, 0), evidence.left_for_good() if evidence else []
        usage = replace(
            usage,
            gpu_retained=None if usage.gpu_retained is None else usage.gpu_retained + kept,
            gpu_released=usage.gpu_released + kept - remainder.kept,
            gpu_warmup=usage.gpu_warmup + remainder.warmup,
            gpu_remainder=remainder.change,
            kept_calls=kept_calls((block for block in left if block.stack.native), locate),
        )
        is_unlisted = remainder.change is None and self._cuda.sees_the_driver
        return replace(
            figures,
            gpu_peak=(figures.gpu_peak or 0) + kept,
            usage=usage,
            evidence=replace(evidence or DeviceEvidence(), remainder=kept),
            unmeasured=figures.unmeasured | ({"gpu_remainder": _NOT_LISTED} if is_unlisted else {}),
        )


def _with_calls(figures: DeviceFigures, account: Account, locate: Locate) -> DeviceFigures:
    if account.gap or (usage := figures.usage) is None:
        return replace(figures, unmeasured=figures.unmeasured | {"cuda": account.gap or ""})
    # Handles that were noted before a pause, such as a failure's, may have been released in teardown since.
    account.unreleased[:] = filter(is_still_kept, account.unreleased)
    # A retained handle is in the ledger, but may be a pool's segment there. An exported one has left this process.
    retained = sum(handle.bytes for handle in account.unreleased if handle.retained_by)
    exported = sum(handle.bytes for handle in account.unreleased) - retained
    usage = replace(
        usage,
        gpu_retained=None if usage.gpu_retained is None else max(usage.gpu_retained, retained) + exported,
        pinned_allocations=account.pinned_allocations,
        pageable_readback=account.pageable_readback,
        calls=account.calls(locate),
        unreleased=account.unreleased_by_line(locate),
        dropped_calls=account.dropped,
    )
    return replace(figures, usage=usage, readbacks=account.readbacks())
