"""What is known of one window's descendants, from our polls and from their own records."""

from __future__ import annotations

from collections.abc import Mapping, Set

from .._children.following import Following
from .._host.children import Activity, uses_a_card
from .._model.children import CardLevels, CardUse, ChildBlocks, ChildEvidence, ChildLog, Height, ProcessMemory
from .._peaks.live_set import live_by_stack
from .child_steps import ChildSteps
from .child_unfollowed import UnfollowedPeak

_MOST_REMEMBERED = 1024  # processes


class Sightings:
    def __init__(self, following: Following | None) -> None:
        self.older: Set[int] = frozenset()  # the processes that this window did not start
        self._following = following
        self._running: frozenset[int] = frozenset()  # when it last paused
        self._highest = -1
        self._at_peak: Mapping[int, ProcessMemory] = {}
        self._heights: dict[int, Height] = {}
        self._first: dict[int, ProcessMemory] = {}  # by pid
        self._forked: Set[int] = frozenset()  # at the highest poll
        self._locked_at_start = self._most_locked = 0
        self._on_a_card: frozenset[int] = frozenset()
        self._card = CardUse()
        self._card_levels: Mapping[int, CardLevels | None] = {}  # by pid, when it last resumed
        self._logs: list[ChildLog] = []
        self._largest_dropped = 0
        self.starting: Set[int] = frozenset()  # started while it was paused, and perhaps not ready since
        self._unfollowed = 0
        self._unfollowed_peak = UnfollowedPeak(self.is_followed)
        self._steps = ChildSteps()
        self._at_steps: dict[int, ChildBlocks] = {}

    def begin(self, running: Set[int], shares: Mapping[int, ProcessMemory]) -> None:
        self.begin_idle(running, shares)
        self.resume(running, set(), shares)

    def begin_idle(self, running: Set[int], shares: Mapping[int, ProcessMemory]) -> None:
        """Begins beside children that have recorded nothing since their last turn ended, and use no GPU."""
        self._locked_at_start = sum(share.locked for share in shares.values())
        self._first = dict(shares)
        self.older = frozenset(running)

    def started_in_the_pause(self, running: Set[int]) -> Set[int]:
        return running - self._running - self.older

    def is_followed(self, pid: int) -> bool:
        return self._following is not None and self._following.follows(pid)

    def resume(self, running: Set[int], ready: Set[int], shares: Mapping[int, ProcessMemory]) -> None:
        started = self.started_in_the_pause(running)
        self.starting, self.older = self.starting | (started - ready), self.older | started
        self._first = self._first | {pid: shares[pid] for pid in ready & shares.keys()}
        if self._following:
            self._following.next_turn()
            self._card_levels = self._following.cards(running)

    def note(
        self,
        rise: int,
        shares: Mapping[int, ProcessMemory],
        activity: Activity,
        time: float,
        *,
        is_careful: bool,
    ) -> None:
        """Two threads call this, so each table is replaced and not changed."""
        if rise > self._highest:
            self._highest, self._at_peak = rise, shares
            self._forked = {pid for pid, pages in activity.items() if pages.is_forked}
        self._first = dict(list((dict(shares) | self._first).items())[:_MOST_REMEMBERED])
        heights = dict(self._heights)
        for pid, share in shares.items():
            most = heights.get(pid, Height()).bytes
            heights[pid] = Height(share.anonymous) if share.anonymous > most else Height(most, time)
        self._heights = dict(list(heights.items())[-_MOST_REMEMBERED:])
        self._most_locked = max(self._most_locked, sum(share.locked for share in shares.values()))
        if is_careful:
            self._on_a_card = self._on_a_card.union(filter(uses_a_card, shares.keys() - self._on_a_card))
            gains = {pid: self._gain(pid, share) for pid, share in shares.items()}
            self._unfollowed_peak.note(gains, {pid for pid in shares if not heights[pid].held_at}, time)

    def _gain(self, pid: int, share: ProcessMemory) -> int:
        before = self._first.get(pid, share).proportional if pid in self.older else 0
        return max(share.proportional - before, 0)

    def note_step(self, step: int, activity: Activity) -> int:
        """Returns the children's level after that step."""
        warm = self._steps.note(step, {pid: each.anonymous + each.swapped for pid, each in activity.items()})
        # Their records are slow to read. The first step stands for the warm-up of a short loop.
        if self._following and (wanted := activity if step == 1 else warm):
            logs = (log for _, log in self._following.peek(wanted, {}))
            self._at_steps[step] = {
                (log.pid, stack): held for log in logs for stack, held in live_by_stack(log.host).items()
            }
        return self._steps.level

    def prune(self, running: Set[int]) -> None:
        """Bounds the records of ended children, but keeps those that tell what the peak was made of."""
        if self._following:
            self._following.prune(running | self._at_peak.keys())

    def pause(self, shares: Mapping[int, ProcessMemory]) -> list[ChildLog]:
        """Ends the children's turn, and returns their records of it."""
        self._running = running = frozenset(shares)
        logs: list[ChildLog] = []
        if self._following:
            logs, dropped = self._following.take(running, self._at_peak.keys())
            self._logs += logs
            self._unfollowed_peak.note_records(logs)
            self._largest_dropped = max(self._largest_dropped, dropped)
            self._note_cards(self._following.cards(running))
        others = running - self.starting - {log.pid for log in self._logs}
        gains = {pid: self._gain(pid, shares[pid]) for pid in others}
        self._unfollowed = sum(gain for pid, gain in gains.items() if gain and not self.is_followed(pid))
        return logs

    def _note_cards(self, levels: Mapping[int, CardLevels | None]) -> None:
        older, change = self._card.older, self._card.change
        for pid, now in levels.items():
            before = self._card_levels.get(pid) or CardLevels()
            if pid in self.older and pid not in self._card.users:
                older = older.plus(before)
            if now and pid in self._running:
                change = change.plus(now).plus(before, -1)
        whole = {pid for pid, now in levels.items() if now}
        watched = (self._card.watched - levels.keys()) | whole
        self._card = CardUse(self._card.users.union(levels), frozenset(watched), older=older, change=change)

    def _copied(self) -> int:
        """The bytes that forked children had copied on write, at the highest poll.

        That is the rise in their private pages, less the pages that were new.
        """
        recorded = {log.pid: log.anonymous_at_start for log in reversed(self._logs)}
        copied = 0
        for pid in self._forked & self._at_peak.keys():
            share = self._at_peak[pid]
            first = self._first.get(pid, share)  # it leaves no record unless it allocates
            new = max(share.anonymous - recorded.get(pid, first.anonymous), 0)
            copied += max(share.private - first.private * (pid in self.older) - new, 0)
        return copied

    def evidence(self) -> ChildEvidence | None:
        if not (self._logs or self._heights or self._card.users):
            return None
        following = self._following if any(log.is_cut_short for log in self._logs) else None
        return ChildEvidence(
            tuple(self._logs),
            self._at_peak,
            self._heights,
            self._copied() if self._following and self._following.is_on else 0,
            self._card._replace(
                users=self._card.users | self._on_a_card,
                running=self._running,
                locked=max(self._most_locked - self._locked_at_start, 0),
            ),
            self._largest_dropped,
            following.count_oom_kills() if following else 0,
            self._unfollowed,
            self._unfollowed_peak.bytes,
            self._at_steps,
        )
