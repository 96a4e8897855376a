"""A pytest plugin that saves the driver's events of each test, for the tests that have no GPU.

PYTHONPATH=tests/gpu pytest examples/cuda -p record_events
"""

import json
import linecache
from pathlib import Path

import pytest

from pytest_hostmem._devices.cuda.cupti import Cupti, drain
from pytest_hostmem._devices.cuda.events import CallKind
from pytest_hostmem._native import core

SAVED = Path(__file__).parent.parent / "data" / "cuda_events.jsonl"


def innermost_line(stack, path):
    for frame in stack:
        if frame.file == str(path):
            return [path.name, frame.line, linecache.getline(frame.file, frame.line).strip()]
    return None


def pytest_sessionstart():
    SAVED.write_text("")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    cupti = Cupti()
    cupti.subscribe()
    core.reset(-1)  # this thread is the test's
    try:
        return (yield)
    finally:
        cupti.unsubscribe()
        with SAVED.open("a") as file:
            for event in drain()[0]:
                place = innermost_line(event.stack, item.path)
                row = [
                    f"{item.path.name}::{item.name}",
                    CallKind(event.kind).name,
                    *event[1:6],
                    bool(event.running),
                    place,
                ]
                print(json.dumps(row), file=file)
