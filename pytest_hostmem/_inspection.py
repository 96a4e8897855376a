"""Looks at the user's objects without running their code."""

from __future__ import annotations

from typing import TYPE_CHECKING

__all__ = ["is_a"]

if TYPE_CHECKING:
    from builtins import isinstance as is_a
else:

    def is_a(value, kinds):
        """`isinstance` asks for `__class__`, which makes a lazy proxy load what it stands for."""
        return issubclass(type(value), kinds)
