"""What a fitted model says: a case out of line, a cost that outgrows the size, and a marker to paste."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from .._leaks.thresholds import MOST_OF_IT
from .._leaks.warmup import IMPORTS
from .._model.accuracy import SMALLEST_PEAK
from .._model.kinds import Kind
from .._model.place import first_place, native_function
from .._model.records import LearnedModel, ScopeRecord, TestRecord
from . import formula, thresholds
from .blowups import blow_ups
from .checks import lower_bound
from .fitting import SweepFit, factors_of, fit_to_sizes
from .peaks import inputs_of
from .products import DTYPE, Term, parameter_of, size_of
from .thresholds import SCALING_INPUT_SHARE
from .verdict import NoModel, Outlier, Scaling, Verdict


def learn_for_gpu(sweep: str, cases: Sequence[TestRecord]) -> tuple[LearnedModel | None, list[Verdict]]:
    """Like `learn`, for the GPU. A missing model gets no reason, since most sweeps use no GPU."""
    on_gpu = [_as_on_gpu(case) for case in cases if case.gpu_peak and not lower_bound(case, "gpu_peak")]
    if not on_gpu or any("gpu" in case.budgets for case in cases):
        return None, []
    model, verdicts = learn(sweep, on_gpu, "gpu")
    return model if isinstance(model, LearnedModel) else None, [replace(v, memory="gpu") for v in verdicts]


def _as_on_gpu(case: TestRecord) -> TestRecord:
    """The case with its GPU figures in place of the host's.

    As on the host, the live tensors are fitted, since what a pool takes for them depends on the cases before.
    """
    return replace(
        case,
        peak=case.gpu_peak,
        live_peak=(case.device and case.device.gpu_live_peak) or case.gpu_peak,
        sites=case.gpu_sites or (),
        child_sites=None,
        expected=None,
        kept=None,
        lower_bound=None,
        lower_bounds={},
        warmup_parts={},
        category_peaks={},
        retained=None,
    )


def learn(
    sweep: str, all_cases: Sequence[TestRecord], memory: str = "host"
) -> tuple[LearnedModel | NoModel | None, list[Verdict]]:
    """Learns a model or says why there is none, with its verdicts. A sweep with its own `expected` gets neither."""
    if any(case.expected is not None for case in all_cases):
        return None, []
    cases = [
        case
        for case in all_cases
        if case.peak is not None and not lower_bound(case, "peak") and not case.stack
        if case.outcome in ("passed", "xpassed") or case.over_budget
    ]
    model, verdicts = _from_a_fit(sweep, cases, memory)
    # A steep curve or a model's outliers describe the same cases better than blow-ups do.
    first = {case.nodeid for case in cases if _has_filled_a_pool(case) or _has_compiled(case)}
    return model, [each for each in verdicts or blow_ups(cases) if each.subject not in first]


def _has_compiled(case: TestRecord) -> bool:
    """Whether its peak is torch.compile's own, which fills 32 MiB for each function. Its siblings reuse the code."""
    native = native_function(case.sites[:1])
    return bool(native and "torch::dynamo::" in native.search_text)


def _has_filled_a_pool(case: TestRecord) -> bool:
    """Whether the case filled a library's allocator. Its siblings may need as much, and find it free there."""
    return bool(case.kept and case.kept.pool and 2 * case.kept.allocator >= (case.peak or 0))


def _from_a_fit(
    sweep: str, cases: Sequence[TestRecord], memory: str
) -> tuple[LearnedModel | NoModel, list[Verdict]]:
    found = fit_to_sizes(cases)
    if isinstance(found, NoModel):
        return found, []
    if found.is_ceiling:
        return _model(sweep, found, cases, cases, memory), []
    far = [case for case in cases if _is_far_above(case, found)]
    far = [case for case in far if _is_far_above(case, found, _usual_loan(case, found, cases))]
    normal = [case for case in cases if _is_normal(case, found)] if far else []
    outliers = {id(case): case for case in far if not _is_expected(case, found, cases, normal)}
    if far and not outliers and not found.fit.terms:
        return NoModel.NO_FIT, []  # a constant says nothing about the cases that matter
    model = _model(sweep, found, cases, [case for case in cases if id(case) not in outliers], memory)
    verdicts = [
        Verdict(
            Kind.OUTLIER,
            case.nodeid,
            case.peak,
            Outlier(case, found.predict(case), len(cases) - 1, model.marker),
            site=first_place(case.sites),
            worker=case.worker,
        )
        for case in outliers.values()
    ]
    return model, [*verdicts, *_scaling(sweep, found, cases)]


