"""`hostmem baseline`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from .._model.baseline import SavedCase, SavedSuite
from .._report.text import plural, printable
from .._storage.baselines import baseline_text, load_baseline, tests_named_in
from .._storage.files import STDOUT, UnreadableRun, write_atomically
from .._storage.outputs import Form, Output, check_outputs
from .._storage.scrubbing import scrubbed_run, scrubbed_suite
from .._verdicts.costs import Cost, kind_of
from .._verdicts.rounding import rounded
from .._verdicts.saved import saved_suite
from .errors import WrongCall
from .inputs import add_files_argument, read_run
from .outputs import BEING_READ, print_lines

PURPOSE = "write a small baseline to commit, for --hostmem-baseline"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="PATH",
        help="the file to write or update; - is stdout",
    )


def execute(options: argparse.Namespace) -> int:
    output = Output.named("--output", Form.BASELINE, options.output, Path())
    path = output.path
    runs = [read_run([file]) for file in options.files] or [read_run([])]
    measured = saved_suite(list(map(scrubbed_run, runs)))
    if not any(case.figures for case in measured.cases):
        raise WrongCall("no test ran to its end in that run, so there is nothing to save")
    check_outputs([output], dict.fromkeys(options.files, BEING_READ))
    earlier = _earlier(path, measured)
    suite = rounded(measured, earlier and scrubbed_suite(earlier, runs[0].root, measured))
    with output.writing():
        write_atomically(path, baseline_text(suite))
    if path != STDOUT:
        print_lines(
            [f"wrote {printable(str(path))}: {_tally(suite, earlier, measured)}", *_warnings(suite, earlier)]
        )
    return 0


def _earlier(path: Path, measured: SavedSuite) -> SavedSuite | None:
    try:
        return load_baseline(path).saved if path != STDOUT and path.is_file() else None
    except UnreadableRun as error:
        if path.stat().st_size and _would_lose_lines(path, measured):
            raise WrongCall(
                f"{error}; this run left tests out, whose lines would be lost: mend the file, or delete it"
            ) from None
        return None  # writing it anew is how a merge conflict is resolved


def _would_lose_lines(damaged: Path, measured: SavedSuite) -> bool:
    def is_covered(nodeid: str) -> bool:
        return any(each.covers(nodeid) for each in measured.selections)

    is_narrowed = any(each.is_narrowed for each in measured.selections)
    return is_narrowed or (bool(measured.selections) and not all(map(is_covered, tests_named_in(damaged))))


def _tally(suite: SavedSuite, earlier: SavedSuite | None, measured: SavedSuite) -> str:
    tests = plural(len(suite.cases), "test")
    if earlier is None:
        return tests
    old, new = ({(case.nodeid, case.rank): case for case in each.cases} for each in (earlier, suite))
    counts = {
        "changed": sum(old[key] != new[key] for key in old.keys() & new.keys()),
        "added": len(new.keys() - old.keys()),
        "removed": len(old.keys() - new.keys()),
    }
    parts = [f"{n} {what}" for what, n in counts.items() if n]
    if costs := {cost.nodeid for cost in _differing(earlier.costs or (), suite.costs or ())}:
        parts.append(f"{len(costs)} of the run's costs changed")
    left_out = len(suite.cases) - len(measured.cases)
    return ", ".join([tests, *(parts or ["none changed"])]) + f"; kept {left_out} that did not run" * bool(
        left_out
    )


def _differing(old: Sequence[SavedCase], new: Sequence[SavedCase]) -> list[SavedCase]:
    return [cost for cost in (*old, *new) if cost not in old or cost not in new]


def _warnings(suite: SavedSuite, earlier: SavedSuite | None) -> list[str]:
    warnings = [] if suite.finished else ["the run did not finish, so tests may be missing"]
    if earlier is None and any(each.is_narrowed for each in suite.selections):
        warnings.append("the run left tests out, and the gate will not judge those until they are saved too")
    if suite.costs is None and suite.selections:
        warnings.append(
            "imports, wide fixtures and warm-up are not covered until a run of the whole suite is saved"
        )
    elif suite.costs and all(kind_of(cost) != Cost.RUN for cost in suite.costs):
        warnings.append("the run's peak is not covered until one run of the whole suite is saved")
    if stopped := sum(not case.figures for case in suite.cases):
        warnings.append(f"no figures for {plural(stopped, 'test')} that skipped, failed or stopped early")
    return [f"warning: {warning}" for warning in warnings]
