"""`hostmem report`."""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

from .._report.terminal import summary
from .._report.view import started
from .inputs import add_files_argument, is_journal, read_run
from .outputs import BEING_READ, add_output_arguments, deliver

PURPOSE = "print a saved run, or write it in another form"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    add_output_arguments(parser)


def execute(options: argparse.Namespace) -> int:
    run = read_run(options.files)
    lines = summary(run, verbosity=options.verbose, width=shutil.get_terminal_size((100, 24)).columns)
    inputs = dict.fromkeys(options.files, BEING_READ)
    if run.policy.baseline and (all(map(is_journal, options.files)) or not run.finished):
        inputs[Path(run.policy.baseline)] = "the baseline that the run is judged against"
    when = f"the run began on {started(run)}" if started(run) else "the run's date is not known"
    deliver(run, [when, *lines], options, inputs)
    return 0
