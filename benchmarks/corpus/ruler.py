"""A pytest plugin that measures how much each sweep or loop keeps. It shares no code with pytest-hostmem."""

import ctypes
import gc
import json
import os
from pathlib import Path

import pytest

OUTPUT = os.environ.get("RULER")
_readings, _scales = {}, {}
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
    """A sweep is read after its first case and its last, so the one value that a cure leaves in use cancels out."""
    global _name
    own = [each for each in item.session.items if each.originalname == item.originalname]
    _name = item.originalname
    _scales[_name] = len(own) / max(len(own) - 1, 1)
    if len(own) == 1:
        read()
    yield
    if item in (own[0], own[-1]):
        read()


def pytest_unconfigure():
    kept = {name: (max(own[1:]) - own[0]) * _scales[name] for name, own in _readings.items()}
    Path(OUTPUT).write_text(json.dumps(kept))
