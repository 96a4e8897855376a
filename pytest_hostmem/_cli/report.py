"""`hostmem report`."""

from __future__ import annotations

import argparse
import shutil

from .._report.terminal import summary
from .inputs import add_files_argument, read_run
from .outputs import add_output_arguments, deliver

PURPOSE = "print a saved run, or write it in another form"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    add_output_arguments(parser)


def execute(options: argparse.Namespace) -> int:
    run = read_run(options.files)
    lines = summary(run, verbosity=options.verbose, width=shutil.get_terminal_size((100, 24)).columns)
    deliver(run, lines, options, inputs=options.files)
    return 0
