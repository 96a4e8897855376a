"""Collects garbage, and notes which cohorts went with it."""

from __future__ import annotations

import collections
import gc
from collections.abc import Callable

from ..._host import system
from ..._host.generations import ObjectMark
from ..._model.lifetimes import Death, Release
from ..piles import is_paced
from .cohorts import Cohorts, Dying
from .sites import LiveSite

_LARGEST_OBJECT = 512  # of Python's own allocator


class Collector:
    def __init__(self, cohorts: Cohorts) -> None:
        self._cohorts = cohorts
        self._mark = ObjectMark()
        # The young garbage that we have freed since Python last collected any.
        self._forestalled: list[Dying] = []
        self._collections = 0

    def start_from_here(self) -> None:
        self._mark = ObjectMark()

    def young(self) -> int:
        """Collects only objects newer than our last collection, since a full one takes 100 to 600 ms beside torch."""
        return gc.collect(1) if self._mark.make_young() else gc.collect()

    def collect(
        self, epoch: int, how: Callable[[], int], was_young: Callable[[], bool]
    ) -> collections.Counter[LiveSite]:
        """Collects, and returns by site the freed bytes that Python's own collector would not have kept up with."""
        counts: list[int] = []
        self.note_pythons_collections(epoch)
        dying = self._cohorts.dying_in(epoch, lambda: counts.append(how()))
        self.start_from_here()
        self._collections = _collections()
        by_epoch: dict[int, list[Dying]] = collections.defaultdict(list)
        for each in dying:
            by_epoch[each.born_in].append(each)
        piled_up = collections.Counter[LiveSite]()
        # The collector's count is of containers, without the numbers or the text in them.
        objects = sum(each.bytes for each in dying if each.is_objects)
        counted = 0 if system.is_collector_off() else min(counts[0] * _LARGEST_OBJECT / max(objects, 1), 1)
        for born_in, own in by_epoch.items():
            paced = counted * sum(each.bytes for each in own if each.is_objects)
            keeps_up = is_paced(sum(each.bytes for each in own), paced)
            for each in own:
                if keeps_up or each.site.record.is_in_flight:
                    self._cohorts.note_death(each, born_in, Release.PROGRAM)  # as if it had never stayed
                else:
                    self._cohorts.note_death(each, epoch, Release.COLLECTION)
                    piled_up[each.site] += each.bytes
                    self._forestalled += [each] * was_young()
        return piled_up

    def note_pythons_collections(self, epoch: int) -> None:
        """Notes when Python would have freed the young garbage that we took from it, as a death of no bytes.

        Where each test leaves garbage on a line of its own, we collect after each, and never see Python do it.
        """
        if self._forestalled and _collections() > self._collections:
            for each in self._forestalled:
                self._cohorts.deaths.append(Death(each.site.record.id, each.born_in, epoch, 0))
            self._forestalled.clear()


def _collections() -> int:
    """How many collections have looked at all young objects."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])
