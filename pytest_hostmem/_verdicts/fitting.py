"""Fits a sweep's peaks to its parameters, or says why nothing fits."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from .._model.accuracy import PEAK_ACCURACY, SMALLEST_PEAK
from .._model.frozen import frozen
from .._model.records import TestRecord
from . import thresholds
from .peaks import by_code, steady_peak
from .products import (
    DTYPE,
    Fit,
    Point,
    Product,
    Term,
    Terms,
    best_product,
    miss,
    options_for,
    overlap,
    parameter_of,
)
from .sums import best_sum
from .verdict import NoModel


@frozen
class SweepFit:
    fit: Fit
    accuracy: int
    is_live: bool  # every case has a live peak, and those were fitted
    is_ceiling: bool = False  # it lies above the cases, and predicts none

    def peak(self, case: TestRecord) -> int:
        return (steady_peak(case) if self.is_live else case.peak) or 0

    def predict(self, case: TestRecord) -> float:
        return self.fit.predict(factors_of(case))

    def agrees_with(self, case: TestRecord) -> bool:
        predicted = self.predict(case)
        return abs(self.peak(case) - predicted) <= max(thresholds.FIT_TOLERANCE * predicted, self.accuracy)


def factors_of(case: TestRecord) -> Mapping[str, float]:
    """The case's factors, plus a factor of 1 for the value of each of its flags."""
    flags = {name if on else f"(not {name})": 1 for name, on in case.params.items() if type(on) is bool}
    return case.factors | flags if flags else case.factors


def fit_sweep(cases: Sequence[TestRecord], *, closely: bool = False) -> SweepFit | NoModel:
    """Fits the sweep. With `closely`, only a fit that follows the cases will do, and not a floor or a ceiling."""
    if len(cases) < thresholds.FIT_FEWEST_CASES:
        return NoModel.FEW_CASES
    is_live = all(case.live_peak is not None for case in cases)
    accuracy = thresholds.FIT_LIVE_ACCURACY if is_live else PEAK_ACCURACY
    blank = SweepFit(Fit((), 0, 0), accuracy, is_live)
    if max(map(blank.peak, cases)) < max(thresholds.FIT_SMALLEST_PEAK * accuracy, PEAK_ACCURACY):
        return NoModel.SMALL_PEAKS
    sample = _sample(cases, blank)
    points = [Point(factors_of(case), blank.peak(case)) for case in sample]
    options = options_for([Point(case.factors, 0) for case in cases])
    single = best_product(points, options, accuracy)
    fits, trend = [single], single
    if single.error > thresholds.FIT_ERROR_FLOOR:
        if one_path := _on_one_path(cases, options):
            own = [Point(case.factors, blank.peak(case)) for case in _sample(one_path, blank)]
            trend = best_product(own, options, accuracy) if own else single
        found = [trend.terms, *_of_sites(sample, options, accuracy), single.terms]
        fits += filter(None, [best_sum(points, _candidates(found, options, points), accuracy)])
    constant = best_product(points, {}, accuracy)
    predicted = [trend.predict(point.factors) for point in points]
    if max(predicted) < thresholds.FIT_RANGE * min(predicted):
        trend = constant
    for fit in sorted([*fits, constant], key=lambda fit: fit.score):
        if _is_good(candidate := replace(blank, fit=fit), cases):
            return candidate
    fallback = None if closely else _flat(blank, cases) or _ceiling(replace(blank, fit=trend), cases)
    return fallback or (NoModel.NO_FIT if options else NoModel.NO_SIZES)


def _sample(cases: Sequence[TestRecord], blank: SweepFit) -> list[TestRecord]:
    by_peak = sorted(cases, key=lambda case: (blank.peak(case), case.nodeid))
    if len(cases) > thresholds.FIT_MOST_CASES:
        by_peak = [case for case in by_peak if blank.peak(case) >= SMALLEST_PEAK]
    return by_peak[:: math.ceil(len(by_peak) / thresholds.FIT_MOST_CASES) or 1]


def _on_one_path(cases: Sequence[TestRecord], options: Mapping[str, list[Term]]) -> list[TestRecord]:
    """The largest set of cases that differ only in their sizes.

    It is empty if that is too few cases, or all of them.
    """
    sizes = set(map(parameter_of, options))
    paths: dict[str, list[TestRecord]] = {}
    for case in cases:
        paths.setdefault(
            repr([value for name, value in case.params.items() if name not in sizes]), []
        ).append(case)
    most = max(paths.values(), key=lambda path: (len(path), max(case.peak or 0 for case in path)))
    return most if thresholds.FEWEST_TELLING <= len(most) < len(cases) else []


def _of_sites(
    cases: Sequence[TestRecord], options: Mapping[str, list[Term]], accuracy: int
) -> Iterator[Terms]:
    """Fits each large site by itself, since one line's tensors are one product even where the peak is not."""
    sizes = [by_code([site for site in case.sites if site.file]) for case in cases]
    for key, _ in sum(sizes, Counter()).most_common(thresholds.FIT_MOST_SITES):
        points = [Point(case.factors, own[key]) for case, own in zip(cases, sizes, strict=True) if own[key]]
        if len(points) >= thresholds.FIT_FEWEST_CASES:
            yield best_product(points, options, accuracy).terms


