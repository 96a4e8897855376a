"""What became of the memory that a row of epochs left: a sweep's cases, or a fixture's setups."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._model.kinds import Cause
from .._model.lifetimes import AllocationSite, Cohort, Death, Lifetimes, Release
from .thresholds import FEWEST_EPOCHS
from .warmup import WarmUp


@dataclass(slots=True)
class History:
    """The births and deaths of one site, or of several with one owner. Epochs are positions in the row."""

    sites: list[AllocationSite]
    born: dict[int, int] = field(default_factory=dict)  # the bytes of each epoch that left any
    deaths: list[tuple[int, int, int]] = field(default_factory=list)  # when, of which epoch, and how much
    # These were freed by our collections, so they still count as alive.
    collected: list[tuple[int, int, int]] = field(default_factory=list)
    # How many blocks each epoch allocated. It is 0 for one that only wrote pages of older blocks.
    blocks: dict[int, int] = field(default_factory=dict)

    def alive(self) -> dict[int, int]:
        """The bytes still alive after the last epoch, by the epoch of their birth."""
        left = dict(self.born)
        for _, epoch, size in self.deaths:
            left[epoch] -= size
        return {epoch: size for epoch, size in left.items() if size > 0}


def joined(histories: Iterable[History]) -> History:
    whole = History([])
    for each in histories:
        whole.sites += each.sites
        whole.deaths += each.deaths
        whole.collected += each.collected
        for epoch, count in each.blocks.items():
            whole.blocks[epoch] = whole.blocks.get(epoch, 0) + count
        for epoch, size in each.born.items():
            whole.born[epoch] = whole.born.get(epoch, 0) + size
    return whole


class Process:
    """One process's lifetimes, by epoch."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        self.sites = {site.id: site for site in lifetimes.sites}
        # A damaged journal may have lost the line that described a site.
        self.lifetimes = lifetimes = replace(
            lifetimes,
            cohorts=tuple(each for each in lifetimes.cohorts if each.site in self.sites),
            deaths=tuple(each for each in lifetimes.deaths if each.site in self.sites),
        )
        self.warmup = WarmUp()
        self.born_in: dict[int, list[Cohort]] = {}
        self.died_in: dict[int, list[Death]] = {}
        self.deaths_of: dict[tuple[int, int], list[Death]] = {}
        for cohort in lifetimes.cohorts:
            self.born_in.setdefault(cohort.born_in, []).append(cohort)
            self.warmup.add(self.sites[cohort.site], cohort)
        for death in lifetimes.deaths:
            self.died_in.setdefault(death.died_in, []).append(death)
            self.deaths_of.setdefault((death.site, death.born_in), []).append(death)

    def histories(self, epochs: Sequence[int], *, of_setups: bool = False) -> list[History]:
        """The history of each site over these ascending epochs, without warm-up.

        Cases are followed to the end of the last one. A fixture's setups are followed to the end of the run, since
        their memory is meant to last until their teardown.
        """
        histories: dict[int, History] = {}
        deaths: dict[int, list[tuple[int, Death]]] = collections.defaultdict(list)
        for position, epoch in enumerate(epochs):
            for cohort in self._left_by(epoch):
                history = histories.setdefault(cohort.site, History([self.sites[cohort.site]]))
                history.born[position] = history.born.get(position, 0) + cohort.bytes
                history.blocks[position] = history.blocks.get(position, 0) + cohort.blocks
                deaths[cohort.site] += (
                    (position, death) for death in self.deaths_of.get((cohort.site, cohort.born_in), ())
                )
        for site, history in histories.items():
            _add_deaths(history, deaths[site], epochs, of_setups=of_setups)
        return [history for history in histories.values() if history.born]

    def _left_by(self, epoch: int) -> Iterable[Cohort]:
        """The epoch's cohorts, plus what the user's hooks and threads kept between that window and the next."""
        after = (each for each in self.born_in.get(epoch + 1, ()) if _is_the_users(self.sites[each.site]))
        cohorts = (*self.born_in.get(epoch, ()), *after)
        return (each for each in cohorts if not self.warmup.covers(self.sites[each.site], each))


def _is_the_users(site: AllocationSite) -> bool:
    """What a thread has in flight is left out: one coarse sample of it would break a small budget."""
    return site.origin is not None and not site.origin.approximate and not site.is_in_flight


def _add_deaths(
    history: History, deaths: list[tuple[int, Death]], epochs: Sequence[int], *, of_setups: bool
) -> None:
    ended: dict[int, set[int]] = collections.defaultdict(set)
    for born, death in deaths:
        if death.by == Release.TEARDOWN:
            ended[death.died_in].add(born)
    # A site that was never searched may have been garbage. Only its later deaths can show that, so they all count.
    (site,) = history.sites
    is_unseen = site.cause == Cause.UNKNOWN and site.unknown_because is None
    for born, death in deaths:
        when = bisect.bisect_left(epochs, death.died_in)
        has_never_stayed = death.by == Release.PROGRAM and death.died_in == death.born_in
        if has_never_stayed or death.by == Release.FRAMES:
            history.born[born] -= death.bytes
        elif death.by == Release.COLLECTION:
            history.collected.append((when, born, death.bytes))
        elif is_unseen or ((of_setups or death.died_in <= epochs[-1]) and not _had_piled_up(death, ended)):
            history.deaths.append((when, born, death.bytes))
    history.born = {epoch: size for epoch, size in history.born.items() if size > 0}
    history.deaths = [death for death in history.deaths if death[1] in history.born]
    history.collected = [death for death in history.collected if death[1] in history.born]


def _had_piled_up(death: Death, ended: Mapping[int, set[int]]) -> bool:
    """Whether a wide fixture's teardown freed what many cases had added to it. That still counts as growth."""
    return death.by == Release.TEARDOWN and len(ended[death.died_in]) >= FEWEST_EPOCHS
