"""Comparisons of large arrays that work chunk by chunk, and so need almost no memory of their own."""

from __future__ import annotations

import contextlib
import math
import sys
from dataclasses import dataclass
from typing import Any

from . import _chunks

__all__ = ["assert_close", "pcc"]

# (rtol, atol) as the libraries document them. torch.testing.assert_close is not called, because its first
# call imports more than the memory that this module promises to stay within.
_NUMPY_TOLERANCES = (1e-7, 0.0)
_TORCH_TOLERANCES = {
    "torch.float16": (1e-3, 1e-5),
    "torch.bfloat16": (1.6e-2, 1e-5),
    "torch.float32": (1.3e-6, 1e-5),
    "torch.float64": (1e-7, 1e-7),
    "torch.complex32": (1e-3, 1e-5),
    "torch.complex64": (1.3e-6, 1e-5),
    "torch.complex128": (1e-7, 1e-7),
}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
) -> None:
    """Asserts that `|actual - expected| <= atol + rtol * |expected|` everywhere.

    Two tensors get the verdict and default tolerances of `torch.testing.assert_close`, except that they may
    be on different devices. Two arrays get those of `numpy.testing.assert_allclose`. `check_dtype=False`
    lets two tensors differ in dtype, which saves casting one of them as a whole.
    """
    __tracebackhide__ = True
    actual, expected = _chunks.as_array(actual), _chunks.as_array(expected)
    default_rtol, default_atol = _default_tolerances(actual, expected)
    rtol = default_rtol if rtol is None else rtol
    atol = default_atol if atol is None else atol
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol must not be negative or NaN: got rtol={rtol}, atol={atol}")
    if not (_chunks.is_tensor(actual) and _chunks.is_tensor(expected)):
        actual, expected = _spread_scalar(actual, expected), _spread_scalar(expected, actual)
    elif check_dtype and actual.dtype != expected.dtype:
        raise AssertionError(
            f"The dtypes differ: actual is {actual.dtype}, expected is {expected.dtype}. "
            "Pass check_dtype=False to compare the values."
        )
    shape = tuple(actual.shape)
    if shape != tuple(expected.shape):
        raise AssertionError(f"The shapes differ: actual is {shape}, expected is {tuple(expected.shape)}.")

    mismatches = _Mismatches(shape)
    with _quiet_numpy():
        for index, x, y in _chunks.pairs(actual, expected):
            close = _isclose(x, y, rtol=rtol, atol=atol, equal_nan=equal_nan)
            if not close.all():
                mismatches.add(index, x, y, close)
    if mismatches.count:
        raise AssertionError(mismatches.describe(rtol, atol))


def pcc(a: Any, b: Any) -> float:
    """The Pearson correlation of all the elements of `a` and `b`, computed in float64.

    As with `numpy.corrcoef`, it is NaN where an input is empty or constant, or holds NaN or infinity.
    For complex input it is the real part of the coefficient.
    """
    a, b = _chunks.as_array(a), _chunks.as_array(b)
    if tuple(a.shape) != tuple(b.shape):
        if [size for size in a.shape if size != 1] != [size for size in b.shape if size != 1]:
            raise ValueError(f"the shapes differ: {tuple(a.shape)} and {tuple(b.shape)}")
        a, b = a.squeeze(), b.squeeze()
    if any(getattr(array, "mask", None) is not None for array in (a, b)):
        raise TypeError("pcc does not take masked arrays: use .filled() or .compressed()")
    moments = _Moments()
    with _quiet_numpy():
        scale_a, scale_b = _scale(a), _scale(b)
        for _, x, y in _chunks.pairs(a, b):
            moments.add(_chunks.widened(x) * scale_a, _chunks.widened(y) * scale_b)
    return moments.correlation()


def _quiet_numpy() -> contextlib.AbstractContextManager[Any]:
    """NaN and infinity are results here; a warning about them would fail a suite run with -W error."""
    numpy = sys.modules.get("numpy")
    return contextlib.nullcontext() if numpy is None else numpy.errstate(all="ignore")


def _default_tolerances(*arrays: Any) -> tuple[float, float]:
    dtypes = ["torch.float32" if a.is_quantized else str(a.dtype) for a in arrays if _chunks.is_tensor(a)]
    if not dtypes:
        return _NUMPY_TOLERANCES
    rtols, atols = zip(*(_TORCH_TOLERANCES.get(dtype, (0.0, 0.0)) for dtype in dtypes), strict=True)
    return max(rtols), max(atols)


