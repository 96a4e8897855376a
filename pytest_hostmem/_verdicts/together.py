"""Tests that rise together: a sweep's cases, or any tests at one line. They get the slack once between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._model.accuracy import PEAK_ACCURACY
from .._model.kinds import Kind
from .._model.place import Site, first_place
from .._model.records import TestRecord
from .baseline import Baseline
from .checks import lower_bound
from .peaks import grown_sites, site_key
from .sweeps import WHOLE_RUN, Group
from .thresholds import FEWEST_TELLING, SLACK, TOLERANCE
from .verdict import RisenTogether, Verdict


class _Move(NamedTuple):
    test: TestRecord
    before: int
    rise: int
    sites: list[Site]  # those that rose, or fell
    has_regressed: bool


def risen_together(
    baseline: Baseline, groups: Mapping[Group, Sequence[TestRecord]]
) -> Iterator[tuple[Group, Verdict]]:
    """Verdicts on tests that rose together.

    It skips a test that fails by itself, and a line that a sweep has named.
    """
    by_line: dict[object, list[_Move]] = defaultdict(list)
    named = set()
    for group, cases in groups.items():
        moves = [move for case in cases if (move := clear_move(baseline, case))]
        lines = [(site_key(site), move) for move in moves for site in move.sites[:1] if site.file]
        if not group.is_file and (verdict := _verdict(group.subject, moves, len(cases))):
            named |= {line for line, _ in lines}
            yield group, verdict
        for line, move in lines if not any("regression" in case.accepts for case in cases) else ():
            by_line[line].append(move)
    for key, moves in by_line.items():
        if key not in named and (verdict := _verdict(WHOLE_RUN, moves)):
            yield Group(WHOLE_RUN, None), verdict


def _verdict(subject: str, moves: Sequence[_Move], cases: int | None = None) -> Verdict | None:
    risen = [move for move in moves if move.rise > 0]
    # Each worker has a first use, and it moves from one test to another.
    is_one_each = len({move.test.worker for move in risen}) == len(risen) != cases
    if len(risen) < FEWEST_TELLING or is_one_each or any(move.has_regressed for move in moves):
        return None
    if sum(move.rise for move in moves) <= max(move.test.budgets.get("slack", SLACK) for move in risen):
        return None
    worst = max(risen, key=lambda move: move.rise)
    before = sum(move.before for move in risen) // len(risen)
    rise = sum(move.rise for move in risen) // len(risen)
    evidence = RisenTogether(before, before + rise, len(risen), cases, worst.test, tuple(worst.sites))
    return Verdict(Kind.REGRESSION, subject, rise, evidence, failed=True, site=first_place(worst.sites))


def clear_move(baseline: Baseline, test: TestRecord) -> _Move | None:
    """The peak's move, if it is beyond the tolerance, the noise and the accuracy. What stays is left to growth."""
    change = next((each for each in baseline.changes(test) if each.figure == "peak"), None)
    if change is None or change.verdict == "same" or (saved := baseline.counterpart(test)) is None:
        return None
    figure = "live_peak" if change.live else "peak"
    if figure not in saved.figures or "peak" in saved.lower_bounds or lower_bound(test, "peak"):
        return None
    kept = (test.retained or 0) - saved.figures.get("retained", 0)
    rise = change.after - change.before
    rise = max(rise - max(kept, 0), 0) if rise > 0 else min(rise - min(kept, 0), 0)
    margin = max(test.budgets.get("tolerance", TOLERANCE) * change.before, PEAK_ACCURACY)
    if abs(rise) <= margin + saved.noise.get(figure, 0):
        return None
    lower, higher = (saved.sites, test.sites) if rise > 0 else (test.sites, saved.sites)
    return _Move(
        test, change.before, rise, grown_sites(lower, higher, abs(rise)), change.verdict == "regressed"
    )
