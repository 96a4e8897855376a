"""`hostmem compare`."""

from __future__ import annotations

import argparse
from pathlib import Path

from .._report.changes import changes, regressions
from .._report.judging import against
from .errors import WrongCall
from .inputs import read_baseline, read_run
from .outputs import BEING_READ, add_output_arguments, deliver

PURPOSE = "say what grew and shrank; exit 1 on a regression"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD", help="the baseline")
    parser.add_argument("new", type=Path, metavar="NEW", help="the run to judge")
    add_output_arguments(parser)


def execute(options: argparse.Namespace) -> int:
    run = against(read_baseline(options.old), read_run([options.new]))
    if not run.tests:
        raise WrongCall(f"{options.new}: no test ran in it, so there is nothing to compare")
    assert run.baseline is not None
    lines = changes(run.baseline, run.findings, everything=options.verbose > 0)
    deliver(run, lines, options, inputs=dict.fromkeys([options.old, options.new], BEING_READ))
    return int(bool(regressions(run.findings)))
