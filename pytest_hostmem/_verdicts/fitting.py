"""Fits a sweep's peaks to a product of its parameters, or says that nothing fits."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._model.accuracy import PEAK_ACCURACY
from .._model.frozen import frozen
from .._model.records import TestRecord
from .._model.sizes import MiB
from . import thresholds


class Term(NamedTuple):
    """(offset + factor) ** power. The offset is for models such as (1 + num_devices) * size."""

    factor: str
    power: int = 1
    offset: int = 0

    @property
    def complexity(self) -> float:
        return 1 + 1.2 * (self.power - 1) + 0.6 * bool(self.offset) + 0.1 * self.factor.endswith("]")


def size_of(terms: Sequence[Term], factors: Mapping[str, float]) -> float:
    return math.prod((term.offset + factors[term.factor]) ** term.power for term in terms)


@frozen
class Fit:
    terms: tuple[Term, ...]
    slope: float
    intercept: float
    error: float

    def predict(self, case: TestRecord) -> float:
        return self.intercept + self.slope * size_of(self.terms, case.factors)

    def fits(self, case: TestRecord) -> bool:
        predicted = self.predict(case)
        return abs((case.peak or 0) - predicted) <= max(thresholds.FIT_TOLERANCE * predicted, PEAK_ACCURACY)


def fit(cases: Sequence[TestRecord]) -> Fit | None:
    """Climbs from the constant model, one changed term at a time. Seeds and axes never help, so they stay out."""
    if (
        len(cases) < thresholds.FIT_FEWEST_CASES
        or max(case.peak or 0 for case in cases) < thresholds.FIT_SMALLEST_PEAK
    ):
        return None
    by_peak = sorted(cases, key=lambda case: (case.peak or 0, case.nodeid))
    by_peak = (
        [case for case in by_peak if (case.peak or 0) >= thresholds.FIT_SMALLEST_CASE]
        if len(cases) > thresholds.FIT_MOST_CASES
        else by_peak
    )
    sample = by_peak[:: math.ceil(len(by_peak) / thresholds.FIT_MOST_CASES)]
    options = _options(cases)
    best = _line((), sample)
    while True:
        rival = min(
            (_line(terms, sample) for terms in _neighbours(best.terms, options) if not _overlap(terms)),
            key=_score,
            default=best,
        )
        if _score(rival) >= _score(best):
            break
        best = rival
    return best if _is_good(best, cases) else None


def _overlap(terms: tuple[Term, ...]) -> bool:
    """A shape's size times one of its own extents would hide a square."""
    wholes = {term.factor for term in terms}
    return any(f"nbytes({term.factor.rpartition('[')[0]}, 1)" in wholes for term in terms)


def _score(candidate: Fit) -> float:
    complexity = sum(term.complexity for term in candidate.terms) + 0.5 * bool(candidate.intercept)
    return (candidate.error + thresholds.FIT_ERROR_FLOOR) * math.pow(thresholds.FIT_TERM_COST, complexity)


def _options(cases: Sequence[TestRecord]) -> dict[str, list[Term]]:
    options = {}
    for name in cases[0].factors:
        values = [case.factors.get(name, 0) for case in cases]
        if min(values) > 0 and len(set(values)) > 1:
            is_count = max(values) <= thresholds.FIT_LARGEST_COUNT and not name.startswith("nbytes(1,")
            powers = (1,) if name.startswith("nbytes(1,") else (1, 2, 3)
            offsets = (1, 2, 3) if is_count else ()
            options[name] = [*(Term(name, power) for power in powers), *(Term(name, 1, k) for k in offsets)]
    return dict(itertools.islice(options.items(), thresholds.FIT_MOST_FACTORS))


def _neighbours(terms: tuple[Term, ...], options: dict[str, list[Term]]) -> Iterator[tuple[Term, ...]]:
    for name, choices in options.items():
        others = tuple(term for term in terms if term.factor != name)
        yield others
        for choice in choices:
            yield (*others, choice)
            for dropped in others:
                yield (*(term for term in others if term is not dropped), choice)
    unused = [choices[0] for name, choices in options.items() if all(term.factor != name for term in terms)]
    for pair in itertools.combinations(unused, 2):  # rows and columns may help only together
        yield (*terms, *pair)


def _line(terms: tuple[Term, ...], cases: Sequence[TestRecord]) -> Fit:
    """Medians throughout, so that an outlier cannot pull the line towards itself."""
    points = sorted((size_of(terms, case.factors), float(case.peak or 0)) for case in cases)
    visible = [point for point in points if point[1] >= PEAK_ACCURACY] or points
    lines = [(statistics.median_low(peak / size for size, peak in visible), 0.0)]
    half = len(points) // 2
    slopes = [
        (b[1] - a[1]) / (b[0] - a[0]) for a, b in zip(points, points[half:], strict=False) if b[0] > a[0]
    ]
    if slopes and (slope := statistics.median(slopes)) > 0:
        intercept = statistics.median(peak - slope * size for size, peak in points)
        if intercept >= PEAK_ACCURACY / 2:
            lines.append((slope, intercept))
    return min((Fit(terms, *line, _error(points, *line)) for line in lines), key=_score)


def _error(points: list[tuple[float, float]], slope: float, intercept: float) -> float:
    """The mean distance on a log scale, without the worst tenth."""
    misses = sorted(
        abs(math.log((peak + PEAK_ACCURACY) / (intercept + slope * size + PEAK_ACCURACY)))
        for size, peak in points
    )
    spared = max(len(misses) // 10, len(misses) >= 5)
    return statistics.fmean(misses[: len(misses) - spared])


def _is_good(candidate: Fit, cases: Sequence[TestRecord]) -> bool:
    telling = [case for case in cases if max(case.peak or 0, candidate.predict(case)) >= PEAK_ACCURACY]
    agreeing = [case for case in telling if candidate.fits(case)]
    unknowns = len(candidate.terms) + bool(candidate.intercept)
    if len(agreeing) < max(thresholds.FIT_AGREEMENT * len(telling), unknowns + 2, thresholds.FEWEST_CASES):
        return False
    if not candidate.terms:
        return len(agreeing) >= thresholds.FIT_FEWEST_CASES
    predictions = {round(candidate.predict(case) / MiB) for case in agreeing}
    return len(predictions) >= min(3, len(agreeing) // 2 + 1) and max(
        predictions
    ) >= thresholds.FIT_RANGE * min(predictions)
