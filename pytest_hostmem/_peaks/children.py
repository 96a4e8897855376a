"""Adds the descendants to a test's record: who held their peak, their categories, and their use of the GPU.

Each child knows its own peak, and the polls know what they held together. Where the children's peaks add up to more
than that, they did not come at once, and each is scaled down.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import replace

from .._model.accuracy import PEAK_ACCURACY
from .._model.children import Child, ChildEvidence, ChildLog
from .._model.place import CATEGORIES, Site
from .._model.records import TestRecord
from .._model.sizes import MiB
from .attributor import Attributor
from .peak import IMPORTS, OWN, Replay
from .sites import Charge, SiteMaker, charge

DEVICE_FIGURES = ("gpu_peak", "gpu_retained", "pinned", "pinned_allocations", "pageable_readback")

_MOST_SAVED = 8
_MOST_KEPT_SITES = 3
_IMPORTS = Site("imports", 0, code="(modules that the children loaded)")
_COPIED = Site("forked", 0, code="(the parent's pages, copied on a write or by reference counting)")
_ON_A_CARD = "a child process uses the GPU, and of a child only torch's tensors on the card are measured"
_DROPPED = "the children made more allocations than their records have room for"


class _Child:
    def __init__(self, log: ChildLog, most_anonymous: int, attributor: Attributor) -> None:
        self.log = log
        self._attributor = attributor
        self._replay = replay = Replay(log.host, frozenset(), attributor, by_category=True)
        self.imports = replay.highest[IMPORTS].bytes
        self.at_the_end = replay.held_by(OWN, len(log.host.moments))
        self.at_the_end += self._filled_since(most_anonymous - log.anonymous_at_start - self.imports)
        self.charges = max(replay.at_its_highest(OWN), self.at_the_end, key=_bytes)
        self.peak = _bytes(self.charges)
        self.on_device = Replay(log.device, frozenset(), attributor, by_category=False).at_its_highest(OWN)

    def _filled_since(self, growth: int) -> list[Charge]:
        """What the polls saw beyond its last record went into the blocks that it had not filled by then."""
        gap = growth - _bytes(self.at_the_end)
        latest: list[Charge] = []
        others: list[Charge] = []
        for stack, rest in self.log.unfilled if gap >= PEAK_ACCURACY else ():
            if not self._attributor.is_import(stack):
                own = latest if stack is self.log.latest else others
                own.append(charge(self._attributor.of(stack), stack, rest))
        # An older one has had its chance, and is more likely to be a reservation.
        latest = _up_to(gap, latest)
        left = gap - _bytes(latest)
        return latest + (_up_to(left, others) if left >= PEAK_ACCURACY else [])

    def category(self, name: str) -> list[Charge]:
        last = [each for each in self.at_the_end if self._attributor.of(each.stack).category == name]
        return max(self._replay.at_its_highest(name), last, key=_bytes)


def with_children(
    record: TestRecord, evidence: ChildEvidence, attributor: Attributor, maker: SiteMaker
) -> TestRecord:
    children = [
        _Child(log, evidence.most_anonymous.get(log.pid, 0), attributor)
        for log in sorted(evidence.logs, key=lambda log: (log.started, log.pid))
    ]
    together = _one_a_process(child for child in children if child.log.pid in evidence.at_peak)
    total = record.children_peak or 0
    alone = max(children, key=lambda child: child.peak + child.imports, default=None)
    if alone and alone.peak + alone.imports > total:  # the polls missed it
        total = alone.peak + alone.imports
        together = together if alone in together else [alone]
    room = max([total - sum(child.imports for child in together), *(child.peak for child in together)])
    charges = _up_to(room, [each for child in together for each in child.charges])
    imports = min(sum(child.imports for child in together), total - _bytes(charges))
    copied = min(_copied(together, evidence), total - _bytes(charges) - imports)
    sites = maker.sites([*charges, Charge(_IMPORTS, imports), Charge(_COPIED, copied)], total)
    record = replace(
        record,
        children_peak=total,
        child_sites=sites or None,
        child_processes=_saved(children, evidence, attributor, maker),
    )
    record = _with_categories(record, children, together, room, maker)
    least = min((record.budgets[name] for name in CATEGORIES if name in record.budgets), default=total)
    if evidence.largest_dropped > least or any(log.host.dropped_moments for log in evidence.logs):
        record = replace(record, lower_bounds={"categories": _DROPPED} | record.lower_bounds)
    return _with_devices(record, children, evidence, maker)


def _with_categories(
    record: TestRecord, children: list[_Child], together: list[_Child], room: int, maker: SiteMaker
) -> TestRecord:
    """A category's figure is the test's own or its children's, whichever is higher."""
    peaks, sites = dict(record.category_peaks), record.category_sites
    for name in CATEGORIES:
        at_once = _up_to(room, [each for child in together for each in child.category(name)])
        charges = max([at_once, *(child.category(name) for child in children)], key=_bytes)
        if _bytes(charges) > peaks.get(name, 0):
            peaks[name] = _bytes(charges)
            if name in record.budgets:
                others = (site for site in sites if name not in (site.category, site.region))
                sites = (*others, *maker.sites(charges, peaks[name]))
    return replace(record, category_peaks=peaks, category_sites=sites)


