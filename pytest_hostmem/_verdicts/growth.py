"""Decides whether a sweep keeps growing, and whether it stays within its `growth` budget."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from .._leaks import thresholds
from .._leaks.caches import is_known_cache
from .._leaks.growth import NO_LEAK, Evidence, Trend, still_rising
from .._leaks.known import known_of
from .._leaks.rule import Shape
from .._model.holder import Holder
from .._model.kinds import Cause, Kind
from .._model.place import Place
from .._model.records import TestRecord
from .._model.sizes import format_size
from .checks import lower_bound, with_warmup
from .churn import is_a_buffer
from .diagnosis import are_lost_on_one_line, diagnose, diagnose_records, located
from .lasting_children import (
    is_of_lasting_children,
    piles_up_in_a_holder,
    untold_growth,
    without_a_trickle,
    without_their_start,
)
from .thresholds import BLAMED_SHARE, SAME_BYTES
from .verdict import Check, Gap, Growth, OverModel, Verdict

Cases = Sequence[TestRecord]

_DEVICES = ("gpu", "pinned")


def is_leak(verdict: Verdict) -> bool:
    return verdict.kind is Kind.GROWTH and verdict.cause not in NO_LEAK


def fails_a_strict_run(verdict: Verdict) -> bool:
    return is_leak(verdict) and isinstance(verdict.evidence, Growth) and not verdict.evidence.may_be_bounded


def growing_holders(verdict: Verdict) -> list[Holder]:
    """The main holder, and each other one that would be a finding by itself."""
    if not isinstance(verdict.evidence, Growth) or not verdict.holder:
        return []
    main, *others = verdict.evidence.diagnosis.holders
    return [main, *(each for each in others if each.bytes >= thresholds.WORTH_SAYING)]


def about_holders(verdict: Verdict, holders: Sequence[Holder]) -> Verdict:
    """The same growth, narrowed to these holders."""
    if not isinstance(verdict.evidence, Growth) or len(holders) in (0, len(growing_holders(verdict))):
        return verdict
    diagnosis = replace(verdict.evidence.diagnosis, holders=tuple(holders), site=holders[0].allocated_at)
    return located(replace(verdict, evidence=replace(verdict.evidence, diagnosis=diagnosis)), diagnosis)


def steps_of(cases: Cases, evidence: Evidence) -> list[Counter[str]]:
    """For each case of one sweep, by memory: what it added for good."""
    steps = {id(case): Counter[str]() for case in cases}
    for trend in evidence.of_cases(cases):
        for position, size in trend.kept.items() if trend.site.cause not in NO_LEAK else ():
            steps[id(trend.row[position])][trend.site.memory] += size
    return [steps[id(case)] for case in cases]


def growth_verdicts(subject: str, trends: Iterable[Trend], least: int = 0) -> list[Verdict]:
    """The growth that is reported without a budget. `least` raises the floor for all but the user's holders."""
    verdicts = []
    rising = still_rising(without_a_trickle(without_their_start(trends)))
    for own in _by_cause(trend for trend in rising if not is_a_buffer(trend)):
        leaks = [trend for trend in own if not _may_be_bounded(trend)]
        others = [[each for each in own if each.shape is shape and each not in leaks] for shape in Shape]
        # Beside a real leak, growth that may be bounded would only distract.
        if told := next((each for each in (leaks, *others) if each and _is_worth_saying(each, least)), None):
            verdicts.append(verdict_of(subject, told))
    verdicts = _without_pinned_twins(_with_native_sides(verdicts))
    return [each for each in verdicts if not any(_is_a_side_of(other, each) for other in verdicts)]


def _is_a_side_of(main: Verdict, side: Verdict) -> bool:
    """Whether it is the little that the same leak takes of another memory, as a GPU tensor's objects on the host."""
    holders = [[holder.group for holder in growing_holders(each)] for each in (main, side)]
    is_same_leak = holders[0] == holders[1] and (holders[0] or (main.site and main.site == side.site))
    is_little = main.memory != side.memory and (side.total or 0) < BLAMED_SHARE * (main.total or 0)
    return bool(is_same_leak and is_little and fails_a_strict_run(main))


