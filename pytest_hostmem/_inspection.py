"""Looks at the user's objects without running their code."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING

__all__ = ["file_of", "is_a"]

if TYPE_CHECKING:
    from builtins import isinstance as is_a
else:

    def is_a(value, kinds):
        """`isinstance` asks for `__class__`, which makes a lazy proxy load what it stands for."""
        return issubclass(type(value), kinds)


def file_of(module: object) -> str | None:
    """Reads the module's dict, since asking a lazy module for an attribute would load it."""
    if not issubclass(type(module), types.ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None
