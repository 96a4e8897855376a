"""What a name in the user's source stands for, worked out without running any of their code."""

from __future__ import annotations

import ast
import functools
import sys
import types
from collections.abc import Mapping

from .._inspection import bases, file_of, is_a, module_of, name_of, namespace
from .source import Function

_UNKNOWN = object()
_DEEPEST_ALIAS = 8
_ROUTINES = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)


def _module_and_name(value: object) -> tuple[str, str]:
    """The module and name of a class or a function; empty for any other value."""
    if is_a(value, type):
        return module_of(value), name_of(value)
    if is_a(value, _ROUTINES) or name_of(type(value)) in ("ufunc", "_ArrayFunctionDispatcher"):
        return str(getattr(value, "__module__", None) or ""), str(getattr(value, "__name__", ""))
    return "", ""


class Namespace:
    """Looks a name up in a function's single assignments and imports, the test's parameters, and then the globals."""

    def __init__(self, filename: str, function: Function | None, parameters: Mapping[str, object]) -> None:
        self._function = function
        self._parameters = parameters
        self.used_parameters = False  # if so, the answers hold for this case alone
        module = _module_at(filename)
        self._globals = vars(module) if module else {}

    def callee(self, call: ast.Call) -> str | None:
        """The called function's dotted name, seen through aliases where that is possible."""
        target = self._follow(call.func)
        value = self.value(target)
        while is_a(value, functools.partial):
            value = value.func
        module, name = _module_and_name(value)
        if name.isidentifier():
            return ".".join([*(part for part in module.split(".")[:2] if part[:1].isalpha()), name])
        return written_name(target)

    def value(self, node: ast.expr, depth: int = 0) -> object:
        node = self._follow(node)
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self._lookup(node.id)
        if depth < _DEEPEST_ALIAS and isinstance(node, ast.Attribute):
            owner = self.value(node.value, depth + 1)
            classes = bases(owner) if is_a(owner, type) else ()
            for space in [vars(owner)] if type(owner) is types.ModuleType else map(namespace, classes):
                if node.attr in space:
                    return space[node.attr]
        if depth < _DEEPEST_ALIAS and isinstance(node, ast.Subscript):
            table, key = self.value(node.value, depth + 1), self.value(node.slice, depth + 1)
            if type(table) is dict and (type(key) is str or type(key) is int):
                return table.get(key, _UNKNOWN)
        return _UNKNOWN

    def _follow(self, node: ast.expr) -> ast.expr:
        for _ in range(_DEEPEST_ALIAS):
            if not isinstance(node, ast.Name):
                break
            assigned = [
                statement.value
                for statement in self._local_nodes()
                if isinstance(statement, ast.Assign)
                and any(isinstance(target, ast.Name) and target.id == node.id for target in statement.targets)
            ]
            if len(assigned) != 1 or not isinstance(assigned[0], ast.Name | ast.Attribute | ast.Constant):
                break
            node = assigned[0]
        return node

    def _local_nodes(self) -> tuple[ast.AST, ...]:
        return bindings_in(self._function) if self._function else ()

    def _lookup(self, name: str) -> object:
        for node in self._local_nodes():
            if isinstance(node, ast.arg) and node.arg == name:
                self.used_parameters |= name in self._parameters
                return self._parameters.get(name, _UNKNOWN)
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
                return _UNKNOWN
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return _imported(node, alias.name)
        return self._globals.get(name, _UNKNOWN)


@functools.lru_cache(maxsize=64)
def bindings_in(function: Function) -> tuple[ast.AST, ...]:
    """The nodes that bind or declare a name."""
    kinds = (ast.Assign, ast.arg, ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal)
    return tuple(
        node
        for node in ast.walk(function)
        if isinstance(node, kinds) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    )


def _imported(statement: ast.Import | ast.ImportFrom, name: str) -> object:
    if isinstance(statement, ast.Import):
        return sys.modules.get(name, _UNKNOWN)
    module = sys.modules.get(statement.module or "")
    return vars(module).get(name, _UNKNOWN) if module else _UNKNOWN


def written_name(node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


@functools.lru_cache(maxsize=64)
def _module_at(filename: str) -> types.ModuleType | None:
    return next((module for module in reversed([*sys.modules.values()]) if file_of(module) == filename), None)
