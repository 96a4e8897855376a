"""The `hostmem` command: saved runs and scripts, without pytest."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NoReturn, Protocol

from .._report.text import printable
from .._storage.files import UnreadableRun
from .._storage.outputs import BadOutput
from . import baseline, compare, isolate, plan, report, run
from .errors import WrongCall


class Command(Protocol):
    """A module of this folder."""

    PURPOSE: str

    def add_arguments(self, parser: argparse.ArgumentParser) -> None: ...

    def execute(self, options: argparse.Namespace) -> int:
        """Returns the exit code."""


_COMMANDS: dict[str, Command] = {
    "report": report,
    "compare": compare,
    "isolate": isolate,
    "plan": plan,
    "baseline": baseline,
    "run": run,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise WrongCall(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = _parse(argv)
        command: Command = options.command
        if command is not run and isinstance(sys.stdout, io.TextIOWrapper):  # a program's output is its own
            sys.stdout.reconfigure(errors="backslashreplace")  # a test id may not fit the console's encoding
        return command.execute(options)
    except KeyboardInterrupt:
        return 130
    except (WrongCall, UnreadableRun, BadOutput) as error:
        cause = str(error)
    except MemoryError:
        cause = "the run is too large for the memory that this process may use"
    except Exception as error:  # Python would exit with 1, which means a regression
        if sys.flags.dev_mode:
            raise
        cause = f"unexpected {type(error).__name__}: {error} (PYTHONDEVMODE=1 shows the traceback)"
    print(f"hostmem: {printable(cause)}", file=sys.stderr)
    return 2


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="hostmem", description="Reads the runs that pytest-hostmem saved, and measures scripts."
    )
    parser.add_argument("--version", action="version", version=metadata.version("pytest-hostmem"))
    subparsers = parser.add_subparsers(required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.PURPOSE, description=command.PURPOSE)
        subparser.set_defaults(command=command)
        command.add_arguments(subparser)

    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if words[:1] == ["isolate"] and "--" in words else len(words)
    options, unparsed = parser.parse_known_args(words[:end])
    options.for_pytest = words[end + 1 :]
    if "files" in options and not any(word.startswith("-") for word in unparsed):
        options.files += map(Path, unparsed)  # argparse alone refuses files on both sides of an option
    elif unparsed:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    return options
