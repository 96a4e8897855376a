"""The gate for --hostmem-fit-gpu, which does for a GPU what --hostmem-fit does for the host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pytest

from ..._devices.shared_card import SharedCard, give_cache_back
from ..._fit.cap import parse_memory
from ..._fit.card_ledger import CardLedger
from ..._fit.gpu import RAN_OUT, on_gpu
from ..._fit.history import History, Prediction
from ..._fit.policy import HEADROOM, State
from ..._fit.waiting import Turn
from ..._model.records import Policy, TestRecord
from ..._recording.publisher import Publisher
from ..._report.wording.fit import card_overrun
from .gate import Gate
from .trial import Trial


class CardGate(Gate):
    """A worker takes its turns at the card that it uses most."""

    memory = "gpu"
    _ledger: CardLedger

    def __init__(self, policy: Policy, size: str, path: Path, history: History, publisher: Publisher) -> None:
        self._size, self._path = size, path
        self._card = SharedCard()
        self._has_warned = False
        super().__init__(policy, *self._join(), history, publisher)

    def _join(self) -> tuple[int, CardLedger]:
        card = self._card
        path = self._path.with_name(f"{self._path.name}-{card.name.replace('/', '_')}")
        return parse_memory(self._size, card.capacity), CardLedger(path, card)

    def _follow_the_card(self) -> None:
        """Switches to the card that this worker uses now, since a conftest.py or a fixture may give each its own."""
        self._card.choose()
        if self._card.name != self._ledger.name:
            self._ledger.leave()
            self._cap, self._ledger = self._join()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        try:
            self._follow_the_card()
        except Exception as error:
            self._give_up(error)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        with contextlib.suppress(OSError):
            self._ledger.leave()

    def _turn(self, prediction: Prediction) -> Turn:
        if prediction.source == RAN_OUT:  # it gets a trial, with the card to itself
            return super()._turn(prediction._replace(bytes=self._cap + 1))
        turn = super()._turn(prediction)
        if turn.room is not None and prediction.bytes <= self._ledger.room_at_best(self._cap):
            self._ledger.mark(State.RUNNING, prediction.bytes)  # nothing else runs, and no guess skips a test
            return Turn(turn.waited)
        return turn

    def _may_need_less(self, prediction: Prediction) -> bool:
        """A prediction covers all the cards that the case uses, so with several this card may need less."""
        return super()._may_need_less(prediction) or prediction.source == RAN_OUT or self._card.has_siblings

    @contextlib.contextmanager
    def _capped(self, trial: Trial, item: pytest.Item, need: int, room: int) -> Iterator[None]:
        trial.refused_memory = self.memory
        with self._card.capped(max(room, self._ledger.room_at_best(self._cap))):
            yield

    def _as_measured(self, test: TestRecord) -> TestRecord:
        return on_gpu(test)

    def _after(self, records: list[TestRecord], prediction: Prediction | None) -> None:
        """Gives the cache back now, since a worker that waits for xdist's next case cannot be asked for it."""
        if not (used := [test for test in records if _has_used_a_card(test)]):
            return
        in_use, taken = self._ledger.in_use(), on_gpu(used[-1])
        is_cause = (taken.peak or 0) > (prediction.bytes if prediction else 0) + HEADROOM
        if in_use > self._cap and is_cause and not self._has_warned:
            self._has_warned = True
            self._publisher.warn(card_overrun(in_use, self._cap, taken, prediction))
        in_pools = 0 if self._policy.report_only else give_cache_back()
        self._follow_the_card()
        self._ledger.note_use(in_pools)


def _has_used_a_card(test: TestRecord) -> bool:
    usage = test.device
    moved = usage and (usage.gpu_live_peak or usage.gpu_warmup or usage.gpu_released)
    return bool(test.gpu_peak or test.ran_out_of == "gpu" or moved)
