"""Saved runs: JSON format 1."""

from __future__ import annotations

import contextlib
import errno
import json
import operator
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from .._model.accuracy import SMALLEST_STEP
from .._model.records import CAUSES, FORMAT, Run, TestRecord
from .._model.sizes import MiB
from . import limits
from .codec import Malformed, all_fields, changed_fields, decode
from .upgrade import with_lifetimes, with_present_keys

T = TypeVar("T")
BASELINE_KEY = "hostmem_baseline"  # the small baseline file has it in place of "format"
STDOUT = Path("/dev/stdout")  # understood on every platform
_READ_AT_ONCE = 16 * MiB
LARGE_RUN = 10_000  # tests; writing every key of that many takes 15 MiB
_PUBLIC = (
    *(
        "nodeid",
        "outcome",
        "worker",
        "params",
        "started",
        "peak",
        "live_peak",
        "retained",
        "expected",
        "allowed",
    ),
    *("warmup", "warmup_parts", "warmup_sites", "sites", "kept_sites", "holders", "attribution", "timeline"),
    *(
        "unmeasured",
        "lower_bounds",
        "dropped",
        "memray_file",
        "children_peak",
        "child_sites",
        "child_processes",
    ),
    *("pinned_peak", "gpu_peak", "pinned_sites", "gpu_sites", "device"),
)
_public_values = operator.attrgetter(*_PUBLIC)
_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=all_fields).encode


class UnreadableRun(Exception):
    """The message is one line that names the file and the cause."""


def write_atomically(path: Path, text: str) -> None:
    write_in_pieces(path, lambda: [text])


def write_in_pieces(path: Path, pieces: Callable[[], Iterable[str]]) -> None:
    """A reader sees the old file or the whole new one. Links, devices and pipes stay what they are."""

    def write(file: Path | int) -> None:
        with open(file, "wb", closefd=not isinstance(file, int)) as stream:
            stream.writelines(piece.encode("utf-8", errors="backslashreplace") for piece in pieces())

    try:
        existing = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        existing = None
    descriptor = 1 if path == STDOUT else standard_stream(existing) if existing else None
    if descriptor:
        # Opening /dev/stdout anew would write over a log that the shell has redirected it to.
        with contextlib.suppress(ValueError, AttributeError):  # a program may have closed or removed it
            sys.stdout.flush()
        write(descriptor)
    elif existing and not stat.S_ISREG(existing.st_mode):
        write(path)
    else:
        _replace(Path(os.path.realpath(path)), write, existing)


def standard_stream(file: os.stat_result) -> int | None:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if file.st_ino and os.path.samestat(file, os.fstat(descriptor)):
                return descriptor
    return None


