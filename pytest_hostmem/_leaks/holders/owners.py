"""Whose a container is. Only the user's own may be cleared."""

from __future__ import annotations

import re
import sys
import types

from ..._host.ownership import Owner, Ownership
from ..._inspection import bases, file_of, is_a, module_of, namespace, qualified_name_of
from .classes import attributes, slots
from .paths import Step

USER, LIBRARY, PYTEST = "user", "library", "pytest"

_SETTING_UP = re.compile("init|clear|reset")  # in the name of a method

# What their instances hold belongs to whoever holds the instance.
_WRAPPERS = (
    "builtins",
    "types",
    "collections",
    "queue",
    "asyncio.queues",
    "weakref",
    "functools",
    "typing",
    "_thread",
)


def function_in(value: object) -> types.FunctionType | None:
    """What a method or a decorator's wrapper calls."""
    for _ in range(8):
        inner = attributes(value).get("__wrapped__", slots(value).get("__func__"))
        if inner is None:
            break
        value = inner
    return value if is_a(value, types.FunctionType) else None


def owner_of_code(value: object, ownership: Ownership) -> str | None:
    """Of a class or a function."""
    if is_a(value, type):
        module = module_of(value)
        file = None if module in _WRAPPERS else file_of(sys.modules.get(module))
    else:
        function = function_in(value)
        file = function.__code__.co_filename if function else None
    if file is None:
        return None
    return {Owner.LIBRARY: LIBRARY, Owner.RUNNER: PYTEST}.get(ownership.of(file), USER)


def users_callback(value: object, ownership: Ownership) -> str | None:
    """The qualified name of a function or a bound method that the user wrote."""
    function = function_in(value) if is_a(value, types.FunctionType | types.MethodType) else None
    is_users = function and ownership.is_users(function.__code__.co_filename)
    return function.__code__.co_qualname if function and is_users else None


def users_local_class(value: object, ownership: Ownership) -> str | None:
    """The qualified name of one that is made anew by each call of a function."""
    name = qualified_name_of(value) if is_a(value, type) else ""
    return name if "<locals>" in name and owner_of_code(value, ownership) == USER else None


def owner_of_attribute(step: Step, ownership: Ownership) -> str | None:
    """Whoever's class sets it up. `None` for one that was put on the object from outside."""
    if step.attribute is None or step.of is None:
        return None
    if is_code(step.of):
        return owner_of_code(step.of, ownership)
    for base in reversed(bases(type(step.of))):
        if _sets_up(base, step.attribute):
            return owner_of_code(base, ownership)
    return owner_of_code(type(step.of), ownership) if step.attribute.startswith("_") else None


def is_code(value: object) -> bool:
    return is_a(value, type | types.FunctionType) or "__wrapped__" in attributes(value)


def _sets_up(cls: type, attribute: str) -> bool:
    for name, member in list(namespace(cls).items()):
        if name == attribute:
            return True
        if type(name) is str and _SETTING_UP.search(name) and (function := function_in(member)):
            code = function.__code__
            if attribute in (*code.co_names, *(each for each in code.co_consts if type(each) is str)):
                return True
    return False
