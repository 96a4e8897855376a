"""Memory that stayed: after one test, or building up over a sweep."""

from __future__ import annotations

from collections.abc import Sequence

from ..._leaks.known import KNOWN
from ..._leaks.rule import Shape
from ..._leaks.thresholds import MOST_OF_IT
from ..._model.holder import Blame, Cycle
from ..._model.kinds import Cause
from ..._model.place import Place
from ..._model.pools import POOLS
from ..._model.records import Kept
from ..._model.sizes import format_size
from ..._verdicts.diagnosis import cured_together, cycle_name
from ..._verdicts.lasting_children import are_mostly_copies, has_lasting_children
from ..._verdicts.verdict import Diagnosis, Growth, OverModel, OverRetained, PiledUp, Verdict
from ..text import plural
from . import devices, remedies
from .budgets import over
from .words import Words, at, case_name, native_name, some_of

_MOST_CONTAINERS = 3
_MOST_SWEEPS = 3


def over_retained(verdict: Verdict, evidence: OverRetained) -> Words:
    if verdict.memory == "gpu":
        return devices.over_retained(evidence)
    diagnosis, kept = evidence.diagnosis, evidence.test.kept or Kept()
    lines = [f"retained {format_size(evidence.check.figure or 0)} after teardown, {over(evidence.check)}"]
    lines += holder_lines(diagnosis, kept.live, 1)
    if kept.cycle:
        lines.append(f"  {format_size(kept.cycle)} is garbage in {cycle_name(diagnosis) or 'a cycle'}")
        lines += _line("closed", diagnosis.stored_at)
    if kept.native:
        lines.append(f"  {format_size(kept.native)} is {_whereabouts(diagnosis.blame)}")
    if kept.unknown:
        lines.append(f"  {format_size(kept.unknown)} has no known holder: {_why_unknown(diagnosis)}")
    return Words(lines + _allocation_lines(verdict, diagnosis), _remedy(evidence.cause, diagnosis))


def growth(verdict: Verdict, evidence: Growth) -> Words:
    size, total = format_size(verdict.bytes or 0), format_size(verdict.total or 0)
    if verdict.memory in devices.NAMES:
        headline = (
            f"{devices.NAMES[verdict.memory]} grows by {size} a case, {total} over {evidence.cases} cases"
        )
    else:
        some = "" if evidence.keepers == evidence.cases else f", in {evidence.keepers} of them"
        headline = f"grows by {size} a case ({verdict.cause or verdict.memory}): "
        headline += f"{total} over {plural(evidence.cases, 'case')}{some}"
    if evidence.limit is not None:
        alone = format_size(evidence.together) == size
        together = "" if alone else f"with the other causes {format_size(evidence.together)}, "
        headline += f"; {together}over the `growth` budget of {format_size(evidence.limit)}"
    lines, remedy = explanation(verdict, evidence)
    if evidence.fixture:
        what = f"one setup of the wide fixture `{evidence.fixture}`, whose memory stays after its teardown"
        lines.insert(0, f"  a case here is {what}")
        if all(each.is_plain_attribute for each in evidence.diagnosis.holders):  # each class has its own
            remedy = remedies.for_class_setup(evidence.fixture) or remedy
    if verdict.also:
        more = sum(other.total or 0 for other in verdict.also)
        names = some_of([case_name(other.subject) for other in verdict.also], _MOST_SWEEPS)
        lines.append(f"  the same cause {f'keeps {format_size(more)} more' if more else 'shows'} in {names}")
    return Words([headline, *lines], remedy)


def over_model(verdict: Verdict, evidence: OverModel) -> Words:
    test, leak = evidence.test, evidence.growth
    lines = [
        f"the sweep needed {format_size(verdict.bytes or 0)} at once, "
        f"but its largest case may use {format_size(evidence.allowed)}",
        f"  {case_name(test.nodeid)} peaked at {format_size(test.peak or 0)}, "
        f"on top of {format_size(evidence.earlier)} that earlier cases retained",
    ]
    if leak and isinstance(leak.evidence, Growth):
        why, remedy = explanation(leak, leak.evidence)
        return Words(lines + why, remedy)
    holder = evidence.holder
    return Words(lines + ([f"  held by {holder.path}"] if holder else []), remedies.for_holder(holder))


