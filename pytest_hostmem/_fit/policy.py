"""Which of the waiting cases may start. Pure, so that a run and its replay decide alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from .._model.accuracy import PEAK_ACCURACY

# Set aside for each process. It covers the error of a prediction, and lets a case this small start unasked.
HEADROOM = PEAK_ACCURACY


class State(IntEnum):
    IDLE = auto()
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()  # it runs no more cases, but its process still holds memory


class Decision(Enum):
    START = auto()
    REFUSE = auto()  # it would not fit even if the others shrank to what they held before their first case
    STUCK = auto()  # it does not fit beside what the others hold, and nothing runs that could change that


@dataclass(slots=True)
class Share:
    """One process's part of the machine."""

    floor: int  # what it held before its first case
    held: int  # what it holds between cases
    state: State = State.IDLE
    need: int = 0  # the prediction for its case, on top of `held`
    asked: float = 0.0  # when that case asked to start
    seen: int = 0  # what it was last seen to hold, which may be more than was predicted


def decide(shares: Sequence[Share], cap: int) -> dict[int, Decision]:
    """By index in `shares`. A waiting case that is left out goes on waiting.

    Cases start in the order in which they asked. Later ones may pass the first that does not fit, but only as
    many as fit beside it. So it waits for no more than the cases that are running when it becomes the first.
    """
    running = [share for share in shares if share.state is State.RUNNING]
    waiting = sorted((share.asked, i) for i, share in enumerate(shares) if share.state is State.WAITING)
    room = room_between_cases(shares, cap)
    free = room - sum([max(share.need, share.seen - share.held) for share in running])
    spare = math.inf  # what may still start ahead of the first case that waits
    decisions = {}
    for asked, index in waiting:
        need = shares[index].need
        if need <= free and need <= spare:
            decisions[index] = Decision.START
            free, spare = free - need, spare - need
        elif need > room:
            if need > most_room(shares, index, cap):
                decisions[index] = Decision.REFUSE
        elif spare == math.inf:
            spare = room - need - sum([share.need for share in running if share.asked > asked])
    if waiting and not running and not decisions:
        decisions[waiting[0][1]] = Decision.STUCK
    return decisions


def room_between_cases(shares: Sequence[Share], cap: int) -> int:
    """What is left once every running case has ended."""
    return cap - HEADROOM * len(shares) - sum([share.held for share in shares])


def most_room(shares: Sequence[Share], index: int, cap: int) -> int:
    """What one process could have if the others gave back all that they have gained, such as their fixtures."""
    gained = sum([max(share.held - share.floor, 0) for i, share in enumerate(shares) if i != index])
    return room_between_cases(shares, cap) + gained


def workers_that_fit(cap: int, controller: int, held: int, largest: int) -> int:
    """The most workers, each holding `held`, that leave room for a case of `largest`. With 0, do without xdist."""
    return max((cap - controller - HEADROOM - largest) // (held + HEADROOM), 0)
