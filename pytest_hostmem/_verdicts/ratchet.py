"""Growth and accumulations against a baseline: what it had may stay, and more is a regression.

A cache is filled by whichever test comes first in its process. So a test that keeps what another one kept in the
baseline, where that one now kept nothing or ran elsewhere, has only taken its turn.
"""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .._leaks.growth import Evidence, Trend
from .._leaks.rule import Shape
from .._leaks.thresholds import FEWEST_EPOCHS, WORTH_SAYING, WORTH_SAYING_UNHELD
from .._model.accumulation import Accumulation
from .._model.accuracy import SMALLEST_STEP
from .._model.baseline import SavedCase
from .._model.holder import Holder
from .._model.kinds import Cause, Kind
from .._model.placeholders import may_be_the_same
from .._model.records import TestRecord
from . import thresholds
from .accumulation import cause_key, verdict_on
from .baseline import Baseline
from .checks import allowance
from .diagnosis import diagnose_records, located
from .growth import Cases, about_holders, floor_of, growing_holders, growth_verdicts, is_leak, steps_of
from .peaks import site_key
from .saved import holders_of, identity, main_holder, ran_to_its_end
from .sweeps import WHOLE_RUN, Group
from .together import clear_move
from .verdict import MoreGrowth, MoreKept, Outlier, PiledHigher, PiledUp, Verdict

_SUMMED = ("host", "pinned", "gpu", "tmpfs")  # children's memory is sampled


@dataclass(slots=True)
class _Pair:
    """A test, and its counterpart in the baseline."""

    test: TestRecord
    saved: SavedCase | None
    steps: Counter[str]
    inherited: int = 0  # host memory that another test kept in the baseline, or would have in this order

    def before(self, memory: str) -> int:
        return self.saved.growth.get(memory, 0) if self.saved else 0

    def rise(self, memory: str) -> int:
        return self.steps[memory] - self.before(memory) - (self.inherited if memory == "host" else 0)


