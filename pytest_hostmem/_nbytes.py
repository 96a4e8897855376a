"""`nbytes`: the size of a tensor, for expected-bytes models."""

from __future__ import annotations

import enum
import math
import numbers
import operator
import re
import sys
from typing import Any

_BITS = {
    **dict.fromkeys(("bool", "byte", "char", "ubyte"), 8),
    **dict.fromkeys(("half", "short", "ushort"), 16),
    **dict.fromkeys(("float", "single", "int", "uint", "chalf", "tf32", "tfloat32"), 32),
    **dict.fromkeys(("double", "long", "ulong", "cfloat"), 64),
    "cdouble": 128,
    # Block floats: sixteen values share one byte of exponent.
    "bfloat8_b": 8.5,
    "bfloat4_b": 4.5,
}
_COMMON = ["float64", "float32", "float16", "bfloat16", "fp8", "int64", "int32", "int8", "int4", "bool"]
_AMBIGUOUS = r"[fiuc][1248]"
_SIZED_NAME = r"(?:b?float|bf|fp|nf|f|q?u?int|[ius]|complex|c)(\d+)(?:_?e\d.*|_t)?"


def nbytes(shape: Any, dtype: Any = None) -> int:
    """The bytes of a tensor of this shape and dtype, or of the array given alone.

    `shape` is an int or a sequence of ints. `dtype` is a dtype of NumPy, torch, JAX or CuPy, a name such as
    "bf16" or "int4", an enum member with such a name, or the bytes of one element.
    """
    if dtype is None:
        if not (hasattr(shape, "shape") and hasattr(shape, "dtype")):
            raise TypeError(
                f"nbytes needs a shape and a dtype, or an array alone, not {type(shape).__name__}"
            )
        shape, dtype = shape.shape, shape.dtype
    size = item_size(dtype)
    if isinstance(dtype, str) and re.fullmatch(_AMBIGUOUS, dtype):
        raise ValueError(
            f"{dtype!r} counts bytes in NumPy and bits elsewhere: write it out, as in 'int8' or 'float32'"
        )
    if size is None:
        from ._model.sizes import suggest

        hint = suggest(
            str(getattr(dtype, "name", dtype)), _COMMON, "Give the bytes of one element, or a name like"
        )
        raise ValueError(f"unknown dtype {dtype!r}.{hint}")
    return math.ceil(_elements(shape) * size)


def _elements(shape: Any) -> int:
    try:
        extents = [operator.index(extent) for extent in (shape if hasattr(shape, "__iter__") else [shape])]
    except TypeError:
        raise TypeError(f"a shape is an int or a sequence of ints, not {shape!r}") from None
    if any(extent < 0 for extent in extents):
        raise ValueError(f"the shape {shape!r} has a negative extent")
    return math.prod(extents)


def item_size(dtype: Any) -> float | None:
    """The bytes of one element: a fraction for types such as int4, and `None` for what is no dtype."""
    if isinstance(dtype, str):
        return _size_of_name(dtype)
    if isinstance(dtype, enum.Enum) or hasattr(type(dtype), "__members__"):  # pybind11's enums too
        return _size_of_name(dtype.name)
    if isinstance(dtype, numbers.Real) and not isinstance(dtype, bool):
        if not 0 < float(dtype) < math.inf:
            raise ValueError(f"an element cannot have {dtype!r} bytes")
        return float(dtype)
    if isinstance(dtype, type) and dtype in (bool, int, float, complex):
        return {bool: 1, complex: 16}.get(dtype, 8)
    for candidate in (dtype, getattr(dtype, "dtype", None)):  # JAX's scalar types carry a dtype
        if isinstance(size := getattr(candidate, "itemsize", None), int):
            return size
    if isinstance(dtype, type) and dtype.__module__ in ("numpy", "ml_dtypes"):  # their scalar types
        return int(sys.modules["numpy"].dtype(dtype).itemsize)
    return _size_of_name(str(getattr(dtype, "name", dtype)))


def _size_of_name(name: str) -> float | None:
    plain = name.strip().lower().rpartition(".")[2].removeprefix("dt_").rstrip("_")
    if plain in _BITS:
        return _BITS[plain] / 8
    match = re.fullmatch(_SIZED_NAME, plain)
    if (
        match
        and not re.fullmatch(_AMBIGUOUS, name)
        and int(match[1]) in (1, 2, 4, 6, 8, 16, 32, 64, 128, 256)
    ):
        return int(match[1]) / 8
    return None
