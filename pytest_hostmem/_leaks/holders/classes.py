"""Reads classes and instances without running `__getattribute__`, even a metaclass's.

No class is hashed or compared.
"""

from __future__ import annotations

import collections
import ctypes
import types
from typing import Any

from ..._inspection import bases, is_a, module_of, name_of, namespace, type_field

CONTAINERS: tuple[Any, ...] = (dict, list, set, collections.deque)
SEQUENCES: tuple[Any, ...] = (list, collections.deque, tuple)

# An object's own `__dict__` descriptor is not safe: a proxy's would load the object behind the proxy.
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def short_name(cls: type) -> str:
    """The class's name under its top-level package, as in `torch.Module`, since libraries move their classes about."""
    return f"{module_of(cls).partition('.')[0]}.{name_of(cls)}"


def is_named(value: object, *names: str) -> bool:
    """`isinstance` by `short_name`, for libraries that we do not import."""
    return any(short_name(base) in names for base in bases(type(value)))


def attributes(value: object) -> dict[str, Any]:
    """An instance's own dict."""
    if is_a(value, type) or not type_field(type(value), "__dictoffset__"):
        return {}
    found = _generic_dict(ctypes.py_object(value), None)
    return found if type(found) is dict else {}


def newest_entry(value: Any) -> object:
    """A container's last entry. Any other value is returned as it is."""
    if is_a(value, dict):
        return next(reversed(dict.values(value)), None)
    for sequence in SEQUENCES:
        if is_a(value, sequence):
            return sequence.__getitem__(value, -1) if sequence.__len__(value) else None
    return value


def length_of(value: Any) -> int | None:
    return next((kind.__len__(value) for kind in CONTAINERS if is_a(value, kind)), None)


def slots(value: object) -> dict[str, Any]:
    """An object's slots, and the members of types written in C, such as a method's `__self__`."""
    found = {}
    for base in bases(type(value)):
        for name, member in list(namespace(base).items()):
            if is_a(member, types.MemberDescriptorType) and name != "__dict__":
                try:
                    found[name] = member.__get__(value)
                except (AttributeError, TypeError):  # unset, or borrowed from another class
                    continue
    return found