class Ratchet:
    def __init__(self, baseline: Baseline, groups: Mapping[Group, Cases], evidence: Evidence) -> None:
        self._baseline = baseline
        self._evidence = evidence
        self._pairs = {
            group: [
                _Pair(case, baseline.counterpart(case), steps)
                for case, steps in zip(cases, steps_of(cases, evidence), strict=True)
                if ran_to_its_end(case)
            ]
            for group, cases in groups.items()
        }
        for group, cases in groups.items():
            _allow_for_order(self._pairs[group], evidence.of_cases(cases))
        self._keepers = [case for case in baseline.saved.cases if case.growth]
        for process in _by_process(pair for pairs in self._pairs.values() for pair in pairs):
            self._pass_on_caches(process)

    def _pass_on_caches(self, process: Sequence[_Pair]) -> None:
        kept_again = {
            identity(p.saved) for p in process if p.saved and 2 * p.steps["host"] > p.before("host")
        }
        unclaimed: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for case in self._keepers:
            if "host" in case.growth and identity(case) not in kept_again:
                bisect.insort(unclaimed[main_holder(case.holders)], case.growth["host"])
        for pair in process:
            step = pair.steps["host"]
            margin = thresholds.SAME_BYTES * step
            if step >= SMALLEST_STEP and pair.before("host") < margin:
                sizes = unclaimed[main_holder(holders_of(pair.test))]
                index = bisect.bisect_left(sizes, step - margin)
                if index < len(sizes) and sizes[index] <= step + margin:
                    del sizes[index]
                    pair.inherited = step

    def _judged(self, pairs: Iterable[_Pair]) -> list[_Pair]:
        """The pairs to judge.

        It leaves out new tests, those whose marker sets `growth`, and those that have already failed for it.
        """
        return [
            pair
            for pair in pairs
            if pair.saved and "growth" not in (*pair.test.budgets, *pair.test.waived)
            if pair.rise("host") < SMALLEST_STEP or not self._has_regressed(pair.test, "retained")
        ]

    def _has_regressed(self, test: TestRecord, figure: str) -> bool:
        return any((c.figure, c.verdict) == (figure, "regressed") for c in self._baseline.changes(test))

    def regressions(self, verdicts: Mapping[Group, Sequence[Verdict]]) -> dict[Group, list[Verdict]]:
        """The regressions of each sweep, and of the remaining sweeps together. `verdicts` supply the accumulations."""
        found = {
            group: own
            for group in self._pairs
            if (own := [*self._of_sweep(group), *self._of_loops(group, verdicts.get(group, ()))])
        }
        if summed := list(self._summed([group for group in self._pairs if group not in found])):
            found[Group(WHOLE_RUN, None)] = summed
        return found

    # One sweep

    def _of_sweep(self, group: Group) -> Iterator[Verdict]:
        pairs = self._judged(self._pairs[group])
        leaks = list(
            filter(
                is_leak,
                growth_verdicts(group.subject, self._evidence.of_cases([pair.test for pair in pairs])),
            )
        )
        for memory in dict.fromkeys(leak.memory for leak in leaks):
            before, after = sum(pair.before(memory) for pair in pairs), _kept(pairs, memory)
            leak, new = self._suspect(
                group, [leak for leak in leaks if leak.memory == memory], after - before
            )
            # The tolerance is for the old holders. A holder that was only renamed comes with no rise.
            has_new_holder = any(each.bytes <= 2 * _clear_rise(pairs, memory) for each in new)
            if has_new_holder or _has_grown(pairs, leak):
                yield replace(
                    leak,
                    kind=Kind.REGRESSION,
                    bytes=round((after - before) / len(pairs)),
                    evidence=MoreGrowth(before, after, len(pairs), leak),
                    failed=True,
                    total=after - before,
                    count=len(pairs),
                    worker=group.lane,
                )

    def _suspect(self, group: Group, leaks: Sequence[Verdict], rise: int) -> tuple[Verdict, list[Holder]]:
        """The leak with holders that the baseline lacked, and those holders.

        Otherwise, the leak nearest to the rise.
        """
        for leak in leaks:
            if new := [each for each in growing_holders(leak) if not self.knows_holder(group, each)]:
                return about_holders(leak, new), new
        return min(leaks, key=lambda leak: abs((leak.total or 0) - rise)), []

    def had(self, group: Group, verdict: Verdict) -> bool:
        """Whether the baseline had this finding, and it is no worse."""
        pairs = self._pairs.get(group, [])
        if isinstance(verdict.evidence, Outlier):
            changes = self._baseline.changes(verdict.evidence.test)
            figure = "peak" if verdict.memory == "host" else f"{verdict.memory}_peak"
            return any(change.figure == figure and change.verdict != "regressed" for change in changes)
        if isinstance(verdict.evidence, PiledUp):
            alike = self._with_the_same_cause(group, verdict.evidence)
            return any(pair.saved for pair, _ in alike) and not any(
                self._piled_higher(*each) for each in alike
            )
        if verdict.kind is Kind.CHURN:
            before = self._baseline.saved.churn.get(verdict.subject)
            budgets = pairs[0].test.budgets if pairs else {}
            return before is not None and (verdict.total or 0) <= (allowance(budgets, before) or 0)
        if not is_leak(verdict):
            return False
        memory, old = verdict.memory, [pair for pair in pairs if pair.saved]
        is_faint = _clear_rise(pairs, memory) < _worth_saying(verdict)
        if old and _is_as_before(old, verdict):
            return True
        if not old or not (is_faint or any(pair.before(memory) or pair.inherited for pair in old)):
            return False
        # A case that was added to a sweep with a known leak has that leak too.
        granted = (len(pairs) - len(old)) * max(pair.before(memory) for pair in old)
        return not _has_grown(old, verdict) and not _has_grown(pairs, verdict, granted)

    def knows_holder(self, group: Group, holder: Holder) -> bool:
        pairs = self._pairs[group]
        known = {name for pair in pairs if pair.saved for name in pair.saved.holders}
        inherited = {name for pair in pairs if pair.inherited for name in holders_of(pair.test)}
        is_small = holder.bytes < WORTH_SAYING
        is_among_them = any(may_be_the_same(holder.group, name) for name in known | inherited)
        return not known or is_small or is_among_them

    # Loops. The baseline lists no accumulations: a test's own figures tell whether one was there.

    def _of_loops(self, group: Group, verdicts: Iterable[Verdict]) -> Iterator[Verdict]:
        for piled in (each.evidence for each in verdicts if isinstance(each.evidence, PiledUp)):
            higher = [
                verdict
                for pair, pile in self._with_the_same_cause(group, piled)
                if not {"growth", "step_growth"} & {*pair.test.budgets, *pair.test.waived}
                if (verdict := self._piled_higher(pair, pile)) and not self._baseline.regression(pair.test)
            ]
            if higher:
                yield replace(max(higher, key=lambda each: each.bytes or 0), count=len(higher))

    def _with_the_same_cause(self, group: Group, piled: PiledUp) -> list[tuple[_Pair, Accumulation]]:
        key = cause_key(piled.test, piled.pile)
        piles = ((pair, pile) for pair in self._pairs.get(group, ()) for pile in pair.test.accumulations)
        return [(pair, pile) for pair, pile in piles if cause_key(pair.test, pile) == key]

    def _piled_higher(self, pair: _Pair, pile: Accumulation) -> Verdict | None:
        """A regression if the pile is higher than in the baseline. It gets no slack, since a pile is not noise."""
        if pair.saved is None:
            return None
        lines = {site_key(site.origin) for site in pile.sites if site.origin}
        kept = min(pair.rise(pile.memory), pile.stays)
        stays = kept >= WORTH_SAYING_UNHELD and _keeps_more(pair, pair.saved, pile, lines)
        move = clear_move(self._baseline, pair.test)
        risen = move.sites if move and move.rise > 0 else ()
        held = sum(site.bytes for site in risen if site_key(site) in lines)
        if not (stays or held):
            return None
        verdict = verdict_on(pair.test, pile)
        rise = kept if stays else min(held, pile.bytes)
        return replace(
            verdict, kind=Kind.REGRESSION, bytes=rise, evidence=PiledHigher(stays, verdict), failed=True
        )

    # The whole run

    def _summed(self, groups: Iterable[Group]) -> Iterator[Verdict]:
        pairs = self._judged(pair for group in groups for pair in self._pairs[group])
        for memory in _SUMMED:
            moved = [pair for pair in pairs if pair.steps[memory] >= thresholds.CLEAR_STEP]
            excess = sum(self._summed_excess(process, memory) for process in _by_process(moved))
            if excess > _slack(moved):
                yield _more_kept(pairs, moved, memory)

    def _summed_excess(self, process: Sequence[_Pair], memory: str) -> float:
        """What these tests keep beyond what they kept, and beyond all that their holders got in the baseline."""
        by_holder: Counter[tuple[str, ...]] = Counter()
        for pair in process:
            by_holder[main_holder(holders_of(pair.test))] += pair.steps[memory]
        margin = 1 + _tolerance(process)
        for case in self._keepers:
            by_holder[main_holder(case.holders)] -= round(case.growth.get(memory, 0) * margin)
        own = sum(pair.rise(memory) for pair in process)
        return max(min(own, (+by_holder).total()), 0)