def _candidates(
    found: Sequence[Terms], options: Mapping[str, list[Term]], points: Sequence[Point]
) -> list[Terms]:
    """The products that were found, the constant, and then their nearest relatives."""
    dtypes = [(Term(name),) for name in options if name.startswith(DTYPE)]
    bare = [tuple(t._replace(offset=0) for t in terms if not t.factor.startswith(DTYPE)) for terms in found]
    counts = Counter(name for point in points for name, value in point.factors.items() if value == 1)
    labels = [
        (Term(name),)
        for name, count in counts.items()
        if thresholds.FEWEST_TELLING <= count < len(points)
        and all(p.factors.get(name, 1) == 1 for p in points)
    ]
    shorter = [tuple(term for term in terms if term is not left) for terms in bare for left in terms]
    proposed = [*found, (), *(terms + dtype for terms in bare for dtype in [*dtypes, ()])]
    proposed += [
        tuple(term._replace(offset=1) if term is count else term for term in terms)
        for terms in found
        for count in terms
        if count._replace(offset=1) in options[count.factor]
    ]
    proposed += [terms + label for label in labels for terms in dict.fromkeys((found[0], bare[0]))]
    proposed += [terms + dtype for terms in shorter for dtype in [*dtypes, ()] if terms]
    distinct = dict.fromkeys(tuple(sorted(terms)) for terms in proposed if not overlap(terms))
    return list(distinct)[: thresholds.FIT_MOST_CANDIDATES]


def _telling(found: SweepFit, cases: Sequence[TestRecord]) -> list[TestRecord]:
    return [case for case in cases if max(found.peak(case), found.predict(case)) >= found.accuracy]


def _is_good(found: SweepFit, cases: Sequence[TestRecord]) -> bool:
    fit, telling = found.fit, _telling(found, cases)
    agreeing = [case for case in telling if found.agrees_with(case)]
    unknowns = len(fit.terms) + bool(fit.intercept) + 2 * (len(fit.products) - 1)
    if len(agreeing) < max(thresholds.FIT_AGREEMENT * len(telling), unknowns + 2, thresholds.FEWEST_TELLING):
        return False
    if not fit.terms:
        return len(agreeing) >= thresholds.FIT_FEWEST_CASES
    predictions = {round(4 * found.predict(case) / found.accuracy) for case in agreeing}
    spans = max(predictions) >= thresholds.FIT_RANGE * min(predictions)
    # Beside a large constant, one size that stands out fits any curve.
    shown = {
        size for size in map(found.predict, agreeing) if fit.intercept <= thresholds.FIT_AGREEMENT * size
    }
    return spans and len(shown) > 1 and len(predictions) >= min(3, len(agreeing) // 2 + 1)


def _flat(blank: SweepFit, cases: Sequence[TestRecord]) -> SweepFit | None:
    """A constant model for many cases that need almost nothing, beside a few that stand out."""
    small = [peak for peak in map(blank.peak, cases) if peak < PEAK_ACCURACY]
    if len(small) < max(thresholds.FLAT_FEWEST_CASES, thresholds.FLAT_SHARE * len(cases)):
        return None
    level = max(statistics.median(small), SMALLEST_PEAK)
    return replace(blank, fit=Fit((Product(level, ()),), 0, 0), accuracy=PEAK_ACCURACY)


def _ceiling(nearest: SweepFit, cases: Sequence[TestRecord]) -> SweepFit | None:
    """An upper bound for cases that take different paths through the code, but still follow their size."""
    ratios = sorted(nearest.peak(case) / max(nearest.predict(case), 1) for case in _telling(nearest, cases))
    if len(ratios) < thresholds.FIT_FEWEST_CASES:
        return None
    if ratios[-1] > thresholds.CEILING_SPREAD * ratios[int((1 - thresholds.FIT_AGREEMENT) * len(ratios))]:
        return None
    fit, most = nearest.fit, ratios[-1]
    products = tuple(Product(most * slope, terms) for slope, terms in fit.products)
    return replace(nearest, fit=Fit(products, most * fit.intercept, fit.error), is_ceiling=True)


def fit_to_sizes(cases: Sequence[TestRecord]) -> SweepFit | NoModel:
    """Fits the sweep, and fits again without any parameter that the fit used and that turned out not to be a size.

    A small number need not be one: a norm's order or a mode can move a peak too.
    """
    while isinstance(found := fit_sweep(cases), SweepFit):
        plain = {term.factor for term in found.fit.terms if not term.is_label and "(" not in term.factor}
        if not (others := {name for name in plain if not _is_a_size(name, found, cases)}):
            break
        cases = [
            replace(case, factors={name: value for name, value in case.factors.items() if name not in others})
            for case in cases
        ]
    return found


def _is_a_size(name: str, found: SweepFit, cases: Sequence[TestRecord]) -> bool:
    """Whether the peak follows this parameter at every step, between cases that differ in nothing else."""
    values = [case.factors.get(name, 0) for case in cases]
    if "[" in name or set(values) <= {0, 1} or max(values) > thresholds.FIT_LARGEST_COUNT:
        return True
    alike: dict[str, list[TestRecord]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.factors.get(name, 0)):
        rest = {key: value for key, value in case.params.items() if key != parameter_of(name)}
        if found.predict(case) >= found.accuracy:
            alike[repr(rest)].append(case)
    steps = [
        miss(found.peak(b), found.peak(a) * found.predict(b) / found.predict(a), found.accuracy)
        for own in alike.values()
        for a, b in itertools.pairwise(own)
        if (found.is_ceiling or (found.agrees_with(a) or found.agrees_with(b)))
    ]
    if not steps:
        return not found.is_ceiling
    following = sum(step <= thresholds.FIT_TOLERANCE for step in steps)
    # One outlier spoils the two steps beside it, so a fit that is good needs only most of them.
    return following >= (thresholds.FIT_AGREEMENT if found.is_ceiling else 0.5) * len(steps)
