"""A run played through on paper: xdist deals the cases out, and the policy admits them."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from .policy import HEADROOM, Decision, Share, State, decide


class Case(NamedTuple):
    nodeid: str
    need: int  # on top of what its worker holds
    seconds: float
    level: int  # what any worker holds when it comes to this case: imports, wide fixtures, warm-up
    kept: int = 0  # what it adds to the one worker that runs it


class Replayed(NamedTuple):
    peak: int  # with each case at its own peak from start to end
    seconds: float
    refused: int
    longest_wait: float


def replay(
    cases: Sequence[Case], workers: int, controller: int = 0, cap: int | None = None, *, batches: bool = True
) -> Replayed:
    """Replays the cases. Without a `cap` nothing waits. Without `batches`, whoever is free takes the next case."""
    idle = min((case.level for case in cases), default=0)
    shares = [Share(idle, idle) for _ in range(workers)]
    return _Replay(_Dealer(cases, workers, batches), shares, controller, cap).run()


class _Dealer:
    """xdist's `load`: consecutive cases in batches, which shrink towards the end of the run."""

    def __init__(self, cases: Sequence[Case], workers: int, batches: bool) -> None:
        self._left = deque(cases)
        self._batches = batches
        self._hands = [deque[Case]() for _ in range(workers)]
        first = max(len(cases) // workers // 4, 2) if batches and len(cases) >= 2 * workers else 1
        for hand in self._hands:
            self._fill(hand, first)

    def _fill(self, hand: deque[Case], size: int) -> None:
        while self._left and len(hand) < size:
            hand.append(self._left.popleft())

    def next_for(self, worker: int) -> Case | None:
        hand, each = self._hands[worker], len(self._left) // len(self._hands)
        if not self._batches:
            self._fill(hand, 1)
        elif len(hand) < max(each // 4, 2):
            self._fill(hand, max(each // 2, 2))
        return hand.popleft() if hand else None


class _Replay:
    def __init__(self, dealer: _Dealer, shares: list[Share], controller: int, cap: int | None) -> None:
        self._dealer = dealer
        self._cap = None if cap is None else cap - (controller + HEADROOM if controller else 0)
        self._shares = shares
        self._cases: dict[int, Case] = {}
        self._kept = [0] * len(shares)
        self._ends: list[tuple[float, int]] = []
        self._now = self._longest_wait = 0.0
        self._total = self._peak = controller + sum(share.held for share in shares)
        self._waiting = self._refused = 0

    def run(self) -> Replayed:
        for worker in range(len(self._shares)):
            self._take_next(worker)
        self._admit()
        while self._ends:
            self._now, worker = heapq.heappop(self._ends)
            need = self._shares[worker].need
            self._total -= need
            self._kept[worker] += self._cases[worker].kept
            self._take_next(worker)
            if need > HEADROOM or self._shares[worker].state is not State.RUNNING:
                self._admit()
        return Replayed(self._peak, self._now, self._refused, self._longest_wait)

    def _take_next(self, worker: int) -> None:
        share, case = self._shares[worker], self._dealer.next_for(worker)
        if case is None:
            share.state = State.FINISHED
            return
        self._cases[worker] = case
        held = case.level + self._kept[worker]
        self._total += held - share.held
        share.held, share.need, share.asked = held, case.need, self._now
        if self._cap is None or case.need <= HEADROOM:
            self._start(worker)
        else:
            share.state = State.WAITING
            self._waiting += 1

    def _admit(self) -> None:
        while self._cap is not None and self._waiting:
            refused = self._refused
            for worker, decision in decide(self._shares, self._cap).items():
                self._waiting -= 1
                if decision is Decision.START:
                    self._start(worker)
                else:
                    self._refused += 1
                    self._take_next(worker)
            if refused == self._refused:
                return

    def _start(self, worker: int) -> None:
        share = self._shares[worker]
        share.state = State.RUNNING
        self._total += share.need
        self._peak = max(self._peak, self._total)
        self._longest_wait = max(self._longest_wait, self._now - share.asked)
        heapq.heappush(self._ends, (self._now + self._cases[worker].seconds, worker))
