"""What the children hold between two readings of their page tables, each of which takes milliseconds a process.

A process's own counts take microseconds, and tell which anonymous pages it has taken. They do not tell whether a
fault has copied an inherited page, nor who else maps a page of shared memory. So they give bounds.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import NamedTuple

from .._host.children import Activity, Counts, Pages
from .._model.accuracy import SMALLEST_STEP
from .._model.children import ProcessMemory
from .._model.frozen import EMPTY


class Estimate(NamedTuple):
    least: int
    likely: int  # if each child goes on copying as it did, and the machine's count bears that out
    most: int  # if every fault was a copy
    shares: Mapping[int, ProcessMemory]  # by pid, as in `least`


class _Doubt(NamedTuple):
    """Bytes that the children may have added."""

    likely: int
    most: int


class ChildReading(NamedTuple):
    held: int = 0
    shares: Mapping[int, ProcessMemory] = EMPTY
    activity: Activity = EMPTY  # from just before, with an entry for each share
    ours: Pages = Pages()
    machine: int | None = None
    time: float = 0
    copying: Mapping[int, float] = EMPTY  # by pid, the part of its faults that were copies

    def after(self, earlier: ChildReading) -> ChildReading:
        """This reading, with how much each child has copied since the earlier one."""
        copying = {}
        for pid in self.shares.keys() & earlier.shares.keys():
            copied = max(_inherited(earlier.shares[pid]) - _inherited(self.shares[pid]), 0)
            faulted = max(self.activity[pid].faulted - earlier.activity[pid].faulted, copied)
            copying[pid] = (copied + SMALLEST_STEP) / (faulted + SMALLEST_STEP)  # a few faults prove nothing
        return self._replace(copying=copying)

    def estimate(self, counts: Counts, last_poll: Activity) -> Estimate:
        activity, ours, _ = counts
        known = {pid for pid in self.shares if pid in activity}
        known = {pid for pid in known if activity[pid].is_forked == self.activity[pid].is_forked}
        shares, doubts, copies = {}, [], []
        for pid, now in activity.items():
            before = self.activity[pid] if pid in known else Pages()
            shares[pid] = _moved(self.shares[pid], before, now) if pid in known else _new(now)
            # Shared memory that comes and goes from poll to poll would be gone before it was read.
            lasting = min(now.shared, last_poll.get(pid, Pages()).shared)
            doubts.append(_Doubt(lasting - before.shared, now.shared - before.shared))
            if now.is_forked:
                beyond_ours = 0 if pid in known else now.anonymous - ours.anonymous  # it may be in huge pages
                faulted = now.faulted - before.faulted + max(beyond_ours, 0)
                copies.append(_Doubt(int(faulted * self.copying.get(pid, 1)), faulted))
        # Forked children keep what we copy or free.
        if forked := [pid for pid, now in activity.items() if now.is_forked]:
            freed, faulted = max(self.ours.anonymous - ours.anonymous, 0), ours.faulted - self.ours.faulted
            copied = int(faulted * max(self.copying.get(pid, 1) for pid in forked))
            copies.append(_Doubt(freed + copied, freed + faulted))
        in_copies = _total(copies)
        if known == activity.keys() == self.shares.keys():
            in_copies = in_copies._replace(likely=min(in_copies.likely, self._unexplained(counts)))
        doubts.append(in_copies)
        sure, in_common = sum(map(_own, shares.values())), self.held - sum(map(_own, self.shares.values()))
        if known == self.shares.keys():
            sure += in_common
        elif known:
            doubts.append(_Doubt(in_common, in_common))
        largest = max((now.shared for now in activity.values()), default=0) - ours.shared
        least = max(sure + max(largest - sum(share.shared for share in shares.values()), 0), 0)
        # However many pages a fork shares with us, those beyond our own number cannot be ours.
        least = max([least, *(now.anonymous - ours.anonymous for now in activity.values())])
        likely, most = _total(doubts)
        return Estimate(least, sure + likely, sure + most, shares)

    def _unexplained(self, now: Counts) -> int:
        """How far the machine's count has moved apart from the family's. A copy raises only the former.

        Other processes move it too, either way. They hide copies only if they free just as much at every poll.
        """
        if not (self.machine and now.machine):
            return sys.maxsize
        before = self.ours.anonymous + sum(each.anonymous for each in self.activity.values())
        family = now.ours.anonymous + sum(each.anonymous for each in now.activity.values())
        return abs(now.machine - self.machine - (family - before))


def _total(doubts: list[_Doubt]) -> _Doubt:
    return _Doubt(sum(max(each.likely, 0) for each in doubts), sum(max(each.most, 0) for each in doubts))


def _inherited(share: ProcessMemory) -> int:
    return share.anonymous - share.private


def _own(share: ProcessMemory) -> int:
    return share.private + share.shared


def _new(now: Pages) -> ProcessMemory:
    own = 0 if now.is_forked else now.anonymous + now.swapped
    return ProcessMemory(own, now.anonymous, own)


def _moved(share: ProcessMemory, before: Pages, now: Pages) -> ProcessMemory:
    taken = now.anonymous - share.anonymous + now.swapped - before.swapped
    shared = min(share.shared, now.shared)
    return ProcessMemory(
        share.proportional + taken, now.anonymous, share.private + taken, shared, share.locked
    )
