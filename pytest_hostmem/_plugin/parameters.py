"""A case's parameters as plain data: short text to show, and numbers that could be sizes."""

from __future__ import annotations

import dataclasses
import enum
import math
import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any

from .._inspection import is_a
from .._nbytes import item_size, nbytes

_LONGEST_TEXT = 80
_MOST_ENTRIES = 12
_DEEPEST = 2
_LARGEST_NUMBER = 2**53


def plain(value: object, depth: int = 0) -> Any:
    """JSON where that is short, and otherwise text. It never prints anything large."""
    if value is None or type(value) is bool:
        return value
    if type(value) is int:
        return value if abs(value) < _LARGEST_NUMBER else "<a huge int>"
    if type(value) is float:
        return value if abs(value) < _LARGEST_NUMBER else repr(value)
    try:
        return _plain_object(value, depth)
    except Exception:  # a broken __repr__, __len__ or property
        return f"<{type(value).__name__}>"


def _plain_object(value: Any, depth: int) -> Any:
    name = type(value).__name__
    if is_a(value, enum.Enum):
        return _short(f"{name}.{value.name}")
    if is_a(value, str):
        return _short(value[: 2 * _LONGEST_TEXT])
    if is_a(value, bytes | bytearray):
        return _short(repr(value[: 2 * _LONGEST_TEXT]))
    fields = _fields(value)
    if fields is not None or is_a(value, list | tuple | set | frozenset):
        entries = value if fields is None else fields
        if len(entries) > _MOST_ENTRIES or depth >= _DEEPEST:
            return f"<{name} of {len(entries)}>"
        if fields is not None:
            return {str(plain(key, _DEEPEST)): plain(item, depth + 1) for key, item in fields.items()}
        return [plain(item, depth + 1) for item in value]
    if is_a(value, numbers.Number) or name in ("dtype", "device") or name.endswith("DType"):
        return _short(str(value))
    if _is_array(value):
        return _short(f"<{name} {tuple(value.shape)} {value.dtype}>")
    if is_a(value, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
        return _short(value.__name__)
    # Any other repr may print a tensor, read a device back, or never end.
    return f"<{name}>"


def _short(text: str) -> str:
    return str(text) if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."


def _is_array(value: object) -> bool:
    return not is_a(value, type) and hasattr(type(value), "shape") and hasattr(type(value), "dtype")


def _fields(value: Any) -> Mapping[Any, object] | None:
    if is_a(value, dict):
        return value
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_a(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return vars(value) if is_a(value, types.SimpleNamespace) else None


def factors(parameters: Mapping[str, object]) -> dict[str, float]:
    """Each key is the Python expression that gives the value, so that a fitted model can be pasted."""
    found: dict[str, float] = {}
    for name, value in parameters.items():
        try:
            for expression, factor in _factors(name, value, 0):
                if 0 <= factor < _LARGEST_NUMBER:
                    found[expression] = factor
        except Exception:  # not a dtype after all, or an object that breaks when looked at
            continue
    return found


def _factors(expression: str, value: Any, depth: int) -> Iterator[tuple[str, float]]:
    if value is None or type(value) is bool:
        return
    if type(value) in (int, float):
        yield expression, value
    elif is_a(value, int | float) and not is_a(value, enum.Enum):
        yield expression, float(value)
    elif is_a(value, numbers.Integral) and not is_a(value, enum.Enum):
        yield expression, int(value)
    elif (fields := _fields(value)) is not None:
        for key, item in list(fields.items())[: _MOST_ENTRIES * (depth < _DEEPEST)]:
            if isinstance(key, str):
                inner = f"{expression}[{key!r}]" if is_a(value, dict) else f"{expression}.{key}"
                yield from _factors(inner, item, depth + 1)
    elif is_a(value, list | tuple):
        if 0 < len(value) <= _MOST_ENTRIES and all(type(item) is int for item in value):
            yield f"nbytes({expression}, 1)", math.prod(value)
        for index, item in enumerate(value[: 4 * (depth < _DEEPEST and 1 < len(value) <= 4)]):
            yield from _factors(f"{expression}[{index}]", item, depth + 1)
    elif _is_array(value):
        yield f"nbytes({expression})", nbytes(value)
    elif _may_be_dtype(value) and (size := item_size(value)):
        yield f"nbytes(1, {expression})", size


def _may_be_dtype(value: object) -> bool:
    if is_a(value, str):
        return len(value) < 32
    kind = type(value)
    return is_a(value, type) or hasattr(kind, "itemsize") or hasattr(kind, "__members__")
