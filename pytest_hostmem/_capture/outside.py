"""What a test takes outside this process: its children's memory, files on a tmpfs, and shared-memory segments."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Set

from .._children.following import Following
from .._host import privacy, system
from .._host.children import Children, Pulse
from .._host.segments import Segments, inodes, mappers
from .._host.tmpfs import TmpfsFiles
from .._model.accuracy import SMALLEST_STEP
from .._model.allocations import LARGE
from .._model.capture import NOTHING_OUTSIDE, Outside
from .._model.records import Segment, ends_with_its_users
from .child_gauge import ChildGauge
from .child_growth import ChildGrowth, ChildLevel
from .child_imports import ChildImports, most_beside_imports
from .faults import Faults
from .sightings import Sightings
from .window import Window

CHILDREN_PERIOD = 0.005
# The pause after a poll, as a multiple of its CPU time. It is shorter where a verdict waits for the figure.
_PAUSE_FACTOR, _JUDGED_PAUSE_FACTOR = 80, 20
_IDLE_AFTER = 2.0  # seconds without a page fault, as in multiprocessing's resource tracker


class OutsideWatch:
    def __init__(self, tmpfs_folders: list[str], faults: Faults, following: Following | None = None) -> None:
        self.children_now: int | None = None
        self.children_rise = 0  # since the open window began
        self.has_limit = False
        self._following = following
        self._polled: Sightings | None = None  # the open window's
        self._faults = faults
        self._children = Children(following.running if following else lambda known: [])
        self._gauge = ChildGauge(self._children)
        self._growth = ChildGrowth()
        self._imports = ChildImports(following)
        self._pulse: Pulse | None = None  # from before the last window's children were read
        self._segments = Segments()
        self.files = TmpfsFiles(tmpfs_folders)
        self._own_files: set[str] = set()
        self.children_unavailable = self._children.unavailable
        self.has_children = self._children.exist

    @property
    def children_are_active(self) -> bool:
        return system.now() - self._gauge.changed_at < _IDLE_AFTER

    def shut_down(self) -> None:
        self._children.close()

    def children_are_idle(self) -> bool:
        """Whether no child has run or started since the last window read them."""
        pulse = self._pulse
        return pulse is not None and self._children.pulse(pulse[1]) == pulse

    def begin_beside_idle_children(self, window: Window) -> None:
        """Like `begin`, but reuses the last readings, which idle children cannot have changed."""
        gauge = self._gauge
        window.children = window.most_children = gauge.held
        window.child_level = ChildLevel(gauge.held, gauge.read_in, gauge.shares)
        self._sightings(window).begin_idle(self._pulse[1].keys() if self._pulse else set(), gauge.shares)

    def children_hold(self) -> int:
        self._gauge.measure()
        return self._note_held()

    def _note_held(self) -> int:
        held = self._gauge.held
        self.children_now = held if self._gauge.activity else self.children_now and 0
        return held

    def children_without_imports(self, room: int | None = None) -> int:
        """The children's memory less their imports. If that seems over `room`, their records are reread first."""
        held, running = self.children_now or 0, self._gauge.shares
        if room is not None:
            self._gauge.room = room + self._imports.held_by(running)
            if held and held - self._imports.held_by(running) > room:
                self._imports.read_again(running)
        return held and max(held - self._imports.held_by(running), 0)

    def begin_limit(self) -> None:
        """A test begins under a limit. Its window may open quietly, which would not mark the older processes."""
        self.has_limit = True
        self._children.note_older()

    def find_daemons(self) -> None:
        """Looks for descendants whose parents have ended. Beside a child, every search for descendants does."""
        if not self._children.exist():
            self._children.descendants()

    def children_level(self) -> ChildLevel:
        self._children.note_older()
        return ChildLevel(self.children_hold(), self._gauge.read_in, self._gauge.shares)

    def begin(self, window: Window, level: ChildLevel) -> None:
        window.children = window.most_children = level.held
        window.child_level = level
        self.children_rise = 0
        if self._children.exist():
            self._sightings(window).begin(set(self._children.descendants()), self._gauge.shares)

    def _sightings(self, window: Window) -> Sightings:
        window.sightings = window.sightings or Sightings(self._following)
        return window.sightings

    def started_children(self) -> dict[int, int]:
        """By pid, the memory of each child that the open window started and that still runs."""
        polled, shares = self._polled, self._gauge.shares
        started = self._children.started_since(polled.older) if polled else ()
        return {pid: shares[pid].proportional if pid in shares else 0 for pid in started}

    def end_children(self, pids: Set[int]) -> None:
        self._children.end(pids)

    def wait_for_children(self) -> None:
        self._children.wait_until_still(self._children.descendants())

    def children_at_step(self, window: Window, step: int) -> int | None:
        activity = self._children.counts().activity
        return self._sightings(window).note_step(step, activity) if activity else None

    def poll_children_if_due(self, window: Window) -> float:
        """Returns the seconds until the next poll is due."""
        if window.children_due <= system.now():
            window.children_due = self._poll_children(window) + system.now()
        return max(window.children_due - system.now(), 0)

    def _poll_children(self, window: Window) -> float:
        gauge, is_careful = self._gauge, window.request.is_careful
        time, began, before, due = system.now(), system.thread_time(), gauge.activity, window.reading_due
        self._polled = sightings = self._sightings(window)
        is_judged = is_careful or self.has_limit
        gauge.poll(window, may_recall=not is_judged)
        held, activity, took = self._note_held(), gauge.activity, system.thread_time() - began
        is_climbing, window.most_children = held > window.most_children, max(window.most_children, held)
        self.children_rise = max(held - window.children, 0)
        sightings.note(self.children_rise, gauge.shares, activity, time, is_careful=is_careful)
        if activity.keys() != before.keys():
            sightings.prune(activity.keys())
        if is_climbing or window.reading_due != due or (is_judged and activity != before):
            return max(CHILDREN_PERIOD, took)
        return max(CHILDREN_PERIOD, took * (_JUDGED_PAUSE_FACTOR if is_judged else _PAUSE_FACTOR))

    def pause(self, window: Window) -> None:
        self._note_kept(window)
        self._note_files(window)

    def resume(self, window: Window) -> None:
        """Moves the window's baselines, so that it is not charged for what changed during the pause."""
        is_growth_judged = window.request.growth is not None and self._children.exist()
        ready = self._wait_for_unfollowed(self._sightings(window)) if is_growth_judged else set()
        at_pause, window.child_level = window.child_level, self.children_level()
        held = window.child_level.held
        window.children += held - at_pause.held
        window.most_children = max(window.most_children + held - at_pause.held, held)
        if self._children.exist():
            self._sightings(window).resume(set(self._children.descendants()), ready, self._gauge.shares)
        self.files.changes()

    def _wait_for_unfollowed(self, sightings: Sightings) -> set[int]:
        """Lets a fixture's processes finish starting, where no blocks will tell that from the test's work."""
        started = sightings.started_in_the_pause(set(self._children.descendants()))
        unfollowed = {pid for pid in started if not sightings.is_followed(pid)}
        self._children.wait_until_still(unfollowed)
        return {pid for pid in unfollowed if not sightings.is_followed(pid)}  # Python follows once it is up

    def close(self, window: Window) -> Outside:
        peak, stayed, count, evidence = None, 0, None, None
        segments: tuple[Segment, ...] = ()
        with self._faults.step(window.unmeasured, "children"):
            if not self.children_unavailable and "children" not in window.unmeasured:
                gauge = self._gauge
                pulse = self._children.pulse(gauge.activity) if self._children.exist() else None
                self._note_kept(window)
                stayed = window.children_kept
                peak = max(max(window.most_children, window.child_level.held) - window.children, stayed, 0)
                if peak:  # our searches are about to change shared pages, so the next window reads afresh
                    gauge.read_in = None
                count = len(self._children.descendants()) if stayed > 0 else None
                evidence = window.sightings.evidence() if window.sightings else None
                is_whole = pulse and gauge.read_in is not None and pulse[1].keys() == gauge.read_in.keys()
                self._pulse = pulse if is_whole and not (evidence and evidence.card.users) else None
        with self._faults.step():
            segments = self._segments_left(window)
            self._note_files(window)
        if peak == 0 and not (stayed or window.tmpfs or segments or evidence):
            return NOTHING_OUTSIDE
        file = window.tmpfs_file and privacy.shown_path(window.tmpfs_file)
        return Outside(peak, stayed, window.tmpfs, file, segments, child_count=count, evidence=evidence)

    def _note_kept(self, window: Window) -> None:
        has_records = bool(self._following and self._following.has_records())
        if has_records:
            self.find_daemons()
        time = system.now()
        start, window.child_level = window.child_level, self.children_level()
        logs = []
        self.children_rise, self._polled = 0, None
        self._gauge.end_turn()
        held, shares = window.child_level.held, self._gauge.shares
        if window.sightings or held or has_records:
            sightings, rise = self._sightings(window), max(held - window.children, 0)
            sightings.note(rise, shares, self._gauge.activity, time, is_careful=window.request.is_careful)
            logs = sightings.pause(shares)
            self._imports.end_turn(logs, shares)
        if logs and self.has_limit and (listener := window.request.listener):
            listener.hear_of_a_child(
                window.curve.floor + window.curve.lowest, max(map(most_beside_imports, logs))
            )
        starting = window.sightings.starting if window.sightings else frozenset()
        if held > start.held:
            starting = starting | self._children.helpers()
        window.children_kept += self._growth.between(start, window.child_level, logs, starting)

    def _note_files(self, window: Window) -> None:
        """Adds the change in tmpfs files.

        Other processes make files too, so it is capped at what this one can have written or mapped.
        """
        changes, written = self.files.changes()
        if not changes:
            return
        mapped = window.curve.most_shared - window.first.shared + window.most_children - window.children
        grown = {path: size for path, size in changes.items() if size > 0}
        kept = {path: grown[path] for path in self._kept_by_us(grown)}
        # A transient file that we do not map is still in transit from a worker, so it is left out.
        grown = {path: size for path, size in grown.items() if path in kept or not ends_with_its_users(path)}
        own = min(sum(grown.values()), written + max(mapped, window.curve.highest) + sum(kept.values()))
        if 2 * own < sum(grown.values()):
            own, grown = sum(kept.values()), kept
        removed = sum(size for path, size in changes.items() if size < 0 and path in self._own_files)
        self._own_files |= grown.keys()
        in_rss = max(window.curve.last.shared - window.start.reading.shared, 0)
        window.tmpfs += max(own - in_rss, 0) + removed
        window.tmpfs_file = max(grown, key=grown.__getitem__, default=window.tmpfs_file)
        window.kept_files = {**window.kept_files, **kept}

    def _kept_by_us(self, paths: Iterable[str]) -> set[str]:
        """The files that only this process keeps alive.

        An unlinked one is listed only if it does, so it needs no check.
        """
        transient = set(filter(ends_with_its_users, paths))
        named = {path for path in transient if not path.endswith(" (deleted)")}
        unmapped = named - self.files.mappings().keys() if named else set()
        return transient - unmapped

    def has_read_older_pages(self, window: Window) -> bool:
        """Whether RSS rose from reading a mapped file on a tmpfs, whose pages were in RAM already."""
        rise = window.curve.last.shared - window.start.reading.shared
        return rise >= SMALLEST_STEP and not window.tmpfs_file and self.files.explain_shared_pages(rise)

    def _segments_left(self, window: Window) -> tuple[Segment, ...]:
        left = []
        for path, size in self._segments.new().items():
            if size < LARGE or ends_with_its_users(path):
                continue
            users = mappers(path)
            family = {system.getpid(), *(self._children.descendants() if self._children.exist() else ())}
            filled_here = (
                max(window.curve.most_shared - window.first.shared, window.most_children) >= size / 2
            )
            # A segment filled too quickly for the poller still shows as a spike.
            filled_here |= window.curve.highest >= size / 2 and "multiprocessing.shared_memory" in sys.modules
            if users <= family and (users or filled_here):
                left.append(Segment(privacy.shown_path(path), size, inodes().get(path)))
        return tuple(left)