def _with_devices(
    record: TestRecord, children: list[_Child], evidence: ChildEvidence, maker: SiteMaker
) -> TestRecord:
    """A pool keeps what it has taken, so the peaks of processes that ran side by side add up."""
    users = [child for child in children if child.on_device]
    at_once = (
        _one_a_process(each for each in users if each.log.started <= child.log.started <= each.log.ended)
        for child in users
    )
    charges = max(
        ([c for each in group for c in each.on_device] for group in at_once), key=_bytes, default=[]
    )
    if charges:
        sites = (*(record.gpu_sites or ()), *maker.sites(charges, _bytes(charges)))
        record = replace(
            record,
            gpu_peak=(record.gpu_peak or 0) + _bytes(charges),
            gpu_sites=tuple(sorted(sites, key=lambda site: -site.bytes)),
        )
    if evidence.locked and record.pinned_peak is not None:
        record = replace(record, pinned_peak=record.pinned_peak + evidence.locked)
    if on_a_card := evidence.on_a_card | {child.log.pid for child in users}:
        have_ended = on_a_card.isdisjoint(evidence.running)  # and so they retain nothing
        figures = (name for name in DEVICE_FIGURES if not (have_ended and name == "gpu_retained"))
        record = replace(record, lower_bounds=dict.fromkeys(figures, _ON_A_CARD) | record.lower_bounds)
    return record


def _saved(
    children: list[_Child], evidence: ChildEvidence, attributor: Attributor, maker: SiteMaker
) -> tuple[Child, ...]:
    cut_short = sorted((child for child in children if child.log.is_cut_short), key=lambda child: -child.peak)
    victims = cut_short[: evidence.oom_kills]  # the kernel takes the largest
    children = [child for child in children if _weight(child) >= MiB or child in victims]
    numbers = {pid: n for n, pid in enumerate(dict.fromkeys(child.log.pid for child in children), start=1)}
    largest = sorted(_one_a_process(children), key=lambda child: (child not in victims, -_weight(child)))
    return tuple(
        Child(
            role=child.log.role or f"child {numbers[child.log.pid]}",
            peak=child.peak,
            sites=maker.sites(child.charges, child.peak),
            kept_sites=maker.sites(child.at_the_end, _bytes(child.at_the_end))[:_MOST_KEPT_SITES]
            if child.log.pid in evidence.running
            else (),
            gpu_peak=_bytes(child.on_device),
            cut_short_at=attributor.locate(child.log.latest.frames) if child.log.is_cut_short else None,
            oom_killed=child in victims,
        )
        for child in largest[:_MOST_SAVED]
    )


def _copied(children: Iterable[_Child], evidence: ChildEvidence) -> int:
    """A forked child's private pages, less those that are new."""
    shares = ((child.log, evidence.at_peak.get(child.log.pid)) for child in children if child.log.is_forked)
    return sum(
        max(share.private - max(share.anonymous - log.anonymous_at_start, 0), 0)
        for log, share in shares
        if share
    )


def _one_a_process(children: Iterable[_Child]) -> list[_Child]:
    """A process has a record for each stretch between two pauses of the window. The largest stands for it."""
    by_pid: dict[int, list[_Child]] = collections.defaultdict(list)
    for child in children:
        by_pid[child.log.pid].append(child)
    return [max(own, key=_weight) for own in by_pid.values()]


def _weight(child: _Child) -> int:
    return child.peak + _bytes(child.on_device)


def _bytes(charges: Sequence[Charge]) -> int:
    return sum(each.bytes for each in charges)


def _up_to(most: int, charges: list[Charge]) -> list[Charge]:
    found = _bytes(charges)
    return charges if found <= most else [each._replace(bytes=each.bytes * most // found) for each in charges]
