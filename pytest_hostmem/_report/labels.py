"""A run's test ids, and the lines that name them, in as much room as there is."""

from __future__ import annotations

import collections
import functools
import re
import textwrap
from collections.abc import Sequence

from .._model.records import Run
from .short_ids import short_ids, terse
from .text import printable, shortened

_SHORTEST_NAME = 20  # of a function, which is cut before its parameters are
_SHORTEST_LABEL = 36  # with less room than this, an id gets a line of its own
_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=[KMGT]iB\b)")
_NO_BREAK = "\0"  # no printable text has it
_FOLDERS = re.compile(r"(?<!\S)\S*/(?=[^\s/]+\.py:\d)")


class Labels:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._parameters: dict[str, tuple[str, str]] = {}  # by id: those that differ, and the same tersely

    @functools.cached_property
    def _siblings(self) -> dict[str, list[str]]:
        """The ids by what stands before their parameters."""
        siblings = collections.defaultdict(list)
        unmatched = self._run.baseline.missing if self._run.baseline else ()
        for nodeid in dict.fromkeys((*(test.nodeid for test in self._run.tests), *unmatched)):
            siblings[_split(nodeid)[0]].append(nodeid)
        return siblings

    def brief(self, nodeid: str, *, tersely: bool = False) -> str:
        """The id without its folders, and without the parameters that its whole sweep shares."""
        function, parameters = _split(nodeid)
        if nodeid not in self._parameters and nodeid in (cases := self._siblings.get(function, ())):
            labels = short_ids(cases)
            self._parameters |= zip(cases, zip(labels, terse(labels), strict=True), strict=True)
        file, separator, name = function.partition("::")
        if parameters and nodeid in self._parameters:
            parameters = f"[{self._parameters[nodeid][tersely]}]"
        return printable(file.rpartition("/")[2] + separator + name + parameters)

    def fitted(self, nodeid: str, room: int, beside: Sequence[str] = ()) -> str:
        """The id, shortened to fit.

        What tells it from its siblings is cut last, above all from those it is `beside`.
        """
        if len(whole := printable(nodeid)) <= room:
            return whole
        if len(brief := self.brief(nodeid)) <= room:
            return brief
        if 0 < len(without_file := brief.partition("::")[2]) <= room:
            return without_file
        function, parameters = _split(self.brief(nodeid, tersely=True))
        near = [other for other in beside if other != nodeid and _split(other)[0] == _split(nodeid)[0]]
        if near and len(parameters) > room - _SHORTEST_NAME:
            own = printable(terse(short_ids([nodeid, *near]))[0])
            parameters = min(parameters, f"[...{own}]", key=len)
        name = shortened(function.partition("::")[2] or function, max(room - len(parameters), _SHORTEST_NAME))
        return name + shortened(parameters, room - len(name))

    def narrowed(self, lines: list[str], width: int) -> list[str]:
        """Fits the lines.

        If one is too long, all lose their files' folders, and that one as much of its ids as it must.
        """
        if any(len(line) > width and _FOLDERS.search(line) for line in lines):
            lines = [_FOLDERS.sub("", line) for line in lines]
        return [self._with_short_ids(line, width) for line in lines]

    def _with_short_ids(self, line: str, width: int) -> str:
        if len(line) <= width or "::" not in line:
            return line
        functions = sorted((each for each in self._siblings if each in line), key=len, reverse=True)
        cases = [nodeid for function in functions for nodeid in self._siblings[function] if nodeid in line]
        for nodeid in (*sorted(cases, key=len, reverse=True), *functions):
            room = width - (len(line) - len(nodeid))
            line = line.replace(nodeid, self.fitted(nodeid, room if room >= _SHORTEST_LABEL else width - 8))
        return line


def wrapped(line: str, width: int, hang: int | None = None) -> list[str]:
    """Wraps the line with a hanging indent. An id, a path or a size is never broken."""
    if len(line) <= width:
        return [line]
    indent = " " * (hang or len(line) - len(line.lstrip()) + 2)
    joined = _BEFORE_A_UNIT.sub(_NO_BREAK, line)
    rows = textwrap.wrap(
        joined, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return [row.replace(_NO_BREAK, " ") for row in rows]


def _split(nodeid: str) -> tuple[str, str]:
    """The function, and its parameters in their brackets. A folder's name may have brackets too."""
    start = nodeid.find("[", max(nodeid.find("::"), 0))
    return (nodeid, "") if start < 0 or not nodeid.endswith("]") else (nodeid[:start], nodeid[start:])
