"""Verdicts on pinned memory, GPU memory and transfers."""

from __future__ import annotations

from collections.abc import Sequence

from .._records.model import Finding, TestRecord


def device_figures(test: TestRecord) -> dict[str, int | None]:
    """The figure that each device budget is checked against."""
    return {}


def device_breaches(test: TestRecord) -> list[Finding]:
    """A failed finding for each device budget that the test broke."""
    return []


def device_findings(subject: str, cases: Sequence[TestRecord]) -> list[Finding]:
    """What is worth saying without a budget about one worker's cases of one sweep."""
    return []
