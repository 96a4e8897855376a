"""The guarded meter of a pytest session."""

from __future__ import annotations

import os

import pytest

from .._host.ownership import Ownership
from .._leaks.holders.roots import Named, Roots
from .._model.edges import Edge, Via
from .._native import core
from .._recording.guard import GuardedMeter
from .._recording.publisher import Publisher
from .interruptions import Interruptions
from .references import TestRoots
from .settings import Settings
from .timeouts import follow_timeouts

# Everything is within reach of these, so a search enters them last.
_PYTESTS_OWN = (
    pytest.Item,
    pytest.Collector,
    pytest.Config,
    pytest.FixtureRequest,
    pytest.PytestPluginManager,
)


class SessionMeter(GuardedMeter):
    def __init__(self, session: pytest.Session, settings: Settings, publisher: Publisher) -> None:
        config = session.config
        self.roots = TestRoots(config)
        of_pytest: list[Named] = [
            (Edge(Via.REQUEST, "session", "request"), session),
            (Edge(Via.REQUEST, "config", "request"), config),
        ]
        roots = Roots(
            Ownership(str(config.rootpath)), self.roots, of_pytest, _PYTESTS_OWN, self.roots.of_reports
        )
        super().__init__(
            settings.measuring, roots, publisher, config.getoption("basetemp", None) or os.curdir
        )
        self.interruptions = Interruptions()
        self.clock.keep_exception = self.interruptions.keep
        follow_timeouts(config, self.clock)
        if core and self.meter and self.meter.device.backend:
            from .out_of_memory import OutOfMemoryReports

            config.pluginmanager.register(OutOfMemoryReports(self._attributor, roots, self.faults))
