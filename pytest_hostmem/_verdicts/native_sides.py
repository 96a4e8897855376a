"""A library's cache that Python sees only a part of is one cause, though it grows as `live` and as `native`."""

from __future__ import annotations

import re
from dataclasses import replace

from .._leaks.known import known_of
from .._model.kinds import Cause
from .verdict import Growth, Verdict


def with_native_sides(verdicts: list[Verdict]) -> list[Verdict]:
    """Merges one sweep's `native` growth into its `live` growth, where a known holder explains both."""
    on_host = {verdict.cause: verdict for verdict in verdicts if verdict.memory == "host"}
    live, native = on_host.get(Cause.LIVE), on_host.get(Cause.NATIVE)
    if not (live and native and native.native and isinstance(live.evidence, Growth)):
        return verdicts
    diagnosis = live.evidence.diagnosis
    side = known_of(diagnosis.holders[0]).native_side if diagnosis.holders else None
    if not (side and re.search(side, native.native.search_text, re.I)):
        return verdicts
    total = (live.total or 0) + (native.total or 0)
    both = replace(
        live,
        bytes=round(total / live.evidence.cases),
        total=total,
        frees=None,  # whether the native part goes with the holder is not known
    )
    return [both if verdict is live else verdict for verdict in verdicts if verdict is not native]
