"""The files that a command writes, and what it prints."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .._model.records import Run
from .._report.html import write_html
from .._report.markdown import render_markdown
from .._report.speedscope import write_speedscope
from .._report.text import printable
from .._storage.files import STDOUT, save_run, write_atomically
from .._storage.outputs import BadOutput, Form, Output, check_outputs
from .errors import WrongCall

BEING_READ = "a file that is being read"

_WRITERS: dict[Form, Callable[[Run, Path], None]] = {
    Form.HTML: write_html,
    Form.JSON: save_run,
    Form.MARKDOWN: lambda run, path: write_atomically(path, render_markdown(run)),
    Form.SPEEDSCOPE: write_speedscope,
}


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    for form in _WRITERS:
        parser.add_argument(f"--{form.name.lower()}", metavar="PATH", help=f"write {form.value}; - is stdout")
    parser.add_argument("-v", "--verbose", action="count", default=0, help="print more")


def chosen_outputs(
    options: argparse.Namespace, inputs: Mapping[Path, str], rank: str | None = None
) -> list[Output]:
    """The outputs that the options name. They are checked, and their folders are made."""
    names = {form: getattr(options, form.name.lower()) for form in _WRITERS}
    outputs = [
        Output.named(f"--{form.name.lower()}", form, name, Path(), rank)
        for form, name in names.items()
        if name is not None
    ]
    check_outputs(outputs, inputs)
    return outputs


def write_outputs(run: Run, outputs: Sequence[Output]) -> tuple[list[str], list[str]]:
    """Returns a line for each that was written, and one for each that failed."""
    written, failed = [], []
    for output in outputs:
        try:
            with output.writing():
                _WRITERS[output.form](run, output.path)
            written.append(f"wrote {printable(str(output.path))}")
        except BadOutput as error:
            failed.append(printable(str(error)))
    return written, failed


def deliver(run: Run, lines: list[str], options: argparse.Namespace, inputs: Mapping[Path, str]) -> None:
    outputs = chosen_outputs(options, inputs)
    written, failed = write_outputs(run, outputs)
    if failed:
        raise BadOutput("; ".join(failed))
    if all(output.path != STDOUT for output in outputs):
        print_lines([*lines, *written])


def print_lines(lines: Sequence[str]) -> None:
    try:
        print("\n".join(lines), flush=True)
    except OSError as error:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # `| head`
            raise WrongCall(f"cannot write to standard output: {error.strerror or error}") from None
