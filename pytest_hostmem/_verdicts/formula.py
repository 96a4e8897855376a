"""A fitted model as a person would write it: `2 * nbytes(shape, dtype)`, and not `8 * nbytes(shape, 1)`."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

from .._model.accuracy import PEAK_ACCURACY
from .._model.budgets import PARAM
from .._model.records import TestRecord
from .._model.sizes import MiB, format_size
from .._nbytes import item_size
from . import thresholds
from .fitting import SweepFit
from .products import DTYPE, Product, Term, parameter_of

_ITEM_SIZES = (2, 4, 8, 16)
_DTYPE_NAME = re.compile(r"\b(?:b?float|u?int|complex)\d+\b")
_SHAPE = re.compile(r"nbytes\((?!1,)(.*), 1\)")
_COPIES = range(1, 65)  # a larger multiple of one tensor is a constant extent, and says nothing of its dtype
_TOLERANCE_STEP = 0.25


def plain_expression(terms: Sequence[Term]) -> str:
    """The product of the terms, and nothing else."""
    ordered = sorted(
        terms, key=lambda term: (term.factor.startswith(DTYPE), term.factor.startswith("nbytes"))
    )
    return re.sub(r", 1\) \* nbytes\(1, ", ", ", " * ".join(map(_term, ordered)))


def _term(term: Term) -> str:
    base = f"({term.offset} + {term.factor})" if term.offset else term.factor
    return base if term.power == 1 else f"{base} ** {term.power}"


def expression(found: SweepFit, cases: Sequence[TestRecord]) -> tuple[str, list[str]]:
    """The model as an expression in bytes, and the parameters that it needs."""
    largest = max(cases, key=found.predict)
    constants = {
        name: value
        for name, value in largest.factors.items()
        if all(c.factors.get(name) == value for c in cases)
    }
    products = [_with_constants(product, constants, largest) for product in found.fit.products]
    parts = [_product(product, largest) for product in products]
    if whole_mib := round(found.fit.intercept / MiB):
        parts.append(f"{whole_mib} * 2**20")
    used = {parameter_of(term.factor) for product in products for term in product.terms}
    return " + ".join(parts), [name for name in largest.params if name in used] or sorted(used)


def _as_a_model_asks(found: SweepFit, cases: Sequence[TestRecord]) -> tuple[str, list[str]]:
    """The expression with `_param` after each indirect parameter: the fit used that, and not the fixture's value."""
    formula, names = expression(found, cases)
    indirect = {name for case in cases for name in case.indirect}.intersection(names)
    for name in indirect:
        formula = re.sub(rf"""(?<![\w.'"]){name}(?![\w('"])""", name + PARAM, formula)
    return formula, [name + PARAM * (name in indirect) for name in names]


def marker(found: SweepFit, cases: Sequence[TestRecord]) -> str:
    """A marker to paste, which holds for every one of these cases."""
    if found.fit.terms:
        formula, names = _as_a_model_asks(found, cases)
        expected = f"lambda {', '.join(names)}: {formula}"
    else:
        expected = f'"{format_size(found.predict(cases[0]))}"'
    needed = max(
        (peak - thresholds.SLACK) / max(found.predict(case), 1)
        for case, peak in zip(cases, _with_the_worst_holes(found, cases), strict=True)
    )
    tolerance = _TOLERANCE_STEP * math.ceil((needed * (1 + thresholds.FIT_ROUNDING) - 1) / _TOLERANCE_STEP)
    written = f"{tolerance:g}" if tolerance <= 1 else f'"{tolerance:.0%}"'
    wider = f", tolerance={written}" if tolerance > thresholds.TOLERANCE else ""
    return f"@pytest.mark.hostmem(expected={expected}{wider})"


def _with_the_worst_holes(found: SweepFit, cases: Sequence[TestRecord]) -> list[int]:
    """The peaks that a budget must allow, with the heap's holes. If any case has holes, any can have many more."""
    peaks = [(case.peak or 0, found.peak(case)) for case in cases]
    if all(peak - live < PEAK_ACCURACY for peak, live in peaks):
        return [peak for peak, _ in peaks]
    return [max(peak + (peak - live), thresholds.FRAGMENTED_RATIO * live) for peak, live in peaks]


