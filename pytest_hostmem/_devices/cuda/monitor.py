"""Reads the driver's and the frameworks' levels, on demand and from a thread of its own.

The driver and NVML block while another thread allocates, for seconds if it pins gigabytes. The host's
watcher must not wait for that, so it only looks at `latest`.

The thread calls no framework. In its readings the pools are as the test's thread last read them, with what has been
reported since.
"""

from __future__ import annotations

import contextlib
import os
import time
from _thread import RLock
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..._host import descriptors, procfs
from ..._host.system import getpid, now
from ..._host.threads import BackgroundThread, Sleeper
from ..._model.accuracy import PEAK_ACCURACY
from ..._model.stack import Stack
from ..._native import core
from ..backend import Unavailable
from ..torch_pool import PinnedPool, Pool, PoolKey, without_scalars
from .address_space import PinnedBlocks, status_bytes
from .driver import Driver
from .frameworks import Frameworks
from .nvml import Nvml

_cpu_time = partial(time.thread_time)
_QUICKEST, _SLOWEST = 0.002, 0.01  # seconds between polls, early and late in a window
_STAYS_ALERT = 0.1  # seconds of full readings after a change
_LONGEST_SILENCE = 0.5  # between two; a short test gets one each `_STAYS_ALERT`
_CONTEXT_TAKES = 0.02  # far longer, in fact: no context can have come and done work in less


class CardReading(NamedTuple):
    initialised: bool = False
    contexts: int = 0
    gpu: int | None = 0  # None where NVML cannot find this process
    device_wide: int | None = None  # read only then
    pinned: int = 0  # by CUDA; mlock is not in it
    pools: dict[PoolKey, Pool] = {}  # noqa: RUF012 (never changed in place)
    pinned_pool: PinnedPool = PinnedPool()
    by_card: tuple[int | None, ...] = ()  # the parts of `gpu`
    file_pages: int = 0  # they rise when code runs for the first time

    @property
    def live(self) -> int:
        return sum(pool.live for pool in self.pools.values())

    @property
    def reserved(self) -> int:
        return sum(pool.reserved for pool in self.pools.values())

    @property
    def outside_pools(self) -> int | None:
        return None if self.gpu is None else self.gpu - self.reserved


BEFORE_CUDA = CardReading()
Observer = Callable[
    [CardReading, Stack | None], None
]  # takes the test's line, unless the reading is of this moment


def outside_rise(start: CardReading, end: CardReading) -> int:
    return max((end.outside_pools or 0) - (start.outside_pools or 0), 0)


def _read_status() -> bytes:
    return procfs.read_bytes("/proc/self/status")


