"""`hostmem isolate`: finds the earlier cases that make one blow up, by bisecting the saved order."""

from __future__ import annotations

import argparse
import difflib
import math
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .._model.records import Run, TestRecord
from .._model.sizes import MiB, format_size
from .._report.text import printable
from .errors import WrongCall
from .inputs import read_run
from .outputs import print_lines
from .trials import Outcome, Trials

PURPOSE = "run a case alone, and find the earlier cases that make it larger"

_REPRODUCES = 0.8  # of the difference between alone and in the full order
_MOST_CULPRITS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NODEID [FILE] [-- PYTEST_OPTION...]"
    parser.epilog = (
        "Options after -- go to pytest: those whose values were not saved, since they may be private."
    )
    parser.add_argument("nodeid", metavar="NODEID")
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: the latest journal")


def execute(options: argparse.Namespace) -> int:
    run = read_run([options.file] if options.file else [])
    target = _find(options.nodeid, run)
    before = [test for test in run.tests[: run.tests.index(target)] if test.worker == target.worker]
    earlier = list(dict.fromkeys(test.nodeid for test in before if test.nodeid != target.nodeid))
    trials = Trials(run, target.nodeid, options.for_pytest)
    if trials.left_out:
        print(f"warning: {printable(trials.advice)}", file=sys.stderr)
    progress = _Progress(3 + math.ceil(math.log2(len(earlier) + 1)))

    def attempt(cases: Sequence[str]) -> Outcome:
        progress.show(f"after {len(cases)} of {len(earlier)} earlier cases")
        return trials.run(cases)

    try:
        lines = _investigate(earlier, attempt, trials)
    finally:
        progress.end()
    print_lines([printable(line) for line in (target.nodeid, *lines)])
    return 0


def _investigate(
    earlier: list[str], attempt: Callable[[Sequence[str]], Outcome], trials: Trials
) -> list[str]:
    alone = attempt([])
    if alone.died:
        return ["the process dies with this case alone:", f"  {shlex.join(trials.command([]))}"]
    full = attempt(earlier) if earlier else alone
    # Use the case's own peak if that grows, or else the whole process, which earlier cases fill with what they
    # keep.
    figure = next((f for f in (_peak, _process) if _is_clearly_larger(f(full), f(alone))), None)
    if figure is None:
        return [
            f"{format_size(alone.peak)} alone, {format_size(full.peak)} in the saved order: "
            "the earlier cases do not make it larger"
        ]

    threshold = figure(alone) + _REPRODUCES * (figure(full) - figure(alone))
    culprits = _fewest(earlier, lambda cases: figure(attempt(cases)) >= threshold)
    after = attempt(culprits)
    named = culprits[-1].rpartition("::")[2] if len(culprits) == 1 else f"{len(culprits)} earlier cases"
    size = "killed" if after.died else format_size(figure(after))
    whole = "the whole process needs " if figure is _process else ""
    return [
        f"{whole}{format_size(figure(alone))} alone, {size} after {named}",
        "The shortest command that shows it:",
        f"  {shlex.join(trials.command(culprits))}",
    ]


def _peak(outcome: Outcome) -> float:
    return math.inf if outcome.died else outcome.peak


def _process(outcome: Outcome) -> float:
    return outcome.start + outcome.peak


def _is_clearly_larger(figure: float, alone: float) -> bool:
    return figure > 1.25 * alone + 16 * MiB


def _fewest(earlier: list[str], reproduces: Callable[[list[str]], bool]) -> list[str]:
    """Bisects for the culprits. The shortest prefix that reproduces it ends in one: keep that, and search again."""
    culprits: list[str] = []
    while earlier and len(culprits) < _MOST_CULPRITS:
        low, high = 0, len(earlier)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if reproduces(earlier[:middle] + culprits) else (middle, high)
        earlier, culprits = earlier[: high - 1], [earlier[high - 1], *culprits]
        if reproduces(culprits):
            return culprits
    return earlier + culprits


def _find(nodeid: str, run: Run) -> TestRecord:
    matches = [test for test in run.tests if test.nodeid == nodeid.removeprefix("./")]
    matches = matches or [test for test in run.tests if test.nodeid.endswith((f"::{nodeid}", f"/{nodeid}"))]
    if len({test.nodeid for test in matches}) == 1:
        return max(matches, key=lambda test: (test.outcome == "killed", test.peak or 0))
    nearest = difflib.get_close_matches(
        nodeid, {test.nodeid for test in matches or run.tests}, n=1, cutoff=0.3
    )
    cause = "names several tests" if matches else "is not in the saved run"
    raise WrongCall(f"{nodeid} {cause}" + (f": did you mean {nearest[0]}?" if nearest else ""))


class _Progress:
    _WIDTH = 20

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._done = 0

    def show(self, label: str) -> None:
        self._expected = max(self._expected, self._done + 1)
        filled = self._WIDTH * self._done // self._expected
        self._done += 1
        line = f"[{'#' * filled:.<{self._WIDTH}}] run {self._done} of about {self._expected}: {label}"
        print(f"\r\x1b[K{line}" if sys.stderr.isatty() else f"{line}\n", end="", file=sys.stderr, flush=True)

    def end(self) -> None:
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
