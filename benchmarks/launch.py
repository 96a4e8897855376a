"""Runs pytest on a generated suite, with only the named plugins loaded."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MiB = 2**20

MODES = {
    "plain": [],
    "installed": ["-p", "hostmem"],
    "--hostmem": ["-p", "hostmem", "--hostmem"],
    "trace=all": ["-p", "hostmem", "--hostmem", "--hostmem-trace=all"],
    "--memray": ["-p", "memray", "--memray"],
}

PRELUDE = "import ctypes, mmap, time\nimport pytest\nMiB = 2**20\n"
CONFTEST = """
def pytest_unconfigure():
    with open("/proc/self/statm") as statm, open("rss", "w") as out:
        out.write(str(int(statm.read().split()[1]) * 4096))
"""


@dataclass
class Launch:
    seconds: float
    code: int
    rss: int  # at the very end


class Project:
    def __init__(self, path):
        self.path = path

    def run(self, mode, *options):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            *MODES[mode],
            *options,
        ]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every run would time the compiler
        began = time.perf_counter()
        done = subprocess.run(command, cwd=self.path, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode not in (0, 1) or "warning: " in done.stdout.partition("= hostmem =")[2]:
            raise RuntimeError(f"{mode} went wrong:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        return Launch(seconds, done.returncode, int((self.path / "rss").read_text()))

    def measure(self, mode="--hostmem", *options):
        launch = self.run(mode, "--hostmem-json=run.json", *options)
        return launch, json.loads((self.path / "run.json").read_text())


@contextmanager
def project(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder)
        (path / "conftest.py").write_text(CONFTEST)
        (path / "test_it.py").write_text(PRELUDE + textwrap.dedent(source))
        yield Project(path)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title, *cells):
    print(f"\n## {title}\n")
    row(*cells)
    row(*["---"] * len(cells))
