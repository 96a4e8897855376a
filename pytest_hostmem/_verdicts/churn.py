"""Buffers that are replaced by larger ones again and again. Nothing leaks, and still the allocator thrashes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from .._leaks.growth import Trend
from .._model.kinds import Kind
from .._model.records import Regrowth, TestRecord
from .thresholds import THRASHING_COUNT, THRASHING_RATIO, THRASHING_TOTAL
from .verdict import Churn, Verdict

_ARITHMETIC = re.compile(r"[\w.]+ *(\*\*?|[/@-]) *[\w.]+")
# Functions that make room, and not a value.
_MAKES_ROOM = ("empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros")


def churn_verdict(
    subject: str, regrowth: Regrowth, limit: float | None, holder: str | None = None
) -> Verdict:
    """`limit` is that of the budget that it broke, if any."""
    return Verdict(
        Kind.CHURN,
        subject,
        regrowth.total,
        Churn(regrowth, limit),
        failed=limit is not None,
        holder=holder,
        site=regrowth.site,
        budget=None if limit is None else "reallocations",
        total=regrowth.total,
        count=regrowth.count,
    )


def is_a_buffer(trend: Trend) -> bool:
    """Whether it is a regrown buffer and not a growing value.

    Their lifetimes look the same, but a buffer is made empty, or is C's own.
    """
    origin, holders = trend.site.origin, trend.site.holders
    if not (sizes := trend.regrown_sizes()):
        return False
    if not holders:
        return _is_thrashing(_regrowth(trend, sizes))
    return bool(
        origin and (origin.function or "").rpartition(".")[2] in _MAKES_ROOM and not holders[0].mechanism
    )


def _regrowth(trend: Trend, sizes: Sequence[int]) -> Regrowth:
    origin = trend.site.origin
    return Regrowth(origin.place if origin else None, len(sizes) - 1, sum(sizes), sizes[-1])


def churn_verdicts(
    subject: str, cases: Sequence[TestRecord], trends: Sequence[Trend] = ()
) -> Iterator[Verdict]:
    """The churn within the cases that have no `reallocations` budget, and from one case to the next."""
    within = [
        regrowth
        for case in cases
        if "reallocations" not in case.budgets
        for regrowth in case.regrowths or ()
        if not regrowth.local and _is_thrashing(regrowth)
    ]
    places: set[str] = set()
    for regrowth in sorted(within, key=lambda regrowth: (regrowth.approximate, -regrowth.total)):
        if regrowth.site and str(regrowth.site) not in places and not (regrowth.approximate and places):
            places.add(str(regrowth.site))
            yield churn_verdict(subject, regrowth, None)

    budget = min(
        (case.budgets["reallocations"] for case in cases if "reallocations" in case.budgets), default=None
    )
    across = [
        (_regrowth(trend, sizes), trend.site.holders[0].path if trend.site.holders else None)
        for trend in trends
        if (sizes := trend.regrown_sizes()) and (budget is not None or is_a_buffer(trend))
    ]
    for regrowth, holder in sorted(across, key=lambda pair: -pair[0].total)[:2]:
        if budget is not None and regrowth.count > budget:
            yield churn_verdict(subject, regrowth, budget, holder)
        elif budget is None and _is_thrashing(regrowth) and str(regrowth.site) not in places:
            yield churn_verdict(subject, regrowth, None, holder)


def _is_thrashing(regrowth: Regrowth) -> bool:
    if regrowth.site and _ARITHMETIC.fullmatch(regrowth.site.code or ""):
        return False  # a result that is stored, such as a layer's last input, is no buffer to reuse
    return regrowth.count >= THRASHING_COUNT and regrowth.total >= max(
        THRASHING_TOTAL, THRASHING_RATIO * regrowth.largest
    )
