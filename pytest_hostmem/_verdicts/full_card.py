"""Why a GPU had no room for a request."""

from __future__ import annotations

from enum import Enum, auto

from .._model.full_card import FullCard, LiveBlocks


class Shortage(Enum):
    FRAGMENTATION = auto()  # it would have fitted, had the holes been in one piece
    ELSEWHERE = auto()  # more is held outside torch than its tensors or the request come to
    REQUEST = auto()  # it would not have fitted without any tensors
    LIVE = auto()


def shortage_of(card: FullCard) -> Shortage | None:
    if (refusal := card.refusal) is None:
        return None
    if refusal.room < refusal.requested <= refusal.room + refusal.holes:
        return Shortage.FRAGMENTATION
    if refusal.elsewhere > max(refusal.live, refusal.requested):
        return Shortage.ELSEWHERE
    return Shortage.REQUEST if refusal.requested > refusal.limit - refusal.elsewhere else Shortage.LIVE


def to_blame(card: FullCard) -> LiveBlocks | None:
    shortage = shortage_of(card)
    if shortage in (Shortage.ELSEWHERE, Shortage.REQUEST):
        return None
    return next(iter(card.pins if shortage is Shortage.FRAGMENTATION else card.largest), None)