def against_budget(
    subject: str, cases: Cases, trends: Sequence[Trend], limit: float
) -> tuple[list[Verdict], Check]:
    """Checks the budget, with a verdict for each cause that broke it. Each memory is averaged over all the cases."""
    judged = [case for case in cases if case.kept and case.outcome != "skipped"]
    check = Check(subject, "growth", limit)
    if len(judged) < 2:
        ran = [case for case in cases if case.outcome not in ("skipped", "killed")]
        lacking = [case for case in ran if case.retained is None]
        if len(ran) < 2 or not lacking:  # a forked case is the only one of its process
            return [], replace(check, gap=Gap.ONE_CASE)
        return [], replace(check, gap=Gap.MISSING, reason=next(iter(lacking[0].unmeasured.values()), None))
    verdicts, most = over_budget(subject, trends, limit, len(judged))
    check = replace(check, figure=max(most.values(), default=0), broken=bool(verdicts))
    if verdicts:
        return verdicts, check
    if reason := next(filter(None, (lower_bound(case, "retained") for case in judged)), None):
        return [], replace(check, gap=Gap.LOWER_BOUND, reason=reason)
    untold = untold_growth(judged, trends)
    if most["children"] + untold / len(judged) > max(limit, thresholds.FINEST_BUDGET):
        return [], replace(check, gap=Gap.NOT_FOLLOWED, reason=f"they gained {format_size(untold)}")
    warmup = sum(case.warmup or 0 for case in judged)
    return [], with_warmup(check, warmup, judged) if most["host"] + warmup / len(judged) > limit else check


def over_budget(
    subject: str, trends: Iterable[Trend], limit: float, windows: int
) -> tuple[list[Verdict], Counter[str]]:
    """The verdicts on the causes over the limit, and by memory what a window kept on average."""
    trends = without_their_start(trends)
    causes = _by_cause(trend for trend in trends if trend.kept and trend.site.cause not in NO_LEAK)
    together = Counter[str]()
    for own in causes:
        together[own[0].site.memory] += round(_total(own) / windows)
    verdicts = [
        verdict_of(subject, own, windows, limit, most)
        for own in causes
        if (most := together[own[0].site.memory]) > max(limit, thresholds.FINEST_BUDGET)
        and _total(own) >= BLAMED_SHARE * most * windows
    ]
    return _without_pinned_twins(_with_native_sides(verdicts)), together


def _by_cause(trends: Iterable[Trend]) -> list[list[Trend]]:
    causes: dict[tuple[str, str], list[Trend]] = defaultdict(list)
    for trend in sorted(trends, key=lambda trend: -trend.total):
        causes[trend.site.memory, trend.site.cause].append(trend)
    return list(causes.values())


def _total(trends: Iterable[Trend]) -> int:
    return sum(trend.total for trend in trends)


def _windows(trends: Sequence[Trend]) -> int:
    return trends[0].windows


def _keepers(trends: Iterable[Trend]) -> list[object]:
    return list({id(each.row[at]): each.row[at] for each in trends for at in sorted(each.kept)}.values())


def _may_be_bounded(trend: Trend) -> bool:
    """Whether something may bound it: the cases' sizes, an existing array, a small cache, or a child's heap."""
    if trend.site.memory == "children":
        return is_of_lasting_children(trend) and not piles_up_in_a_holder(trend)
    return not (trend.shape is Shape.PILING_UP or _is_refreshed(trend)) or is_known_cache(trend.site)


def _is_refreshed(trend: Trend) -> bool:
    """Whether more and more callbacks are registered, each of which replaces its own value in every case."""
    counts = [count for _, count in sorted(trend.history.blocks.items())]
    is_registered = any(each.mechanism == "hook" or each.registry for each in trend.site.holders[:1])
    return (
        trend.shape is Shape.GROWING_VALUE and is_registered and len(set(counts)) >= thresholds.FEWEST_EPOCHS
    )


def _is_worth_saying(trends: Sequence[Trend], least: int) -> bool:
    site, total = trends[0].site, _total(trends)
    is_slow = total < thresholds.SLOWEST_CREEP * _windows(trends)
    # A library's own table is as likely to be a cache that fills up as its native memory is.
    is_the_users = any(each.owner != "library" or each.mechanism for each in site.holders[:1])
    if is_slow or is_known_cache(site):
        least = thresholds.NOTICEABLE
    elif is_the_users:
        least = 0
    if site.holders and site.holders[0].owner == "library":
        total = min(total, _at_the_later_rate(trends))
    return total >= max(least, floor_of(site.memory, site.cause, is_the_users=is_the_users))


def _at_the_later_rate(trends: Sequence[Trend]) -> int:
    """The total, had the first window kept only what the later ones did. A library fills its tables in the first."""
    kept = Counter[int]()
    for trend in trends:
        kept.update(trend.kept)
    later = kept.total() - kept[min(kept)]
    return later * len(kept) // max(len(kept) - 1, 1)


def floor_of(memory: str, cause: str | None, *, is_the_users: bool = True) -> int:
    """The least that a sweep must keep in all to be reported without a budget."""
    if memory in _DEVICES and cause != Cause.CYCLE:
        return 0
    if not cause or cause == Cause.PYTEST:
        return thresholds.NOTICEABLE
    if cause == Cause.ALLOCATOR:
        return thresholds.LARGE_POOL
    return thresholds.WORTH_SAYING if cause == Cause.LIVE and is_the_users else thresholds.WORTH_SAYING_UNHELD


