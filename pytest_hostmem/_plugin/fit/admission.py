"""Joins a process to the others of its machine, for --hostmem-fit and --hostmem-fit-gpu."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import tempfile
import threading
from pathlib import Path
from typing import Any

import pytest

from ..._devices.backend import Unavailable
from ..._fit.gpu import runs_on_gpu
from ..._fit.history import History, history_data
from ..._fit.ledger import Ledger
from ..._fit.policy import State
from ..._host import privacy
from ..._recording.publisher import Publisher
from ..settings import Settings
from .card import CardGate
from .gate import USAGE_ERROR, Gate
from .predictions import earlier_runs

_INPUT = "hostmem_fit"  # in xdist's `workerinput`


class Membership:
    """Every process of the run is in its machine's ledger, xdist's controller too."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._shared: dict[str, Any] = getattr(config, "workerinput", {}).get(_INPUT) or {
            "run": os.urandom(8).hex(),
            "folder": tempfile.gettempdir(),
        }
        name = f"hostmem-fit-{self._shared['run']}-" + re.sub(r"[^\w.-]", "_", platform.node())
        beside_controller = Path(self._shared["folder"], name)
        self._path = beside_controller if beside_controller.exists() else Path(tempfile.gettempdir(), name)
        self._ledger = Ledger(self._path)
        if config.pluginmanager.has_plugin("dsession"):
            self._ledger.settle_in(State.FINISHED)
            self._reading = threading.Thread(target=self._read_history, name="hostmem-history")
            self._reading.start()  # while xdist waits for its first worker to start
        elif "host" not in self._shared:
            self._read_history()
        config.pluginmanager.register(self)

    def _read_history(self) -> None:
        self._shared["host"] = self._shared["gpu"] = history_data({})
        with contextlib.suppress(Exception):  # what cannot be read only means no prediction
            runs = earlier_runs(self._config, self._settings)
            if self._settings.fit is not None:
                self._shared["host"] = history_data(runs)
            if self._settings.fit_gpu:
                self._shared["gpu"] = history_data(runs_on_gpu(runs))

    def open_gates(self, publisher: Publisher) -> None:
        """Registers the gates of a process that runs tests. All use one order, so that no two wait for each other."""
        settings, gates = self._settings, []
        if settings.fit is not None:
            history = History(self._shared["host"])
            gates.append(Gate(settings.policy, settings.fit, self._ledger, history, publisher))
        if settings.fit_gpu:
            try:
                history = History(self._shared["gpu"])
                gates.append(CardGate(settings.policy, settings.fit_gpu, self._path, history, publisher))
            except Exception as error:
                publisher.warn(f"--hostmem-fit-gpu holds no case back: {_reason(error)}")
        for gate in gates:
            self._config.pluginmanager.register(gate)
            if gate.predictor.watches_fixtures:
                self._config.pluginmanager.register(gate.predictor)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self._reading.join()
        node.workerinput[_INPUT] = self._shared

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Before 3.9, xdist turns a worker's usage error into an internal one."""
        if message := getattr(node, "workeroutput", {}).get(USAGE_ERROR):
            raise pytest.UsageError(message)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        with contextlib.suppress(OSError):
            self._ledger.leave()


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unavailable) else privacy.error_text(error)
