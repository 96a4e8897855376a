"""What the user's statements do to names. Only those at given lines are read, since test files can be huge."""

from __future__ import annotations

import ast
import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._peaks.source import Function, Loop, source_of

_ADDING = re.compile(r"append(left)?|extend(left)?|add|insert|update|setdefault|put(_nowait)?|push|write|set")
IN_A_SCRIPTS_LOOP = "<module>"  # in place of a function's name

_Scope = Function | Loop  # a loop outside any function counts as one


class Action(NamedTuple):
    """Something that a statement does."""

    # adds, binds (an attribute), assigns (a local), defines (a global), declares (a function or a class), calls, reads,
    # indexes, enters, raises or passes (on, as a value)
    verb: str
    name: str  # of the variable or attribute; for a call, the dotted name of what is called
    file: str
    line: int
    span: range  # of the statement
    function: str | None
    function_span: range
    mentions: frozenset[str]  # the names that the statement reads, and the keywords that it passes
    statement: type[ast.stmt]
    is_attribute: bool  # whether `name` is an attribute


def lines_matching(file: str, pattern: str) -> list[int]:
    source, search = source_of(file), re.compile(pattern).search
    return [number for number, line in enumerate(source.lines if source else (), 1) if search(line)]


def actions_at(file: str, lines: Iterable[int], *, whole_functions: bool = False) -> list[Action]:
    """The actions of the statements that touch these lines, or of all statements in the functions that do."""
    source, lines = source_of(file), sorted(lines)
    if source is None:
        return []
    spots = filter(None, map(source.statement_on, lines))
    outermost = dict.fromkeys(
        spot.function or source.loop_on(spot.statement.lineno) or spot.statement for spot in spots
    )
    found = (_actions(file, node, None, lines, whole_functions) for node in outermost)
    return list(dict.fromkeys(itertools.chain.from_iterable(found)))


def _actions(
    file: str, node: ast.AST, function: _Scope | None, lines: Sequence[int], whole_functions: bool
) -> Iterator[Action]:
    if isinstance(node, ast.stmt):
        span = _span(node)
        is_touched = bisect.bisect_left(lines, span.start) < bisect.bisect_left(lines, span.stop)
        if not is_touched and not (whole_functions and function):
            return
        yield from _own_actions(file, node, function)
    if isinstance(node, Function) or (isinstance(node, Loop) and function is None):
        function = node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _actions(file, child, function, lines, whole_functions)


def _own_actions(file: str, statement: ast.stmt, function: _Scope | None) -> Iterator[Action]:
    parts = [each for part in _own_expressions(statement) for each in ast.walk(part)]
    # A nested function holds what its body reads.
    mentions = _mentions(ast.walk(statement) if function and isinstance(statement, Function) else parts)
    last = max((each.end_lineno or 0 for each in parts if isinstance(each, ast.expr)), default=0)
    name, whole = (
        (getattr(function, "name", IN_A_SCRIPTS_LOOP), _span(function)) if function else (None, range(0))
    )
    span = range(statement.lineno, max(last, statement.lineno) + 1)
    attributes = {part.attr for part in parts if isinstance(part, ast.Attribute)}
    for verb, what, line in _effects(statement, parts, is_local=function is not None):
        if what:
            yield Action(
                verb, what, file, line, span, name, whole, mentions, type(statement), what in attributes
            )


def _effects(
    statement: ast.stmt, parts: list[ast.AST], *, is_local: bool
) -> Iterator[tuple[str, str | None, int]]:
    if isinstance(statement, ast.Raise) and statement.exc:
        yield "raises", _name_of(statement.exc), statement.lineno
    if isinstance(statement, ast.With):  # `with name:` enters an object that was made elsewhere
        yield from (("enters", _name_of(item.context_expr), statement.lineno) for item in statement.items)
    if isinstance(statement, Function) and is_local:
        yield "assigns", statement.name, statement.lineno
    if isinstance(statement, Function | ast.ClassDef):
        yield "declares", statement.name, statement.lineno
        yield from (("passes", statement.name, each.lineno) for each in statement.decorator_list[:1])
    for value in itertools.chain.from_iterable(map(_values_in, (statement, *parts))) if is_local else ():
        yield "passes", "lambda" if isinstance(value, ast.Lambda) else _mention(value), value.lineno
    for part in parts:
        if isinstance(part, ast.Call) and (is_local or isinstance(statement, ast.Assign)):
            yield "calls", _dotted(part.func), part.lineno
            if isinstance(part.func, ast.Attribute) and _ADDING.fullmatch(part.func.attr) and part.args:
                yield "adds", _name_of(part.func.value), part.lineno
        elif isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Load) and is_local:
            yield "reads", part.attr, part.lineno
        elif isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Load) and is_local:
            yield "indexes", _name_of(part), part.lineno
        elif isinstance(part, ast.Name | ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            name = _name_of(part)
            if not is_local:
                yield "defines", name, part.lineno
            elif isinstance(part, ast.Subscript) or isinstance(statement, ast.AugAssign):
                yield "adds", name, part.lineno
            elif name in _mentions(each for each in parts if type(each) is type(part)):
                yield "adds", name, part.lineno  # as in `self.rows = [*self.rows, row]`
            else:
                yield "assigns" if isinstance(part, ast.Name) else "binds", name, part.lineno


def _values_in(node: ast.AST) -> list[ast.expr]:
    """The values that the node takes unchanged, and so may keep."""
    if isinstance(node, ast.Call):
        return [*node.args, *(keyword.value for keyword in node.keywords)]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return [node.value] if node.value else []
    if isinstance(node, ast.Subscript):
        return [node.slice]
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return node.elts
    return node.values if isinstance(node, ast.Dict | ast.BoolOp) else []


def _own_expressions(statement: ast.stmt) -> list[ast.AST]:
    """The statement's expressions, without those of the statements in its body."""
    kinds = ast.expr | ast.withitem | ast.arguments
    return [part for part in ast.iter_child_nodes(statement) if isinstance(part, kinds)]


def _mentions(parts: Iterable[ast.AST]) -> frozenset[str]:
    return frozenset(filter(None, map(_mention, parts)))


def _mention(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        return _name_of(node)
    return node.arg if isinstance(node, ast.keyword) else None


def _name_of(node: ast.AST) -> str | None:
    """`rows` for `self.rows`, `rows[key]` and `rows.setdefault(key, [])`."""
    if isinstance(node, ast.Subscript):
        return _name_of(node.value)
    if isinstance(node, ast.Call) and _dotted(node.func) == "getattr":
        return "getattr"
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _name_of(node.func.value) if node.func.attr in ("setdefault", "get") else None
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _span(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
