"""Comparisons of large arrays that work chunk by chunk, and so need almost no memory of their own."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import _chunks

__all__ = ["Stats", "assert_close", "assert_pcc", "pcc", "stats"]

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
_LARGEST_EXPONENT = 1000  # of a scale, which must itself fit a float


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
    lets two tensors differ in dtype, which saves casting one of them as a whole. Dicts, and lists and tuples of
    arrays, are compared item by item.
    """
    __tracebackhide__ = True
    for path, left, right in _items(actual, expected):
        try:
            _assert_close(
                left, right, rtol, atol, equal_nan=equal_nan, check_dtype=check_dtype, spreads=not path
            )
        except AssertionError as error:
            raise AssertionError(f"{path} {error}".lstrip()) from None


def _items(actual: Any, expected: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The matching arrays of two containers, each pair with its path. NumPy would stack a list of them into a copy."""
    __tracebackhide__ = True
    keys: Iterable[Any]
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if others := actual.keys() ^ expected.keys():
            raise AssertionError(
                f"The keys differ: only one has {', '.join(f'{path}[{key!r}]' for key in others)}."
            )
        keys = actual.keys()
    elif any(map(_is_a_list_of_arrays, (actual, expected))) and _has_rows(actual) and _has_rows(expected):
        if len(actual) != len(expected):
            raise AssertionError(f"{path} The lengths differ: {len(actual)} and {len(expected)}.".lstrip())
        keys = range(len(actual))
    else:
        yield path, actual, expected
        return
    for key in keys:
        yield from _items(actual[key], expected[key], f"{path}[{key!r}]")


def _has_rows(value: Any) -> bool:
    """Whether an index gives a row. A DataFrame's gives a column, and a matrix's another matrix."""
    is_array = _chunks.is_tensor(value) or type(value).__name__ in ("ndarray", "MaskedArray")
    return isinstance(value, list | tuple) or (is_array and value.ndim > 0)


def _is_a_list_of_arrays(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        _chunks.is_tensor(each)
        or getattr(each, "ndim", 0)
        or isinstance(each, Mapping)
        or _is_a_list_of_arrays(each)
        for each in value
    )


def _assert_close(
    actual: Any,
    expected: Any,
    rtol: float | None,
    atol: float | None,
    *,
    equal_nan: bool,
    check_dtype: bool,
    spreads: bool,
) -> None:
    __tracebackhide__ = True
    actual, expected = _chunks.as_array(actual), _chunks.as_array(expected)
    rtol, atol = _tolerances(actual, expected, rtol, atol)
    if not (_chunks.is_tensor(actual) and _chunks.is_tensor(expected)):
        if spreads:
            actual, expected = _spread_scalar(actual, expected), _spread_scalar(expected, actual)
    elif check_dtype and actual.dtype != expected.dtype:
        raise AssertionError(
            f"The dtypes differ: actual is {actual.dtype}, expected is {expected.dtype}. "
            "Pass check_dtype=False to compare the values."
        )
    shape = tuple(actual.shape)
    if shape != tuple(expected.shape):
        raise AssertionError(f"The shapes differ: actual is {shape}, expected is {tuple(expected.shape)}.")
    if mismatches := _describe_mismatches(actual, expected, rtol, atol, equal_nan=equal_nan):
        raise AssertionError(mismatches)


def pcc(a: Any, b: Any) -> float:
    """The Pearson correlation of all the elements of `a` and `b`, computed in float64.

    As with `numpy.corrcoef`, it is NaN where an input is empty or constant, or holds NaN or infinity.
    For complex input it is the real part of the coefficient.
    """
    moments = _Moments()
    with _quiet_numpy():
        for _, x, y in _chunks.pairs(*_aligned(a, b, ValueError)):
            moments.add(_chunks.widened(x), _chunks.widened(y))
    return moments.correlation()


@dataclass(frozen=True)
class Stats:
    """How two arrays differ. The first three fields cover the places where both are finite."""

    pcc: float  # NaN where it is undefined
    max_abs: float  # of |actual - expected|
    max_rel: float  # of that over |expected|; infinite where only `expected` is zero
    nonfinite_mismatches: int  # places with a NaN or an infinity that the other array does not have


def stats(actual: Any, expected: Any) -> Stats:
    """How far `actual` is from `expected`, from one pass over both."""
    return _measure(*_aligned(actual, expected, ValueError))[0]


def assert_pcc(
    actual: Any, expected: Any, minimum: float = 0.99, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Asserts that the Pearson correlation is at least `minimum`.

    Places where both hold the same NaN or infinity are left out, and any other such value fails. Where the
    correlation is undefined, as for a constant or one element, the verdict is `assert_close`'s, with `rtol`
    and `atol`.
    """
    __tracebackhide__ = True
    if not -1 <= minimum <= 1:
        raise ValueError(f"a correlation is between -1 and 1: got minimum={minimum}")
    actual, expected = _aligned(actual, expected, AssertionError)
    rtol, atol = _tolerances(actual, expected, rtol, atol)
    found, first_nonfinite = _measure(actual, expected)
    if found.nonfinite_mismatches:
        raise AssertionError(
            f"{found.nonfinite_mismatches:,} of {math.prod(actual.shape):,} elements are a NaN or an infinity "
            f"that the other array does not have.\nFirst mismatch {first_nonfinite}"
        )
    if math.isnan(found.pcc):
        if mismatches := _describe_mismatches(actual, expected, rtol, atol, equal_nan=True):
            raise AssertionError(
                f"An input is constant, so there is no correlation, and the values are compared.\n{mismatches}"
            )
    elif found.pcc < minimum:
        raise AssertionError(
            f"The correlation is {found.pcc!r}, below the minimum of {minimum}.\n"
            f"Greatest difference {found.max_abs:g}, greatest relative difference {found.max_rel:g}"
        )


def _aligned(a: Any, b: Any, error: type[Exception]) -> tuple[Any, Any]:
    """Both as arrays of one shape. Axes of length 1 may differ."""
    __tracebackhide__ = True
    a, b = _chunks.as_array(a), _chunks.as_array(b)
    if any(getattr(array, "mask", None) is not None for array in (a, b)):
        raise TypeError("a correlation does not take masked arrays: use .filled() or .compressed()")
    if tuple(a.shape) == tuple(b.shape):
        return a, b
    if [size for size in a.shape if size != 1] != [size for size in b.shape if size != 1]:
        raise error(f"the shapes differ: {tuple(a.shape)} and {tuple(b.shape)}")
    return a.squeeze(), b.squeeze()


def _measure(actual: Any, expected: Any) -> tuple[Stats, str]:
    """The figures, and the first of the mismatches that are not finite."""
    moments, max_abs, max_rel, nonfinite, first = _Moments(), 0.0, 0.0, 0, ""
    with _quiet_numpy():
        for index, x, y in _chunks.pairs(actual, expected):
            x, y = _chunks.widened(x), _chunks.widened(y)
            finite = (x - x == 0) & (y - y == 0)
            if not finite.all():
                wrong = ~(finite | (x == y) | ((x != x) & (y != y)))
                nonfinite += int(wrong.sum())
                if nonfinite and not first:
                    first = _element(index, tuple(actual.shape), x, y, _first_true(wrong))
                x, y = x[finite], y[finite]
            if len(x):
                difference = abs(x - y)
                relative = difference / (abs(y) + (difference == 0))  # two zeros would give 0 / 0
                max_abs, max_rel = max(max_abs, float(difference.max())), max(max_rel, float(relative.max()))
                moments.add(x, y)
    return Stats(moments.correlation(), max_abs, max_rel, nonfinite), first


def _quiet_numpy() -> contextlib.AbstractContextManager[Any]:
    """NaN and infinity are results here; a warning about them would fail a suite run with -W error."""
    numpy = sys.modules.get("numpy")
    return contextlib.nullcontext() if numpy is None else numpy.errstate(all="ignore")


def _tolerances(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> tuple[float, float]:
    default_rtol, default_atol = _default_tolerances(actual, expected)
    rtol = default_rtol if rtol is None else rtol
    atol = default_atol if atol is None else atol
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol must not be negative or NaN: got rtol={rtol}, atol={atol}")
    return rtol, atol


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


def _describe_mismatches(
    actual: Any, expected: Any, rtol: float, atol: float, *, equal_nan: bool
) -> str | None:
    mismatches = _Mismatches(tuple(actual.shape))
    with _quiet_numpy():
        for index, x, y in _chunks.pairs(actual, expected):
            close = _isclose(x, y, rtol=rtol, atol=atol, equal_nan=equal_nan)
            if not close.all():
                mismatches.add(index, x, y, close)
    return mismatches.describe(rtol, atol) if mismatches.count else None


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
        wrong = ~close.reshape(-1)
        self.count += int(wrong.sum())
        self.first = self.first or _element(index, self.shape, x, y, _first_true(wrong))
        self.nans += int((wrong & ((x != x) | (y != y)).reshape(-1)).sum())
        difference = abs(_chunks.widened(x) - _chunks.widened(y))
        difference[~wrong | (difference != difference)] = 0
        offset = int(difference.argmax())
        if float(difference[offset]) > self.greatest:
            self.greatest, self.worst = float(difference[offset]), _element(index, self.shape, x, y, offset)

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


def _first_true(flags: Any) -> int:
    return int((flags * 1).argmax())  # torch has no argmax of booleans


def _element(index: _chunks.Index, shape: tuple[int, ...], x: Any, y: Any, offset: int) -> str:
    at = _chunks.position(index, shape, offset)
    return f"at {at}: actual {x.reshape(-1)[offset].item()}, expected {y.reshape(-1)[offset].item()}"


@dataclass
class _Variable:
    """One input's running sums, in units of a power of two in which its squares neither overflow nor vanish."""

    largest: float = 0.0
    scale: float = 1.0
    origin: complex | None = None
    mean: complex = 0
    squares: float = 0.0

    def rescale(self, chunk: Any) -> float:
        """Makes room for the chunk's values, and returns the factor by which the sums changed."""
        self.largest = max(self.largest, float(abs(chunk).max()))
        scale = math.ldexp(1.0, min(-math.frexp(self.largest)[1], _LARGEST_EXPONENT))
        factor, self.scale = scale / self.scale, scale
        self.mean *= factor
        self.squares = self.squares * factor * factor
        return factor

    def add(self, chunk: Any, share: float, weight: float) -> complex:
        """Centres the chunk in place, and returns how far its mean lies from the mean so far."""
        # Measuring from the first element makes a constant input exactly zero, whatever its mean rounds to.
        if self.origin is None:
            self.origin = chunk[0].item()
        chunk *= self.scale
        chunk -= self.origin * self.scale
        mean: complex = chunk.mean().item()
        chunk -= mean
        step = mean - self.mean
        self.mean += share * step
        self.squares += _product(chunk, chunk, step, step, weight)
        return step


def _product(x: Any, y: Any, step_x: complex, step_y: complex, weight: float) -> float:
    """What two centred chunks, and the steps of their means, add to the sum of products."""
    return float(((x * y.conj()).sum().item() + weight * step_x * step_y.conjugate()).real)


@dataclass
class _Moments:
    """Sums about the mean, merged chunk by chunk. Raw sums of squares cancel where the mean is large."""

    x: _Variable = field(default_factory=_Variable)
    y: _Variable = field(default_factory=_Variable)
    count: int = 0
    products: float = 0.0

    def add(self, x: Any, y: Any) -> None:
        """Overwrites its arguments."""
        self.products = self.products * self.x.rescale(x) * self.y.rescale(y)
        share = len(x) / (self.count + len(x))
        weight = self.count * share
        step_x, step_y = self.x.add(x, share, weight), self.y.add(y, share, weight)
        self.products += _product(x, y, step_x, step_y, weight)
        self.count += len(x)

    def correlation(self) -> float:
        xx, yy, xy = self.x.squares, self.y.squares, self.products
        if not (xx > 0 and yy > 0 and math.isfinite(xx + yy + xy)):
            return math.nan
        return max(-1.0, min(1.0, xy / math.sqrt(xx * yy)))
