"""Scores the plugin on every known leak and its cured twin, and exits with 1 if any answer was wrong.

A leak is right if it has one finding, with the right cause, holders and cure. Its twin must have none. What the
cure frees is measured without the plugin, and must be within 20% of the finding's `frees`.
"""

import argparse
import importlib
import json
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from cases import PLANTED, PRELUDE, REAL, Case

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
RELEASES = ROOT / "build/corpus"
sys.path += [str(ROOT / "tests"), str(ROOT / "tests/holders")]

import cures  # noqa: E402
from harness import MiB, Suite  # noqa: E402

FORMS = {
    "sweep": """
@pytest.fixture(scope="module")
def {name}_state():
    return {state}

@pytest.mark.parametrize("n", range({turns}))
def test_{name}(n, {name}_state):
    state = {name}_state
{turn}
""",
    "loop": """
def test_{name}():
    state = {state}
    for n in range({turns}):
{turn}
    ruler.read()
""",
}


def source_of(cases, form):
    parts = [PRELUDE]
    for name, case in cases.items():
        turn = textwrap.indent(textwrap.dedent(case.turn).strip(), " " * (8 if form == "loop" else 4))
        parts += [
            textwrap.dedent(case.setup),
            FORMS[form].format(**case._asdict() | {"name": name, "turn": turn}),
        ]
    return "\n".join(parts)


def suites(with_real):
    """Each is a title, its cases, its test file and an installed library's source. One process runs it."""
    for title, cases in [("planted", PLANTED), *((name, {name: REAL[name]}) for name in REAL if with_real)]:
        for form in FORMS:
            if own := {name: case for name, case in cases.items() if form in case.forms}:
                yield f"{title}, {form}", own, source_of(own, form), ""
    for file in sorted(ROOT.glob("tests/holders/test_cures_*.py")):
        importlib.import_module(file.stem)
    for known in cures.Cures.__subclasses__():
        cases = {
            name: Case("CURED", known.cause, ("^" + re.escape(holder),) * (known.cause == "live"), words)
            for name, (holder, words, *_) in known.expected.items()
            if name not in known.harmless
        }
        title = known.__name__.removeprefix("Test").lower()
        yield f"{title}, sweep", cases, cures.PRELUDE + known.source, known.library


def folder_of(pins):
    return RELEASES / pins.replace(" ", "+")


def install(pins):
    """Beside its place first, so that a folder is never half there."""
    if not folder_of(pins).exists():
        partial = RELEASES / "partial"
        options = ["-q", "--no-deps", "--upgrade", "--target", partial]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *pins.split()], check=True)
        partial.rename(folder_of(pins))


class Runs:
    def __init__(self, suite, pins):
        self._suite = suite
        folders = [HERE, suite.path / "site-packages", *map(folder_of, pins)]
        self._environment = {"PYTHONPATH": ":".join(map(str, folders)), "OMP_WAIT_POLICY": "PASSIVE"}

    def findings(self, *, cured):
        """By the test's name. A finding also stands for the tests that have the same cause."""
        result = self._suite.measure(env=self._environment | {"CURED": str(int(cured))}, timeout=600)
        assert result.code == 0, result.out
        found = {}
        for each in result.findings():
            for subject in (each["subject"], *each["also"]):
                found.setdefault(re.sub(r".*::test_|\[.*", "", subject), []).append(each)
        return found

    def kept(self, *, cured):
        output = self._suite.path / "ruler.json"
        environment = self._environment | {"CURED": str(int(cured)), "RULER": str(output)}
        environment["MALLOC_MMAP_THRESHOLD_"] = "131072"  # or what other threads have freed stays resident
        result = self._suite.command(
            sys.executable, "-m", "pytest", "-p", "ruler", env=environment, timeout=600
        )
        assert result.code == 0, result.out
        return {name.removeprefix("test_"): size for name, size in json.loads(output.read_text()).items()}


def fault_in(found, case, freed):
    """What is wrong with a leak's findings, or `None`."""
    if len(found) != (case.cause is not None):
        return f"{len(found)} findings"
    for finding in found:
        holders = finding["holders"]
        if (finding["cause"] or "allocator") != case.cause:
            return f"the cause is {finding['cause']}"
        if not all(any(re.search(pattern, each) for each in holders) for pattern in case.holders):
            return f"held by {holders}"
        if case.words not in (finding["remedy"] or ""):
            return f"the cure is: {finding['remedy']}"
        if freed is not None and finding["frees"] and abs(freed - finding["frees"]) > 0.2 * finding["frees"]:
            return f"it frees {freed / MiB:.1f} MiB, and not {finding['frees'] / MiB:.1f}"
    return None


def score(runs, cases, count):
    """For each case, in how many runs it was right, and what was wrong in the others."""
    leaking, cured = runs.kept(cured=False), runs.kept(cured=True)
    twins = runs.findings(cured=True)
    results = [runs.findings(cured=False) for _ in range(count)]
    for name, case in cases.items():
        has_a_twin = "CURED" in case.turn + case.setup
        # The ruler collects garbage, and so cannot see a cycle's.
        freed = leaking[name] - cured[name] if has_a_twin and case.cause != "cycle" else None
        faults = [fault_in(found.get(name, []), case, freed) for found in results]
        # torch's aligned blocks leave holes in glibc's heap in some runs, and to say so is no false alarm.
        left = [
            each for each in twins.get(name, []) if each["cause"] != "allocator" or case.cause == "allocator"
        ]
        of_twin = has_a_twin and left and f"its cured twin gets: {left[0]['message']!r}"
        yield name, faults.count(None), freed, [*dict.fromkeys(filter(None, [*faults, of_twin]))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="only the suites whose title has one of these")
    parser.add_argument("--real", action="store_true", help=f"also real libraries, installed into {RELEASES}")
    parser.add_argument("--runs", type=int, default=1, help="of each leak")
    options = parser.parse_args()
    outcomes = []
    print("| Suite | Case | Right | Its cure frees | Wrong |\n| --- | --- | --- | --- | --- |")
    for title, cases, source, library in suites(options.real):
        if options.only and not any(word in title for word in options.only):
            continue
        pins = {case.pins for case in cases.values()} - {""}
        for each in pins:
            install(each)
        with tempfile.TemporaryDirectory() as folder:
            suite = Suite(Path(folder))
            suite.write(source)
            suite.write(library, "site-packages/library.py")
            for name, right, freed, faults in score(Runs(suite, pins), cases, options.runs):
                size = "" if freed is None else f"{freed / MiB:.0f} MiB"
                print(
                    f"| {title} | {name} | {right} of {options.runs} | {size} | {'; '.join(faults)} |",
                    flush=True,
                )
                outcomes.append(not faults)
    if not outcomes:
        parser.error(f"no suite's title has {' or '.join(options.only)}; real libraries need --real")
    print(f"\n{sum(outcomes)} of {len(outcomes)} cases were right in every run")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
