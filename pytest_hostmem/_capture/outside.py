"""What a test takes outside this process: its children's memory, files on a tmpfs, and shared-memory segments."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Set

from .._children.following import Following
from .._host import privacy, system
from .._host.children import Activity, Children, Pulse
from .._host.segments import Segments, inodes, mappers
from .._host.tmpfs import TmpfsFiles
from .._model.accuracy import SMALLEST_STEP
from .._model.allocations import LARGE
from .._model.capture import NOTHING_OUTSIDE, Outside
from .._model.children import ProcessMemory
from .._model.frozen import EMPTY
from .._model.records import Segment, ends_with_its_users
from .child_growth import ChildGrowth, ChildLevel
from .child_imports import ChildImports
from .faults import Faults
from .sightings import Sightings
from .window import Window

CHILDREN_PERIOD = 0.005
_PAUSE_FACTOR = (
    20  # the pause after a poll that found no change, as a multiple of the time that the poll took
)
_IDLE_AFTER = 2.0  # seconds without a page fault, as in multiprocessing's resource tracker


class OutsideWatch:
    def __init__(self, tmpfs_folders: list[str], faults: Faults, following: Following | None = None) -> None:
        self.children_now: int | None = None
        self.children_rise = 0  # since the open window began
        self._following = following
        self._polled: Sightings | None = None  # the open window's
        self._faults = faults
        self._children = Children()
        self._growth = ChildGrowth()
        self._imports = ChildImports(following)
        self._state: Activity | None = None
        self._held = 0
        self._changed_at = 0.0
        self._pulse: Pulse | None = None  # from before the last window's children were read
        self._segments = Segments()
        self.files = TmpfsFiles(tmpfs_folders)
        self._own_files: set[str] = set()
        self.children_unavailable = self._children.unavailable
        self.has_children = self._children.exist

    @property
    def children_are_active(self) -> bool:
        return system.now() - self._changed_at < _IDLE_AFTER

    def shut_down(self) -> None:
        self._children.close()

    def children_are_idle(self) -> bool:
        """Whether no child has run or started since the last window read them."""
        pulse = self._pulse
        return pulse is not None and self._children.pulse(pulse[1]) == pulse

    def begin_beside_idle_children(self, window: Window) -> None:
        """Like `begin`, but reuses the last readings, which idle children cannot have changed."""
        window.children = window.most_children = self._held
        window.child_level = ChildLevel(self._held, self._state)
        self._sightings(window).begin_idle(
            self._pulse[1].keys() if self._pulse else set(), self._children.shares
        )

    def children_hold(self) -> int:
        """The children's memory. It is read again only if one of them has changed."""
        if not self._children.exist():
            self.children_now, self._held, self._state = self.children_now and 0, 0, None
            return 0
        state = self._children.activity()
        if state != self._state or state is None:
            held, self._changed_at = self._children.held(), system.now()
            self._held, self._state = (self._held, None) if held is None else (held, state)
        self.children_now = self._held
        return self._held

    def children_without_imports(self, room: int | None = None) -> int:
        """The children's memory less their imports. If that seems over `room`, their records are reread first."""
        held, running = self.children_now or 0, self._shares()
        if held and room is not None and held - self._imports.held_by(running) > room:
            self._imports.read_again(running)
        return held and max(held - self._imports.held_by(running), 0)

    def children_level(self) -> ChildLevel:
        held = self.children_hold()
        return ChildLevel(held, self._state) if self._children.exist() else ChildLevel()

    def begin(self, window: Window, level: ChildLevel) -> None:
        window.children = window.most_children = level.held
        window.child_level = level
        self.children_rise = 0
        if self._children.exist():
            self._sightings(window).begin(set(self._children.descendants()), self._children.shares)

    def _sightings(self, window: Window) -> Sightings:
        window.sightings = window.sightings or Sightings(self._following)
        return window.sightings

    def started_children(self) -> dict[int, int]:
        """By pid, the memory of each child that the open window started and that still runs."""
        polled, shares = self._polled, self._children.shares
        started = self._children.started_since(polled.older) if polled else ()
        return {pid: shares[pid].proportional if pid in shares else 0 for pid in started}

    def end_children(self, pids: Set[int]) -> None:
        self._children.end(pids)

    def poll_children_if_due(self, window: Window) -> float:
        """Returns the seconds until the next poll is due."""
        if window.children_due <= system.now():
            window.children_due = self._poll_children(window) + system.now()
        return max(window.children_due - system.now(), 0)

    def _poll_children(self, window: Window) -> float:
        began, state = system.now(), self._state
        held, self._polled = self.children_hold(), self._sightings(window)
        window.most_children = max(window.most_children, held)
        self.children_rise = max(held - window.children, 0)
        if self._state != state:
            self._polled.note(self.children_rise, self._shares(), looks_for_cards=window.request.is_careful)
        took = system.now() - began
        if self._following and not (state and self._state and state.keys() == self._state.keys()):
            self._following.prune(self._children.descendants())
        # Usually a process came or went during the poll, so more changes are likely soon.
        if self._state is None:
            window.failed_polls += 1
            return max(CHILDREN_PERIOD, took * min(window.failed_polls / 2, _PAUSE_FACTOR))
        return (
            max(CHILDREN_PERIOD, _PAUSE_FACTOR * took)
            if state == self._state
            else max(CHILDREN_PERIOD, took) / 2
        )

    def _shares(self) -> Mapping[int, ProcessMemory]:
        return self._children.shares if self._held else EMPTY

    def pause(self, window: Window) -> None:
        self._note_kept(window)
        self._note_files(window)

    def resume(self, window: Window) -> None:
        """Moves the window's baselines, so that it is not charged for what changed during the pause."""
        at_pause, window.child_level = window.child_level, self.children_level()
        held = window.child_level.held
        window.children += held - at_pause.held
        window.most_children = max(window.most_children + held - at_pause.held, held)
        if self._children.exist():
            self._sightings(window).resume(set(self._children.descendants()))
        self.files.changes()

    def close(self, window: Window) -> Outside:
        peak, stayed, count, evidence = None, 0, None, None
        segments: tuple[Segment, ...] = ()
        with self._faults.step(window.unmeasured, "children"):
            if not self.children_unavailable and "children" not in window.unmeasured:
                pulse = self._children.pulse(self._state) if self._state else None
                self._note_kept(window)
                stayed = window.children_kept
                peak = max(max(window.most_children, window.child_level.held) - window.children, stayed, 0)
                if peak:  # our searches are about to change shared pages, so the next window reads afresh
                    self._state = None
                count = len(self._children.descendants()) if stayed > 0 else None
                evidence = window.sightings.evidence() if window.sightings else None
                is_whole = pulse and self._state and pulse[1].keys() == self._state.keys()
                self._pulse = pulse if is_whole and not (evidence and evidence.card.users) else None
        with self._faults.step():
            segments = self._segments_left(window)
            self._note_files(window)
        if peak == 0 and not (stayed or window.tmpfs or segments or evidence):
            return NOTHING_OUTSIDE
        file = window.tmpfs_file and privacy.shown_path(window.tmpfs_file)
        return Outside(peak, stayed, window.tmpfs, file, segments, child_count=count, evidence=evidence)

    def _note_kept(self, window: Window) -> None:
        start, window.child_level = window.child_level, self.children_level()
        logs = []
        self.children_rise, self._polled = 0, None
        if window.sightings or self._held or (self._following and self._following.has_records()):
            sightings, rise = self._sightings(window), max(self._held - window.children, 0)
            sightings.note(rise, self._shares(), looks_for_cards=window.request.is_careful)
            logs = sightings.pause(self._shares().keys())
            self._imports.end_turn(logs, self._shares())
        window.children_kept += self._growth.between(start, window.child_level, logs)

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
            own, grown = 0, {}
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
        if rise < SMALLEST_STEP or window.tmpfs_file or self.files.have_changed():
            return False
        return self.files.explain_shared_pages(rise)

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
