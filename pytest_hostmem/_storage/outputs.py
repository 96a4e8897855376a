"""The one rule on outputs: each replaces only an empty file, or an earlier output of its kind."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import os
import re
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._model.records import NOT_ENDED, Run
from .._model.sizes import MiB
from .files import BASELINE_KEY, STDOUT, UnreadableRun, as_run, load, save_run, standard_stream

_LOOKED_AT = MiB


class BadOutput(Exception):
    """The message is one line that names the file and the cause."""


class Form(enum.Enum):
    JSON = "a saved run"
    HTML = "an HTML report"
    MARKDOWN = "a Markdown report"
    SPEEDSCOPE = "a profile for speedscope"
    BASELINE = "a baseline"


# How every release has begun each form. Git and editors may have changed the white space since.
_BEGINNINGS = {
    Form.JSON: r'\{\s*"format":\s*\d+,\s*"unmeasured":',
    Form.HTML: r'<!doctype html>.{0,500}<link rel="icon" href="data:,">\s*<title>Memory report</title>',
    Form.MARKDOWN: r"## Memory report\s+\*\*[^*]+\*\* [\d,]+ tests?\b",
    Form.SPEEDSCOPE: r'\{\s*"\$schema":\s*"[^"]*",\s*"exporter":\s*"pytest-hostmem"',
    # One with a merge conflict counts, since writing it anew is how that is resolved.
    Form.BASELINE: rf'(\{{|<{{7}}).*?"{BASELINE_KEY}":\s*\d',
}


class Output(NamedTuple):
    option: str
    form: Form
    path: Path

    @classmethod
    def named(cls, option: str, form: Form, name: str, folder: Path, rank: str | None = None) -> Output:
        """From what the user typed, which is relative to `folder`. Each rank gets a file of its own."""
        if name == "-":
            return cls(option, form, STDOUT)
        output = cls(option, form, folder / os.path.expanduser(name))
        with output.errors():
            if name.endswith(("/", os.sep)) or output.path.is_dir():
                raise BadOutput(f"{option}: {output.path} is a folder: name a file")
            if rank and not _is_stream(output.path):
                return output._replace(path=output.path.with_stem(f"{output.path.stem}.{rank}"))
        return output

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, BrokenPipeError) and self.path == STDOUT:
                return  # a reader such as `head` has all that it wants
            is_blocked = isinstance(error, FileExistsError | NotADirectoryError)
            cause = "a part of that path is a file" if is_blocked else error.strerror or error
            raise BadOutput(f"{self.option}: cannot write {self.path}: {cause}") from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Guards the write, and checks the file again first, since the run may have put something else there."""
        with self.errors():
            self.refuse_other_content()
            yield

    def refuse_other_content(self) -> None:
        if _is_stream(self.path) or not self.path.exists():
            return
        if not self.path.is_file() or not _is_empty_or(self.form, self.path):
            what = "no baseline" if self.form is Form.BASELINE else "not a report of this kind"
            raise BadOutput(
                f"{self.option}: {self.path} is {what}, so it is not replaced: name the file to write"
            )


def check_outputs(outputs: Sequence[Output], inputs: Mapping[Path, str]) -> None:
    """Call it before any work. `inputs` has each file that is read, and what it is to the run."""
    for index, output in enumerate(outputs):
        for other in outputs[:index]:
            if _is_same_file(other.path, output.path):
                raise BadOutput(f"{other.option} and {output.option} would both go to {output.path}")
        for path, role in inputs.items():
            if _is_same_file(path, output.path):
                raise BadOutput(f"{output.option}: {output.path} is {role}: name another file")
        with output.errors():
            output.refuse_other_content()
    for output in outputs:  # only now, so that a refusal leaves no new folder behind
        with output.errors():
            _try_writing(output.path)


def save_as_begun(run: Run, outputs: Sequence[Output]) -> None:
    """Replaces the JSON of an earlier run, which would pass for this one's result if this one is killed."""
    for output in outputs:
        with contextlib.suppress(OSError, BadOutput):  # the last write reports that
            if output.form is Form.JSON and not _is_stream(output.path):
                with output.writing():
                    save_run(dataclasses.replace(run, finished=False, warnings=(NOT_ENDED,)), output.path)


def _is_stream(path: Path) -> bool:
    """Whether it is a terminal, a pipe or standard output, where writing replaces nothing."""
    if path == STDOUT:
        return True
    try:
        about = path.stat()
    except FileNotFoundError:
        return False
    return stat.S_ISCHR(about.st_mode) or stat.S_ISFIFO(about.st_mode) or standard_stream(about) is not None


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def _is_empty_or(form: Form, path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_LOOKED_AT)
    text = start.decode(json.detect_encoding(start), errors="replace").strip()
    if not text:
        return len(start) < _LOOKED_AT
    if re.match(_BEGINNINGS[form], text, re.DOTALL):
        return True
    with contextlib.suppress(UnreadableRun):  # a tool may have sorted the keys of a run
        return form is Form.JSON and text.startswith("{") and load(path, _is_run)
    return False


def _is_run(data: Any) -> bool:
    return bool(as_run(data)) and "unmeasured" in data


def _try_writing(path: Path) -> None:
    # A file that is mounted into a container can be written, though its folder cannot.
    if not _is_stream(path) and not os.access(path, os.W_OK):
        make_writable_folder(Path(os.path.realpath(path)).parent)


def make_writable_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
