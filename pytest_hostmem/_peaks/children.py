"""Adds the descendants to a test's record: who held their peak, and their categories.

Each child knows its own peak, and the polls know what they held together. Where the children's peaks add up to more
than that, they did not come at once, and each is scaled down.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from dataclasses import replace

from .._model.accuracy import PEAK_ACCURACY
from .._model.children import CUT_SHORT, NO_SOURCE, NOT_FOLLOWED, Child, ChildEvidence, ChildLog, Height
from .._model.place import CATEGORIES, Site
from .._model.records import TestRecord
from .._model.sizes import MiB
from .._model.stack import NOWHERE, PICKLED_FILE
from .attributor import Attributor
from .bytecode import with_its_file
from .child_devices import device_use, with_child_devices
from .peak import IMPORTS, OWN, Replay
from .sites import Charge, SiteMaker, charge, size_of

_MOST_SAVED = 8
_MOST_KEPT_SITES = 3
_IMPORTS = Site("imports", 0, code="(the children's interpreters and modules)")
_COPIED = Site("forked", 0, code="(the parent's pages, copied on a write or by reference counting)")
_MAYBE_AT_ONCE = "the test and its children break the budget together, if they held theirs at the same time"
_DROPPED = "the children made more allocations than their records have room for"


class _Child:
    def __init__(self, log: ChildLog, height: Height, attributor: Attributor) -> None:
        self.log = log
        self._attributor = attributor
        self._replay = replay = Replay(log.host, frozenset(), attributor, by_category=True)
        self.imports = max(replay.highest[IMPORTS].bytes + log.beside_imports, 0)
        self.at_the_end = replay.held_by(OWN, len(log.host.moments))
        filled = self._filled_since(height.bytes - log.anonymous_at_start - self.imports)
        self.at_the_end += filled
        self.charges = max(replay.at_its_highest(OWN), self.at_the_end, key=size_of)
        self.peak = size_of(self.charges)
        self.device = device_use(log, attributor)
        # A killed child writes no more, so only a later poll tells a block that it filled from a reservation.
        is_unseen = log.is_cut_short and height.held_at < log.ended and not attributor.is_import(log.latest)
        rest = sum(rest for stack, rest in log.unfilled if is_unseen and stack is log.latest)
        self.unseen = max(rest - size_of(filled), 0)

    def _filled_since(self, growth: int) -> list[Charge]:
        """Charges the growth that polls saw after the child's last record to the blocks it had not yet filled."""
        gap = growth - size_of(self.at_the_end)
        latest: list[Charge] = []
        others: list[Charge] = []
        for stack, rest in self.log.unfilled:
            if gap >= min(PEAK_ACCURACY, rest / 2) and not self._attributor.is_import(stack):
                own = latest if stack is self.log.latest else others
                own.append(charge(self._attributor.of(stack), stack, rest))
        # The latest block comes first. An older one that is still unfilled is more likely a reservation.
        latest = _up_to(gap, latest)
        left = gap - size_of(latest)
        return latest + (_up_to(left, others) if left >= PEAK_ACCURACY else [])

    def category(self, name: str) -> list[Charge]:
        last = [each for each in self.at_the_end if self._attributor.of(each.stack).category == name]
        return max(self._replay.at_its_highest(name), last, key=size_of)