def _model(
    sweep: str, found: SweepFit, cases: Sequence[TestRecord], sound: Sequence[TestRecord], memory: str
) -> LearnedModel:
    fit, marker = found.fit, (formula.gpu_marker if memory == "gpu" else formula.marker)(found, sound)
    if len(fit.products) > 1:  # the size is then the whole sum
        sizes = {case.nodeid: found.predict(case) for case in cases}
        return LearnedModel(sweep, formula.expression(found, sound)[0], 1.0, 0.0, sizes, marker)
    ((slope, terms),) = fit.products
    sizes = {case.nodeid: size_of(terms, factors_of(case)) for case in cases}
    return LearnedModel(sweep, formula.plain_expression(terms) or "1", slope, fit.intercept, sizes, marker)


def _usual_loan(case: TestRecord, found: SweepFit, cases: Sequence[TestRecord]) -> int:
    """How much of a private pool's loan to the case its nearest siblings in size may have had too.

    The fit left that out of their peaks. A far larger sibling tells nothing, since its free heap is left out too.
    """
    if not found.is_live or not (lent := found.peak(case) - (case.live_peak or 0)):
        return 0
    predicted = found.predict(case)
    siblings = (
        (-abs(found.predict(other) - predicted), (other.peak or 0) - found.peak(other))
        for other in filter(found.agrees_with, cases)
    )
    _, unfitted = max(siblings, default=(0, 0))
    return min(lent, unfitted)


def _is_far_above(case: TestRecord, found: SweepFit, loan: int = 0) -> bool:
    """Whether the case is far above the model, less its first uses and the loan.

    A first use, such as compiling a kernel, briefly takes more than the warm-up that it leaves.
    """
    predicted = found.predict(case)
    first_use = sum(size for name, size in case.warmup_parts.items() if name != IMPORTS)
    return found.peak(case) - first_use - loan >= max(
        thresholds.OUTLIER_RATIO * predicted, predicted + thresholds.OUTLIER_BYTES
    )


def _is_normal(case: TestRecord, found: SweepFit) -> bool:
    """Whether the case confirms the model. One at the small end of a slope does not, since it agrees with anything."""
    return found.agrees_with(case) and (not found.fit.terms or found.predict(case) >= found.accuracy / 2)


def _is_expected(
    case: TestRecord, found: SweepFit, cases: Sequence[TestRecord], normal: Sequence[TestRecord]
) -> bool:
    """Whether the case's own parameters account for it, such as an operation that always needs more."""
    modelled = {parameter_of(term.factor) for term in found.fit.terms if not term.factor.startswith(DTYPE)}
    unmodelled = [factor for factor in case.factors if parameter_of(factor) not in modelled]
    sizes = [factor for factor in unmodelled if case.factors[factor] > 1 and not factor.endswith("]")]
    # Rows and columns may be large only together.
    for factors in [[factor] for factor in unmodelled] + [sizes] * (not modelled):
        most = max((math.prod(other.factors.get(name, 0) for name in factors) for other in normal), default=0)
        if math.prod(case.factors[name] for name in factors) > thresholds.UNMODELLED_RATIO * most > 0:
            return True  # it is larger than every sibling in a way that the model knows nothing about
    labels = [name for name in case.params if name not in modelled]
    for names in [*itertools.combinations(labels, 1), *itertools.combinations(labels, 2)]:
        if any(_shares(other, case, names) for other in normal):
            continue
        sharing = [other for other in cases if _shares(other, case, names)]
        settings = {repr([other.params.get(name) for name in sorted(modelled)]) for other in sharing}
        if len(sharing) > 1 and (len(settings) > 1 or not modelled):
            return True
        if (
            len(names) == 1
            and not modelled
            and names[0] not in case.factors
            and _all_differ(names[0], normal)
        ):
            return True
    return False


def _shares(other: TestRecord, case: TestRecord, names: Sequence[str]) -> bool:
    return all(other.params.get(name) == case.params[name] for name in names)


