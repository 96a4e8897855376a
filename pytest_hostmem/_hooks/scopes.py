"""Measures collection and wide fixtures under their own names."""

from __future__ import annotations

import collections
from typing import Any

import pytest

from .._records.model import ScopeRecord, TestRecord
from .._sizes import KiB
from .markers import parameters_of

_WORTH_RECORDING = 256 * KiB


def scope_record(
    figures: TestRecord, scope: str, requested_by: tuple[str, ...] = (), autouse: str | None = None
) -> ScopeRecord | None:
    sizes = (figures.peak, figures.retained, figures.warmup, figures.pinned_peak, figures.gpu_peak)
    if max(size or 0 for size in sizes) < _WORTH_RECORDING:
        return None
    holder = figures.holders[0] if figures.holders else None
    return ScopeRecord(
        name=figures.nodeid,
        scope=scope,
        worker=figures.worker,
        peak=figures.peak,
        retained=figures.retained,
        warmup=figures.warmup,
        pinned_peak=figures.pinned_peak,
        gpu_peak=figures.gpu_peak,
        sites=figures.sites,
        holder=holder.group if holder else None,
        requested_by=requested_by,
        autouse=autouse,
        started=figures.started,
    )


def parameter_roots(collected: list[Any]) -> list[tuple[str, object]]:
    values: dict[str, list[object]] = collections.defaultdict(list)
    for item in collected:
        if parameters := parameters_of(item):
            values[f"the parametrize values of {item.originalname}"] += parameters.values()
    return list(values.items())


def who_requested(name: str, item: pytest.Item) -> tuple[tuple[str, ...], str | None]:
    """The fixtures between this one and the test, then the test; and the autouse fixture that began it, if any."""
    info = getattr(item, "_fixtureinfo", None)
    if info is None:
        return (item.nodeid,), None
    asked = {*info.argnames, *(used for mark in item.iter_markers("usefixtures") for used in mark.args)}
    asked.update(item.config.getini("usefixtures"))
    chains = collections.deque(
        [first] for first in sorted(info.initialnames, key=lambda first: first not in asked)
    )
    seen = set()
    while chains:
        chain = chains.popleft()
        if chain[0] == name:
            return (*chain[1:], item.nodeid), None if chain[-1] in asked or chain[-1].startswith(
                "_"
            ) else chain[-1]
        if chain[0] not in seen:
            seen.add(chain[0])
            definitions = info.name2fixturedefs.get(chain[0], ())
            chains.extend([needed, *chain] for definition in definitions for needed in definition.argnames)
    return (item.nodeid,), None