def gpu_marker(found: SweepFit, cases: Sequence[TestRecord]) -> str:
    """A marker for the GPU. The `gpu` budget has neither tolerance nor slack, so both are written out."""
    factor = 1 + thresholds.TOLERANCE
    beyond = max((case.peak or 0) - factor * found.predict(case) for case in cases)
    slack = math.ceil((max(beyond, 0) + thresholds.GPU_POOL_SEGMENT) / MiB)
    if not found.fit.terms:
        return f'@pytest.mark.hostmem(gpu="{math.ceil(factor * found.predict(cases[0]) / MiB) + slack} MiB")'
    formula, names = _as_a_model_asks(found, cases)
    return f"@pytest.mark.hostmem(gpu=lambda {', '.join(names)}: {factor:g} * ({formula}) + {slack} * 2**20)"


def _with_constants(product: Product, constants: dict[str, float], case: TestRecord) -> Product:
    """Moves a dtype or an extent that all cases share out of the fitted slope, and into a term with its name."""
    slope, terms = product
    code = " ".join(site.code or "" for site in case.sites)
    for name, value in sorted(constants.items(), key=lambda pair: -pair[1]):
        if name.startswith(DTYPE):
            belongs = value >= 1 and not any(
                term.factor.startswith(DTYPE) or _is_array(term) for term in terms
            )
        elif _SHAPE.fullmatch(name):
            belongs = not any(_SHAPE.fullmatch(term.factor) or _is_array(term) for term in terms)
        else:
            belongs = value > thresholds.FIT_LARGEST_COUNT and bool(
                re.search(rf"\b{re.escape(name)}(?!\w)", code)
            )
        if belongs and terms and slope >= (1 - thresholds.FIT_ROUNDING) * value > 0:
            slope, terms = slope / value, (*terms, Term(name))
    return Product(slope, terms)


def _is_array(term: Term) -> bool:
    return term.factor.startswith("nbytes(") and "," not in term.factor


def _product(product: Product, case: TestRecord) -> str:
    slope, terms = product
    dtypes = [term for term in terms if term.factor.startswith(DTYPE)][:1]
    extents = [term for term in terms if _SHAPE.fullmatch(term.factor) and term.power == 1][-1:]
    extents = extents or [term for term in terms if _is_extent(term, case)]
    dtype = dtypes[0].factor.removeprefix(DTYPE)[1:-1] if dtypes else None
    if extents and not dtype and (seen := _dtype_in_sites(product, extents, case)):
        dtype, slope = seen[0], slope / seen[1]
    if dtypes and len(terms) == 1:
        return f"nbytes({_scale(slope).removesuffix(' * ') or 1}, {dtype})"
    if not extents or not dtype:
        return _scale(slope) + plain_expression(terms)
    shape = _SHAPE.fullmatch(extents[0].factor)
    names = [shape[1]] if shape and len(extents) == 1 else [t.factor for t in extents for _ in range(t.power)]
    size = f"nbytes({names[0] if len(names) == 1 else '(' + ', '.join(names) + ')'}, {dtype})"
    rest = plain_expression([term for term in terms if term not in (*dtypes, *extents)])
    return _scale(slope) + (f"{rest} * {size}" if rest else size)


def _is_extent(term: Term, case: TestRecord) -> bool:
    is_label = term.is_label or type(case.params.get(term.factor)) is bool
    return (
        not is_label
        and not term.factor.startswith("nbytes(")
        and not term.offset
        and type(case.factors.get(term.factor)) is int
    )


def _dtype_in_sites(product: Product, extents: Sequence[Term], case: TestRecord) -> tuple[str, float] | None:
    """How to write the dtype of this product's tensors, and its size, as their blocks or their code show it."""
    elements = Product(1, tuple(extents)).at(case.factors)
    seen: Counter[tuple[str, float]] = Counter()
    for site in case.sites:
        named = {item_size(name) or 0: f'"{name}"' for name in _DTYPE_NAME.findall(site.code or "")}
        sizes = {blocks.size / elements for part in site.beneath for blocks in part.blocks}
        for size in sizes.intersection(_ITEM_SIZES) | named.keys():
            seen[named.get(size, f"{size:g}"), size] += site.bytes
    ranked = [(name, size) for (name, size), _ in seen.most_common() if size]
    whole = (each for each in ranked if _rounded(product.slope / each[1]) in _COPIES)
    return next(whole, None)


def _scale(slope: float) -> str:
    in_mib = slope >= MiB / 4
    number = _rounded(slope / (MiB if in_mib else 1))
    return f"{number:.12g} * " * (number != 1) + "2**20 * " * in_mib


def _rounded(slope: float) -> float:
    for simple in (2.0 ** round(math.log2(slope)), round(slope), float(f"{slope:.2g}")):
        if abs(simple - slope) <= thresholds.FIT_ROUNDING * slope:
            return simple
    return float(f"{slope:.3g}")
