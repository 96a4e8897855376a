"""Each budget of a test beside the figure that it was checked against."""

from __future__ import annotations

from dataclasses import dataclass

from .._records.model import TestRecord
from .._verdicts.device import device_figures


@dataclass(frozen=True, slots=True)
class Check:
    key: str
    limit: float
    figure: int | None
    status: str  # within, over or not measured


def checks(test: TestRecord) -> list[Check]:
    """The `growth` budget is left out: it belongs to the sweep."""
    if not test.budgets or test.outcome == "skipped":
        return []
    figures = _figures(test)
    limits = test.budgets | ({} if test.allowed is None else {"expected": test.allowed})
    return [_check(key, limit, figures[key]) for key, limit in limits.items() if key in figures]


def _check(key: str, limit: float, figure: int | None) -> Check:
    return Check(
        key, limit, figure, "not measured" if figure is None else "over" if figure > limit else "within"
    )


def _figures(test: TestRecord) -> dict[str, int | None]:
    regrowths = None if test.regrowths is None else max((each.count for each in test.regrowths), default=0)
    return {
        "expected": test.peak,
        "peak": test.peak,
        "retained": test.retained,
        "children": test.children_peak,
        "reallocations": regrowths,
        **{
            category: test.category_peaks.get(category, 0) if test.attribution else None
            for category in ("copy", "readback", "comparison")
        },
        **device_figures(test),
    }
