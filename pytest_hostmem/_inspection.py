"""Looks at the user's objects without running their code."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

__all__ = ["bases", "file_of", "is_a", "module_of", "name_of", "namespace", "qualified_name_of", "type_field"]

if TYPE_CHECKING:
    from builtins import isinstance as is_a
else:

    def is_a(value, kinds):
        """Like `isinstance`, but never asks for `__class__`, which makes a lazy proxy load its target."""
        return issubclass(type(value), kinds)


def file_of(module: object) -> str | None:
    """Reads the module's dict, since asking a lazy module for an attribute would load it."""
    if not issubclass(type(module), types.ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None


def type_field(cls: object, name: str) -> Any:
    """Reads an attribute of a class without running its metaclass's `__getattribute__`."""
    return vars(type)[name].__get__(cls)


# Bound once, since each test's parameters pass through them.
bases: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__  # the class itself comes first
namespace: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__


def name_of(cls: type) -> str:
    return str(type_field(cls, "__name__"))


def qualified_name_of(cls: type) -> str:
    return str(type_field(cls, "__qualname__"))


def module_of(cls: type) -> str:
    try:
        module = type_field(cls, "__module__")
    except AttributeError:
        return ""
    return module if type(module) is str else ""
