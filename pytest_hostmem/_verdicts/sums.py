"""Fits bytes to a sum of a few products, such as tensors in the case's dtype beside a float64 copy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from .products import Fit, Point, Product, Terms, error_of, miss, size_of, spared
from .thresholds import FIT_MOST_PRODUCTS

_COLLINEAR = 1e-6  # a column adds only rounding if the others explain all but this share of its square


def best_sum(points: Sequence[Point], candidates: Sequence[Terms], accuracy: int) -> Fit | None:
    """Least squares, once with every case and again without those that fit worst."""
    first = _best(points, points, candidates, accuracy)
    if first is None:
        return None
    ranked = sorted(points, key=lambda point: miss(point.bytes, first.predict(point.factors), accuracy))
    second = _best(ranked[: len(ranked) - spared(len(ranked))], points, candidates, accuracy)
    return min(first, second or first, key=lambda fit: fit.score)


def _best(
    fitted: Sequence[Point], points: Sequence[Point], candidates: Sequence[Terms], accuracy: int
) -> Fit | None:
    # Divided by each peak, so that the errors are relative.
    columns = [[size_of(terms, p.factors) / (p.bytes + accuracy) for p in fitted] for terms in candidates]
    columns.append([point.bytes / (point.bytes + accuracy) for point in fitted])
    gram = [[math.fsum(x * y for x, y in zip(a, b, strict=True)) for b in columns] for a in columns]
    fits = []
    for count in range(1, FIT_MOST_PRODUCTS + 1):
        solved = []
        for chosen in itertools.combinations(range(len(candidates)), count):
            slopes = _solve([[gram[row][column] for column in (*chosen, -1)] for row in chosen])
            if slopes and min(slopes) > 0:
                explained = sum(slope * gram[row][-1] for slope, row in zip(slopes, chosen, strict=True))
                # Among equally exact sums, prefer the one whose products were proposed first.
                solved.append((round(explained / len(fitted), 5), -sum(chosen), slopes, chosen))
        if solved:
            *_, slopes, chosen = max(solved)
            products = [Product(slope, candidates[row]) for slope, row in zip(slopes, chosen, strict=True)]
            fits.append(_as_fit(products, points, accuracy))
    return min(fits, key=lambda fit: fit.score, default=None)


def _as_fit(products: Sequence[Product], points: Sequence[Point], accuracy: int) -> Fit:
    varying = tuple(product for product in products if product.terms) or tuple(products)
    intercept = sum(product.slope for product in products if product not in varying)
    pairs = [(point.bytes, sum(product.at(point.factors) for product in products)) for point in points]
    return Fit(varying, intercept, error_of(pairs, accuracy))


def _solve(rows: list[list[float]]) -> list[float] | None:
    """The normal equations, by elimination. They are symmetric and positive, so no row needs swapping."""
    diagonal = [row[index] for index, row in enumerate(rows)]
    for index, pivot in enumerate(rows):
        if pivot[index] <= _COLLINEAR * diagonal[index]:
            return None
        for row in rows:
            if row is not pivot:
                share = row[index] / pivot[index]
                row[:] = [value - share * above for value, above in zip(row, pivot, strict=True)]
    return [row[-1] / row[index] for index, row in enumerate(rows)]
