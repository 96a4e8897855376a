"""What a fitted model says: a case out of line, a cost that outgrows the size, and a marker to paste."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from .._model.accuracy import PEAK_ACCURACY
from .._model.kinds import Kind
from .._model.place import first_place
from .._model.records import LearnedModel, TestRecord
from .._model.sizes import MiB, format_size
from . import thresholds
from .checks import lower_bound
from .fitting import Fit, Term, fit, size_of
from .verdict import Outlier, Scaling, Verdict


def learn(sweep: str, all_cases: Sequence[TestRecord]) -> tuple[LearnedModel | None, list[Verdict]]:
    # With a regrown buffer, a peak depends on which case came before.
    if any(case.expected is not None for case in all_cases) or any(map(_regrew_much, all_cases)):
        return None, []
    cases = [
        case
        for case in all_cases
        if case.peak is not None and not lower_bound(case, "peak") and not case.stack
        if case.outcome in ("passed", "xpassed") or case.over_budget
    ]
    found = fit(cases)
    if found is None:
        return None, []
    sizes = {case.nodeid: size_of(found.terms, case.factors) for case in cases}
    model = LearnedModel(
        sweep, _expression(found.terms) or "1", found.slope, found.intercept, sizes, _marker(found)
    )
    return model, [*_outliers(found, cases, model), *_scaling(sweep, found, cases)]


def _regrew_much(case: TestRecord) -> bool:
    return case.kept is not None and (case.kept.regrown_to or 0) >= 2 * PEAK_ACCURACY


def _parameter(factor: str) -> str:
    return str(re.findall(r"[^\W\d]\w*", factor.removeprefix("nbytes("))[0])


def _expression(terms: Sequence[Term]) -> str:
    parts = []
    for term in sorted(
        terms, key=lambda term: (term.factor.startswith("nbytes(1,"), term.factor.startswith("nbytes"))
    ):
        base = f"({term.offset} + {term.factor})" if term.offset else term.factor
        parts.append(base if term.power == 1 else f"{base} ** {term.power}")
    return re.sub(r", 1\) \* nbytes\(1, ", ", ", " * ".join(parts))


def _rounded(slope: float) -> float:
    for simple in (2.0 ** round(math.log2(slope)), round(slope)):
        if abs(simple - slope) <= thresholds.FIT_ROUNDING * slope:
            return simple
    return float(f"{slope:.2g}")


def _marker(found: Fit) -> str:
    if not found.terms:
        return f'@pytest.mark.hostmem(expected="{format_size(found.slope)}")'
    in_mib = found.slope >= MiB / 4
    slope = _rounded(found.slope / (MiB if in_mib else 1))
    scale = f"{slope:.12g} * " * (slope != 1) + "2**20 * " * in_mib
    constant = f" + {round(found.intercept / MiB)} * 2**20" if found.intercept else ""
    names = ", ".join(dict.fromkeys(_parameter(term.factor) for term in found.terms))
    return f"@pytest.mark.hostmem(expected=lambda {names}: {scale}{_expression(found.terms)}{constant})"


def _outliers(found: Fit, cases: Sequence[TestRecord], model: LearnedModel) -> Iterator[Verdict]:
    for case in cases:
        peak, predicted = case.peak or 0, found.predict(case)
        far_above = max(thresholds.OUTLIER_RATIO * predicted, predicted + thresholds.OUTLIER_BYTES)
        if peak >= far_above and not _is_expected(case, found, cases):
            evidence = Outlier(case, predicted, len(cases) - 1, model.marker)
            yield Verdict(
                Kind.OUTLIER, case.nodeid, peak, evidence, site=first_place(case.sites), worker=case.worker
            )


def _is_expected(case: TestRecord, found: Fit, cases: Sequence[TestRecord]) -> bool:
    """Whether the case's own parameters account for it, such as an operation that always needs more."""
    normal = [other for other in cases if found.fits(other) and found.predict(other) >= PEAK_ACCURACY / 2]
    modelled = {_parameter(term.factor) for term in found.terms if not term.factor.startswith("nbytes(1,")}
    for factor, value in case.factors.items():
        if (
            _parameter(factor) not in modelled
            and value > thresholds.UNMODELLED_RATIO * max(o.factors.get(factor, 0) for o in normal) > 0
        ):
            return True  # it is larger than every sibling in a way that the model knows nothing about
    labels = [name for name in case.params if name not in modelled]
    for names in [*itertools.combinations(labels, 1), *itertools.combinations(labels, 2)]:
        sharing = [other for other in cases if all(other.params.get(n) == case.params[n] for n in names)]
        if any(other in sharing for other in normal):
            continue
        sizes = {repr([other.params.get(name) for name in sorted(modelled)]) for other in sharing}
        if len(sharing) > 1 and (len(sizes) > 1 or not modelled):
            return True
        if (
            len(names) == 1
            and not modelled
            and names[0] not in case.factors
            and _all_differ(names[0], normal)
        ):
            return True
    return False


def _all_differ(name: str, cases: Sequence[TestRecord]) -> bool:
    """A list of different things to try, none of which predicts another."""
    values = [case.params.get(name) for case in cases]
    return (
        not all(isinstance(value, int) for value in values) and len(set(map(repr, values))) > len(values) / 2
    )


def _scaling(sweep: str, found: Fit, cases: Sequence[TestRecord]) -> Iterator[Verdict]:
    steep = [term for term in found.terms if term.power > 1]
    agreeing = sorted(
        (case for case in cases if found.fits(case) and found.predict(case) >= thresholds.FIT_SMALLEST_CASE),
        key=found.predict,
    )
    if not steep or len({found.predict(case) for case in agreeing}) < thresholds.FEWEST_CASES:
        return
    small, large, term = agreeing[0], agreeing[-1], steep[0]
    peak = large.peak or 0
    shape = next((f for f in large.factors if f.startswith(f"nbytes({term.factor.partition('[')[0]},")), None)
    size = term.factor if term.factor.startswith("nbytes(") else shape
    if size is not None:
        grew = large.factors[size] / max(small.factors.get(size, 0), 1)
        if math.log(found.predict(large) / found.predict(small)) < thresholds.SCALING_EXPONENT * math.log(
            max(grew, 1)
        ):
            return
    elif (
        sum(site.bytes for site in large.sites if site.category == "input")
        >= thresholds.SCALING_INPUT_SHARE * peak
    ):
        return  # the input itself is n by n
    of_its_size = term.factor.startswith("nbytes(")
    evidence = Scaling(
        large, term.power, _parameter(term.factor) if of_its_size else term.factor, of_its_size
    )
    yield Verdict(Kind.SCALING, sweep, peak, evidence, site=first_place(large.sites))
