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
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pytest

from ..._devices.shared_card import SharedCard
from ..._fit.cap import parse_memory
from ..._fit.gpu import runs_on_gpu
from ..._fit.history import History, history_data
from ..._fit.plan import held_and_kept
from ..._fit.policy import HEADROOM, workers_that_fit
from ..._host import neighbours
from ..._model.records import Run
from ..._model.sizes import MiB
from ..._report.wording.fit import fewer_workers
from ..cases import case_of
from ..settings import Settings, read_settings
from .predictions import Predictor, earlier_runs, will_be_skipped

_ANSWER = "HOSTMEM_FIT_ANSWER"  # in the subprocess's environment: the file to write
_FIRST_TESTS = 8 * MiB  # about what a worker gains in its first tests, as libraries load their lazy parts


def auto_workers(config: pytest.Config, wanted: int) -> int:
    names = ("hostmem_fit", "hostmem_fit_gpu")
    is_asked = any(config.getoption(name) or config.getini(name) for name in names)
    if wanted <= 1 or config.option.collectonly or not is_asked:
        return wanted
    settings = read_settings(config)
    card = _card(settings)
    if settings.policy.report_only or (settings.fit is None and card is None):
        return wanted
    controller = neighbours.own_memory()
    held, kept, largest, largest_on_gpu = _collect_aside(config) or (controller, 0, 0, 0)
    limits = []
    if settings.fit is not None:
        workers = workers_that_fit(settings.fit - kept, controller, held, largest)
        limits.append((workers, fewer_workers(workers, wanted, settings.fit, held, largest)))
    if card and largest_on_gpu > HEADROOM:
        workers = workers_that_fit(card.cap, 0, card.context, largest_on_gpu)
        limits.append((workers, fewer_workers(workers, wanted, *card, largest_on_gpu, " of a GPU")))
    workers, line = min(limits, default=(wanted, ""))
    if workers >= wanted:
        return wanted
    config.pluginmanager.register(_Header(line))
    return workers


class _Card(NamedTuple):
    cap: int
    context: int


def _card(settings: Settings) -> _Card | None:
    with contextlib.suppress(Exception):  # the workers will say why there is none
        if settings.fit_gpu:
            card = SharedCard()
            return _Card(parse_memory(settings.fit_gpu, card.capacity), card.likely_context)
    return None


class _Header:
    def __init__(self, line: str) -> None:
        self._line = line

    def pytest_report_header(self) -> str:
        return self._line


def _collect_aside(config: pytest.Config) -> list[int] | None:
    """Collects in a subprocess, and returns its answer. If that fails it returns `None`, and the run will say why."""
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
        return list(json.loads(answer.read_bytes()))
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
    largest, card = _largest(session, runs, "host", (settings.fit or 0) - idle), _card(settings)
    on_gpu = _largest(session, runs_on_gpu(runs), "gpu", card.cap - card.context) if card else 0
    Path(os.environ[_ANSWER]).write_text(json.dumps([max(held, idle), kept, largest, on_gpu]))


def _largest(session: pytest.Session, runs: Mapping[str, Run], memory: str, room: int) -> int:
    """The largest need that fits. A case that cannot fit will be skipped, and is no reason to slow the others down."""
    predictor = Predictor(History(history_data(runs)), lambda sweep, case: None, memory)
    needs = [
        own.bytes for item in session.items if (own := predictor.own_need(item)) and not will_be_skipped(item)
    ]
    return max((need for need in needs if need + HEADROOM <= room), default=0)
