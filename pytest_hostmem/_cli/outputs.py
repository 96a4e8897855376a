"""The files that a command writes, and what it prints."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .._model.records import Run
from .._report.html import write_html
from .._report.markdown import render_markdown
from .._report.speedscope import is_speedscope, write_speedscope
from .._report.text import printable
from .._storage.files import STDOUT, save_run, write_atomically
from .errors import WrongCall

_WRITERS: dict[str, Callable[[Run, Path], None]] = {
    "html": write_html,
    "json": save_run,
    "markdown": lambda run, path: write_atomically(path, render_markdown(run)),
    "speedscope": write_speedscope,
}
_NAMES = {
    "html": "one HTML file",
    "json": "JSON",
    "markdown": "Markdown",
    "speedscope": "the peaks for speedscope",
}


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    for form, name in _NAMES.items():
        parser.add_argument(f"--{form}", type=Path, metavar="PATH", help=f"write {name}; - is stdout")
    parser.add_argument("-v", "--verbose", action="count", default=0, help="print more")


def deliver(run: Run, lines: list[str], options: argparse.Namespace, inputs: Sequence[Path]) -> None:
    outputs = chosen_outputs(options, inputs)
    try:
        for form, path in outputs.items():
            write_output(run, form, path)
    except BrokenPipeError:
        return
    if STDOUT not in outputs.values():
        print_lines([*lines, *(f"wrote {printable(str(path))}" for path in outputs.values())])


def chosen_outputs(options: argparse.Namespace, inputs: Sequence[Path]) -> dict[str, Path]:
    """By form."""
    outputs = {form: path for form in _WRITERS if (path := getattr(options, form)) is not None}
    _refuse_overwrites(outputs, inputs)
    return {form: STDOUT if path == Path("-") else path for form, path in outputs.items()}


def write_output(run: Run, form: str, path: Path) -> None:
    with _writing(path):
        _WRITERS[form](run, path)


def check_writable(path: Path, rank: str | None = None) -> Path:
    """Before a long run, which may change the directory. Returns the absolute path of this rank's file."""
    with _writing(path):
        if path.is_dir():
            raise WrongCall(f"{path} is a folder: name a file")
        if path == STDOUT or (path.exists() and not path.is_file()):  # a device or a pipe
            return path.absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    return (path.with_stem(f"{path.stem}.{rank}") if rank else path).absolute()


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = "a part of that path is a file" if isinstance(error, FileExistsError) else error.strerror
        raise WrongCall(f"cannot write {path}: {cause or error}") from None


def _refuse_overwrites(outputs: dict[str, Path], inputs: Sequence[Path]) -> None:
    """`hostmem report --html run.json` is an easy slip, and the run may have taken hours."""
    targets = [os.path.realpath(path) for path in outputs.values()]
    for (form, path), target in zip(outputs.items(), targets, strict=True):
        if targets.count(target) > 1:
            raise WrongCall(f"two outputs would both go to {path}")
        if target in map(os.path.realpath, inputs):
            raise WrongCall(f"--{form} {path} would overwrite a file that is being read")
        if path.suffix == ".py":
            raise WrongCall(f"--{form} {path} names a program: --{form} takes the file to write")
        if form != "json" and _may_be_a_saved_run(path):
            raise WrongCall(f"--{form} {path} would overwrite a saved run: --{form} takes the file to write")


def _may_be_a_saved_run(path: Path) -> bool:
    if path.suffix not in (".json", ".jsonl") or not os.path.isfile(path):
        return False
    with _writing(path), path.open("rb") as file:
        return not is_speedscope(file)


def print_lines(lines: Sequence[str]) -> None:
    try:
        print("\n".join(lines), flush=True)
    except BrokenPipeError:  # `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
