"""A pytest plugin that saves the driver's events of each test, for the tests that have no GPU.

PYTHONPATH=tests/gpu pytest examples/cuda -p record_events
"""

import json
import linecache
from pathlib import Path

import pytest

from pytest_hostmem._devices.cuda.cupti import Cupti
from pytest_hostmem._devices.cuda.events import Kind

SAVED = Path(__file__).parent.parent / "data" / "cuda_events.jsonl"


def innermost_line(stack, path):
    for code, offset in stack:
        if code.co_filename == str(path):
            line = next(line for start, end, line in code.co_lines() if start <= offset < end)
            return [path.name, line, linecache.getline(str(path), line).strip()]
    return None


def pytest_sessionstart():
    SAVED.write_text("")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    cupti = Cupti()
    cupti.subscribe()
    cupti.set_test_thread()
    try:
        return (yield)
    finally:
        cupti.unsubscribe()
        with SAVED.open("a") as file:
            for event in cupti.drain()[0]:
                place = innermost_line(event.stack, item.path)
                row = [f"{item.path.name}::{item.name}", Kind(event.kind).name, *event[1:-1], place]
                print(json.dumps(row), file=file)