def _allow_for_order(pairs: Sequence[_Pair], trends: Iterable[Trend]) -> None:
    """Excuses a value that each case replaces, which grows whenever the cases happen to run from small to large."""
    steps = Counter[int]()
    for trend in trends:
        if trend.shape is Shape.GROWING_VALUE and trend.site.memory == "host":
            steps.update({id(trend.row[position]): size for position, size in trend.kept.items()})
    for pair in pairs if steps else ():
        if saved := pair.saved:
            left = saved.figures.get("retained", 0) + saved.noise.get("retained", 0)
            pair.inherited = max(min(steps[id(pair.test)], left) - pair.before("host"), 0)


def _keeps_more(pair: _Pair, saved: SavedCase, pile: Accumulation, lines: Container[object]) -> bool:
    """Whether this accumulation is why the test keeps more, and not another beside it."""
    before, margin = pair.before(pile.memory), 1 + _tolerance([pair])
    if at_its_lines := sum(site.bytes for site in saved.sites if site_key(site) in lines):
        return pile.stays > min(at_its_lines, before) * margin
    if pile.holder and saved.holders:
        is_known = any(may_be_the_same(pile.holder.group, name) for name in saved.holders)
        return not is_known or pile.stays > before * margin
    return before + pair.rise(pile.memory) > before * margin


