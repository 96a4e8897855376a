"""A pytest plugin that measures how much each sweep or loop keeps. It shares no code with pytest-hostmem."""

import ctypes
import gc
import json
import os
from pathlib import Path

import pytest

OUTPUT = os.environ.get("RULER")
_readings = {}
_name = None


def read():
    """A loop calls it after its last turn, while its locals are alive."""
    if OUTPUT:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        _, resident, shared = map(int, Path("/proc/self/statm").read_text().split()[:3])
        _readings.setdefault(_name, []).append((resident - shared) * os.sysconf("SC_PAGE_SIZE"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Wide fixtures are there at both readings."""
    global _name
    own = [each for each in item.session.items if each.originalname == item.originalname]
    _name = item.originalname
    if item is own[0]:
        read()
    yield
    if item is own[-1]:
        read()


def pytest_unconfigure():
    Path(OUTPUT).write_text(json.dumps({name: max(own[1:]) - own[0] for name, own in _readings.items()}))
