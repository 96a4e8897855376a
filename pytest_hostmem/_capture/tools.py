"""What the windows of a whole run share, to find out why memory stayed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .._attribution.attributor import Attributor
from .._attribution.stores import StoreFinder
from .._attribution.warmup import Warmup
from .._holders.growth import CensusSearch
from .._holders.search import BlockSearch
from .._model.stack import Stack
from .faults import Faults
from .levels import Levels


@dataclass(slots=True, eq=False, repr=False)
class Tools:
    levels: Levels
    attributor: Attributor
    warmup: Warmup
    blocks: BlockSearch
    census: CensusSearch
    faults: Faults
    stores: StoreFinder
    known: dict[Stack, dict[str, Any]] = field(default_factory=dict)  # what full searches found
    in_arrows_pool: int = 0  # in use, after the last window that was looked into
    expects_garbage: bool = False  # it explained the last window, and costs far less than a search in vain