def explanation(verdict: Verdict, evidence: Growth) -> Words:
    """The evidence and the remedy of growth, without a headline."""
    diagnosis, cause = evidence.diagnosis, verdict.cause
    kept = [case.kept for case in diagnosis.cases if case.kept]
    if cause is None:
        return _children(diagnosis) if verdict.memory == "children" else _tmpfs(diagnosis, kept)
    if verdict.memory in devices.NAMES:
        return devices.growth(verdict.memory, cause, diagnosis)
    if cause is Cause.ALLOCATOR:
        return _allocator(diagnosis, kept)
    allocation = _allocation_lines(verdict, diagnosis)
    if cause is Cause.PYTEST:
        what, remedy = _pytests(diagnosis, kept)
        return Words([f"  no leak: pytest holds {what}", *allocation], remedy)
    if cause is Cause.LIVE:
        lines = holder_lines(diagnosis, verdict.total or 0, evidence.cases)
        lines = lines or ["  Python objects stay, but the search did not reach their holder"]
    elif cause is Cause.NATIVE:
        lines = [f"  {_whereabouts(diagnosis.blame)}"]
    elif cause is Cause.UNKNOWN:
        lines = [f"  still allocated, and its holder is not known: {_why_unknown(diagnosis)}"]
    else:
        lines = [
            f"  garbage that waits for the collector, in {cycle_name(diagnosis) or 'a cycle'}",
            *_line("closed", diagnosis.stored_at),
        ]
    if evidence.shape is Shape.GROWING_VALUE and evidence.may_be_bounded:
        lines.insert(0, "  only the latest value is alive, and each is larger than the one before")
        return Words(lines + allocation, remedies.for_growing_value(next(iter(diagnosis.holders), None)))
    if evidence.shape is Shape.FILLING:
        lines.insert(0, "  it was allocated earlier, and its pages become memory as they are first written")
        return Words(lines + allocation, KNOWN["filling"].cure)
    return Words(lines + allocation, _remedy(cause, diagnosis))


def holder_without_a_path(verdict: Verdict) -> str | None:
    """What `Finding.holder` says for a cycle, and for pytest."""
    evidence = verdict.evidence
    if isinstance(evidence, OverModel) and evidence.growth:
        return holder_without_a_path(evidence.growth)
    if isinstance(evidence, PiledUp | Growth) and verdict.cause is Cause.CYCLE:
        return cycle_name(evidence.diagnosis)
    if isinstance(evidence, Growth) and verdict.memory == "host" and verdict.cause is Cause.PYTEST:
        kept = [case.kept for case in evidence.diagnosis.cases if case.kept]
        return f"pytest: {_pytests(evidence.diagnosis, kept)[0]}"
    return None


def _line(what: str, place: Place | None) -> list[str]:
    return [f"  {what} at {at(place)}"] if place else []


def _whereabouts(blame: Blame | None) -> str:
    if blame and blame.kept_by:
        return f"in a global cache or table of {blame.kept_by}, where no Python object holds it"
    if blame and blame.is_lost:
        return "lost: no Python object holds it, and no library's globals point to it"
    return "still allocated, and no Python object holds it"


def _why_unknown(diagnosis: Diagnosis) -> str:
    return diagnosis.unknown_because or "it was too little to search for"


def holder_lines(diagnosis: Diagnosis, total: int, cases: int) -> list[str]:
    """The lines that name the holders. `total` is what they and any others hold."""
    if not diagnosis.holders:
        return []
    holder, *others = diagnosis.holders
    is_partial = holder.bytes < MOST_OF_IT * total

    def share(size: int) -> str:
        return format_size(size / cases) + " a case" * (cases > 1)

    part = f"part of it, {share(holder.bytes)}, is " if is_partial else ""
    lines = [f"  {part}held by {holder.path}" + (f": {holder.note}" if holder.note else "")]
    lines += [f"  and also by {each.path}" for each in holder.also]
    if holder.contents:
        lines.append(f"  it holds {holder.contents}")
    lines += _line("stored", holder.stored_at)
    places = dict.fromkeys(each.stored_at for each in holder.also if each.stored_at != holder.stored_at)
    lines += [line for place in places for line in _line("and", place)]
    if is_partial and others:
        names = some_of([other.group for other in others], _MOST_CONTAINERS - 1)
        lines.append(f"  another {share(sum(other.bytes for other in others))} is held by {names}")
    return lines


def _allocation_lines(verdict: Verdict, diagnosis: Diagnosis) -> list[str]:
    lines = []
    if diagnosis.site:
        lines.append(f"  allocated at {at(diagnosis.site, diagnosis.approximate)}")
    if verdict.native:
        lines.append(f"  allocated by {native_name(verdict.native)}")
    if (blame := diagnosis.blame) and blame.entry and (blame.release or blame.entry != verdict.native):
        entry = f"through {native_name(blame.entry)}" * (blame.entry != verdict.native)
        lines.append("  " + ", ".join(filter(None, (blame.release and f"in {blame.release}", entry))))
    return lines


