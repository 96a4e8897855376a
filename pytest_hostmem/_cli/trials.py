"""Runs some of a saved run's cases again, in a fresh process and in the order given."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._model.placeholders import has_placeholder
from .._model.records import Run
from .._storage.files import load_run
from .errors import WrongCall

# Options of the saved run that choose, order, spread or report tests.
_WITH_VALUE = re.compile(
    r"-[kmnr]|--(hostmem-(json|html|baseline|limit|fit)|junit-?xml|html|maxfail|deselect|numprocesses|dist|tx"
    r"|randomly-seed|reruns|durations|report-log|basetemp|tb|cov-report)"
)
_ALONE = re.compile(
    r"-[xqvs]+|-[kmnr].+|--(hostmem(-strict|-report-only)?|lf|last-failed|ff|failed-first|nf|new-first|sw|stepwise"
    r"|exitfirst|pdb|forked|random-order|cov(=.*)?)"
)
_AROUND_THE_NAME = re.compile(r"^(-o|--override-ini)[ =]?|[ =]?<str>.*")


class Outcome(NamedTuple):
    start: int = 0
    peak: int = 0
    died: bool = False


class Trials:
    def __init__(self, run: Run, target: str, given: Sequence[str]) -> None:
        """`given` are options for pytest beside the saved ones."""
        self._target = target
        saved, hidden = _without_private_values(list(_reusable(run.arguments)))
        self._options = [*saved, *given]
        self.left_out = [name for name in hidden if not any(name in word for word in given)]
        # The run may have been saved on another machine, with the project in another folder.
        folders = [folder for folder in (os.getcwd(), run.root) if folder]
        file = target.partition("::")[0]
        self._root = next((folder for folder in folders if os.path.exists(os.path.join(folder, file))), None)
        if self._root is None:
            raise WrongCall(f"{file} is not here: run this in the folder that pytest calls its root")
        self._outcomes: dict[tuple[str, ...], Outcome] = {}

    @property
    def advice(self) -> str:
        names = ", ".join(self.left_out)
        return (
            f"The saved run has no value for {names}, since it may be private: give the option again after --"
        )

    def command(self, earlier: Sequence[str]) -> list[str]:
        unshuffled = ["-p", "no:randomly"] if earlier and importlib.util.find_spec("pytest_randomly") else []
        return ["pytest", "--hostmem", *self._options, *unshuffled, *earlier, self._target]

    def run(self, earlier: Sequence[str]) -> Outcome:
        key = tuple(earlier)
        if key not in self._outcomes:
            with tempfile.TemporaryDirectory(prefix="hostmem-") as scratch:
                self._outcomes[key] = self._run([*earlier, self._target], Path(scratch))
        return self._outcomes[key]

    def _run(self, nodeids: list[str], scratch: Path) -> Outcome:
        order, saved = scratch / "order.json", scratch / "run.json"
        order.write_text(json.dumps(nodeids))
        overrides = [
            "hostmem_journal=false",
            "hostmem_html=",
            "hostmem_baseline=",
            f"cache_dir={scratch / 'cache'}",
        ]
        command = [
            *(sys.executable, "-m", "pytest", *self._options, "-p", "pytest_hostmem._plugin.trial_order"),
            f"--hostmem-trial-order={order}",
            *(f"--hostmem-json={saved}", "--hostmem-report-only", "--maxfail=0", "-q", "--tb=line"),
            *(f"--override-ini={override}" for override in overrides),
            *dict.fromkeys(nodeid.partition("::")[0] for nodeid in nodeids),
        ]
        done = subprocess.run(
            command, cwd=self._root, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        if done.returncode < 0 or done.returncode == 137:
            return Outcome(died=True)
        for test in load_run(saved).tests if saved.exists() else ():
            if test.nodeid == self._target and test.peak is not None and test.outcome != "skipped":
                return Outcome(test.host_start or 0, test.peak)
        said = (done.stderr.strip() or done.stdout).decode(errors="replace").strip().splitlines() or [
            "no output"
        ]
        cause = next((line for line in said if "error" in line.lower()), said[-1])
        advice = f". {self.advice}" * bool(self.left_out)
        raise WrongCall(f"{self._target} did not run in a fresh process: {cause}{advice}")


def _reusable(arguments: Sequence[str]) -> Iterator[str]:
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, _ = argument.partition("=")
        if _WITH_VALUE.fullmatch(name):
            if not equals:
                next(remaining, None)
        elif not _ALONE.fullmatch(argument):
            yield argument


def _without_private_values(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The options that were saved whole, and the names of the others. An `-o` is named by its key."""
    options: list[list[str]] = []
    for word in arguments:
        if word.startswith(("-", "@")) or not options:
            options.append([])
        options[-1].append(word)
    whole = [word for option in options if not has_placeholder(option) for word in option]
    hidden = (" ".join(option) for option in options if has_placeholder(option))
    return whole, list(dict.fromkeys(_AROUND_THE_NAME.sub("", option) for option in hidden))
