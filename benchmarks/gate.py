"""Does a baseline pass unchanged code, and fail a regression with its line? On a copy of a library and its own tests.

The library's folder is copied, so that its lines are the user's. A regression is one buffer at the top of a function
that the tests call, which doubles the peak of each and adds at least 8 MiB. The functions are drawn at random.
"""

import argparse
import ast
import importlib.util
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MiB = 1 << 20
XARRAY = [
    "xarray/tests/test_coarsen.py::TestCoarsenConstruct",
    "xarray/tests/test_coarsen.py::test_coarsen_keep_attrs",
    "xarray/tests/test_concat.py::TestConcatDataArray",
    "xarray/tests/test_merge.py::TestMergeFunction",
]
MOST_CALLS = 300  # of a function that may be drawn, since each call then fills a buffer

CALLS_PLUGIN = """
import collections, json, os, sys
import pytest

calls, tests = collections.Counter(), collections.defaultdict(set)

@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(os.getcwd()):
            function = frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_code.co_name
            calls[function] += 1
            tests[function].add(item.nodeid)
    sys.setprofile(note)
    try:
        return (yield)
    finally:
        sys.setprofile(None)

def pytest_sessionfinish():
    with open("calls.json", "w") as file:
        json.dump([[*each, calls[each], sorted(tests[each])] for each in sorted(calls)], file)
"""


class Project:
    def __init__(self, root, package, tests):
        self.root, self.package, self.tests = root, package, tests

    def python(self, *arguments):
        command = [sys.executable, "-m", *arguments]
        plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p hostmem -p xdist"}
        return subprocess.run(
            command, cwd=self.root, env=os.environ | plugins, capture_output=True, text=True, check=False
        )

    def run(self, *options):
        saved = self.root / "run.json"
        saved.unlink(missing_ok=True)
        done = self.python("pytest", *self.tests, f"--hostmem-json={saved}", *options)
        if not saved.exists():
            sys.exit(done.stdout + done.stderr)
        return done.returncode, json.loads(saved.read_text())

    def gate(self, *options):
        code, run = self.run("--hostmem-baseline=baseline.json", "--hostmem-strict", *options)
        return code, [finding for finding in run["findings"] if finding["failed"]]


def unchanged(project, runs):
    passed = 0
    for seed in range(runs):
        code, failures = project.gate("-prandomly", f"--randomly-seed={seed}", *["-n2"] * (seed % 2))
        passed += code == 0
        for finding in failures:
            print(f"  seed {seed}: {finding['subject']}: {finding['message']}")
    print(f"unchanged code passes {passed} of {runs} runs, in random order and every other one with -n2")


def plant(file, first_line, size):
    """Returns the new line's number, or None where the function has no body to begin."""
    source = file.read_text(encoding="utf-8")
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.FunctionDef):
            continue
        first = node.body[bool(ast.get_docstring(node)) and len(node.body) > 1]
        if (
            min(each.lineno for each in (node, *node.decorator_list)) == first_line
            and first.lineno > node.lineno
        ):
            line = min(each.lineno for each in (first, *getattr(first, "decorator_list", ())))
            lines = source.splitlines(keepends=True)
            lines.insert(line - 1, f"{' ' * first.col_offset}planted = b'x' * {size}\n")
            file.write_text("".join(lines), encoding="utf-8")
            return line
    return None


def planted(project, peaks, count):
    (project.root / "calls_plugin.py").write_text(CALLS_PLUGIN)
    project.python("pytest", *project.tests, "-pcalls_plugin")
    functions = json.loads((project.root / "calls.json").read_text())
    random.Random(0).shuffle(functions)
    tried = found = 0
    for name, first_line, function, calls, tests in functions:
        file = Path(name)
        is_the_librarys = file.is_relative_to(project.root / project.package) and "tests" not in file.parts
        if tried == count or calls > MOST_CALLS or not is_the_librarys:
            continue
        original, peak = file.read_bytes(), max(peaks[test] for test in tests)
        size = peak + max(8 * MiB, peak)  # the function may run while the test holds nothing
        if line := plant(file, first_line, size):
            code, failures = project.gate()
            file.write_bytes(original)
            place = f"{file.relative_to(project.root)}:{line}"
            is_named = code == 1 and any(place in finding["message"].split() for finding in failures)
            tried, found = tried + 1, found + is_named
            result = "named" if is_named else "passed" if code == 0 else "failed without its line"
            print(f"  {result}: {size // MiB} MiB in {function}, which {len(tests)} tests call")
            for finding in () if is_named else failures[:1]:
                print(f"    {finding['subject']}: {finding['message']}")
    print(f"{found} of {tried} planted regressions fail with their line")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", default="xarray", help="an installed one")
    parser.add_argument("--folder", type=Path, help="with its tests, where the package does not ship them")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--regressions", type=int, default=20)
    parser.add_argument("tests", nargs="*", default=XARRAY)
    options = parser.parse_args()
    spec = importlib.util.find_spec(options.package)
    if spec is None:
        sys.exit(f"{options.package} is not installed")
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder).resolve(), options.package, options.tests)
        shutil.copytree(Path(spec.origin).parent, project.root / options.package)
        if options.folder:
            shutil.copytree(options.folder, project.root / options.folder.name)
        (project.root / "pytest.ini").write_text("[pytest]\n")
        code, run = project.run()
        if code or project.python("pytest_hostmem", "baseline", "run.json", "-o", "baseline.json").returncode:
            sys.exit("the tests do not pass as they are")
        print(f"{len(run['tests'])} tests of {options.package}, and a baseline from one run")
        unchanged(project, options.runs)
        planted(
            project, {test["nodeid"]: test["live_peak"] or 0 for test in run["tests"]}, options.regressions
        )


if __name__ == "__main__":
    main()