def verdict_of(
    subject: str, trends: Sequence[Trend], windows: int = 0, limit: float | None = None, together: int = 0
) -> Verdict:
    """One verdict for trends that have one cause, with the largest first."""
    site, keepers, total = trends[0].site, _keepers(trends), _total(trends)
    cause, windows = Cause(site.cause) if site.cause else None, windows or _windows(trends)
    cases = [each for each in keepers if isinstance(each, TestRecord)]
    if site.is_a_series:
        diagnosis = diagnose_records(cases, site.memory)
    else:
        diagnosis = diagnose([share for trend in trends for share in trend.shares], cases)
    if site.memory in _DEVICES and cause is Cause.NATIVE and site.is_a_series:
        place, approximate = _driver_site(cases, "device" if site.memory == "gpu" else "pinned")
        diagnosis = replace(diagnosis, site=place, approximate=approximate)
    verdict = Verdict(
        Kind.GROWTH,
        subject,
        round(total / windows),
        Growth(
            len(keepers),
            windows,
            diagnosis,
            limit,
            together,
            trends[0].shape,
            all(map(_may_be_bounded, trends)),
        ),
        failed=limit is not None,
        cause=cause,
        budget=None if limit is None else "growth",
        total=total,
        count=len(keepers) if site.memory in _DEVICES else windows,
        memory=site.memory,
    )
    return located(verdict, diagnosis)


def _driver_site(cases: Cases, kind: str) -> tuple[Place | None, bool]:
    sizes: Counter[tuple[Place | None, bool]] = Counter()
    for case in cases:
        for line in case.device.kept_calls if case.device else ():
            if line.site and line.kind.startswith(kind):
                sizes[line.site, line.approximate] += line.bytes
    return max(sizes, key=sizes.__getitem__, default=(None, False))


def _without_pinned_twins(verdicts: list[Verdict]) -> list[Verdict]:
    """Drops the host's verdict on a pinned leak. Pinned memory is host memory too, so it would be reported twice."""
    pinned = sum(verdict.bytes or 0 for verdict in verdicts if verdict.memory == "pinned")
    return [
        verdict
        for verdict in verdicts
        if not (is_leak(verdict) and verdict.memory == "host")
        or abs((verdict.bytes or 0) - pinned) >= SAME_BYTES * pinned
    ]


def over_model(subject: str, cases: Cases, growth: Verdict | None) -> Iterator[Verdict]:
    """A verdict on one process's cases that each fit the model, but keep their tensors. `growth` names the holder."""
    allowed = max((case.allowed or 0 for case in cases if case.outcome != "skipped"), default=0)
    holder = next((holder for case in cases for holder in case.holders), None)
    earlier, needed, worst = 0, allowed, None
    for case in cases:
        peak = case.peak or 0
        if case.allowed and peak <= allowed and peak + earlier > needed:
            needed, worst = peak + earlier, OverModel(case, earlier, allowed, growth, holder)
        if case.kept:
            earlier = max(earlier + (case.retained or 0) - case.kept.freed, 0)
    if worst is None:
        return
    verdict = Verdict(Kind.BUDGET, subject, needed, worst, failed=True, budget="expected")
    if growth is None:
        yield replace(verdict, holder=holder.path if holder else None)
    else:
        yield replace(
            verdict, holder=growth.holder, site=growth.site, stored_at=growth.stored_at, native=growth.native
        )


def _with_native_sides(verdicts: list[Verdict]) -> list[Verdict]:
    """Merges one sweep's `native` growth into its `live` growth, where a known holder explains both.

    A library's cache that Python sees only a part of is one cause, though it grows as both. So is what one line loses.
    """
    on_host = {verdict.cause: verdict for verdict in verdicts if verdict.memory == "host"}
    live, native = on_host.get(Cause.LIVE), on_host.get(Cause.NATIVE)
    if not (live and native and isinstance(live.evidence, Growth)):
        return verdicts
    diagnosis = live.evidence.diagnosis
    side = known_of(diagnosis.holders[0]).native_side if diagnosis.holders else None
    is_lost = are_lost_on_one_line(live, native)
    if not (is_lost or (side and native.native and re.search(side, native.native.search_text, re.I))):
        return verdicts
    total = (live.total or 0) + (native.total or 0)
    # Where a library's globals have most of it, clearing its table in Python would free next to nothing.
    blame = native.evidence.diagnosis.blame if isinstance(native.evidence, Growth) else None
    is_in_globals = blame and blame.kept_by and (native.total or 0) > thresholds.MOST_OF_IT * total
    is_native = is_lost or (is_in_globals and diagnosis.holders[0].owner == "library")
    both = replace(
        native if is_native else live,
        bytes=round(total / live.evidence.cases),
        total=total,
        frees=None,  # whether the native part goes with the holder is not known
    )
    return [both if verdict is live else verdict for verdict in verdicts if verdict is not native]
