"""Gives each holder of a window the line that stored into it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from .._attribution.stores import StoreFinder
from .._model.accuracy import SMALLEST_STEP
from .._model.records import Holder
from .stock import Stock, total


def add_storing_lines(
    stock: Stock, on_device: Sequence[Holder], finder: StoreFinder, sweep: str
) -> list[Holder]:
    """Changes the stock's holders, and returns the device's, of which no stack is known."""
    held = [(share.holder, share) for share in stock.shares if share.holder and not share.warmup]
    places = {}
    for group in {holder.group for holder, _ in held}:
        own = [(holder, share) for holder, share in held if holder.group == group]
        if total(share for _, share in own) >= SMALLEST_STEP:
            holder, share = max(own, key=lambda pair: pair[1].bytes)
            places[group] = finder.find(holder, share.stack.frames + share.stack.running, sweep)
    placed = {
        id(holder): dataclasses.replace(holder, stored_at=places.get(holder.group)) for holder, _ in held
    }
    stock.label(lambda share: {"holder": placed.get(id(share.holder), share.holder)}, only_open=False)
    return [dataclasses.replace(holder, stored_at=finder.find(holder, (), sweep)) for holder in on_device]