def _replace(path: Path, write: Callable[[Path], None], existing: os.stat_result | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not the process id: containers that share a folder often have the same one.
    draft = path.with_name(f".hostmem-{os.urandom(6).hex()}.tmp")
    try:
        write(draft)
        if existing:
            with contextlib.suppress(OSError):  # some network file systems have no modes
                draft.chmod(stat.S_IMODE(existing.st_mode))
        draft.replace(path)
    except OSError as error:
        # A file mounted into a container, or one in a read-only folder, can be written but not replaced.
        if not existing or error.errno not in (errno.EBUSY, errno.EACCES, errno.EROFS):
            raise
        write(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def save_run(run: Run, path: Path) -> None:
    write_in_pieces(path, lambda: _pieces_of(run))


def _pieces_of(run: Run) -> Iterator[str]:
    """The JSON test by test, since the whole text would take several times the memory of the records."""
    fields_of = _fewer_fields if len(run.tests) > LARGE_RUN else all_fields
    yield f'{{"format":{FORMAT}'
    for name, value in all_fields(run).items():
        if name == "tests":
            yield ',"tests":['
            yield from ("," * bool(index) + _dump(fields_of(test)) for index, test in enumerate(value))
            yield "]"
        else:
            yield f',"{name}":{_dump(value)}'
    yield "}\n"


def _fewer_fields(test: TestRecord) -> dict[str, Any]:
    """A test's fields in a large run.

    A quiet test, as most are, has the public keys and those not at their default.
    """
    if test.budgets or test.retained or test.peak is None or test.peak >= SMALLEST_STEP:
        return all_fields(test)
    kept = test.kept and {cause: getattr(test.kept, cause) for cause in CAUSES} | changed_fields(test.kept)
    return changed_fields(test) | dict(zip(_PUBLIC, _public_values(test), strict=True)) | {"kept": kept}


def load_run(path: Path) -> Run:
    return load(path, as_run)


def load(path: Path, build: Callable[[Any], T]) -> T:
    """`build` takes the file's JSON, and raises ValueError with the cause."""
    try:
        return build(_parse(_read(path)))
    except FileNotFoundError:
        cause = "no such file"
    except IsADirectoryError:
        cause = "it is a folder, not a file written by --hostmem-json"
    except OSError as error:
        cause = error.strerror or str(error)
    except (ValueError, limits.OverLimit) as error:
        cause = str(error)
    except MemoryError:
        cause = "it is too large for the memory that this process may use"
    raise UnreadableRun(f"{path}: {cause}")


def _read(path: Path) -> bytes:
    """Reads piece by piece, since a pipe tells no size and may have no end."""
    pieces, size, needed = [], 0, 0
    with path.open("rb") as file:
        limits.check_size(os.fstat(file.fileno()).st_size)
        while piece := file.read(_READ_AT_ONCE):
            pieces.append(piece)
            if b"{" not in pieces[0]:  # no run, and this much is enough to say what it is instead
                break
            size, needed = size + len(piece), needed + limits.memory_to_parse(piece)
            limits.check_size(size)
            limits.check_memory(needed)
    return b"".join(pieces)


def _foreign(reason: str) -> NoReturn:
    raise ValueError(f"not a run saved by --hostmem-json: {reason}") from None


def _parse(data: bytes) -> Any:
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        _foreign("it is an archive, so unpack it first")
    try:
        # Editors and PowerShell save JSON again with a BOM, or as UTF-16.
        text = data.decode(json.detect_encoding(data), errors="replace").strip()
        if not text:
            raise ValueError("the file is empty")
        return limits.parse_json(text)
    except json.JSONDecodeError as error:
        if conflict := re.search(r"^<{7}", text, re.MULTILINE):
            line = text.count("\n", 0, conflict.start()) + 1
            raise ValueError(f"it has merge-conflict markers, from line {line}: resolve them") from None
        if text.startswith("<"):
            _foreign("it is HTML or XML")
        if text.startswith("version https://git-lfs"):
            _foreign("it is a Git LFS pointer, so run git lfs pull first")
        if not text.startswith("{"):
            _foreign("it is not JSON")
        comma = text.rfind(",", 0, error.pos + 1)
        if text[comma + 1 :].lstrip().startswith(("]", "}")):  # as after a baseline's last line was deleted
            line = text.count("\n", 0, comma) + 1
            raise ValueError(f"broken JSON at line {line}: remove the comma after the last item") from None
        if error.msg == "Extra data":
            _foreign(f"more follows the first JSON value, at line {error.lineno}")
        # A cut falls in a string, between two values, or in a word or number such as `null`.
        if error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+\\-]*", text[error.pos :]):
            raise ValueError(f"the file is cut short: it ends after {len(data):,} bytes") from None
        raise ValueError(f"broken JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None


def as_run(data: Any) -> Run:
    if isinstance(data, dict) and BASELINE_KEY in data:
        _foreign("it is a baseline, which only --hostmem-baseline and the OLD of `hostmem compare` take")
    if not isinstance(data, dict) or type(data.get("format")) is not int or data["format"] < 1:
        _foreign('it has no "format" number')
    if data["format"] > FORMAT:
        raise ValueError(f"format {data['format']} is newer than this release reads: upgrade pytest-hostmem")
    if "tests" not in data:
        _foreign('it has no "tests"')
    try:
        tests = (
            list(map(with_present_keys, data["tests"])) if isinstance(data["tests"], list) else data["tests"]
        )
        return with_lifetimes(decode(Run, data | {"tests": tests}))
    except Malformed as error:
        raise ValueError(f"the run is damaged: {error}") from None
