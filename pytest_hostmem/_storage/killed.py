"""The record of a test, or of a file's collection, that the process did not survive."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from .._host import cgroup
from .._model.place import Place, Site
from .._model.records import TestRecord
from .blocks import LiveSet, read_live_set
from .entries import TIME_RESOLUTION, Collecting, Opening, Rise, Start
from .liveness import is_local
from .sources import with_code

_DEEPEST = 8  # frames; more tell nothing about the cause


def killed_record(
    journal: Path, opening: Opening, begun: Start | Collecting, rise: Rise | None, until: float
) -> TestRecord:
    """`until`: when the journal went on, as it does after the death of a forked child."""
    root = opening.run.root
    record = TestRecord(
        begun.subject,
        begun.sweep if isinstance(begun, Start) else begun.file,
        "killed",
        opening.worker,
        started=begun.started,
        oom_kills=_oom_kills(opening),
    )
    live_set = read_live_set(journal, root)
    if live_set and not begun.started - TIME_RESOLUTION <= live_set.at < until:
        live_set = None  # another test's
    if live_set and (rise is None or live_set.at > rise.at):
        rise = Rise(live_set.host, live_set.taken, live_set.at, _rising_stack(live_set, rise))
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
        stack=tuple(with_code(place, root) for place in rise.stack[:_DEEPEST]),
    )


def _rising_stack(live_set: LiveSet, rise: Rise | None) -> tuple[Place, ...]:
    """The largest live blocks are the last resort, since they may be an earlier test's."""
    witnesses = (live_set.request, rise, *live_set.live[:1])
    return next((witness.stack for witness in witnesses if witness and witness.stack), ())


def _oom_kills(opening: Opening) -> int | None:
    if opening.oom_counter is None or opening.oom_kills is None or not is_local(opening):
        return None
    kills = cgroup.oom_kills(opening.oom_counter)
    return kills - opening.oom_kills if kills is not None and kills >= opening.oom_kills else None
