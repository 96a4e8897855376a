"""The files that a command writes, and what it prints."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .._model.records import Run
from .._report.html import write_html
from .._report.markdown import render_markdown
from .._report.text import printable
from .._storage.files import STDOUT, save_run, write_atomically
from .errors import WrongCall

_WRITERS: dict[str, Callable[[Run, Path], None]] = {
    "html": write_html,
    "json": save_run,
    "markdown": lambda run, path: write_atomically(path, render_markdown(run)),
}


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    for form, name in (("html", "one HTML file"), ("json", "JSON"), ("markdown", "Markdown")):
        parser.add_argument(f"--{form}", type=Path, metavar="PATH", help=f"write {name}; - is stdout")
    parser.add_argument("-v", "--verbose", action="count", default=0, help="print more")


def deliver(run: Run, lines: list[str], options: argparse.Namespace, inputs: Sequence[Path]) -> None:
    outputs = {form: path for form in _WRITERS if (path := getattr(options, form)) is not None}
    _refuse_overwrites(outputs, inputs)
    to_stdout = [form for form, path in outputs.items() if path in (Path("-"), STDOUT)]
    for form, path in outputs.items():
        try:
            _WRITERS[form](run, STDOUT if form in to_stdout else path)
        except BrokenPipeError:
            return
        except OSError as error:
            cause = "a part of that path is a file" if isinstance(error, FileExistsError) else error.strerror
            raise WrongCall(f"cannot write {path}: {cause or error}") from None
    if not to_stdout:
        print_lines([*lines, *(f"wrote {printable(str(path))}" for path in outputs.values())])


def _refuse_overwrites(outputs: dict[str, Path], inputs: Sequence[Path]) -> None:
    """`hostmem report --html run.json` is an easy slip, and the run may have taken hours."""
    targets = [os.path.realpath(path) for path in outputs.values()]
    for (form, path), target in zip(outputs.items(), targets, strict=True):
        if targets.count(target) > 1:
            raise WrongCall(f"two outputs would both go to {path}")
        if target in map(os.path.realpath, inputs):
            raise WrongCall(f"--{form} {path} would overwrite a file that is being read")
        if form != "json" and path.suffix in (".json", ".jsonl") and os.path.isfile(path):
            raise WrongCall(f"--{form} {path} would overwrite a saved run: --{form} takes the file to write")


def print_lines(lines: Sequence[str]) -> None:
    try:
        print("\n".join(lines), flush=True)
    except BrokenPipeError:  # `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
