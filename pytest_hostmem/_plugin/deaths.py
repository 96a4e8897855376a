"""Mentions, once, an earlier run that died."""

from __future__ import annotations

import contextlib

import pytest

from .._report.text import printable
from .._storage.folders import take_deaths


class DeathNotices:
    def __init__(self, config: pytest.Config) -> None:
        self._lines: list[str] = []
        if hasattr(config, "workerinput"):
            return
        with contextlib.suppress(Exception):  # an old journal must never stop a new run
            for folder, nodeid in take_deaths(config.rootpath)[-2:]:
                where = f" in {printable(nodeid)}" if nodeid else ""
                path = (
                    folder.relative_to(config.rootpath)
                    if config.rootpath == config.invocation_params.dir
                    else folder
                )
                self._lines.append(
                    f"hostmem: an earlier run died{where} and left an unfinished journal: hostmem report {path}"
                )

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._lines:
            terminalreporter.write_line(line, yellow=True)
