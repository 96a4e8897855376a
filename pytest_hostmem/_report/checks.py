"""Each budget of a test beside the figure that it was checked against."""

from __future__ import annotations

from .._model.frozen import frozen
from .._model.records import Policy, TestRecord
from .._verdicts.budgets import breaches, figures


@frozen
class Check:
    key: str
    limit: float
    figure: int | None
    status: str  # within, over or not measured


def checks(test: TestRecord) -> list[Check]:
    """The `growth` budget is left out: it belongs to the sweep."""
    if not test.budgets or test.outcome in ("skipped", "killed"):
        return []
    measured = figures(test)
    limits = test.budgets | ({} if test.allowed is None else {"expected": test.allowed})
    broken = {breach.budget for breach in breaches(test, Policy(), {})}

    def status(key: str) -> str:
        return "not measured" if measured[key] is None else "over" if key in broken else "within"

    return [Check(key, limit, measured[key], status(key)) for key, limit in limits.items() if key in measured]
