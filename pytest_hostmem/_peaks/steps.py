"""One frame of a stack, read as a step: what it was doing, and which category that suggests."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from typing import NamedTuple

from .._model.stack import Frame
from . import bytecode
from .names import Namespace, bindings_in, written_name
from .rules import ARITHMETIC, Rules
from .source import SourceFile, Spot, calls_in_order, source_of

_MOST_REMEMBERED = 4096


class Step(NamedTuple):
    filename: str
    line: int
    code: str | None = None
    callee: str | None = None
    category: str | None = None
    in_assert: bool = False  # arithmetic in an assert
    is_predicate: bool = False  # the call is all that the assert tests
    in_verdict: bool = False  # arithmetic in a comparison that the function returns
    destination: str | None = None  # where the statement's value goes: "variable", "stored" or "returned"


class StepReader:
    def __init__(self, rules: Rules) -> None:
        self.depends_on_case = False  # set by each step that a parameter decided
        self._rules = rules
        self._parameters: Mapping[str, object] = {}
        self._used_parameters = False
        self._steps: dict[tuple[Frame, str | None], Step] = {}
        self._steps_of_case: dict[tuple[Frame, str | None], Step] = {}

    def begin_case(self, parameters: Mapping[str, object]) -> None:
        """Starts a case, whose parameters help to resolve aliases."""
        self._parameters, self._steps_of_case = parameters, {}
        if len(self._steps) > _MOST_REMEMBERED:
            self._steps.clear()

    def read(self, frame: Frame, beneath: Frame | None = None) -> Step:
        """The frame's step. `beneath` is the function that it called, which helps where the columns are not known."""
        key = frame, beneath.function.rpartition(".")[2] if beneath and frame.column < 0 else None
        step = self._steps.get(key) or self._steps_of_case.get(key)
        if step is None:
            self._used_parameters = False
            step = (
                self._at_line(frame.file, frame.line, key[1]) if frame.column < 0 else self._at_columns(frame)
            )
            (self._steps_of_case if self._used_parameters else self._steps)[key] = step
        self.depends_on_case |= key in self._steps_of_case
        return step

    def _at_columns(self, frame: Frame) -> Step:
        source = source_of(frame.file)
        if source is None:
            callee = None if frame.file.startswith("<") else bytecode.callee_name(frame)
            return Step(frame.file, frame.line, None, callee, callee and self._rules.category(callee))
        spot = source.at(frame)
        if spot is None:
            return self._at_line(frame.file, frame.line, None)
        if isinstance(spot.node, ast.Assert):
            calls = calls_in_order(spot.node.test)
            number = bytecode.number_of_call(frame) if calls else None
            spot = spot._replace(
                node=spot.node.test if number is None or number >= len(calls) else calls[number]
            )
        return self._read(frame.file, frame.line, source, spot)

    def _at_line(self, filename: str, line: int, beneath: str | None) -> Step:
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
            self._used_parameters |= names.used_parameters
        elif isinstance(node, ast.Compare):
            category = "comparison"
        asserted = statement.test if isinstance(statement, ast.Assert) else None
        is_arithmetic = not isinstance(node, ast.Call) or (callee or "").rpartition(".")[2] in ARITHMETIC
        returned = ast.walk(statement) if isinstance(statement, ast.Return) else ()
        return Step(
            filename, line, source.text(node), callee, category,
            in_assert=asserted is not None and is_arithmetic,
            is_predicate=asserted is node,
            in_verdict=is_arithmetic and any(isinstance(part, ast.Compare) for part in returned),
            destination=_destination(spot),
        )  # fmt: skip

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
    declarations = bindings_in(spot.function) if spot.function else ()
    outer = any(isinstance(n, ast.Global | ast.Nonlocal) and target.id in n.names for n in declarations)
    return "stored" if outer else "variable"
