"""Finds a case that needs many times what its siblings do. That takes no model, so a few siblings are enough."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from .._leaks.warmup import IMPORTS
from .._model.accuracy import PEAK_ACCURACY
from .._model.kinds import Kind
from .._model.place import first_place
from .._model.records import TestRecord
from .peaks import inputs_of, site_key, steady_peak
from .products import Term, parameter_of
from .thresholds import BLOW_UP_RATIO, BLOW_UP_SHARE, BLOW_UP_SIBLINGS, OUTLIER_BYTES, UNMODELLED_RATIO
from .verdict import Outlier, Verdict

Cases = Sequence[TestRecord]


def blow_ups(cases: Cases) -> list[Verdict]:
    """The outliers by their own peaks, or else with their children's, unless a budget speaks for those."""
    found = _blow_ups(cases)
    if found or not any(case.child_sites for case in cases) or any("children" in c.budgets for c in cases):
        return found
    return [replace(each, memory="children") for each in _blow_ups(list(map(_with_its_children, cases)))]


def _with_its_children(case: TestRecord) -> TestRecord:
    """The case as if it had run its children's lines itself, as a sibling may. Starting a process is no blow-up."""
    sites = [site for site in case.child_sites or () if site.place]
    size = sum(site.bytes for site in sites)
    return replace(
        case,
        peak=(case.peak or 0) + size,
        live_peak=None if case.live_peak is None else case.live_peak + size,
        retained=(case.retained or 0) + (max(min(case.kept.children, size), 0) if case.kept else 0),
        sites=tuple(sorted([*case.sites, *sites], key=lambda site: -site.bytes)),
    )


def _blow_ups(cases: Cases) -> list[Verdict]:
    """The outliers among all cases, and among those of one size. Each operation is reported once, at its largest."""
    if all((case.peak or 0) < OUTLIER_BYTES for case in cases):
        return []
    by_size: dict[object, list[TestRecord]] = defaultdict(list)
    for case in cases:
        by_size[frozenset(_sizes(case).items())].append(case)
    found = [each for group in (cases, *by_size.values()) for each in _far_above_the_rest(group)]
    worst: dict[object, Outlier] = {}
    for each in sorted(found, key=lambda each: -_need(each.test)):
        sized = set(map(parameter_of, _sizes(each.test)))
        labels = repr([value for name, value in each.test.params.items() if name not in sized])
        worst.setdefault((labels, first_place(each.test.sites)), each)
    return list(map(_verdict, worst.values()))


def _verdict(outlier: Outlier) -> Verdict:
    test = outlier.test
    return Verdict(
        Kind.OUTLIER, test.nodeid, test.peak, outlier, site=first_place(test.sites), worker=test.worker
    )


def _need(case: TestRecord, usually_kept: int = 0) -> int:
    """The case's peak without what it kept, since the first case that fills a cache does so for the others too.

    The case that empties that cache keeps nothing, although it has made the same as the others.
    """
    return max((steady_peak(case) or case.peak or 0) - max(case.retained or 0, usually_kept), 0)


def _sizes(case: TestRecord) -> dict[str, float]:
    return {name: value for name, value in case.factors.items() if not Term(name).is_label}


def _far_above_the_rest(cases: Cases) -> Iterator[Outlier]:
    need = partial(_need, usually_kept=statistics.median_low([case.retained or 0 for case in cases] or [0]))
    ranked = sorted(cases, key=need)
    fewest = max(BLOW_UP_SIBLINGS, math.ceil((1 - BLOW_UP_SHARE) * len(ranked)))
    for count in range(fewest, len(ranked)):
        usual = need(ranked[count - 1])
        if need(ranked[count]) >= max(BLOW_UP_RATIO * usual, usual + OUTLIER_BYTES):
            siblings = ranked[:count]
            for case in ranked[count:]:
                is_explained = _is_larger(case, siblings) or _has_larger_inputs(case, siblings)
                if not (is_explained or _is_a_first_use(case)):
                    yield Outlier(case, usual, count)
            return


def _is_larger(case: TestRecord, siblings: Cases) -> bool:
    """Whether the case is larger than its siblings in one size, or in a product such as rows × columns."""
    sizes = _sizes(case)
    extents = [name for name, value in sizes.items() if value > 1 and not name.endswith("]")]
    for names in [*([name] for name in sizes), extents]:
        most = max(math.prod(other.factors.get(name, 0) for name in names) for other in siblings)
        if math.prod(sizes[name] for name in names) > UNMODELLED_RATIO * most > 0:
            return True
    return False


def _has_larger_inputs(case: TestRecord, siblings: Cases) -> bool:
    """Whether larger inputs explain the case, since a parameter's name can stand for a size.

    Inputs from a line at which the siblings make none do not count.
    """
    lines = {site_key(site) for each in siblings for site in each.sites if site.category == "input"}
    if lines and not any(site_key(site) in lines for site in case.sites):
        return False
    inputs, usual = inputs_of(case), max(map(inputs_of, siblings))
    if not usual:
        return BLOW_UP_RATIO * inputs >= _need(case)
    return inputs > UNMODELLED_RATIO * usual


def _is_a_first_use(case: TestRecord) -> bool:
    """Whether warm-up explains the case. Compiling a kernel briefly takes far more than the warm-up that it leaves."""
    return sum(size for name, size in case.warmup_parts.items() if name != IMPORTS) >= PEAK_ACCURACY
