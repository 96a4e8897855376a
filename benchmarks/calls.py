"""`assert_no_leak` beside psleak and pytest-memray's `limit_leaks`, on the same functions.

With a number as its argument, it instead tries the clean functions that many times, half of them beside a busy thread.
"""

import collections
import ctypes
import functools
import importlib.util
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from pytest_hostmem import assert_no_leak

SIZES = (16, 64, 256, 1024, 16384)
libc = ctypes.CDLL(None)
KEPT = []
counter = itertools.count()


@functools.lru_cache(maxsize=256)
def cached(key):
    return bytes(100)


def in_python(size):
    KEPT.append(object() if size == 16 else bytes(size - sys.getsizeof(b"")))


def backward():
    torch.ones(8, 8, requires_grad=True).tanh().sum().backward()


CLEAN = {
    "eye": lambda: np.eye(8, dtype=complex),
    "fft": lambda: np.fft.fft(np.ones(64)),
    "solve": lambda: np.linalg.solve(np.eye(4), np.ones(4)),
    "matmul": lambda: torch.ones(8, 8) @ torch.ones(8, 8),
    "backward": backward,
    "softmax": lambda: torch.randn(4, 16).softmax(1).numpy(),
    "json": lambda: json.loads(json.dumps({"a": [1.5, "b"]})),
    "regex": lambda: re.sub("a+", "b", "caaat"),
    "sorted": lambda: sorted(map(str, range(50))),
    "cache": lambda: cached(next(counter)),
}
FUNCTIONS = {
    **{f"C-{size}": functools.partial(libc.strdup, b"x" * (size - 1)) for size in SIZES},
    **{f"Python-{size}": functools.partial(in_python, size) for size in SIZES},
    **{f"clean-{name}": function for name, function in CLEAN.items()},
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
def test_hostmem(function):
    assert_no_leak(function)


@each_function
def test_psleak(function):
    import psleak

    psleak.MemoryLeakTestCase().execute(function)


@pytest.fixture
def warmed_up(function):
    for _ in range(1000):
        function()


@each_function
@pytest.mark.limit_leaks("8 KB")  # half of the smallest leak
def test_memray(function, warmed_up):
    for _ in range(1000):
        function()


# The test's name, the package, and the options and the environment that its manual asks for.
TOOLS = {
    "assert_no_leak": ("hostmem", "pytest_hostmem", [], {}),
    "psleak": ("psleak", "psleak", [], {"PYTHONMALLOC": "malloc", "PYTHONUNBUFFERED": "1"}),
    "limit_leaks": ("memray", "pytest_memray", ["-p", "memray"], {}),
}


def outcomes(test, options, environment):
    """By function, whether it failed and how many seconds that took."""
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider", *options]
        command += [f"{__file__}::test_{test}", f"--junit-xml={xml}"]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **environment}
        subprocess.run(command, env=environment, capture_output=True, check=False)
        return {
            case.get("name").partition("[")[2][:-1]: (
                case.find("failure") is not None,
                float(case.get("time")),
            )
            for case in ElementTree.parse(xml).iter("testcase")
        }


def compare():
    from launch import header, row

    header(
        "Single calls", "Tool", "Found in C", "Found in Python", "False alarms", "A leak", "A clean function"
    )
    for tool, (test, package, options, environment) in TOOLS.items():
        if not importlib.util.find_spec(package):
            row(tool, f"not measured: {package} is not installed")
            continue
        results = outcomes(test, options, environment)
        found = (
            next((f"{size} bytes" for size in SIZES if results[f"{language}-{size}"][0]), "none")
            for language in ("C", "Python")
        )
        clean = [results.pop(f"clean-{name}") for name in CLEAN]
        seconds = (statistics.median(each[1] for each in group) for group in (results.values(), clean))
        row(
            tool,
            *found,
            f"{sum(each[0] for each in clean)} of {len(clean)}",
            *(f"{s:.2f} s" for s in seconds),
        )


@contextmanager
def busy_thread():
    stop = threading.Event()

    def work():
        recent = collections.deque(maxlen=20)
        for size in itertools.cycle(range(1, 200_000, 997)):
            recent.append((np.ones(size), str(size) * 10))
            if stop.wait(0.0005):
                return

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def steadiness(runs):
    passed = 0
    plan = itertools.cycle(itertools.product((nullcontext, busy_thread), CLEAN.items()))
    for beside, (name, function) in itertools.islice(plan, runs):
        with beside():
            try:
                assert_no_leak(function)
                passed += 1
            except AssertionError as error:
                print(name, beside.__name__, error, flush=True)
    print(f"{passed} of {runs} clean runs passed")


if __name__ == "__main__":
    steadiness(int(sys.argv[1])) if sys.argv[1:] else compare()
