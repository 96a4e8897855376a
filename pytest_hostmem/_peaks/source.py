"""The user's source: from an instruction's position, or a bare line number, to an expression."""

from __future__ import annotations

import ast
import functools
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from .._host import system
from .._model.stack import Frame

_LONGEST_CODE = 120
# A line that can begin a statement.
_HEAD = re.compile(
    r"(?P<indent>[ \t]*)(?![\s#)\]}]|$|(?:else|elif|except|finally)\b)(?P<function>(?:async +)?def )?"
)
Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While


class Spot(NamedTuple):
    node: ast.expr | ast.stmt
    statement: ast.stmt
    function: Function | None


class SourceFile:
    """Parsing a whole file of tests takes tenths of a second, so only the function around a line is parsed."""

    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self._parts: dict[range, ast.Module | None] = {}

    @functools.cached_property
    def _whole(self) -> ast.Module:
        return _parsed("\n".join(self.lines)) or ast.Module([], [])

    def _tree_with(self, line: int) -> ast.Module:
        part = _part_around(self.lines, line - 1)
        if part and part not in self._parts:
            is_indented = self.lines[part.start][:1].isspace()
            before = "\n" * (part.start - is_indented) + "if True:\n" * is_indented
            self._parts[part] = _parsed(before + "\n".join(self.lines[part.start : part.stop]))
        # Indentation misleads inside a string or brackets. The part then fails to parse, so the whole file is used.
        return self._parts.get(part) or self._whole

    def _around(self, line: int) -> Iterator[Spot]:
        """The statements and expressions that touch the line, outermost first."""
        pending: list[tuple[ast.AST, ast.stmt | None, Function | None]] = [
            (self._tree_with(line), None, None)
        ]
        while pending:
            node, statement, function = pending.pop()
            if isinstance(node, ast.expr | ast.stmt):
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                if not first <= line <= (node.end_lineno or node.lineno):
                    continue
                statement = node if isinstance(node, ast.stmt) else statement
                function = node if isinstance(node, Function) else function
                if statement is not None:
                    yield Spot(node, statement, function)
            pending += [(child, statement, function) for child in ast.iter_child_nodes(node)]

    def at(self, frame: Frame) -> Spot | None:
        """The node at a frame's position.

        It matches the end first: Python moves the start of a multi-line method call.
        """
        end = (frame.end_line, frame.end_column)
        around = self._around(frame.end_line)
        ending = [spot for spot in around if (spot.node.end_lineno, spot.node.end_col_offset) == end]
        start = (frame.line, frame.column)
        exact = [spot for spot in ending if (spot.node.lineno, spot.node.col_offset) == start]
        calls = [spot for spot in ending if isinstance(spot.node, ast.Call)]
        return next(reversed(exact or calls), None)

    def statement_on(self, line: int) -> Spot | None:
        return next((spot for spot in [*self._around(line)][::-1] if spot.node is spot.statement), None)

    def loop_on(self, line: int) -> Loop | None:
        """The outermost."""
        return next((spot.node for spot in self._around(line) if isinstance(spot.node, Loop)), None)

    def calls_on(self, line: int) -> list[Spot]:
        return [spot for spot in self._around(line) if _call_line(spot.node) == line]

    def text(self, node: ast.expr | ast.stmt) -> str:
        """The node's source. A step in a chain of calls is shown without the calls before it, as in `.bfloat16()`."""
        start = (node.lineno, node.col_offset)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            receiver = node.func.value
            if isinstance(receiver, ast.Call) and node.func.end_lineno and node.func.end_col_offset:
                start = (node.func.end_lineno, node.func.end_col_offset - len(node.func.attr.encode()))
                return "." + self._between(start, node)
        return self._between(start, node)

    def line_text(self, line: int) -> str:
        return _shortened("".join(self.lines[line - 1 : line]).strip())

    def _between(self, start: tuple[int, int], node: ast.expr | ast.stmt) -> str:
        lines = [line.encode() for line in self.lines[start[0] - 1 : node.end_lineno]]
        lines[-1] = lines[-1][: node.end_col_offset]
        lines[0] = lines[0][start[1] :]
        if hasattr(node, "body") and isinstance(node, ast.stmt):
            del lines[1:]
        return _shortened(" ".join(line.decode(errors="replace").strip() for line in lines))


def _parsed(text: str) -> ast.Module | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the import has already warned about this text
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            return None


def _part_around(lines: list[str], index: int) -> range:
    """The lines of the innermost function around that line, or else of the top-level statement, by indentation."""
    if not 0 <= index < len(lines):
        return range(0)
    depth = sys.maxsize
    for start in range(index, -1, -1):
        head = _HEAD.match(lines[start])
        if head and len(head["indent"]) < depth:
            depth = len(head["indent"])
            if depth == 0 or head["function"]:
                break
    is_decorator = lines[start].startswith("@")
    for end in range(index + 1, len(lines)):
        if (head := _HEAD.match(lines[end])) and len(head["indent"]) <= depth:
            if not is_decorator:
                return range(start, end)
            is_decorator = lines[end].startswith("@")
    return range(start, len(lines))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_CODE else text[: _LONGEST_CODE - 3] + "..."


def _call_line(node: ast.AST) -> int | None:
    if not isinstance(node, ast.Call):
        return None
    return node.func.end_lineno if isinstance(node.func, ast.Attribute) else node.lineno


def calls_in_order(node: ast.AST) -> list[ast.Call]:
    """The calls in the node, in the order in which Python makes them."""
    inner = [call for child in ast.iter_child_nodes(node) for call in calls_in_order(child)]
    return [*inner, node] if isinstance(node, ast.Call) else inner


def read_text(filename: str) -> str | None:
    try:
        return importlib.util.decode_source(system.read_bytes(filename))
    except (OSError, SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=8)
def source_of(filename: str) -> SourceFile | None:
    text = read_text(filename)
    return None if text is None else SourceFile(text)
