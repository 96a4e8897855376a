"""What the run's peak needs besides the tests' records."""

from __future__ import annotations

import contextlib
import platform
import threading
import time
from collections.abc import Generator

import pytest

from ..._fit.peak import ControllerSample
from ..._host import neighbours, system
from ..._model.accuracy import PEAK_ACCURACY
from ..._model.machine import WorkerRecord
from ..._model.sizes import MiB
from ..._recording.publisher import Publisher
from ..selection import SelectionReport

_INTERVAL = 0.05  # seconds between the controller's samples
_LAG = _INTERVAL / 2  # a worker's own samples can show a change this much before or after it happened
_BUSY_SHARE = 0.05  # the most of its time that it may spend, since asking about shared pages can be slow


class WorkerReport(SelectionReport):
    """Says where this process runs and what it holds before its first test, which it may never get."""

    def __init__(self, publisher: Publisher, cap: int | None, without_plugin: int) -> None:
        super().__init__()
        self._publisher = publisher
        self._cap = cap
        self._started = system.wall_time(system.now())
        self._startup = neighbours.own_memory()
        self._plugin = max(self._startup - without_plugin, 0)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        worker, idle = self._publisher.worker, neighbours.own_memory()
        selection = self.selection(session.config)
        self._publisher.send(
            WorkerRecord(
                worker,
                platform.node(),
                self._started,
                self._startup,
                idle,
                self._cap,
                selection,
                self._plugin,
            )
        )


class ControllerSampler:
    """Samples the memory of xdist's controller. That runs no tests, so a thread disturbs nothing there."""

    def __init__(self) -> None:
        self.samples: list[ControllerSample] = []
        self._workers: list[int] = []
        self._stopping = threading.Event()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodeready(self) -> None:
        import psutil

        with contextlib.suppress(psutil.Error):
            self._workers = [child.pid for child in psutil.Process().children()]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        thread = threading.Thread(target=self._sample, name="hostmem-sampler", daemon=True)
        with contextlib.suppress(RuntimeError):  # without a thread, the controller's size is estimated
            thread.start()
        try:
            return (yield)
        finally:
            self._stopping.set()

    def _sample(self) -> None:
        pause, previous = 0.0, None
        while not self._stopping.wait(pause):
            began, cpu = system.now(), time.thread_time()
            twice = neighbours.counted_twice(self._workers, PEAK_ACCURACY)
            since, duration = system.wall_time(began) - _LAG, system.now() - began + 2 * _LAG
            sample = ControllerSample(since, neighbours.own_memory(), twice, duration)
            last = self.samples[-1] if self.samples else None
            if last is None or abs(sample.own - last.own) + abs(twice - last.counted_twice) >= MiB:
                self.samples += [previous, sample] if previous and previous is not last else [sample]
            pause, previous = max(_INTERVAL, (time.thread_time() - cpu) / _BUSY_SHARE), sample
