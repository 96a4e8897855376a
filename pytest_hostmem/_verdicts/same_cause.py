"""One cause is one verdict, however many sweeps it touches."""

from __future__ import annotations

import builtins
from collections.abc import Hashable, Mapping
from dataclasses import replace

from .._leaks.known import known_of
from .._model.edges import Via
from .._model.kinds import Cause
from .sweeps import Group
from .verdict import Growth, PiledUp, Verdict


def merge_same_causes(groups: Mapping[Group, list[Verdict]]) -> dict[Group, list[Verdict]]:
    """The worst sweep speaks for the others. One that broke its own budget always keeps its verdict."""
    merged: dict[Group, list[Verdict]] = {group: [] for group in groups}
    alike: dict[Hashable, list[tuple[Group, Verdict]]] = {}
    for group, verdicts in groups.items():
        for verdict in verdicts:
            if identity := _identity(verdict):
                key = group.lane, verdict.memory, verdict.cause, verdict.accepted, identity
                alike.setdefault(key, []).append((group, verdict))
            else:
                merged[group].append(verdict)
    for pairs in alike.values():
        (group, worst), *rest = sorted(
            pairs, key=lambda p: (not p[1].budget, not p[1].failed, -(p[1].total or p[1].bytes or 0))
        )
        merged[group].append(replace(worst, also=tuple(verdict for _, verdict in rest if not verdict.budget)))
        for other, verdict in rest:
            if verdict.budget:
                merged[other].append(verdict)
    return merged


def _identity(verdict: Verdict) -> Hashable:
    """A key for the verdict's cause, or `None` if too little is known to say that two sweeps share it."""
    if not isinstance(verdict.evidence, Growth | PiledUp):
        return None
    diagnosis = verdict.evidence.diagnosis
    if verdict.cause in (Cause.LIVE, None) and diagnosis.holders:
        holder = diagnosis.holders[0]
        # Each file can have a fixture or a class of the same name. Only a module's name is unique.
        is_local, place = holder.root.via not in (Via.MODULE, Via.GLOBAL, Via.REQUEST), holder.stored_at
        file = is_local and (place.file if place else verdict.subject.partition("::")[0])
        if holder.root.via == Via.LOCAL:  # each function has its own
            return holder.group, place or verdict.site
        # A library's registry is cured one callback at a time, and what has no container one line at a time.
        part = holder.callback if known_of(holder).has_container else place
        return holder.group, file, holder.owner != "user" and part
    if verdict.cause is Cause.CYCLE and diagnosis.cycle and (types := diagnosis.cycle.types):
        is_generic = all(name == "function" or hasattr(builtins, name) for name in types)
        return frozenset(types), is_generic and (verdict.site or verdict.subject)
    if verdict.native and verdict.native.function:
        return verdict.native, diagnosis.blame and diagnosis.blame.kept_by
    return None
