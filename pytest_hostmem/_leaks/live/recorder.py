"""Follows a process's cohorts from window to window, and starts a look at the sites that have kept enough."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ..._host.stacks import stack_with
from ..._model.lifetimes import Lifetimes, Release
from ..._model.retained import RetainedMemory, Share
from ..._model.stack import Stack
from ..caches import is_known_cache
from ..retained import retained_in
from ..thresholds import FINEST_BUDGET, NOTICEABLE, WORTH_SAYING
from ..warmup import WarmUp
from .explain import Explainer
from .schedule import Row, is_too_large_to_leave_open, size_of
from .sites import LiveSite, unexplained


@dataclass(slots=True, eq=False, repr=False)
class WindowFacts:
    """What the recorder must know of a window."""

    number: int
    row: str | None  # the sweep, the file or the wide fixture with whose other windows it is judged
    ignored_below: int = (
        0  # what it leaves is not looked at unless it is this much, or qualifies with its row
    )
    retained: float | None = None  # its budget on what stays; the smallest, if there is one for each memory
    has_imported: bool = False
    is_last: Callable[[], bool] = bool  # whether it is the last window of its row


class Recorder:
    def __init__(self, explainer: Explainer) -> None:
        self._explainer = explainer
        self._sites, self._cohorts = explainer.sites, explainer.cohorts
        self._warmup = WarmUp()
        self._rows: dict[str | None, Row] = {}
        self._unchecked: dict[str | None, Row] = {}  # those that have gained since a wide fixture last ended
        self._pytests_before = 0

    def begin_tests(self) -> None:
        self._cohorts.update()
        self._pytests_before = self._cohorts.pytests
        if self._explainer.collector:
            self._explainer.collector.start_from_here()

    def allow(self, name: str | None, growth: float) -> None:
        """Adds one window's `growth` budget to what its row may keep."""
        row = self._rows.setdefault(name, Row())
        row.allowed = (row.allowed or 0) + max(growth, FINEST_BUDGET)

    def is_quiet(self, epoch: int, name: str | None, is_last: Callable[[], bool]) -> bool:
        """Whether the window has left nothing, and no look is due at its end."""
        self._cohorts.update()
        self._cohorts.count_pools(epoch)
        if any(births.bytes for births in self._cohorts.births.get(epoch, {}).values()):
            return False
        if (row := self._rows.get(name)) and is_last():
            if row.needs_a_last_look():
                return False
            self._end_row(name)
        return True

    def _end_row(self, name: str | None) -> None:
        self._rows.pop(name, None)
        self._unchecked.pop(name, None)

    def explain(self, window: WindowFacts, going_on: Collection[LiveSite] = ()) -> None:
        """Looks at what the window and its row have left, if that is due.

        `going_on` are the sites growing in its loops.
        """
        self._explainer.endings.after_teardown()
        births = self._cohorts.births.get(window.number, {})
        for site, cohort in births.items():
            if site.is_import:  # a module that is loaded again is no first use
                cohort.first_use = cohort.allocated * window.has_imported
            elif site in going_on:
                cohort.first_use = site.first_use = 0
        own = [site for site in births if window.number in site.alive and not site.is_import]
        row = self._rows.setdefault(window.row, Row()) if window.row else Row()
        row.add(own)
        if own and window.row:
            self._unchecked[window.row] = row
        is_last = bool(row.sites or row.allowed) and window.is_last()
        # An earlier look says nothing about a loop's pile if it found only garbage that Python keeps up with.
        in_loops = unexplained(site for site in own if site in going_on)
        unseen = [site for site in own if not site.epochs_seen or site in in_loops]
        is_new = sum(site.alive[window.number] for site in unseen) >= max(WORTH_SAYING, window.ignored_below)

        def is_over() -> bool:
            """Whether the budget is broken. Warm-up counts until a search has shown that the user does not hold it."""
            left = (site.alive.get(window.number, 0) for site in own if not site.record.is_in_flight)
            return window.retained is not None and sum(left) > max(window.retained, FINEST_BUDGET)

        def wants_full_search() -> bool:
            is_open = is_over() and not all(is_known_cache(site.record) for site in unexplained(own))
            is_large = is_new and is_too_large_to_leave_open(unseen)
            return is_open or is_large or row.needs_a_full_search() or (is_last and row.needs_a_last_search())

        is_due = own and (is_new or is_over() or row.has_just_qualified() or row.needs_a_full_search())
        if is_due or (is_last and row.needs_a_last_look()):
            sites = row.grown_sites() if is_last or is_over() else row.open_sites()
            self._explainer.look(sites, window.number, wants_full_search)
        if is_last or not (row.sites or row.allowed):
            self._end_row(window.row)

    def before_teardown(self, epoch: int, fixture: str) -> None:
        """Takes the last looks before a wide fixture ends, since its value may be a holder."""
        self._last_looks(epoch)
        self._cohorts.teardowns.add(epoch | 1)
        self._explainer.endings.begin(fixture)

    def after_test(self, epoch: int) -> None:
        """Called once pytest has dropped the values of the fixtures that ended with the test."""
        self._cohorts.count_pools(epoch)
        if self._explainer.collector:
            self._explainer.collector.note_pythons_collections(epoch)
        if self._explainer.endings.is_waiting:
            self._cohorts.update()
            self._explainer.endings.after_test()

    def _last_looks(self, epoch: int) -> None:
        rows, self._unchecked = self._unchecked, {}
        for row in rows.values():
            if row.needs_a_last_look():
                self._explainer.look(row.grown_sites(), epoch, row.needs_a_last_search)

    def end_run(self, epoch: int) -> None:
        """Looks at what was too small for any row.

        It can add up to a leak of the run, and the balance names its holders.
        """
        self.after_test(epoch)
        self._cohorts.update()
        self._last_looks(epoch)
        self._explainer.has_run_ended = True
        rest = Row()
        rest.add(site for site in self._sites if site.has_grown and site.sweep)
        if size_of(rest.sites) >= WORTH_SAYING:
            self._explainer.look(rest.sites, epoch, lambda: rest.needs_a_full_search(NOTICEABLE))

    def retained(self, epoch: int, rest: RetainedMemory) -> RetainedMemory:
        """The window's figures as far as they are known now. A later epoch can show that its warm-up was a leak."""
        cohorts, births = self._cohorts.of_epoch(epoch), self._cohorts.births.get(epoch, {})
        deaths = [death for death in self._cohorts.deaths if death.died_in == epoch]
        if not (cohorts or deaths):
            return rest
        numbers = {each.site for records in (cohorts, deaths) for each in records}
        sites = {number: self._sites.by_id[number].record for number in numbers}
        retained = retained_in(epoch, cohorts, deaths, sites, self._warmup, rest)
        if not (retained.warmup or retained.device_warmup):
            return retained

        def stacks_of(shares: tuple[Share, ...]) -> frozenset[Stack]:
            warm = [self._sites.by_id[site.id] for site, _ in shares]
            of_levels = (site.stack for site in warm if not site.record.has_blocks and any(site.stack))
            return frozenset(stack_with(key) for site in warm for key in births[site].keys).union(of_levels)

        return dataclasses.replace(
            retained,
            warmup_stacks=stacks_of(retained.warmup),
            device_warmup_stacks=stacks_of(retained.device_warmup),
        )

    def take_lifetimes(
        self, worker: str | None, open_epochs: Collection[int], free_heap: int = 0
    ) -> Lifetimes | None:
        """The lifetimes that have not been published yet, except those of open windows."""
        cohorts, deaths = self._cohorts.finish(open_epochs)
        for cohort in cohorts:
            self._warmup.add(self._sites.by_id[cohort.site].record, cohort)
        sites = self._sites.take_changed({each.site for records in (cohorts, deaths) for each in records})
        if not open_epochs:
            self._sites.make_room()
        if not (cohorts or deaths or sites or free_heap):
            return None
        pytests, dropped = (
            self._cohorts.pytests - self._pytests_before,
            self._cohorts.dropped + self._sites.dropped,
        )
        return Lifetimes(worker, sites, tuple(cohorts), tuple(deaths), pytests, free_heap, dropped)

    def drop_frames(self, epoch: int, drop: Callable[[], None]) -> None:
        for dying in self._cohorts.dying_in(epoch, drop):
            by = Release.FRAMES if dying.born_in == epoch else Release.PROGRAM
            self._cohorts.note_death(dying, epoch, by)
