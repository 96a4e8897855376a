"""A case's wait for its turn."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from .._host import neighbours, system
from .ledger import Ledger, Row, living
from .policy import Decision, State, decide, room_between_cases

_sleep = partial(time.sleep)

# In seconds.
POLL = 0.005  # little beside a case that is large enough to wait for
LOOK = 0.25  # between readings of the other processes, which cost more than the ledger does
BETWEEN_CASES = 1.0  # a worker that is idle for longer is not between two cases: xdist has none for it
# A running case may be blocked on something that the waiting worker holds, such as a device's lock in a
# module's fixture. Once all that run have slept this long they count as what they hold, not as predicted...
ASLEEP = 30.0
GIVEN_UP = 300.0  # and after this long, as if they would never end
_ASLEEP_CPU = 0.05  # of a core: polling for a lock takes less, and so does our own measuring


class Turn(NamedTuple):
    waited: float
    room: int | None = None  # only for a case that cannot fit: the most that it could have had


def wait_for_turn(ledger: Ledger, need: int, cap: int) -> Turn:
    """Returns once the case is in the ledger as running, or once it is clear that it cannot fit."""
    if ledger.start_if_roomy(need, cap):
        return Turn(0.0)
    began = system.now()
    stillness, waited = _Stillness(), 0.0
    while True:
        with ledger.rows() as rows:
            own = ledger.own(rows)
            own.state, own.need, own.asked = State.WAITING, need, began
            stillness.note(rows)
            # Old readings may keep a case waiting a little longer, but never decide a close call.
            decision = None
            if not waited or system.now() - ledger.looked >= LOOK or _decision(rows, own, cap, stillness):
                ledger.look_at(rows)
                decision = _decision(rows, own, cap, stillness)
            if decision is Decision.START:
                own.state = State.RUNNING
                return Turn(waited)
            if decision:
                own.state, own.need = State.RUNNING, 0
                waited = waited and system.now() - began  # the decision has read the clock since
                return Turn(waited, max(room_between_cases(living(rows), cap), 0))
        stillness.check_for_sleep()
        _sleep(POLL)
        waited = system.now() - began


def _decision(rows: list[Row], own: Row, cap: int, stillness: _Stillness) -> Decision | None:
    shares = [stillness.discounted(row) for row in living(rows)]
    decision = decide(shares, cap).get(shares.index(own))
    may_go_on = any(row.state is State.IDLE for row in shares) and stillness.seconds < BETWEEN_CASES
    return None if decision is Decision.STUCK and may_go_on else decision


class _Stillness:
    """For how long no case has begun or ended, and whether those that run are doing anything."""

    def __init__(self) -> None:
        self._turns: list[tuple[int, State, float]] = []
        self._since = self._checked = system.now()
        self._cpu: float | None = None
        self._asleep_for = 0.0

    @property
    def seconds(self) -> float:
        return system.now() - self._since

    def note(self, rows: list[Row]) -> None:
        turns = [(row.pid, row.state, row.asked) for row in living(rows)]
        if turns != self._turns:
            self._turns, self._cpu, self._asleep_for = turns, None, 0.0
            self._since = self._checked = system.now()

    def check_for_sleep(self) -> None:
        elapsed = system.now() - self._checked
        if elapsed < ASLEEP / 10:
            return
        running = [pid for pid, state, _ in self._turns if state is State.RUNNING]
        cpu = neighbours.cpu_seconds(running)
        is_asleep = self._cpu is not None and abs(cpu - self._cpu) < _ASLEEP_CPU * elapsed * len(running)
        self._asleep_for = self._asleep_for + elapsed if is_asleep else 0.0
        self._cpu, self._checked = cpu, system.now()

    def discounted(self, row: Row) -> Row:
        if row.state is not State.RUNNING or self._asleep_for < ASLEEP:
            return row
        if self._asleep_for < GIVEN_UP:
            return replace(row, need=0)
        return replace(row, state=State.IDLE, held=max(row.held, row.seen))
