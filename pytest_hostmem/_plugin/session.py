"""Gives this process its roles: it runs tests, gathers and judges their records, or both."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pytest

from .._host import neighbours, system
from .._host.generations import hidden_from_collector
from .._model.records import Run
from .._recording.publisher import Publisher, run_name
from .._storage.entries import Notice
from .._storage.folders import make_run_folder
from .arguments import saved_arguments
from .controller import Controller
from .deaths import DeathNotices
from .fit.peak import WorkerReport
from .settings import read_settings


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._without_plugin = neighbours.own_memory()
        self._settings = read_settings(config)
        self._folder: Path | None = None
        self._started = 0.0
        config.pluginmanager.register(DeathNotices(config), "hostmem-deaths")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config, settings = session.config, self._settings
        from_controller: dict[str, Any] | None = getattr(config, "workerinput", None)
        self._started = (from_controller or {}).get("hostmem_started") or system.wall_time(system.now())
        run = Run(
            policy=settings.policy,
            started=self._started,
            root=str(config.rootpath),
            arguments=saved_arguments(config),
            redacted=True,
        )
        worker, controller, trouble = settings.rank, None, None
        if from_controller is not None:
            worker = "/".join(filter(None, (settings.rank, from_controller["workerid"])))
            folder = from_controller.get("hostmem_folder")
            self._folder = Path(folder) if folder and os.path.isdir(folder) else None
        else:
            try:
                if settings.journal:
                    self._folder = make_run_folder(config.rootpath, run_name(settings.rank), settings.rank)
            except Exception as error:
                trouble = f"no journal is kept, so a killed run would leave no record: {error}"
            controller = Controller(session, settings, run, self._folder)
            config.pluginmanager.register(controller, "hostmem-controller")
            if trouble:
                controller.add(Notice(trouble))

        member = None
        if settings.fit is not None or settings.fit_gpu:
            try:
                from .fit.admission import Membership

                member = Membership(config, settings)  # before this run has a journal
            except (OSError, ImportError) as error:  # Windows has no fcntl
                trouble = f"--hostmem-fit holds no case back, since it cannot keep its ledger: {error}"
        if controller and trouble:
            controller.add(Notice(trouble))

        if not config.pluginmanager.has_plugin("dsession"):  # xdist's controller runs no test
            with hidden_from_collector():
                from .runner import Runner

            publisher = Publisher(controller.add if controller else None, self._folder, worker, run)
            config.pluginmanager.register(Runner(session, settings, publisher), "hostmem-runner")
            config.pluginmanager.register(WorkerReport(publisher, settings.fit, self._without_plugin))
            if member:
                member.open_gates(publisher)
            elif trouble and not controller:
                publisher.warn(trouble)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["hostmem_folder"] = self._folder and str(self._folder)
        node.workerinput["hostmem_started"] = self._started  # by which a saved run finds its journal
