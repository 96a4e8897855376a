"""Is a sweep creeping, and why."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .._model.accuracy import SMALLEST_STEP
from .._model.place import Place
from .._model.records import Finding, Holder, Kept, TestRecord
from .._model.sizes import MiB, format_size
from .churn import regrown_groups, regrows_natively
from .series import FEWEST_CASES, Creep, creep
from .wording import CAUSE_REMEDIES, at, holder_line, holder_remedy, plural

FAILING_CAUSES = ("live", "native", "cycle")

# The least that a sweep must keep in all before it is worth a word, where no budget asks.
_WORTH_SAYING = {
    "live": 768 * 1024,
    "native": 2 * MiB,
    "cycle": 2 * MiB,
    "pytest": 16 * MiB,
    "allocator": 64 * MiB,
}

Cases = Sequence[TestRecord]
Steps = list[tuple[TestRecord, int]]


def judged_cases(cases: Cases, *, skipped_too: bool = False) -> list[TestRecord]:
    return [case for case in cases if case.kept and (skipped_too or case.outcome != "skipped")]


def _kept(case: TestRecord) -> Kept:
    assert case.kept is not None
    return case.kept


def growth_findings(subject: str, processes: Sequence[Cases], *, budgeted: bool) -> Iterator[Finding]:
    """`processes` has the cases of each process that shared the sweep, in its own order."""
    series = [_steps_by_cause(cases) for cases in processes]
    for cause, floor in _WORTH_SAYING.items():
        steps = [by_cause[cause] for by_cause in series]
        found = _shared_creep(steps, cap_jumps=cause == "native")
        if found and (found.total >= floor or (budgeted and cause in FAILING_CAUSES)):
            keepers = [case for own in steps for case, step in own if step >= SMALLEST_STEP]
            if budgeted or cause != "native" or not _is_workspace(steps, found):
                yield _finding(subject, cause, found, keepers, sum(map(len, steps)))


def _shared_creep(processes: list[Steps], *, cap_jumps: bool) -> Creep | None:
    """Each process is judged in its own order. The figure is the average over all of them, as in a single one."""

    def judge(steps: Steps) -> Creep | None:
        return creep(
            [step for _, step in steps], cap_jumps=cap_jumps, may_level_off=_follows_a_parameter(steps)
        )

    found = [judge(steps) for steps in processes]
    if len(processes) == 1:
        return found[0]
    pooled = [pair for steps in processes for pair in steps]
    # Too few cases in each to judge. What every process keeps once, to fill a cache, is still no growth.
    repeats = sum(max(sum(step >= SMALLEST_STEP for _, step in steps) - 1, 0) for steps in processes)
    if any(found) or (repeats >= 2 and judge(pooled)):
        return creep([step for _, step in pooled], cap_jumps=cap_jumps, may_level_off=True)
    return None


def _is_workspace(processes: list[Steps], found: Creep) -> bool:
    """A library's scratch space, such as MKL's, grows a little whenever a case is larger than the one before."""
    kept = [
        (step, (case.peak or 0) > 1.2 * (before.peak or 0))
        for steps in processes
        for (before, _), (case, step) in itertools.pairwise(steps)
        if step >= SMALLEST_STEP
    ]
    uneven = bool(kept) and max(kept)[0] > 2 * min(kept)[0]
    return uneven and found.total < 16 * MiB and sum(larger for _, larger in kept) >= 0.7 * len(kept)


def _follows_a_parameter(steps: Steps) -> bool:
    """Whether the cases that keep memory are those with one value of one parameter, such as a dtype."""
    keepers = [case for case, step in steps if step >= SMALLEST_STEP]
    for name, value in keepers[-1].params.items() if keepers else ():
        sharing = sum(case.params.get(name) == value for case, _ in steps)
        if sum(case.params.get(name) == value for case in keepers) >= 0.75 * max(sharing, len(keepers)):
            return True
    return False


def _steps_by_cause(all_cases: Cases) -> dict[str, Steps]:
    cases = judged_cases(all_cases)
    regrown, natively = regrown_groups(cases), regrows_natively(cases)
    sightings = collections.Counter(holder.group for case in cases for holder in case.holders)
    steps: dict[str, Steps] = {cause: [] for cause in _WORTH_SAYING}
    unexplained_is = _cause_of_unexplained(cases)
    for case in cases:
        kept = _kept(case)
        live = kept.live
        if live and sightings:
            on_host = [holder for holder in case.holders if holder.memory != "gpu"]
            once = (
                sum(h.bytes for h in on_host if sightings[h.group] == 1) if max(sightings.values()) > 2 else 0
            )
            live = max(live - once - sum(h.bytes for h in on_host if h.group in regrown), 0)
        shares = {"live": live, "native": 0, "pytest": 0}
        shares[unexplained_is(case)] += 0 if natively or (regrown and kept.searched is None) else kept.native
        steps["live"].append((case, shares["live"] - kept.freed))
        if not case.warmup or shares["native"]:  # warm-up may have swallowed this case's step
            steps["native"].append((case, shares["native"] - kept.freed))
        steps["cycle"].append((case, kept.cycle))
        steps["allocator"].append(
            (
                case,
                0 if natively or any(h.regrown_to for h in case.holders) else kept.allocator - kept.refilled,
            )
        )
    everything = judged_cases(all_cases, skipped_too=True)
    steps["pytest"] = [
        (case, _kept(case).pytest)
        for case in everything
        if case.outcome != "skipped" or _kept(case).pytest > MiB
        if not case.stack  # the frames of a test that the limit stopped are our doing
    ]
    return steps


def _cause_of_unexplained(cases: Cases) -> Callable[[TestRecord], str]:
    """Not every case is searched to the same depth. What a deeper search found holds for the others too."""

    def prevailing(depth: str) -> str | None:
        searched = [_kept(case) for case in cases if _kept(case).searched == depth]
        totals = {
            "live": sum(kept.live + (kept.objects if depth == "user" else 0) for kept in searched),
            "native": sum(kept.native - (kept.objects if depth == "user" else 0) for kept in searched),
            "pytest": sum(kept.pytest - kept.output for kept in searched),
        }
        return max(totals, key=lambda cause: totals[cause]) if searched else None

    everywhere, near = prevailing("everywhere"), prevailing("user")
    still_native = any(
        _kept(c).searched == "everywhere" and _kept(c).native > _kept(c).live / 4 for c in cases
    )

    def cause(case: TestRecord) -> str:
        kept = _kept(case)
        if kept.searched == "everywhere" or (kept.searched == "user" and still_native):
            return "native"
        if kept.searched is None and near == "live":
            return "live"
        return everywhere or ("live" if kept.objects > kept.native / 2 else "native")

    return cause


class _Diagnosis(NamedTuple):
    evidence: str
    remedy: str
    holder: str | None = None


def _finding(subject: str, cause: str, found: Creep, keepers: Cases, count: int) -> Finding:
    diagnosis = _DIAGNOSES[cause](keepers)
    some = "" if found.keepers == count else f", in {found.keepers} of them"
    total = f"{format_size(found.total)} over {plural(count, 'case')}{some}"
    lines = [f"grows by {format_size(found.per_case)} a case ({cause}): {total}", diagnosis.evidence]
    site = _allocating_line(keepers, cause) if cause != "allocator" else None
    if site:
        lines.append(f"  allocated at {at(site)}")
    return Finding(
        kind="growth",
        subject=subject,
        bytes=found.per_case,
        message="\n".join(lines),
        remedy=diagnosis.remedy,
        cause=cause,
        holder=diagnosis.holder,
        site=site,
        total=found.total,
        count=count,
    )


def _live(keepers: Cases) -> _Diagnosis:
    holder = _main_holder(keepers)
    if holder is None:
        return _Diagnosis(
            "  Python objects stay, but the search did not reach their holder", CAUSE_REMEDIES["live"]
        )
    return _Diagnosis(holder_line(holder), holder_remedy(holder), holder.path)


def _native(keepers: Cases) -> _Diagnosis:
    sure = any(_kept(case).searched == "everywhere" for case in keepers)
    where = "" if sure else " within reach of the tests"
    return _Diagnosis(f"  still allocated, and no Python object{where} holds it", CAUSE_REMEDIES["native"])


def _cycle(keepers: Cases) -> _Diagnosis:
    names = next((_kept(case).cycle_types for case in keepers if _kept(case).cycle_types), ())
    holder = f"a cycle of {', '.join(names)}" if names else None
    evidence = f"  garbage that waits for the collector, in {holder or 'a cycle'}; settling released it"
    return _Diagnosis(evidence, CAUSE_REMEDIES["cycle"], holder)


def _pytest(keepers: Cases) -> _Diagnosis:
    if sum(_kept(case).output for case in keepers) > sum(_kept(case).pytest for case in keepers) / 2:
        what, remedy = (
            "the captured output and logs",
            "Print and log less, or run with -s and a higher --log-level.",
        )
    elif any(case.outcome not in ("passed", "xpassed") or case.over_budget for case in keepers):
        what = "the frames of failed or skipped tests, which settling released"
        remedy = "Fix the failures, or make large values in a helper that has returned when the test fails."
    else:
        what, remedy = "its reports and recorded warnings", "Filter the warnings that these tests raise."
    return _Diagnosis(f"  no leak: pytest holds {what}", remedy, f"pytest: {what}")


def _allocator(keepers: Cases) -> _Diagnosis:
    pinned = sum(case.device.pinned_cached for case in keepers if case.device)
    if pinned > sum(_kept(case).allocator for case in keepers) / 2:
        evidence = "  no leak: the framework's pinned pool keeps a freed block of each size"
        return _Diagnosis(evidence, "Reuse one pinned staging buffer, or empty the pool in teardown.")
    trimmed = format_size(max(_kept(case).trimmed for case in keepers))
    return _Diagnosis(
        f"  no leak: freed memory that the allocator keeps resident; trimming released up to {trimmed} a case",
        "Set MALLOC_MMAP_THRESHOLD_=131072 to have large blocks returned at once, and reuse threads.",
    )


_DIAGNOSES = {"live": _live, "native": _native, "cycle": _cycle, "pytest": _pytest, "allocator": _allocator}


def _main_holder(keepers: Cases) -> Holder | None:
    holders = [holder for case in keepers for holder in case.holders if holder.memory != "gpu"]
    by_group: dict[str, list[Holder]] = collections.defaultdict(list)
    for holder in holders:
        by_group[holder.group].append(holder)
    ranked = sorted(by_group.values(), key=lambda seen: (len(seen) > 1, sum(holder.bytes for holder in seen)))
    return ranked[-1][-1] if ranked else None


def _allocating_line(keepers: Cases, cause: str) -> Place | None:
    """Traced cases know better than sampled ones. With several causes, the site whose size fits this one."""
    located = [case for case in keepers if case.kept_sites]
    votes: collections.Counter[Place | None] = collections.Counter()
    for case in [case for case in located if case.traced] or located:
        kept = _kept(case)
        share = getattr(kept, cause) or kept.native
        alone = share >= 0.8 * (kept.live + kept.native + kept.cycle + kept.pytest)
        site = case.kept_sites[0] if alone else min(case.kept_sites, key=lambda site: abs(site.bytes - share))
        votes[site.place] += 1
    return votes.most_common(1)[0][0] if votes else None


def too_few(processes: Sequence[Cases]) -> bool:
    return sum(len(judged_cases(cases)) for cases in processes) < FEWEST_CASES
