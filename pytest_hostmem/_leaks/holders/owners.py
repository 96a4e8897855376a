"""Decides whose a container is, since a cure may clear only the user's own."""

from __future__ import annotations

import sys
import types

from ..._host.ownership import Owner, Ownership
from ..._inspection import bases, file_of, is_a, module_of, qualified_name_of
from .classes import attributes
from .methods import function_in, uses
from .paths import Step

USER, LIBRARY, PYTEST = "user", "library", "pytest"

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


def owner_of_code(value: object, ownership: Ownership) -> str | None:
    """The owner of a class or a function."""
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
    """The qualified name of a user's class that each call of a function defines anew."""
    name = qualified_name_of(value) if is_a(value, type) else ""
    return name if "<locals>" in name and owner_of_code(value, ownership) == USER else None


def owner_of_attribute(step: Step, ownership: Ownership) -> str | None:
    """The owner of the first base class that uses the attribute, or `None` if it was set from outside."""
    if step.attribute is None or step.of is None:
        return None
    if is_code(step.of):
        return owner_of_code(step.of, ownership)
    for base in reversed(bases(type(step.of))):
        if uses(base, step.attribute):
            return owner_of_code(base, ownership)
    return owner_of_code(type(step.of), ownership) if step.attribute.startswith("_") else None


def owner_of_locals(value: object, ownership: Ownership) -> str | None:
    """A waiting coroutine's variables are the user's if its code is, though only the event loop leads to them."""
    is_users = type(value) is types.CoroutineType and ownership.is_users(value.cr_code.co_filename)
    return USER if is_users else None


def is_code(value: object) -> bool:
    return is_a(value, type | types.FunctionType) or "__wrapped__" in attributes(value)
