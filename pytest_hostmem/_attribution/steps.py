"""One frame of a stack, read as a step: what it was doing, and which category that suggests."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Mapping
from types import CodeType
from typing import NamedTuple

from .bytecode import bytecode_of, line_of
from .names import Namespace, written_name
from .rules import Rules
from .source import SourceFile, Spot, calls_in_order, source_of


class Step(NamedTuple):
    filename: str
    line: int
    code: str | None = None
    callee: str | None = None
    category: str | None = None
    in_assert: bool = False  # arithmetic or a library's function in an assert
    is_predicate: bool = False  # the call is all that the assert tests
    destination: str | None = None  # of the statement's value: "variable", "stored" or "returned"


class StepReader:
    def __init__(self, rules: Rules, parameters: Mapping[str, object]) -> None:
        self._rules = rules
        self._parameters = parameters
        self._steps: dict[tuple[str, CodeType, int], Step] = {}

    def at_instruction(self, code: CodeType, offset: int) -> Step:
        key = (code.co_filename, code, offset)  # code from two files can be equal
        if key not in self._steps:
            self._steps[key] = self._at_instruction(code, offset)
        return self._steps[key]

    def _at_instruction(self, code: CodeType, offset: int) -> Step:
        bytecode = bytecode_of(code)
        position = bytecode.at(offset).positions
        line = line_of(code, offset)
        source = source_of(code.co_filename)
        spot = source.at(position) if source and position else None
        if source is None or spot is None:
            callee = bytecode.callee_name(offset)
            return Step(code.co_filename, line, None, callee, callee and self._rules.category(callee))
        if isinstance(spot.node, ast.Assert):
            calls = calls_in_order(spot.node.test)[bytecode.calls_before(offset) :]
            spot = spot._replace(node=calls[0] if calls and bytecode.is_call(offset) else spot.node.test)
        return self._read(code.co_filename, line, source, spot)

    def at_line(self, filename: str, line: int, beneath: str | None) -> Step:
        """For tracers, which know no columns. `beneath` is the Python function that the line called."""
        source = source_of(filename)
        statement = source.statement_on(line) if source else None
        if source is None or statement is None:
            return Step(filename, line)
        calls = [self._read(filename, line, source, spot) for spot in source.calls_on(line)]
        named = [step for step in calls if beneath and (step.callee or "").rpartition(".")[2] == beneath]
        if len(named) == 1:
            return named[0]
        # The line's one named call suggests a category, but any part of the line may have allocated.
        categorised = [step for step in calls if step.category]
        computes = isinstance(getattr(statement.node, "value", None), ast.BinOp | ast.Compare)
        likely = [] if computes else categorised or calls
        step = likely[0] if len(likely) == 1 else self._read(filename, line, source, statement)
        return step._replace(code=source.line_text(line))

    def _read(self, filename: str, line: int, source: SourceFile, spot: Spot) -> Step:
        node, statement = spot.node, spot.statement
        callee = category = None
        if isinstance(node, ast.Call):
            names = Namespace(filename, spot.function, self._parameters)
            callee = names.callee(node)
            category = self._category_of_call(node, callee, names)
        elif isinstance(node, ast.Compare):
            category = "comparison"
        asserted = statement.test if isinstance(statement, ast.Assert) else None
        in_assert, is_predicate = asserted is not None and _is_arithmetic(node, callee), asserted is node
        return Step(
            filename, line, source.text(node), callee, category, in_assert, is_predicate, _destination(spot)
        )

    def _category_of_call(self, call: ast.Call, callee: str | None, names: Namespace) -> str | None:
        written = written_name(call.func)
        candidates = [name for name in (callee, written) if name]
        if configured := next(filter(None, map(self._rules.configured, candidates)), None):
            return configured
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if written == "to" and any(_names_the_cpu(argument, names) for argument in arguments):
            return "readback"
        if written == "get" and not call.args and "cupy" in sys.modules:
            return "readback"
        if written in ("array", "tensor") and call.args and isinstance(call.args[0], ast.List | ast.ListComp):
            return "input"
        return next(filter(None, map(self._rules.category, candidates)), None)


def _names_the_cpu(node: ast.expr, names: Namespace) -> bool:
    if isinstance(node, ast.Call) and written_name(node.func) == "device" and node.args:
        node = node.args[0]
    value = names.value(node)
    return (type(value) is str or type(value).__name__ == "device") and str(value).startswith("cpu")


def _destination(spot: Spot) -> str | None:
    statement = spot.statement
    if isinstance(statement, ast.Return):
        return "returned"
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return None
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    if not isinstance(target, ast.Name):
        return "stored"
    declarations = ast.walk(spot.function) if spot.function else ()
    outer = any(isinstance(n, ast.Global | ast.Nonlocal) and target.id in n.names for n in declarations)
    return "stored" if outer else "variable"


def _is_arithmetic(node: ast.AST, callee: str | None) -> bool:
    """`model(x)` in an assert is the work under test, while `abs(x)` and `x.max()` belong to the check."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return True
    return callee is not None and ("." in callee or callee in vars(builtins))