def _all_differ(name: str, cases: Sequence[TestRecord]) -> bool:
    """Whether the parameter is a short list of different things to try, none of which predicts another."""
    values = [case.params.get(name) for case in cases]
    if len(values) >= thresholds.MANY_SIBLINGS or all(isinstance(value, int) for value in values):
        return False
    return len(set(map(repr, values))) > len(values) / 2


def _scaling(sweep: str, found: SweepFit, cases: Sequence[TestRecord]) -> Iterator[Verdict]:
    if all(term.power == 1 for term in found.fit.terms):
        return
    agreeing = sorted(
        (c for c in cases if found.agrees_with(c) and found.predict(c) >= SMALLEST_PEAK),
        key=found.predict,
    )
    # Beside a large constant, the smaller sizes show nothing of the curve.
    shown = {
        size
        for size in map(found.predict, agreeing)
        if found.fit.intercept <= thresholds.FIT_AGREEMENT * size
    }
    if len(shown) < thresholds.FEWEST_TELLING:
        return
    small, large = agreeing[0], agreeing[-1]
    peak, main = large.peak or 0, max(found.fit.products, key=lambda product: product.at(factors_of(large)))
    term = next((term for term in main.terms if term.power > 1), None)
    if term is None or peak < thresholds.SCALING_SMALLEST_PEAK or _ends_straight(found, agreeing, term):
        return
    shape = next((f for f in large.factors if f.startswith(f"nbytes({term.factor.partition('[')[0]},")), None)
    of_its_size = term.factor.startswith("nbytes(")
    if size := term.factor if of_its_size else shape:
        grew = max(large.factors[size] / max(small.factors.get(size, 0), 1), 1)
        if math.log(found.predict(large) / found.predict(small)) < thresholds.SCALING_EXPONENT * math.log(
            grew
        ):
            return
    elif inputs_of(large) >= thresholds.SCALING_INPUT_SHARE * peak:
        return  # the input itself is n by n
    evidence = Scaling(
        large, small, term.power, parameter_of(term.factor) if of_its_size else term.factor, of_its_size
    )
    yield Verdict(Kind.SCALING, sweep, peak, evidence, site=first_place(large.sites))


def _ends_straight(found: SweepFit, cases: Sequence[TestRecord], term: Term) -> bool:
    """Whether the largest sizes bend less than half as much as the curve, as after a floor and then a line."""
    others = [each.factor for each in found.fit.terms if each.factor != term.factor]
    alike = (c for c in cases if all(c.factors.get(name) == cases[-1].factors.get(name) for name in others))
    apart: list[tuple[float, TestRecord]] = []  # the slope between close sizes is mostly rounding
    for size, case in sorted({case.factors[term.factor]: case for case in alike}.items(), reverse=True):
        if not apart or size <= MOST_OF_IT * apart[-1][0]:
            apart.append((size, case))
    if len(apart) < thresholds.FEWEST_TELLING:
        return False

    def bend(bytes_of: Callable[[TestRecord], float]) -> float:
        upper, lower, *_ = (
            (bytes_of(a) - bytes_of(b)) / (x - y) for (x, a), (y, b) in itertools.pairwise(apart)
        )
        return upper - lower

    return 2 * bend(found.peak) < bend(found.predict)


def has_a_square_input(verdict: Verdict, scopes: Sequence[ScopeRecord]) -> bool:
    """Whether a wide fixture was set up anew for each size, with an input that is itself n by n."""
    if not isinstance(verdict.evidence, Scaling):
        return False
    large, small = verdict.evidence.test, verdict.evidence.smallest
    before = _latest_setups(small, scopes, verdict.memory)
    after = _latest_setups(large, scopes, verdict.memory)
    grown = (after[name] - size for name, size in before.items() if name in after)
    return max(grown, default=0) >= SCALING_INPUT_SHARE * (large.peak or 0)


def _latest_setups(case: TestRecord, scopes: Sequence[ScopeRecord], memory: str) -> dict[str, int]:
    """The size of each fixture's latest setup before the case. Those that the case itself asked for count too."""
    sizes: dict[str, int] = {}
    for scope in scopes:
        is_set_up = scope.requested_by[-1:] == (case.nodeid,) or (scope.started or 0) < (case.started or 0)
        if is_set_up and scope.scope != "collection" and scope.worker == case.worker:
            sizes[scope.name] = (scope.gpu_peak if memory == "gpu" else scope.retained) or 0
    return sizes
