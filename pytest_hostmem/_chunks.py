"""Walks NumPy arrays and torch tensors in small pieces, without importing a library that is not in use."""

from __future__ import annotations

import itertools
import math
import numbers
import sys
from collections.abc import Iterator
from typing import Any

# 2 MiB as float64, so that a dozen temporaries of the widest type stay far below 64 MiB.
CHUNK_ELEMENTS = 1 << 18

Index = tuple[slice, ...]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> Any:
    """Something that can be sliced without a copy. Arrays of any library stay where they are."""
    if is_tensor(value):
        if value.layout != sys.modules["torch"].strided:
            raise TypeError(f"a tensor with layout {value.layout} cannot be read in chunks: use .to_dense()")
        return value.detach()
    import numpy

    is_foreign_array = hasattr(value, "__array_namespace__") or hasattr(value, "__cuda_array_interface__")
    is_numpys = isinstance(value, numpy.ndarray | numpy.generic)
    stays = isinstance(value, numpy.ma.MaskedArray) or (is_foreign_array and not is_numpys)
    array = value if stays else numpy.asarray(value)
    if isinstance(array.dtype, numpy.dtype):
        _require_numbers(array)
    return array


def _require_numbers(array: Any) -> None:
    if array.dtype.kind == "O":
        for item in array.flat:
            if not isinstance(item, numbers.Number):
                raise TypeError(
                    f"only numeric arrays can be compared, and this holds a {type(item).__name__}: "
                    "pass a NumPy array or a torch tensor of numbers"
                )
    # By its kind alone, bfloat16 would pass for raw bytes.
    elif array.dtype.kind not in "biufc" and not sys.modules["numpy"].can_cast(array.dtype, "complex128"):
        hint = "compare each field by itself" if array.dtype.names else "compare such values with =="
        raise TypeError(f"only numeric arrays can be compared, and this has the dtype {array.dtype}: {hint}")


def indexes(shape: tuple[int, ...]) -> Iterator[Index]:
    """Blocks that cover `shape` in row-major order. Flattening instead would copy a non-contiguous array."""
    if 0 in shape:
        return
    steps = [max(1, CHUNK_ELEMENTS // math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    for corner in itertools.product(*(range(0, size, step) for size, step in zip(shape, steps, strict=True))):
        yield tuple(slice(start, start + step) for start, step in zip(corner, steps, strict=True))


def pairs(a: Any, b: Any) -> Iterator[tuple[Index, Any, Any]]:
    """Matching chunks of two arrays of one shape, in one library and on one device, at least 1-d."""
    for index in indexes(tuple(a.shape)):
        x, y = a[index or None], b[index or None]
        if not (is_tensor(x) and is_tensor(y)):
            yield index, _to_numpy(x), _to_numpy(y)
        elif x.device == y.device and x.device.type != "mps":  # MPS has no float64
            yield index, _computable(x), _computable(y)
        else:
            yield index, _computable(x.cpu()), _computable(y.cpu())


def widened(chunk: Any) -> Any:
    """A flat copy of a chunk as float64 or complex128."""
    if is_tensor(chunk):
        torch = sys.modules["torch"]
        wide = torch.complex128 if chunk.is_complex() else torch.float64
        return chunk.to(wide, copy=True, memory_format=torch.contiguous_format).reshape(-1)
    return chunk.astype("complex128" if chunk.dtype.kind == "c" else "float64", order="C").reshape(-1)


def position(index: Index, shape: tuple[int, ...], offset: int) -> tuple[int, ...]:
    """Where in the whole array the element at a flat `offset` of a chunk lies."""
    reversed_position = []
    for block, size in zip(reversed(index), reversed(shape), strict=True):
        offset, within = divmod(offset, min(block.stop, size) - block.start)
        reversed_position.append(block.start + within)
    return tuple(reversed(reversed_position))


def _computable(tensor: Any) -> Any:
    """Widens quantized and 8-bit floating types, which have almost no arithmetic of their own."""
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _to_numpy(chunk: Any) -> Any:
    import numpy

    if is_tensor(chunk):
        chunk = _computable(chunk.cpu())
        return (chunk.float() if chunk.dtype == sys.modules["torch"].bfloat16 else chunk).numpy(force=True)
    if hasattr(chunk, "__cuda_array_interface__") and hasattr(chunk, "get"):  # CuPy refuses an implicit copy
        return chunk.get()
    chunk = numpy.asanyarray(chunk)
    return chunk.astype("float64") if chunk.dtype.kind == "O" else chunk  # Python's own numbers