def _is_as_before(pairs: Sequence[_Pair], leak: Verdict) -> bool:
    """Whether the part of the leak that the baseline had is no larger, whatever has appeared beside it."""
    before = sum(pair.before(leak.memory) for pair in pairs)
    known = {name for pair in pairs if pair.saved for name in pair.saved.holders}
    if holders := growing_holders(leak):
        old = sum(each.bytes for each in holders if any(may_be_the_same(each.group, name) for name in known))
        return 0 < old <= before * (1 + _tolerance(pairs))
    return not known and abs((leak.total or 0) - before) <= thresholds.SAME_BYTES * before


def _has_grown(pairs: Sequence[_Pair], leak: Verdict, granted: int = 0) -> bool:
    """Whether the leak has clearly grown.

    Scattered small steps do not count: they are sampling noise, or caches that another order fills elsewhere.
    """
    excess, least = _excess(pairs, leak.memory, granted), _worth_saying(leak)
    risen = sum(pair.rise(leak.memory) >= SMALLEST_STEP for pair in pairs)
    if excess < least or risen < FEWEST_EPOCHS:
        return False
    has_proof = leak.cause in (Cause.LIVE, Cause.CYCLE)
    return (
        risen >= thresholds.RISEN_SHARE * len(pairs)
        or _clear_rise(pairs, leak.memory) >= (least if has_proof else _slack(pairs))
        or excess > _slack(pairs) + SMALLEST_STEP * len(pairs)
    )


def _clear_rise(pairs: Sequence[_Pair], memory: str) -> int:
    return sum(rise for pair in pairs if (rise := pair.rise(memory)) >= thresholds.CLEAR_STEP)


def _more_kept(pairs: Sequence[_Pair], moved: Sequence[_Pair], memory: str) -> Verdict:
    rises = [(pair.test, pair.rise(memory)) for pair in moved if pair.rise(memory) >= thresholds.CLEAR_STEP]
    rises.sort(key=lambda pair: -pair[1])
    total = sum(rise for _, rise in rises)
    before = sum(pair.before(memory) for pair in pairs)
    diagnosis = diagnose_records([test for test, _ in rises], memory)
    evidence = MoreKept(before, _kept(pairs, memory), tuple(rises), diagnosis)
    verdict = Verdict(
        Kind.REGRESSION, WHOLE_RUN, total, evidence, failed=True, total=total, count=len(rises), memory=memory
    )
    return located(verdict, diagnosis)


def _by_process(pairs: Iterable[_Pair]) -> list[list[_Pair]]:
    processes: dict[str | None, list[_Pair]] = defaultdict(list)
    for pair in pairs:
        processes[pair.test.worker].append(pair)
    return list(processes.values())


def _kept(pairs: Sequence[_Pair], memory: str) -> int:
    return sum(step for pair in pairs if (step := pair.steps[memory]) >= SMALLEST_STEP)


def _excess(pairs: Sequence[_Pair], memory: str, granted: int = 0) -> float:
    before = granted + sum(pair.before(memory) for pair in pairs)
    inherited = sum(pair.inherited for pair in pairs) if memory == "host" else 0
    return _kept(pairs, memory) - before * (1 + _tolerance(pairs)) - inherited


def _tolerance(pairs: Sequence[_Pair]) -> float:
    return max((p.test.budgets.get("tolerance", thresholds.TOLERANCE) for p in pairs), default=0)


def _slack(pairs: Sequence[_Pair]) -> float:
    return max((pair.test.budgets.get("slack", thresholds.SLACK) for pair in pairs), default=0)


def _worth_saying(leak: Verdict) -> int:
    return floor_of("host", leak.cause)
