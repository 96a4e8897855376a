"""Each budget of a test beside the figure that it was checked against."""

from __future__ import annotations

from .._model.frozen import frozen
from .._model.records import TestRecord
from .._verdicts import checks as verdicts


@frozen
class BudgetRow:
    key: str
    limit: float
    figure: int | None
    status: str  # within, over or not measured


def checks(test: TestRecord) -> list[BudgetRow]:
    return [
        BudgetRow(
            check.key,
            check.limit,
            check.figure,
            "over" if check.broken else "not measured" if check.gap else "within",
        )
        for check in verdicts.checks(test, {})
    ]
