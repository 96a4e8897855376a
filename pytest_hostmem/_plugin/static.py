"""Reads what an object stores, and asks it nothing: any attribute, operator or protocol may be the user's code.

Even `kind.__name__`, `kind in (a, b)` and `isinstance` with an abstract class call hooks of the metaclass.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from .._inspection import bases, namespace

MISSING: Any = object()

# The packages whose arrays, dtypes and numbers describe themselves at once, and without side effects.
_TRUSTED = frozenset(
    {
        "numpy",
        "ml_dtypes",
        "scipy",
        "pandas",
        "torch",
        "jax",
        "jaxlib",
        "cupy",
        "ttnn",
        "fractions",
        "decimal",
    }
)

name_of: Callable[[type], str] = vars(type)["__name__"].__get__
_module_of: Callable[[type], object] = vars(type)["__module__"].__get__


def is_trusted(kind: type) -> bool:
    """Whether the class is a trusted package's own.

    A user's subclass is not, nor is a class in that package's tests.
    """
    module = _module_of(kind)
    return type(module) is str and module.partition(".")[0] in _TRUSTED and ".test" not in module


def class_attribute(kind: type, name: str) -> Any:
    """The attribute as it stands in the class or a base. A property is not called."""
    for base in bases(kind):
        if (found := namespace(base).get(name, MISSING)) is not MISSING:
            return found
    return MISSING


def stored(value: object, name: str) -> Any:
    """An attribute from the object's slots, its dict or its class. MISSING if it would have to be computed."""
    kind = type(value)
    declared = class_attribute(kind, name)
    if type(declared) is MemberDescriptorType:
        try:
            return declared.__get__(value)
        except AttributeError:
            return MISSING
    if (found := dict.get(_own_dict(value), name, MISSING)) is not MISSING:
        return found
    return declared if class_attribute(type(declared), "__get__") is MISSING else MISSING


def own_attributes(value: object) -> list[tuple[str, Any]]:
    return [(name, item) for name, item in dict.items(_own_dict(value)) if type(name) is str]


def _own_dict(value: object) -> Any:
    accessor = class_attribute(type(value), "__dict__")
    is_native = type(accessor) is GetSetDescriptorType or type(accessor) is MemberDescriptorType
    return accessor.__get__(value) if is_native else {}


def shape_and_dtype(value: Any) -> tuple[Any, Any] | None:
    """An array's shape and dtype, or `None` if it is not one, or if reading them would run the user's code."""
    kind = type(value)
    if class_attribute(kind, "shape") is MISSING or class_attribute(kind, "dtype") is MISSING:
        return None
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        return _of_tensor(value, torch)
    if is_trusted(kind):
        return value.shape, value.dtype
    shape, dtype = _inherited_or_stored(value, "shape"), _inherited_or_stored(value, "dtype")
    return None if shape is MISSING or dtype is MISSING else (shape, dtype)


def _of_tensor(tensor: Any, torch: Any) -> tuple[Any, Any] | None:
    if class_attribute(type(tensor), "__torch_dispatch__") is not torch.Tensor.__torch_dispatch__:
        return None  # such a subclass may be asked for its sizes
    with torch._C.DisableTorchFunction():  # subclasses and modes see even the reading of an attribute
        return torch.Tensor.shape.__get__(tensor), torch.Tensor.dtype.__get__(tensor)


def _inherited_or_stored(value: object, name: str) -> Any:
    """Reads the attribute through a trusted base's native accessor, as of NumPy's array, past any override."""
    for base in bases(type(value)):
        accessor = namespace(base).get(name)
        if type(accessor) is GetSetDescriptorType and is_trusted(base):
            return accessor.__get__(value)
    return stored(value, name)
