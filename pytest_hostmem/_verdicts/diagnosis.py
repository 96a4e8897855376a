"""Who holds what stayed, and who allocated it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from .._leaks.retained import blame_of, cycle_of, holders_of, origins_of
from .._model.holder import Holder
from .._model.kinds import Cause
from .._model.place import Place, first_place, native_function
from .._model.records import TestRecord
from .._model.retained import Share
from .verdict import Diagnosis, Verdict


def diagnose(shares: Sequence[Share], cases: Sequence[TestRecord]) -> Diagnosis:
    """The diagnosis from the sites that hold the memory."""
    shares = sorted(shares, key=lambda share: -share.bytes)
    holders, origins, cycle = holders_of(shares), origins_of(shares), cycle_of(shares)
    held_at = holders[0].allocated_at if holders and shares[0].site.holders else None
    origin = next((each for each in origins if each.place == held_at), origins[0] if origins else None)
    beneath = [replace(site.origin, bytes=size) for site, size in shares if site.origin]
    return Diagnosis(
        tuple(cases),
        tuple(holders),
        origin.place if origin else None,
        bool(origin and origin.approximate),
        native_function([origin] if origin else beneath[:1]),
        cycle,
        cycle.closed_at if cycle else None,
        next(filter(None, (site.unknown_because for site, _ in shares)), None),
        blame_of(shares),
    )


def _kept_in_a_child(case: TestRecord) -> Place | None:
    """The line that took most of what the children kept together, if one did."""
    sizes = Counter[Place | None]()
    for child in case.child_processes:
        sizes.update({site.place: site.bytes for site in child.kept_sites if site.place})
    most = (place for place, size in sizes.most_common(1) if case.kept and 2 * size >= case.kept.children > 0)
    return next(most, None)


def diagnose_records(cases: Sequence[TestRecord], memory: str = "host") -> Diagnosis:
    """The diagnosis from the tests' records, where there are no cohorts. Host memory includes pinned memory."""
    kept = [case.kept for case in cases if case.kept]
    if memory in ("tmpfs", "children"):
        mappers = _merged(each.tmpfs_holder for each in kept if each.tmpfs_holder and memory == "tmpfs")
        if mappers and 2 * mappers[0].bytes >= sum(each.tmpfs for each in kept):
            return Diagnosis(tuple(cases), mappers[:1])
        line = _commonest(k.tmpfs_written_at if memory == "tmpfs" else k.children_started_at for k in kept)
        in_child = _commonest(map(_kept_in_a_child, cases)) if memory == "children" else None
        held = _merged(each for case in cases for each in case.child_holders if memory == "children")
        if held and held[0].allocated_at == in_child:
            total = sum(each.children for each in kept)
            return Diagnosis(tuple(cases), (replace(held[0], bytes=total),), in_child, stored_at=line)
        return Diagnosis(tuple(cases), site=in_child or line, stored_at=line)
    wanted = (memory, "pinned") if memory == "host" else (memory,)
    holders = _merged(holder for case in cases for holder in case.holders if holder.memory in wanted)
    held_at = holders[0].allocated_at if holders else None
    if memory != "host":
        last = cases[-1] if cases else None
        sites = last and (last.pinned_sites if memory == "pinned" else last.device and last.device.kept_sites)
        return Diagnosis(tuple(cases), holders, held_at or first_place(sites or ()))
    origins = [case.kept_sites[0] for case in cases if case.kept_sites]
    place = held_at or _commonest(each.place for each in origins)
    origins = [each for each in origins if each.place == place]
    cycle = next(filter(None, (each.garbage for each in kept)), None)
    return Diagnosis(
        tuple(cases),
        holders,
        place,
        bool(origins) and all(each.approximate for each in origins),
        native_function(origins),
        cycle,
        cycle.closed_at if cycle else None,
        next(filter(None, (each.unknown_because for each in kept)), None),
        next(filter(None, (each.blame for each in kept)), None),
    )


def _merged(holders: Iterable[Holder]) -> tuple[Holder, ...]:
    """The latest holder of each container, with the bytes of all. The largest comes first."""
    found: dict[str, Holder] = {}
    for holder in holders:
        earlier = found.get(holder.group) or replace(holder, bytes=0)
        found[holder.group] = replace(
            holder, bytes=earlier.bytes + holder.bytes, stored_at=holder.stored_at or earlier.stored_at
        )
    return tuple(sorted(found.values(), key=lambda holder: -holder.bytes))


def _commonest(places: Iterable[Place | None]) -> Place | None:
    votes = Counter(filter(None, places))
    return max(votes, key=votes.__getitem__, default=None)


def cycle_name(diagnosis: Diagnosis) -> str | None:
    """The name that stands for a cycle's holder, in findings and so in `hostmem_accept`."""
    return (
        f"a cycle of {', '.join(diagnosis.cycle.types)}"
        if diagnosis.cycle and diagnosis.cycle.types
        else None
    )


def are_lost_on_one_line(*verdicts: Verdict) -> bool:
    """Whether no root leads to any of their memory, and one line made it all. A lost object keeps its parts."""

    def is_lost(verdict: Verdict) -> bool:
        holders = getattr(verdict.evidence, "diagnosis", Diagnosis(())).holders
        is_rootless = any(each.mechanism == "lost_reference" for each in holders[:1])
        return bool(verdict.site) and (is_rootless or verdict.cause in (Cause.NATIVE, Cause.UNKNOWN))

    return all(map(is_lost, verdicts)) and len({(each.memory, str(each.site)) for each in verdicts}) == 1


def cured_together(holders: Sequence[Holder]) -> list[Holder]:
    """The main holder and the other containers of its object, since a metric's two lists must keep the same length."""
    main, *others = holders
    return [main, *(each for each in others if main.inside and each.inside == main.inside)]


def located(verdict: Verdict, diagnosis: Diagnosis, cause: Cause | None = None) -> Verdict:
    """The verdict with the diagnosis in its fields.

    The native function is left out if a Python object is the holder.
    """
    cause = cause or verdict.cause
    holder = diagnosis.holders[0] if diagnosis.holders and verdict.cause in (None, Cause.LIVE) else None
    together = cured_together(diagnosis.holders) if holder else []
    return replace(
        verdict,
        site=diagnosis.site,
        holder=holder.path if holder else None,
        holders=tuple(
            dict.fromkeys(path for own in together for path in (own.path, *(each.path for each in own.also)))
        ),
        frees=sum(each.bytes for each in together) if holder else None,
        stored_at=holder.stored_at if holder else diagnosis.stored_at,
        native=diagnosis.native if cause in (Cause.NATIVE, Cause.UNKNOWN) else None,
    )
