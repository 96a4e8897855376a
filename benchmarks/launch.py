"""Runs pytest on a generated suite, with only the named plugins loaded."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

MiB = 2**20

MODES = {
    "plain": [
        "-p",
        "empty_plugin",
    ],  # each -p searches all packages, as pytest does anyway outside this benchmark
    "installed": ["-p", "hostmem"],
    "--hostmem": ["-p", "hostmem", "--hostmem"],
    "trace=all": ["-p", "hostmem", "--hostmem", "--hostmem-trace=all"],
    "--memray": ["-p", "memray", "--memray"],
}

PRELUDE = "import ctypes, mmap, time\nimport pytest\nMiB = 2**20\n"
CONFTEST = """
import resource, time

def pytest_unconfigure():
    with open("/proc/self/statm") as statm:
        rss = int(statm.read().split()[1]) * 4096
    print("USED", time.process_time(), rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@dataclass
class Launch:
    seconds: float
    cpu_seconds: float  # of all its threads; other work on the machine changes it far less
    code: int
    rss: int  # at the very end
    highest_rss: int


class Runner:
    """A pytest process that runs only during its turns."""

    def __init__(self, folder, mode, options):
        self._command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        self._command += [*MODES[mode], *options]
        self._folder = folder
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by `close`)
        self._process = None
        self.seconds = 0.0

    def take_turn(self, seconds):
        """Returns whether it has ended."""
        began = time.perf_counter()
        if self._process is None:
            self._start()
        self._process.send_signal(signal.SIGCONT)
        ended = bool(select.select([self._ending], [], [], seconds)[0])
        self._process.send_signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - began
        return ended

    def _start(self):
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every run would time the compiler
        self._process = subprocess.Popen(
            self._command, cwd=self._folder, env=environment, stdout=self._output, stderr=subprocess.STDOUT
        )
        self._ending = os.pidfd_open(self._process.pid)

    def result(self):
        self._output.seek(0)
        code, output = self._process.wait(), self._output.read()
        # Any other warning means that something was not measured, and so cost nothing.
        if code not in (0, 1) or re.search(r"warning: (?!.* holds in )", output.partition("= hostmem =")[2]):
            raise RuntimeError(f"{self._command} ended with {code}:\n{output[-3000:]}")
        cpu_seconds, rss, highest = re.findall(r"^USED (.*)", output, re.MULTILINE)[-1].split()
        return Launch(self.seconds, float(cpu_seconds), code, int(rss), int(highest))

    def close(self):
        self._output.close()
        if self._process is not None:
            self._process.kill()
            os.close(self._ending)


class Project:
    def __init__(self, path, arguments, own_options):
        self.path = path
        self._arguments = arguments
        self._own_options = own_options

    def _runner(self, mode, options):
        own = self._own_options if "--hostmem" in MODES[mode] else ()
        return Runner(self.path, mode, [*own, *options, *self._arguments])

    def run(self, mode, *options):
        return self.race([mode], *options, turn=None)[mode]

    def race(self, modes, *options, turn=0.2):
        """One process runs at a time, for `turn` seconds, so that a drift in the machine's speed hits all alike."""
        with ExitStack() as stack:
            runners = {mode: stack.enter_context(closing(self._runner(mode, options))) for mode in modes}
            running = list(runners.values())
            while running:
                running = [each for each in running if not each.take_turn(turn if len(running) > 1 else None)]
            return {mode: runner.result() for mode, runner in runners.items()}

    def measure(self, mode="--hostmem", *options):
        launch = self.run(mode, "--hostmem-json=run.json", *options)
        return launch, json.loads((self.path / "run.json").read_text())


@contextmanager
def project(source, arguments=(), own_options=()):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder)
        (path / "empty_plugin.py").touch()
        (path / "conftest.py").write_text(CONFTEST)
        (path / "test_it.py").write_text(PRELUDE + textwrap.dedent(source))
        yield Project(path, arguments, own_options)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title, *cells):
    print(f"\n## {title}\n")
    row(*cells)
    row(*["---"] * len(cells))
