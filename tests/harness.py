"""Runs pytest and the `hostmem` command in real subprocesses."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_hostmem._host.generations import ObjectMark

KiB = 1024
MiB = 1024 * KiB
ROOT = Path(__file__).parent.parent

PRELUDE = "import os, sys, time\nimport numpy as np\nimport pytest\nMiB = 1 << 20\n"

needs_marks = pytest.mark.skipif(
    not ObjectMark().make_young(), reason="this Python keeps its old objects in no order"
)


def mib(size, *, within=4):
    """Equal to `size` MiB within 5% or `within` MiB."""
    return pytest.approx(size * MiB, rel=0.05, abs=within * MiB)


def about(size):
    return pytest.approx(size, rel=0.2)


def import_extension():
    """The build goes on when an extension fails to compile, so where it can be built it must be there."""
    header = Path(sysconfig.get_path("include"), "Python.h")
    if sys.platform != "linux" or not shutil.which("cc") or not header.exists():
        pytest.skip("needs Linux, a C compiler and Python's headers", allow_module_level=True)
    return importlib.import_module("pytest_hostmem._native._core")


def with_startup_file(folder):
    """The environment in which Python runs pytest_hostmem.pth, also from a checkout that pip has not installed."""
    if Path(sysconfig.get_path("purelib"), "pytest_hostmem.pth").exists():
        return {}
    (folder / "startup").mkdir(exist_ok=True)
    source = f"import site\nsite.addpackage({str(ROOT)!r}, 'pytest_hostmem.pth', set())\n"
    (folder / "startup/sitecustomize.py").write_text(source, encoding="utf-8")
    return {"PYTHONPATH": str(folder / "startup")}


def needs_tool(found, name):
    """CI installs them all, so there a missing one must not turn into a skip."""
    if not found:
        (pytest.fail if os.environ.get("HOSTMEM_REQUIRE_TOOLS") else pytest.skip)(f"needs {name}")
    return found


@dataclass
class Result:
    code: int
    out: str  # stdout and stderr
    run: dict | None = None  # the saved JSON

    @property
    def tests(self):
        return self.run["tests"]

    def test(self, name):
        (found,) = [test for test in self.tests if test["nodeid"].endswith(name)]
        return found

    def findings(self, kind=None, **fields):
        wanted = fields if kind is None else {"kind": kind, **fields}
        return [f for f in self.run["findings"] if all(f[key] == value for key, value in wanted.items())]

    def finding(self, kind, **fields):
        found = self.findings(kind, **fields)
        assert len(found) == 1, self.out
        return found[0]

    def by_sweep(self):
        return {finding["subject"].rpartition("::")[2]: finding for finding in self.findings()}

    @property
    def counts(self):
        """The outcomes on pytest's last line, such as {"passed": 2}."""
        counts = pytest.RunResult.parse_summary_nouns(self.out.splitlines())
        counts.pop("warnings", None)
        return counts


class Suite:
    def __init__(self, path):
        self.path = path
        self.expects_faults = False

    def write(self, source, name="test_it.py", *, prelude=PRELUDE):
        """Test files begin with the usual imports and `MiB`."""
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        is_test = file.name.startswith("test_")
        file.write_text((prelude if is_test else "") + textwrap.dedent(source), encoding="utf-8")
        return file

    def build_library(self, name, source, *options):
        """Compiles C into ./libNAME.so."""
        self.write(source, f"{name}.c")
        compiler = needs_tool(shutil.which("cc"), "a C compiler")
        built = self.command(
            compiler, "-O0", "-shared", "-fPIC", *options, f"{name}.c", "-o", f"lib{name}.so"
        )
        assert built.code == 0, built.out

    def line_of(self, text, name="test_it.py"):
        lines = (self.path / name).read_text(encoding="utf-8").splitlines()
        return next(number for number, line in enumerate(lines, start=1) if text in line)

    def environment(self, extra=None):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_") and k != "CI"}
        environment = {**inherited, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "160", **(extra or {})}
        if "PYTHONPATH" in inherited and "PYTHONPATH" in (extra or {}):  # the plugin may be installed there
            environment["PYTHONPATH"] += os.pathsep + inherited["PYTHONPATH"]
        return environment

    def command(self, *argv, env=None, timeout=120, stdin=""):
        done = subprocess.run(
            [str(argument) for argument in argv],
            cwd=self.path,
            env=self.environment(env),
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        assert "INTERNALERROR" not in done.stdout, done.stdout
        assert self.expects_faults or "an error in pytest-hostmem" not in done.stdout, done.stdout
        return Result(done.returncode, done.stdout)

    def pytest(self, *args, **options):
        """The plugin is loaded but not switched on. Load other plugins with "-p", "xdist"."""
        return self.command(sys.executable, "-m", "pytest", "-p", "hostmem", *args, **options)

    def measure(self, *args, **options):
        """Switches the plugin on, and reads the JSON that it saves as run.json."""
        saved = self.path / "run.json"
        saved.unlink(missing_ok=True)
        result = self.pytest(f"--hostmem-json={saved}", *args, **options)
        assert saved.exists(), result.out
        result.run = json.loads(saved.read_text(encoding="utf-8"))
        return result

    def hostmem(self, *args, **options):
        return self.command(sys.executable, "-m", "pytest_hostmem", *args, **options)