def _remedy(cause: Cause, diagnosis: Diagnosis) -> str:
    if cause is Cause.CYCLE:
        return remedies.for_cycle(diagnosis.cycle or Cycle())
    if cause is not Cause.LIVE or not diagnosis.holders:
        return remedies.for_cause(cause, diagnosis.native, diagnosis.blame)
    main = diagnosis.holders[0]
    if main.mechanism == "graph_cycle":  # it is then only a part of that cycle's graph
        main = next((each for each in diagnosis.holders if each.mechanism == "grad_cycle"), main)
    # If the path goes on past the container, that gains entries, and they are the leak, whoever allocated them.
    if main.mechanism == "lost_reference" and (cure := remedies.for_lost_reference(diagnosis.blame)):
        return cure
    native = diagnosis.native if main.group == main.path else None
    return remedies.for_holder(main, native, cured_together(diagnosis.holders)[1:])


def _children(diagnosis: Diagnosis) -> Words:
    are_the_same = has_lasting_children(diagnosis.cases)
    if are_the_same and not diagnosis.holders and are_mostly_copies(diagnosis.cases):
        what = "  forked processes that outlive the tests copy pages that they had shared with their parent"
        return Words([what, *_line("started", diagnosis.stored_at)], remedies.FOR_COPIES)
    what = (
        "child processes that outlive the tests grow" if are_the_same else "child processes are left running"
    )
    counts = [case.kept.child_count for case in diagnosis.cases if case.kept and case.kept.child_count]
    lines = []
    if not are_the_same and len(set(counts)) > 1:
        lines.append(f"  new ones start and stay: their number rose from {min(counts)} to {max(counts)}")
    lines += _line("started", diagnosis.stored_at) + holder_lines(diagnosis, 0, 1)
    lines += _line("allocated", diagnosis.site) if diagnosis.site != diagnosis.stored_at else []
    return Words(
        [f"  {what}" + ", and RSS does not show what they hold" * (not diagnosis.holders), *lines],
        remedies.in_a_child(_remedy(Cause.LIVE, diagnosis), diagnosis.holders[0])
        if diagnosis.holders
        else remedies.for_children(diagnosis.stored_at, are_the_same=are_the_same),
    )


def _tmpfs(diagnosis: Diagnosis, kept: Sequence[Kept]) -> Words:
    if diagnosis.holders:
        what = "  shared memory stays, and RSS shows only the pages of it that this process has touched"
        return Words([what, *holder_lines(diagnosis, 0, len(kept))], _remedy(Cause.LIVE, diagnosis))
    file = next((each.tmpfs_file for each in reversed(kept) if each.tmpfs_file), None)
    what = "  files stay on a tmpfs, which is RAM that RSS does not show" + f", such as {file}" * bool(file)
    return Words([what, *_line("written", diagnosis.stored_at)], remedies.for_tmpfs(file))


def _pytests(diagnosis: Diagnosis, kept: Sequence[Kept]) -> tuple[str, str]:
    """What pytest holds, and the remedy."""
    if sum(each.output for each in kept) > sum(each.pytest for each in kept) / 2:
        return "the captured output and logs", "Print and log less, or run with -s and a higher --log-level."
    if any(case.outcome not in ("passed", "xpassed") or case.over_budget for case in diagnosis.cases):
        return (
            "the frames of failed or skipped tests, with all their locals",
            "Fix the failures, or make large values in a helper that has returned when the test fails.",
        )
    if all(each.frames for each in kept):
        return (
            "the frames of failed or skipped subtests, with all their locals",
            "Make large values in a helper that has returned when the subtest fails or skips.",
        )
    return "its reports and recorded warnings", "Filter the warnings that these tests raise."


def _allocator(diagnosis: Diagnosis, kept: Sequence[Kept]) -> Words:
    pinned = sum(case.device.pinned_cached for case in diagnosis.cases if case.device)
    if pinned > sum(each.allocator for each in kept) / 2:
        return Words(
            ["  no leak: the framework's pinned pool keeps a freed block of each size"],
            "Reuse one pinned staging buffer, or empty the pool in teardown. "
            "JAX's cannot be emptied: transfer in smaller pieces.",
        )
    for pool in POOLS:
        if 2 * sum(each.allocator for each in kept if each.pool == pool.name) > sum(
            each.allocator for each in kept
        ):
            return Words([f"  no leak: freed pages, kept by {pool.name}"], remedies.for_pool(pool))
    trimmed = format_size(max(each.trimmed for each in kept))
    return Words(
        [
            f"  no leak: freed memory that the allocator keeps resident; trimming released up to {trimmed} at once"
        ],
        "Set MALLOC_MMAP_THRESHOLD_=131072 to have large blocks returned at once, and reuse threads.",
    )