class Monitor:
    """Raises Unavailable where the driver cannot be used.

    Use `driver` and `frameworks` inside `with monitor`. That keeps the poller out, and turns an error into
    `failure`: a figure is never worth a failed test.
    """

    def __init__(self, on_initialised: Callable[[CardReading], None]) -> None:
        self.nvml = Nvml()
        self.driver = Driver()
        self.frameworks = Frameworks(self.driver)
        self._lock = RLock()
        self.latest = BEFORE_CUDA
        self.failure: str | None = None
        self._on_initialised = on_initialised
        self._pinned = PinnedBlocks(self.driver)
        self._uuids: list[str] = []
        self._read_at = self._changed_at = self._frameworks_read_at = 0.0
        self._signs: tuple[int | None, int | None] = (None, None)  # NVML's figure and RssShmem
        self._observer: Observer | None = None
        self._watched_since = 0.0
        self._pid = getpid()
        self._status = descriptors.keep_open("/proc/self/status", os.O_RDONLY)
        self._cards: tuple[int, bytes] | None = None
        self._sleeper = Sleeper()
        self._poller = BackgroundThread(self._poll, self._wake, self._note_failure)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._lock.release()
        if isinstance(error, Exception):
            self._note_failure(error)
        return isinstance(error, Exception)

    def _note_failure(self, error: Exception) -> None:
        cause = "" if isinstance(error, Unavailable) else f"reading the GPU failed: {type(error).__name__}: "
        self.failure = self.failure or f"{cause}{error}"

    def read(self, *, calls_frameworks: bool = True) -> CardReading:
        with self:
            if self.failure is None:
                self._take_answers()
                with contextlib.suppress(OSError):  # a test may use up the descriptors for a moment
                    self.latest = self._read(calls_frameworks)
        return self.latest

    def _take_answers(self) -> None:
        for line, pools, pinned_pool in self.frameworks.answers():
            latest = self.latest
            self.latest = latest._replace(
                pools=latest.pools | pools, pinned_pool=pinned_pool or latest.pinned_pool
            )
            if self._observer is not None:
                self._observer(self.latest, line)

    def restart_peaks(self, start: CardReading) -> CardReading:
        """`start` is the latest reading. Polls go on from it."""
        if start.pools:
            self.latest = start = start._replace(pools=self.frameworks.restart_peaks(start.pools))
        return start

    def is_still_at(self, reading: CardReading) -> bool:
        """Until somebody starts the driver, that takes one call."""
        is_unstarted = reading is BEFORE_CUDA and not self.driver.device_count()
        return (is_unstarted or self.read() == reading) and self.failure is None

    def read_unless_fresh(self) -> CardReading:
        """Between two quick tests only the frameworks are asked again, in case garbage was collected."""
        latest = self.latest
        if latest.contexts and now() - self._frameworks_read_at < _QUICKEST:
            pools = self.frameworks.pools(self.driver.active_devices())
            if pools.keys() == latest.pools.keys() and all(
                pools[key][:2] == latest.pools[key][:2] for key in pools
            ):
                return latest._replace(pools=pools)
        return self.read()

    def _read(self, calls_frameworks: bool) -> CardReading:
        count = self.driver.device_count()
        if count == 0:
            return BEFORE_CUDA
        devices = self.driver.active_devices()
        previous = self.latest
        if previous.initialised and not (devices or previous.contexts) and self._is_recent():
            return previous
        self.nvml.start()
        self._uuids = self._uuids or [self.driver.uuid(device) for device in range(count)]
        self._read_at = now()
        gpu = self.nvml.process_bytes(self._uuids)
        has_context = gpu is not None or devices
        reading = (
            self._read_with_context(gpu, devices, calls_frameworks)
            if has_context
            else CardReading(initialised=True)
        )
        if not previous.initialised:
            self._on_initialised(reading)
        return reading

    def _is_recent(self) -> bool:
        return now() - self._read_at < _CONTEXT_TAKES

    def _read_with_context(self, gpu: int | None, devices: list[int], calls_frameworks: bool) -> CardReading:
        status = _read_status()
        if calls_frameworks:
            self._frameworks_read_at = self._read_at
            pools = self.frameworks.pools(devices)
            pinned_pool = self.frameworks.pinned_pool() if devices else PinnedPool()
        else:
            pools, pinned_pool = (
                self.latest.pools | self.frameworks.reported(devices),
                self.latest.pinned_pool,
            )
        shared = status_bytes(status, b"RssShmem")
        blocks = self._pinned.total(shared)
        if (gpu, shared) != self._signs:
            self._signs, self._changed_at = (gpu, shared), self._read_at
        return CardReading(
            initialised=True,
            contexts=max(len(devices), 1),  # NVML also sees contexts that are not primary
            gpu=gpu,
            device_wide=self.nvml.device_bytes(self._uuids) if gpu is None else None,
            # torch can be told to register its blocks, and then no mapping shows them.
            pinned=max(blocks, without_scalars(pinned_pool.reserved)),
            pools=pools,
            pinned_pool=pinned_pool,
            by_card=(gpu,) if len(self._uuids) == 1 else self.nvml.bytes_by_card(self._uuids),
            file_pages=status_bytes(status, b"RssFile") or 0,
        )

    def watch(self, observer: Observer | None) -> None:
        """Gives each polled reading to `observer`, which runs inside `with monitor`."""
        self._observer = observer
        self._watched_since = now()
        self._poller.start()

    def adopt_after_fork(self) -> None:
        """The parent's thread is gone, and may have held the lock."""
        if self._pid != getpid():
            self._pid, self._lock, self._cards = getpid(), RLock(), None
            self._poller = BackgroundThread(self._poll, self._wake, self._note_failure)

    def _wake(self) -> None:
        self._sleeper.wake()
        if core:
            core.interrupt_wait_for_cards()

    def _poll(self) -> None:
        began, due = _cpu_time(), 0.0
        with self:
            if self._observer is not None and not self._is_calm():
                before = self.latest
                self._observer(self.read(calls_frameworks=False), None)
                self.frameworks.ask(for_pinned_pool=self.latest.pinned_pool.reserved >= PEAK_ACCURACY)
                if core and (before.gpu, before.pinned) != (self.latest.gpu, self.latest.pinned):
                    core.wake()  # the watcher, for the timeline
            if core and self.latest.initialised and self._cards is None:
                self._cards = self.nvml.addresses(self._uuids)
            due = self._full_reading_due()
        age = now() - self._watched_since
        period = (
            min(max(_QUICKEST, age / 50, 10 * (_cpu_time() - began)), _SLOWEST)
            if self.latest.contexts
            else _SLOWEST
        )
        if self._cards:
            core.wait_for_cards(self._status, *self._cards, period, max(int((due - now()) / period), 1))
        elif core and self.failure is None and not self.driver.device_count():
            core.wait_for_driver(self.driver.device_count_address, period)
        else:
            self._sleeper.sleep(period)

    def _full_reading_due(self) -> float:
        """A full reading hands the GIL over a dozen times, which a test feels."""
        # JAX's arrays move neither sign, so the main thread is asked for them at every poll.
        signs_tell = self.latest.initialised and all(framework != "jax" for framework, _ in self.latest.pools)
        is_alert = now() - self._changed_at < _STAYS_ALERT
        silence = min(max(_STAYS_ALERT, (self._read_at - self._watched_since) / 2), _LONGEST_SILENCE)
        return self._read_at + silence if signs_tell and not is_alert else 0.0

    def _is_calm(self) -> bool:
        if not self.latest.contexts or now() >= self._full_reading_due():
            return False
        with contextlib.suppress(OSError):
            shared = status_bytes(_read_status(), b"RssShmem")
            return shared is not None and (self.nvml.process_bytes(self._uuids), shared) == self._signs
        return False

    def close(self) -> None:
        self.adopt_after_fork()
        self._poller.stop()
        self.frameworks.cupy.stop_watching()
        descriptors.close(self._status)
