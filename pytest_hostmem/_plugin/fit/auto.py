"""`-n auto` takes no more workers than fit.

xdist asks for the number before anything is collected, and what a worker holds is mostly what the test files
import. So a subprocess collects first, with this module as its plugin.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ..._fit.history import History, history_data
from ..._fit.plan import held_and_kept
from ..._fit.policy import HEADROOM, workers_that_fit
from ..._host import neighbours
from ..._model.sizes import MiB
from ..._report.wording.fit import fewer_workers
from ..cases import case_of
from ..settings import read_settings
from .predictions import Predictor, earlier_runs, will_be_skipped

_ANSWER = "HOSTMEM_FIT_ANSWER"  # in the subprocess's environment: the file to write
_FIRST_TESTS = 8 * MiB  # about what a worker gains in its first tests, as libraries load their lazy parts


def auto_workers(config: pytest.Config, wanted: int) -> int:
    if (
        wanted <= 1
        or config.option.collectonly
        or not (config.option.hostmem_fit or config.getini("hostmem_fit"))
    ):
        return wanted
    settings = read_settings(config)
    if settings.fit is None or settings.policy.report_only:
        return wanted
    controller = neighbours.own_memory()
    held, kept, largest = _collect_aside(config) or (controller, 0, 0)
    workers = workers_that_fit(settings.fit - kept, controller, held, largest)
    if workers >= wanted:
        return wanted
    config.pluginmanager.register(_Header(fewer_workers(workers, wanted, settings.fit, held, largest)))
    return workers


class _Header:
    def __init__(self, line: str) -> None:
        self._line = line

    def pytest_report_header(self) -> str:
        return self._line


def _collect_aside(config: pytest.Config) -> tuple[int, int, int] | None:
    """`None` where collection fails: the run itself will say why."""
    with contextlib.suppress(OSError, ValueError), tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        options = ["-p", __name__, "--collect-only", "--hostmem"]
        subprocess.run(
            [sys.executable, "-m", "pytest", *options, *map(str, config.invocation_params.args)],
            cwd=config.invocation_params.dir,
            env={**os.environ, _ANSWER: str(answer)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=False,
        )
        held, kept, largest = json.loads(answer.read_bytes())
        return held, kept, largest
    return None


# In the subprocess. It measures, since a worker holds the plugin too, but the outputs are the run's to write.


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.option.hostmem_json = config.option.hostmem_html = None


def pytest_collection_finish(session: pytest.Session) -> None:
    idle, settings = neighbours.own_memory() + _FIRST_TESTS, read_settings(session.config)
    runs = earlier_runs(session.config, settings)
    selected = {case_of(item).nodeid for item in session.items}
    held, kept = max([(idle, 0), *(held_and_kept(run, selected) for run in runs.values())], key=sum)
    predictor = Predictor(History(history_data(runs)), model=lambda sweep, case: None)
    needs = [
        own.bytes for item in session.items if (own := predictor.own_need(item)) and not will_be_skipped(item)
    ]
    # One that cannot fit at all will be skipped, and is no reason to slow the others down.
    largest = max((need for need in needs if idle + need + HEADROOM <= (settings.fit or 0)), default=0)
    Path(os.environ[_ANSWER]).write_text(json.dumps([max(held, idle), kept, largest]))
