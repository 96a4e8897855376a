"""The record of a test, or of a file's collection, that the process did not survive."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from .._host import cgroup
from .._model.place import Place, Site
from .._model.records import BlockGroup, TestRecord
from .blocks import LiveSet, read_live_set
from .entries import RISE_NOTED_EACH, TIME_RESOLUTION, Collecting, Opening, Rise, Start
from .liveness import is_local
from .sources import with_code

_DEEPEST = 8  # frames; more tell nothing about the cause
_MOST_GROUPS = 16  # of live blocks; the smaller ones killed nothing


def killed_record(
    journal: Path, opening: Opening, begun: Start | Collecting, rise: Rise | None, until: float
) -> TestRecord:
    """The killed test's record. `until` is when the journal went on, as it does after the death of a forked child."""
    root = opening.run.root
    record = TestRecord(
        begun.subject,
        begun.sweep if isinstance(begun, Start) else begun.file,
        "killed",
        opening.worker,
        started=begun.started,
        oom_kills=_oom_kills(opening),
        collecting=isinstance(begun, Collecting),
    )
    live_set = read_live_set(journal, root)
    if live_set and not begun.started - TIME_RESOLUTION <= live_set.at < until:
        live_set = None  # another test's
    if live_set:
        record = dataclasses.replace(
            record,
            last_request=_group_with_code(live_set.request, root) if live_set.request else None,
            live_blocks=tuple(_group_with_code(group, root) for group in live_set.live[:_MOST_GROUPS]),
        )
        if rise is None and live_set.rise:
            rise = Rise(live_set.host, live_set.rise.size, begun.started, live_set.rise.stack)
        stack = _rising_stack(live_set, rise)
        if rise is None or live_set.at > rise.at:
            rise = Rise(live_set.host, live_set.taken, live_set.at)
        rise = dataclasses.replace(rise, stack=stack)
    if rise is None:
        return dataclasses.replace(
            record, unmeasured={"peak": "the process died before its memory rose much"}
        )
    return dataclasses.replace(
        record,
        peak=rise.height,
        sites=(Site("unattributed", rise.height),),
        lower_bound="the process died before the test ended",
        unmeasured={"retained": "the process died"},
        duration=max(rise.at - begun.started, 0.0),
        host_start=rise.host - rise.height,
        reached=rise.host,
        stack=_stack_with_code(rise.stack, root),
    )


def _stack_with_code(stack: tuple[Place, ...], root: str | None) -> tuple[Place, ...]:
    return tuple(with_code(place, root) for place in stack[:_DEEPEST])


def _group_with_code(group: BlockGroup, root: str | None) -> BlockGroup:
    return dataclasses.replace(group, stack=_stack_with_code(group.stack, root))


def _rising_stack(live_set: LiveSet, rise: Rise | None) -> tuple[Place, ...]:
    """The stack at which memory last rose.

    A request is exact, where a poll can come a line late, but it counts only if it is large enough to have made the
    rise.

    The largest live blocks are the last resort, since they may be an earlier test's.
    """
    request = live_set.request
    made_the_rise = request and rise and request.size >= rise.height // RISE_NOTED_EACH
    witnesses = (request if made_the_rise else None, rise, request, *live_set.live[:1])
    return next((witness.stack for witness in witnesses if witness and witness.stack), ())


def _oom_kills(opening: Opening) -> int | None:
    if opening.oom_counter is None or opening.oom_kills is None or not is_local(opening):
        return None
    kills = cgroup.oom_kills(opening.oom_counter)
    return kills - opening.oom_kills if kills is not None and kills >= opening.oom_kills else None
