"""The `hostmem` command: saved runs, without pytest."""

from __future__ import annotations

import argparse
import io
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from .._model.records import Run
from .._report.changes import changes
from .._report.html import write_html
from .._report.markdown import render_markdown
from .._report.terminal import summary
from .._report.text import printable
from .._storage.files import STDOUT, UnreadableRun, load_run, save_run, write_atomically
from .._storage.journal import latest_journal, read_journal
from .._storage.merge import merge
from .._verdicts.baseline import Baseline
from .._verdicts.judge import judge

_WRITERS: dict[str, Callable[[Run, Path], None]] = {
    "html": write_html,
    "json": save_run,
    "markdown": lambda run, path: write_atomically(path, render_markdown(run)),
}


class _WrongCall(Exception):
    """The message is one line."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _WrongCall(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a test id may not fit the console's encoding
    try:
        options = _parse(argv)
        code: int = options.run(options)
    except (_WrongCall, UnreadableRun) as error:
        print(f"hostmem: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return code


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="hostmem", description="Reads the runs that pytest-hostmem saved.")
    parser.add_argument("--version", action="version", version=metadata.version("pytest-hostmem"))
    commands = parser.add_subparsers(required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], purpose: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(run=run)
        return subparser

    report = command("report", _report, "print a saved run, or write it in another form")
    report.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="a saved run or a journal; several merge into one (default: the latest journal under .hostmem/)",
    )
    compare = command("compare", _compare, "say what grew and shrank; exit 1 on a regression")
    compare.add_argument("old", type=Path, metavar="OLD", help="the baseline")
    compare.add_argument("new", type=Path, metavar="NEW", help="the run to judge")
    for subparser in (report, compare):
        for form, name in (("html", "one HTML file"), ("json", "JSON"), ("markdown", "Markdown")):
            subparser.add_argument(f"--{form}", type=Path, metavar="PATH", help=f"write {name}; - is stdout")
        subparser.add_argument("-v", "--verbose", action="count", default=0, help="print more")

    isolate = command("isolate", _isolate, "run a case alone, and find the earlier cases that make it larger")
    isolate.add_argument("nodeid", metavar="NODEID")
    isolate.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: the latest journal")

    options, unparsed = parser.parse_known_args(argv)
    if options.run is _report and not any(word.startswith("-") for word in unparsed):
        options.files += map(Path, unparsed)  # argparse alone refuses files on both sides of an option
    elif unparsed:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    return options


def _report(options: argparse.Namespace) -> int:
    run = _read(options.files)
    lines = summary(run, verbosity=options.verbose, width=shutil.get_terminal_size((100, 24)).columns)
    _deliver(run, lines, options, inputs=options.files)
    return 0


def _compare(options: argparse.Namespace) -> int:
    run = Baseline(_read([options.old])).applied_to(_read([options.new]))
    assert run.baseline is not None
    lines = changes(run.baseline, run.findings, everything=options.verbose > 0)
    _deliver(run, lines, options, inputs=[options.old, options.new])
    return int(any(finding.kind == "regression" for finding in run.findings))


def _isolate(options: argparse.Namespace) -> int:
    from .bisection import isolate

    run = _read([options.file] if options.file else [])
    try:
        return isolate(options.nodeid, run)
    except ValueError as error:
        raise _WrongCall(str(error)) from None


def _read(paths: Sequence[Path]) -> Run:
    if not paths:
        latest = latest_journal(Path.cwd())
        if latest is None:
            raise _WrongCall("no journal under .hostmem/: run pytest --hostmem first, or name a saved run")
        paths = [latest]
    distinct = {os.path.realpath(path): path for path in paths}.values()
    runs = {path: read_journal(path) if _is_journal(path) else load_run(path) for path in distinct}
    if len(runs) > 1:
        return judge(merge(runs))
    ((path, run),) = runs.items()
    return judge(run) if _is_journal(path) else run


def _is_journal(path: Path) -> bool:
    return path.suffix == ".jsonl" or os.path.isdir(path)


def _deliver(run: Run, lines: list[str], options: argparse.Namespace, inputs: Sequence[Path]) -> None:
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
            raise _WrongCall(f"cannot write {path}: {cause or error}") from None
    if not to_stdout:
        _print([*lines, *(f"wrote {printable(str(path))}" for path in outputs.values())])


def _refuse_overwrites(outputs: dict[str, Path], inputs: Sequence[Path]) -> None:
    """`hostmem report --html run.json` is an easy slip, and the run may have taken hours."""
    targets = [os.path.realpath(path) for path in outputs.values()]
    for (form, path), target in zip(outputs.items(), targets, strict=True):
        if targets.count(target) > 1:
            raise _WrongCall(f"two outputs would both go to {path}")
        if target in map(os.path.realpath, inputs):
            raise _WrongCall(f"--{form} {path} would overwrite a file that is being read")
        if form != "json" and path.suffix in (".json", ".jsonl") and os.path.isfile(path):
            raise _WrongCall(f"--{form} {path} would overwrite a saved run: --{form} takes the file to write")


def _print(lines: Sequence[str]) -> None:
    try:
        print("\n".join(lines), flush=True)
    except BrokenPipeError:  # `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
