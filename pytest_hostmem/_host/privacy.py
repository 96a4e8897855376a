"""The one rule on text from the running program: it is shown only if it stands in a test's id or in the source.

Reports get committed and posted, and any other text may be a token, a password or somebody's name.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._inspection import bases, file_of, is_a, module_of, namespace
from .._model.placeholders import placeholder
from .._nbytes import item_size
from . import system
from .ownership import package_of

# Comments and docstrings are matched only to be passed over. Parsing would take tenths of a second a file.
_TOKEN = re.compile(
    r"""\#.*
    | "{3}(?s:.*?)"{3} | '{3}(?s:.*?)'{3}
    | "(?P<double>(?:[^"\\\n]|\\.)*+)" | '(?P<single>(?:[^'\\\n]|\\.)*+)'
    | (?P<name>[^\W\d]\w*)""",
    re.VERBOSE,
)
_QUOTED = re.compile(r"""(?<!\w)b?(['"])((?:\\.|.)*?)(?:\1|\Z)""", re.DOTALL)
_FIELD = re.compile(r"\{[^{}]*\}|%\d*d")
_INDEX = re.compile(r"(?<!\d)\d{1,3}(?!\d)")  # a longer number may be a PIN
_ANY_INDEX = "\0"
# The parts of a tmpfs file's path that the system, Python, pytest or torch has made up.
_MADE_UP_NAME = re.compile(r"|dev|shm|run|tmp|psm_[0-9a-f]{8}|pytest-\d+|torch(_\d+){2,3}|#\d+ \(deleted\)")
# `item_size` overlooks what comes before a dot, and that could be anything.
_DTYPE_NAME = re.compile(
    r"((torch|numpy|np|jnp)\.)?[a-z]{1,8}\d{0,3}(_?e\dm\d[a-z]{0,4}|_[bt]?)?", re.IGNORECASE
)
LONGEST_TEXT = 400  # no more of a text is looked at
_MOST_REMEMBERED = 1 << 16


class PublicText:
    """The text that may be shown for one test.

    Its source is its file, the conftest.py files above that, and the project's modules which these import.
    """

    __slots__ = ("_file", "_nodeid", "_number")

    def __init__(
        self,
        nodeid: str = "",
        file: str | os.PathLike[str] | None = None,
        number: Callable[[str], int] | None = None,
    ) -> None:
        """`number` tells private texts apart."""
        self._nodeid = nodeid
        self._file = file
        self._number = number

    def stand_in(self, text: str | bytes) -> str | None:
        """The placeholder for private text, and `None` for public text."""
        start = _start_of(text)
        if self.has(start):
            return None
        return placeholder(type(text).__name__, self._number(start) if self._number else None)

    def has(self, text: str, near: Iterable[object] = ()) -> bool:
        """Whether the text is public.

        The source of the objects in `near` counts too, such as one that has it as an attribute.
        """
        if text in self._nodeid or text.encode("unicode_escape").decode() in self._nodeid:
            return True
        # `layer_3` stands in the source as f"layer_{n}".
        forms = {text, _INDEX.sub(_ANY_INDEX, text)}
        if self._file and not forms.isdisjoint(_words_around(os.fspath(self._file))):
            return True
        files = dict.fromkeys(file for value in near for file in _files_of(value))
        return _is_importable(text) or any(not forms.isdisjoint(_words_in(file)) for file in files)


_running = PublicText()
_numbers = itertools.count(1)
_verdicts: dict[int, int | None] = {}  # by a text's hash, so that none is kept: its number if it is private


def begin_test(nodeid: str, file: str | os.PathLike[str] | None) -> None:
    global _running
    _running = PublicText(nodeid, file)


def stand_in(text: str | bytes, near: Iterable[object] = ()) -> str | None:
    """The placeholder for private text, and `None` for public text.

    A text gets the same answer in every test of a process, since paths are compared from case to case.
    """
    key = hash((type(text), text))
    if key not in _verdicts:
        if len(_verdicts) >= _MOST_REMEMBERED:
            _verdicts.clear()
        is_public = _running.has(_start_of(text), near)
        _verdicts[key] = None if is_public else next(_numbers)
    number = _verdicts[key]
    return None if number is None else placeholder(type(text).__name__, number)


def shown(text: str, near: Iterable[object] = ()) -> str:
    return stand_in(text, near) or text


def quoted(text: str | bytes, near: Iterable[object] = ()) -> str:
    return stand_in(text, near) or repr(text)


def shown_path(path: str) -> str:
    """The path of a file that the test made, with private parts hidden.

    Programs often put their pid into such a name.
    """

    def is_public(text: str) -> bool:
        return stand_in(text.replace(str(system.getpid()), "0")) is None

    if is_public(path):
        return path
    names = path.split("/")
    return "/".join(
        name if _MADE_UP_NAME.fullmatch(name) or is_public(name) else shown(name) for name in names
    )


def error_text(error: BaseException) -> str:
    """The error's class, and its message if that stands verbatim in the code that raised it.

    A message that comes from our own code has the program's text only in quotes, so the rest of it is shown.
    """
    name = type(error).__name__
    if isinstance(error, OSError) and type(error.errno) is int:
        return f"{name}: {os.strerror(error.errno)}"
    modules = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
    if any(each.get("__name__", "").startswith("pytest_hostmem.") for each in modules):
        message = _QUOTED.sub(lambda match: quoted(match[2], modules), str(error))
        return f"{name}: {message}".removesuffix(": ")
    message = error.args[0] if error.args and type(error.args[0]) is str else ""
    return f"{name}: {message}" if message and _running.has(message, modules) else name


def is_dtype_name(text: str) -> bool:
    return _DTYPE_NAME.fullmatch(text) is not None and item_size(text) is not None


def dtype_text(dtype: Any, public: PublicText | None = None) -> str:
    """The dtype as text. A record type's fields are hidden if private, since a data file's header may name them."""
    is_public = all(map((public or _running).has, _field_names(dtype)))
    return str(dtype) if is_public else f"{dtype.name}[{placeholder()}]"


def _field_names(dtype: Any) -> Iterator[str]:
    for name in getattr(dtype, "names", None) or ():
        yield name
        yield from _field_names(dtype[name].base)


def files_read() -> int:
    """How often source has been read so far."""
    return _words_in.cache_info().misses + _words_around.cache_info().misses


def _start_of(text: str | bytes) -> str:
    return text[:LONGEST_TEXT] if isinstance(text, str) else text[:LONGEST_TEXT].decode("latin-1")


def _is_importable(name: str) -> bool:
    file = file_of(sys.modules.get(name))
    return file is not None and name.rpartition(".")[2] in file


def _files_of(value: object) -> Iterator[str]:
    """The files that define the value. A module's globals stand for the module."""
    if type(value) is dict:
        files = [value.get("__file__")]
    elif is_a(value, types.ModuleType):
        files = [file_of(value)]
    elif is_a(value, types.FunctionType):
        files = [value.__code__.co_filename]
    else:
        classes = bases(value if is_a(value, type) else type(value))
        files = [file_of(sys.modules.get(module_of(each))) for each in classes]
        # A library may give its classes the name of a module that only exports them.
        makers = (namespace(each).get("__init__") for each in classes)
        files += [each.__code__.co_filename for each in makers if is_a(each, types.FunctionType)]
    return (file for file in files if type(file) is str and file.endswith(".py"))


@functools.lru_cache(maxsize=2)
def _words_around(file: str) -> frozenset[str]:
    words, folder = set(_words_in(file)), file
    while folder != (folder := folder.rpartition(os.sep)[0]):
        words |= _words_in(f"{folder}{os.sep}conftest.py")
    imported = [
        found
        for name, module in sys.modules.copy().items()
        if type(name) is str and not words.isdisjoint((name, name.rpartition(".")[2]))
        for found in _files_of(module)
        if package_of(found) is None
    ]
    return frozenset(words.union(*map(_words_in, imported)))


@functools.lru_cache(maxsize=32)
def _words_in(file: str) -> frozenset[str]:
    """The file's names and whole string literals. A part of a literal, or a word of a comment, does not count."""
    try:
        source = system.read_bytes(file).decode(errors="replace")
    except (OSError, ValueError):
        return frozenset()
    words = {match[match.lastgroup] for match in _TOKEN.finditer(source) if match.lastgroup}
    templates = (_FIELD.sub(_ANY_INDEX, word) for word in words if _FIELD.search(word))
    return frozenset(words.union([_INDEX.sub(_ANY_INDEX, each) for each in templates]))