def with_children(
    record: TestRecord, evidence: ChildEvidence, attributor: Attributor, maker: SiteMaker
) -> TestRecord:
    children = [
        _Child(log, evidence.heights.get(log.pid, Height()), attributor)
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
    imports = min(sum(child.imports for child in together), total - size_of(charges))
    copied = min(evidence.copied, total - size_of(charges) - imports)
    sites = maker.sites([*charges, Charge(_IMPORTS, imports), Charge(_COPIED, copied)], total)
    record = replace(
        record,
        children_peak=total,
        child_sites=sites or None,
        child_processes=_saved(children, evidence, attributor, maker),
    )
    record = _with_categories(record, children, together, room, maker)
    record = _with_doubt(record, min(evidence.most_unfollowed, total), NOT_FOLLOWED)
    unread = (each for child in children for each in child.charges if _lacks_its_source(each))
    record = _with_doubt(record, min(size_of(unread), total), NO_SOURCE)
    record = _with_unseen(record, [child for child in children if child.unseen], attributor)
    least = min((record.budgets[name] for name in CATEGORIES if name in record.budgets), default=total)
    if (dropped := sum(map(_dropped, evidence.logs))) or evidence.largest_dropped > least:
        bounds = {"categories": _DROPPED} | record.lower_bounds
        record = replace(record, dropped=record.dropped + dropped, lower_bounds=bounds)
    return with_child_devices(record, [child.device for child in children], evidence.card, maker)


def _lacks_its_source(held: Charge) -> bool:
    return any(with_its_file(frame).file == PICKLED_FILE for frame in held.stack.frames)


def _dropped(log: ChildLog) -> int:
    """What a child's ledger had no room for, and the blocks whose stacks its table had no room for."""
    return log.host.dropped_moments + sum(each.stack is NOWHERE for each in log.host.allocations)


def _with_categories(
    record: TestRecord, children: list[_Child], together: list[_Child], room: int, maker: SiteMaker
) -> TestRecord:
    """A category's figure is the test's own or its children's, whichever is higher. Their sum is the most."""
    peaks, sites, bounds = dict(record.category_peaks), record.category_sites, record.lower_bounds
    for name in CATEGORIES:
        at_once = _up_to(room, [each for child in together for each in child.category(name)])
        charges = max([at_once, *(child.category(name) for child in children)], key=size_of)
        own, theirs = peaks.get(name, 0), size_of(charges)
        if max(own, theirs) <= record.budgets.get(name, math.inf) < own + theirs:
            bounds = {"categories": _MAYBE_AT_ONCE} | bounds
        if theirs > own:
            peaks[name] = theirs
            if name in record.budgets:
                others = (site for site in sites if name not in (site.category, site.region))
                sites = (*others, *maker.sites(charges, peaks[name]))
    return replace(record, category_peaks=peaks, category_sites=sites, lower_bounds=bounds)


def _with_unseen(record: TestRecord, children: list[_Child], attributor: Attributor) -> TestRecord:
    """Marks the figures that killed children may have raised after their last polls."""
    for child in children:
        record = _with_doubt(record, child.unseen, CUT_SHORT, [attributor.of(child.log.latest).category])
    rise = sum(max(size_of(child.at_the_end) + child.unseen - child.peak, 0) for child in children)
    if rise > max(record.budgets.get("children", 0) - (record.children_peak or 0), PEAK_ACCURACY):
        return replace(record, lower_bounds={"children": CUT_SHORT} | record.lower_bounds)
    return record


def _with_doubt(record: TestRecord, size: int, reason: str, names: Iterable[str] = CATEGORIES) -> TestRecord:
    """Makes the categories lower bounds, if so many more bytes in one of these would break its budget."""
    rooms = (record.budgets.get(name, math.inf) - record.category_peaks.get(name, 0) for name in names)
    if size > PEAK_ACCURACY and any(0 <= room < size for room in rooms):
        return replace(record, lower_bounds={"categories": reason} | record.lower_bounds)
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
            kept_sites=maker.sites(child.at_the_end, size_of(child.at_the_end))[:_MOST_KEPT_SITES]
            if child.log.is_running
            else (),
            gpu_peak=size_of(child.device.gpu),
            pinned_peak=size_of(child.device.pinned),
            cut_short_at=attributor.locate(child.log.latest.frames) if child.log.is_cut_short else None,
            oom_killed=child in victims,
        )
        for child in largest[:_MOST_SAVED]
    )


def _one_a_process(children: Iterable[_Child]) -> list[_Child]:
    """The largest record of each process, which has one for each stretch between two pauses of the window."""
    by_pid: dict[int, list[_Child]] = collections.defaultdict(list)
    for child in children:
        by_pid[child.log.pid].append(child)
    return [max(own, key=_weight) for own in by_pid.values()]


def _weight(child: _Child) -> int:
    return child.peak + size_of(child.device.gpu) + size_of(child.device.pinned)


def _up_to(most: int, charges: list[Charge]) -> list[Charge]:
    found = size_of(charges)
    return charges if found <= most else [each._replace(bytes=each.bytes * most // found) for each in charges]