def _spread_scalar(array: Any, other: Any) -> Any:
    """NumPy compares a scalar with every element. The result is a view, and takes no memory."""
    if array.ndim or not other.ndim:
        return array
    shape = tuple(other.shape)
    return (
        array.expand(shape) if _chunks.is_tensor(array) else sys.modules["numpy"].broadcast_to(array, shape)
    )


def _isclose(x: Any, y: Any, **tolerances: Any) -> Any:
    if not _chunks.is_tensor(x):
        close = sys.modules["numpy"].isclose(x, y, **tolerances)
        return close.filled(True) if hasattr(close, "filled") else close  # masked elements match
    torch = sys.modules["torch"]
    if x.dtype != y.dtype:
        unpromotable = ("torch.uint16", "torch.uint32", "torch.uint64")
        common = torch.promote_types(
            *(torch.int64 if str(t.dtype) in unpromotable else t.dtype for t in (x, y))
        )
        x, y = x.to(common), y.to(common)
    return torch.isclose(x, y, **tolerances)


@dataclass
class _Mismatches:
    shape: tuple[int, ...]
    count: int = 0
    nans: int = 0
    first: str = ""
    worst: str = ""
    greatest: float = 0.0

    def add(self, index: _chunks.Index, x: Any, y: Any, close: Any) -> None:
        def element(offset: int) -> str:
            at = _chunks.position(index, self.shape, offset)
            return f"at {at}: actual {x.reshape(-1)[offset].item()}, expected {y.reshape(-1)[offset].item()}"

        wrong = ~close.reshape(-1)
        self.count += int(wrong.sum())
        self.first = self.first or element(int((wrong * 1).argmax()))
        self.nans += int((wrong & ((x != x) | (y != y)).reshape(-1)).sum())
        difference = abs(_chunks.widened(x) - _chunks.widened(y))
        difference[~wrong | (difference != difference)] = 0
        offset = int(difference.argmax())
        if float(difference[offset]) > self.greatest:
            self.greatest, self.worst = float(difference[offset]), element(offset)

    def describe(self, rtol: float, atol: float) -> str:
        total = math.prod(self.shape)
        lines = [
            f"{self.count:,} of {total:,} elements ({100 * self.count / total:.3g}%) are not close "
            f"(rtol={rtol:g}, atol={atol:g}).",
            f"First mismatch {self.first}",
        ]
        if self.worst:
            lines.append(f"Greatest difference {self.greatest:g} {self.worst}")
        if self.nans:
            lines.append(f"Mismatches with a NaN: {self.nans:,}. Two NaNs match only with equal_nan=True.")
        return "\n".join(lines)


def _scale(array: Any) -> float:
    """A power of two that brings the values near 1, so that their squares neither overflow nor vanish."""
    if array.dtype.itemsize < 8:  # the square of any narrower value fits in a float64
        return 1.0
    largest = max(
        (float(abs(_chunks.widened(x)).max()) for _, x, _ in _chunks.pairs(array, array)), default=1
    )
    return math.ldexp(1.0, min(-math.frexp(largest)[1], 1000))


@dataclass
class _Moments:
    """Sums about the mean, merged chunk by chunk. Raw sums of squares cancel where the mean is large."""

    origin: tuple[Any, Any] | None = None
    count: int = 0
    mean_x: complex = 0
    mean_y: complex = 0
    xx: float = 0.0
    yy: float = 0.0
    xy: float = 0.0

    def add(self, x: Any, y: Any) -> None:
        """Overwrites its arguments."""
        # Measuring from the first element makes a constant input exactly zero, whatever its mean rounds to.
        self.origin = self.origin or (x[0].item(), y[0].item())
        x -= self.origin[0]
        y -= self.origin[1]
        mean_x, mean_y = x.mean().item(), y.mean().item()
        x -= mean_x
        y -= mean_y
        step_x, step_y = mean_x - self.mean_x, mean_y - self.mean_y
        share = len(x) / (self.count + len(x))
        weight = self.count * share
        self.xx += ((x * x.conj()).sum().item() + weight * step_x * step_x.conjugate()).real
        self.yy += ((y * y.conj()).sum().item() + weight * step_y * step_y.conjugate()).real
        self.xy += ((x * y.conj()).sum().item() + weight * step_x * step_y.conjugate()).real
        self.mean_x += share * step_x
        self.mean_y += share * step_y
        self.count += len(x)

    def correlation(self) -> float:
        if not (self.xx > 0 and self.yy > 0 and math.isfinite(self.xx + self.yy + self.xy)):
            return math.nan
        return max(-1.0, min(1.0, self.xy / math.sqrt(self.xx * self.yy)))
