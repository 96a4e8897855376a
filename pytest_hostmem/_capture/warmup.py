"""Which of the memory that stayed is the one-time cost of an import, of threads or of a library's first call.

A first call shows physically: the library's code is read in from its file while the call runs.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

from .._attribution.attributor import Attributor
from .._model.sizes import KiB, MiB
from .ledger import Holdings
from .window import Window

_MOST_A_LIBRARY = 256 * MiB
_NEW_CODE = 192 * KiB
_MUCH_NEW_CODE = 2 * MiB  # one line can make the first call of several functions, as in `op(x)`
_MAKES_TENSORS = ("input", "copy", "readback")

# What stays from each of these is too little and too scattered for the sampler to place.
_PER_IMPORT = 2 * MiB
_PER_THREAD = MiB
_PER_FIRST_CALL = 6 * MiB


class Signs(NamedTuple):
    imported: bool
    threads: int
    new_code: int
    started_cuda: bool


class Claim(NamedTuple):
    """The most that can be warm-up."""

    placed: Holdings
    scattered: int

    @property
    def total(self) -> int:
        return sum(self.placed.values()) + self.scattered


class WarmUp:
    def __init__(self) -> None:
        self._granted: collections.Counter[str] = collections.Counter()
        self._called: set[tuple[object, ...]] = set()

    def claim(self, window: Window, signs: Signs, attributor: Attributor, stayed: int) -> Claim:
        new_code: collections.Counter[tuple[object, ...]] = collections.Counter()
        for origin, size in window.new_code.items():
            new_code[attributor.user_frames(origin.stack)[:1]] += size
        placed: Holdings = {}
        called = set()
        for origin, size in window.ledger.risen.items():
            found = attributor.of_origin(origin)
            call = attributor.user_frames(origin.stack)[:1]
            if found.importing:
                placed[origin] = size
            elif new_code[call] >= (_MUCH_NEW_CODE if call in self._called else _NEW_CODE):
                if signs.started_cuda:  # which has no cap: XLA's start alone takes 470 MiB
                    placed[origin] = size
                    continue
                # What a constructor allocates is its object's, and the user's code holds that.
                builds = (found.site.function or "").rpartition(".")[2]
                if found.category in _MAKES_TENSORS or builds != builds.lower():
                    continue
                library = (found.site.function or "").partition(".")[0]
                placed[origin] = min(size, _MOST_A_LIBRARY - self._granted[library])
                self._granted[library] += min(placed[origin], stayed)
                called.add(call)
        self._called |= called - {()}
        scattered = _PER_IMPORT * signs.imported + _PER_THREAD * max(signs.threads, 0)
        scattered += min(6 * signs.new_code, _PER_FIRST_CALL) * (signs.new_code >= _NEW_CODE)
        return Claim(placed, stayed if signs.started_cuda else scattered)
