"""What the user's statements do to names. Only those at given lines are read, since test files can be huge."""

from __future__ import annotations

import ast
import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .source import Function, source_of

_ADDING = re.compile(r"append(left)?|extend(left)?|add|insert|update|setdefault|put(_nowait)?|push|write|set")


class Action(NamedTuple):
    """Something that a statement does."""

    verb: str  # adds, binds (an attribute), assigns (a local), defines (a global), calls or raises
    name: str  # of the variable or attribute; for a call, the dotted name of what is called
    file: str
    line: int
    span: range  # of the statement
    function: str | None
    function_span: range
    mentions: frozenset[str]  # the names that the statement reads


def lines_matching(file: str, pattern: str) -> list[int]:
    source, search = source_of(file), re.compile(pattern).search
    return [number for number, line in enumerate(source.lines if source else (), 1) if search(line)]


def actions_at(file: str, lines: Iterable[int], *, whole_functions: bool = False) -> list[Action]:
    """Of the statements that touch these lines, or of all in the functions that do."""
    source = source_of(file)
    return list(_actions(file, source.tree, None, sorted(lines), whole_functions)) if source else []


def _actions(
    file: str, block: ast.AST, function: Function | None, lines: Sequence[int], whole_functions: bool
) -> Iterator[Action]:
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.expr):
            continue
        if isinstance(node, ast.stmt):
            span = _span(node)
            is_touched = bisect.bisect_left(lines, span.start) < bisect.bisect_left(lines, span.stop)
            if not is_touched and not (whole_functions and function):
                continue
            yield from _own_actions(file, node, function)
        yield from _actions(
            file, node, node if isinstance(node, Function) else function, lines, whole_functions
        )


def _own_actions(file: str, statement: ast.stmt, function: Function | None) -> Iterator[Action]:
    parts = [each for part in _own_expressions(statement) for each in ast.walk(part)]
    mentions = frozenset(filter(None, (_name_of(each) for each in parts if _is_read(each))))
    last = max((each.end_lineno or 0 for each in parts if isinstance(each, ast.expr)), default=0)
    name, whole = (function.name, _span(function)) if function else (None, range(0))
    for verb, what, line in _effects(statement, parts, mentions, is_local=function is not None):
        if what:
            yield Action(verb, what, file, line, range(statement.lineno, last + 1), name, whole, mentions)


def _effects(
    statement: ast.stmt, parts: list[ast.AST], mentions: frozenset[str], *, is_local: bool
) -> Iterator[tuple[str, str | None, int]]:
    if isinstance(statement, ast.Raise) and statement.exc:
        yield "raises", _name_of(statement.exc), statement.lineno
    for part in parts:
        if isinstance(part, ast.Call) and (is_local or isinstance(statement, ast.Assign)):
            yield "calls", _dotted(part.func), part.lineno
            if isinstance(part.func, ast.Attribute) and _ADDING.fullmatch(part.func.attr) and part.args:
                yield "adds", _name_of(part.func.value), part.lineno
        elif isinstance(part, ast.Name | ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            name = _name_of(part)
            if not is_local:
                yield "defines", name, part.lineno
            elif isinstance(part, ast.Subscript) or isinstance(statement, ast.AugAssign):
                yield "adds", name, part.lineno
            elif name in mentions:
                yield "adds", name, part.lineno  # as in `self.rows = [*self.rows, row]`
            else:
                yield "assigns" if isinstance(part, ast.Name) else "binds", name, part.lineno


def _own_expressions(statement: ast.stmt) -> list[ast.AST]:
    """Without those of the statements in its body."""
    return [part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr | ast.withitem)]


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)


def _name_of(node: ast.AST) -> str | None:
    """`rows` for `self.rows`, `rows[key]` and `rows.setdefault(key, [])`."""
    if isinstance(node, ast.Subscript):
        return _name_of(node.value)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _name_of(node.func.value) if node.func.attr in ("setdefault", "get") else None
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _span(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
