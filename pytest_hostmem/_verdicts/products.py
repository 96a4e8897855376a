"""Fits bytes to one product of a sweep's parameters."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._model.frozen import frozen
from . import thresholds

DTYPE = "nbytes(1,"  # the prefix of a factor that is an element's size


class Point(NamedTuple):
    factors: Mapping[str, float]
    bytes: float


class Term(NamedTuple):
    """(offset + factor) ** power. The offset is for models such as (1 + num_devices) * size."""

    factor: str
    power: int = 1
    offset: int = 0

    @property
    def is_label(self) -> bool:
        """Whether it is a label such as (op == 'sort'), which a case has as a factor only where it is true."""
        return self.factor.startswith("(")

    @property
    def complexity(self) -> float:
        return 1 + 1.2 * (self.power - 1) + 0.6 * bool(self.offset) + 0.1 * self.factor.endswith("]")


Terms = tuple[Term, ...]


class Product(NamedTuple):
    slope: float
    terms: Terms

    def at(self, factors: Mapping[str, float]) -> float:
        return self.slope * size_of(self.terms, factors)


@frozen
class Fit:
    products: tuple[Product, ...]
    intercept: float
    error: float

    def predict(self, factors: Mapping[str, float]) -> float:
        return self.intercept + sum(product.at(factors) for product in self.products)

    @property
    def terms(self) -> Terms:
        return tuple(dict.fromkeys(term for product in self.products for term in product.terms))

    @property
    def score(self) -> float:
        """Lower is better. A longer formula must be clearly more exact to win."""
        complexity = sum(term.complexity for term in self.terms) + len(self.products) - 1
        cost = math.pow(thresholds.FIT_TERM_COST, complexity + 0.5 * bool(self.intercept))
        return (self.error + thresholds.FIT_ERROR_FLOOR) * cost


def size_of(terms: Sequence[Term], factors: Mapping[str, float]) -> float:
    return math.prod((term.offset + factors.get(term.factor, 0)) ** term.power for term in terms)


def parameter_of(factor: str) -> str:
    return str(re.findall(r"[^\W\d]\w*", factor.removeprefix("nbytes(").removeprefix("(not "))[0])


def options_for(points: Sequence[Point]) -> dict[str, list[Term]]:
    """The terms that each factor could give, if it varies."""
    options = {}
    for name in points[0].factors:
        values = [point.factors.get(name, 0) for point in points]
        if min(values) > 0 and len(set(values)) > 1:
            is_count = max(values) <= thresholds.FIT_LARGEST_COUNT and not name.startswith(DTYPE)
            powers = (1,) if name.startswith(DTYPE) else (1, 2, 3)
            offsets = (1, 2, 3) if is_count else ()
            options[name] = [*(Term(name, power) for power in powers), *(Term(name, 1, k) for k in offsets)]
    return dict(itertools.islice(options.items(), thresholds.FIT_MOST_FACTORS))


def best_product(points: Sequence[Point], options: Mapping[str, list[Term]], accuracy: int) -> Fit:
    """Hill-climbs from the constant, one changed term at a time. Seeds and axes never help, so they stay out."""
    best, tried = _line((), points, accuracy), {frozenset[Term]()}
    while True:
        rivals = [best]
        for terms in _neighbours(best.terms, options):
            if frozenset(terms) not in tried and not overlap(terms):
                tried.add(frozenset(terms))
                rivals.append(_line(terms, points, accuracy))
        if (rival := min(rivals, key=lambda fit: fit.score)) is best:
            return best
        best = rival


def overlap(terms: Terms) -> bool:
    """Whether the terms multiply a shape's size by one of its own extents, which would hide a square."""
    wholes = {term.factor for term in terms}
    return any(_whole_of(term) in wholes for term in terms)


def _whole_of(extent: Term) -> str:
    return f"nbytes({extent.factor.rpartition('[')[0]}, 1)"


def _neighbours(terms: Terms, options: Mapping[str, list[Term]]) -> Iterator[Terms]:
    for name, choices in options.items():
        others = tuple(term for term in terms if term.factor != name)
        yield others
        yield (*(term for term in others if _whole_of(term) != name), choices[0])
        for choice in choices:
            yield (*others, choice)
            for dropped in others:
                yield (*(term for term in others if term is not dropped), choice)
    unused = [choices[0] for name, choices in options.items() if all(term.factor != name for term in terms)]
    for pair in itertools.combinations(unused, 2):  # rows and columns may help only together
        yield (*terms, *pair)


def _line(terms: Terms, cases: Sequence[Point], accuracy: int) -> Fit:
    """Fits a line with medians throughout, so that an outlier cannot pull it towards itself."""
    points = sorted((size_of(terms, case.factors), case.bytes) for case in cases)
    visible = [point for point in points if point[1] >= accuracy] or points
    lines = [(statistics.median_low(peak / size for size, peak in visible), 0.0)]
    half = len(points) // 2
    slopes = [
        (b[1] - a[1]) / (b[0] - a[0]) for a, b in zip(points, points[half:], strict=False) if b[0] > a[0]
    ]
    if slopes and (slope := statistics.median(slopes)) > 0:
        intercept = statistics.median(peak - slope * size for size, peak in points)
        if intercept >= accuracy / 2:
            lines.append((slope, intercept))
    fits = (
        Fit((Product(a, terms),), b, error_of([(peak, a * size + b) for size, peak in points], accuracy))
        for a, b in lines
    )
    return min(fits, key=lambda fit: fit.score)


def miss(measured: float, predicted: float, accuracy: int) -> float:
    return abs(math.log((measured + accuracy) / (predicted + accuracy)))


def spared(count: int) -> int:
    """How many of the worst cases may be outliers: a tenth."""
    return max(count // 10, count >= 5)


def error_of(pairs: Sequence[tuple[float, float]], accuracy: int) -> float:
    """The mean distance on a log scale between what was measured and what is predicted."""
    misses = sorted(miss(measured, predicted, accuracy) for measured, predicted in pairs)
    return statistics.fmean(misses[: len(misses) - spared(len(misses))])
