"""A library's own allocator keeps freed pages. Where it counts those in use, only they are retained."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..._host.pools import Counter, counter_for
from ..._host.symbols import Library, Symbols
from ..._model.accuracy import SMALLEST_STEP
from ..._model.pools import pool_of
from ..._peaks.beneath import beyond_the_allocator, native_function
from .sites import LiveSite


@dataclass(slots=True, eq=False, repr=False)
class CountedPool:
    name: str
    in_use: Counter
    site: LiveSite  # of the mapping that has grown last
    is_first: bool = True  # that growth was a first use
    resident: int = 0
    used: int = 0  # the part of that which cohorts stand for
    free: int = 0  # the rest, as last reported


class Pools:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._by_library: dict[Library, CountedPool] = {}
        self._by_stack: dict[tuple[int, ...], CountedPool | None] = {}

    def __bool__(self) -> bool:
        return bool(self._by_library)

    def take(self, site: LiveSite, change: int, *, is_first: bool) -> bool:
        """Takes a change in a mapping's resident bytes, and returns whether it belongs to a pool with counters."""
        if site.stack.native not in self._by_stack:
            self._by_stack[site.stack.native] = self._find(site)
        if (pool := self._by_stack[site.stack.native]) is None:
            return False
        pool.resident = max(pool.resident + change, 0)
        if change > 0:
            pool.site, pool.is_first = site, is_first
        return True

    def _find(self, site: LiveSite) -> CountedPool | None:
        if (known := pool_of(native_function(site.stack.native, self._symbols))) is None:
            return None
        library = beyond_the_allocator(site.stack.native, self._symbols)[0][1]
        if library not in self._by_library and (in_use := counter_for(known, library)):
            self._by_library[library] = CountedPool(known.name, in_use, site)
        return self._by_library.get(library)

    def steps(self) -> Iterator[tuple[CountedPool, int]]:
        """How far each pool's used bytes have moved.

        They are capped at its resident bytes, since pages that were never written take no memory.
        """
        for pool in self._by_library.values():
            in_use = pool.in_use()
            step = (pool.resident if in_use is None else min(in_use, pool.resident)) - pool.used
            if abs(step) >= SMALLEST_STEP:
                pool.used += step
                yield pool, step
                pool.is_first = False

    def gain_in_free_bytes(self) -> tuple[int, str | None]:
        """How far the pools' free bytes have grown since the last call, and the name of the pool that gained most."""
        gains = {}
        for pool in self._by_library.values():
            before, pool.free = pool.free, max(pool.resident - pool.used, 0)
            gains[pool.name] = pool.free - before
        largest = max(gains, key=gains.__getitem__, default=None)
        return sum(gains.values()), largest if largest and gains[largest] >= SMALLEST_STEP else None
