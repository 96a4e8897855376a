"""Tells CUDA's first-use costs from device memory that a test left behind.

The context takes half a GiB, a first kernel or a library's handle up to a hundred MiB more. All of it
stays, outside the frameworks' pools, just as a leak in a C++ library does.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ..._host.pagemap import PageMap
from ..._model.sizes import KiB, MiB
from .address_space import PAGE, DriverCensus, read_maps, take_census, vendor_code
from .driver import Driver
from .monitor import CardReading, outside_rise

_MOST_PER_LIBRARY = 256 * MiB
_NEW_CODE = 64 * KiB
_BOOKKEEPING = 2 * PAGE  # streams, events and small kernels take a page now and then


class FirstUse(NamedTuple):
    """The parts of a rise outside the pools that are not the test's to answer for."""

    driver: int = 0  # the context, kernels and rounding
    libraries: int = 0  # what cuBLAS and its kin allocate at their first call
    cache: int = 0  # freed into the driver's own pool


def _ran_new_code(start: CardReading, end: CardReading) -> bool:
    return end.file_pages - start.file_pages >= _NEW_CODE


def looks_like_first_use(start: CardReading, end: CardReading) -> bool:
    """Of the rise outside the pools. It needs no census."""
    return _ran_new_code(start, end) or outside_rise(start, end) <= _BOOKKEEPING


class FirstUses:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._pages = PageMap()
        self._census = DriverCensus()
        self._outside_pools: int | None = 0  # when the census was taken
        self._forgiven: Counter[str] = Counter()

    def close(self) -> None:
        self._pages.close()

    def note_initialised(self, reading: CardReading) -> None:
        """Importing a framework already runs some of each library's code."""
        if not reading.contexts:
            self._census = replace(self._census, vendor_code=vendor_code(self._pages, read_maps()))

    def census(self, reading: CardReading) -> DriverCensus:
        """Of the memory outside the pools. A new one is taken only if that has moved."""
        if reading.outside_pools is not None and reading.outside_pools != self._outside_pools:
            taken = take_census(self._driver, self._pages)
            self._census = replace(taken, allocated=taken.allocated - reading.reserved)
            self._outside_pools = reading.outside_pools
        return self._census

    def split(
        self,
        start: CardReading,
        before: DriverCensus,
        end: CardReading,
        *,
        unreleased: int,
        new_blas_handle: bool,
    ) -> FirstUse:
        if start.outside_pools is None or end.outside_pools is None:
            return FirstUse()
        after = self.census(end)
        rise = end.outside_pools - start.outside_pools - unreleased
        if rise <= 0:
            return FirstUse()
        asked = min(max(after.allocated - before.allocated, 0), rise)
        cache = min(max(after.async_cache - before.async_cache, 0), rise - asked)
        drivers_own = rise - asked - cache

        is_new = _ran_new_code(start, end)
        if end.contexts <= start.contexts:
            rounding = PAGE * max(after.large_blocks - before.large_blocks, 0)
            drivers_own = min(drivers_own, _BOOKKEEPING + rounding + is_new * _MOST_PER_LIBRARY)
        libraries = {
            library
            for library, resident in after.vendor_code.items()
            if is_new and resident - before.vendor_code[library] >= _NEW_CODE
        }
        if new_blas_handle:  # a second thread's runs no new code
            libraries.add("cublas")
        return FirstUse(drivers_own, self._forgive(asked, libraries), cache)

    def _forgive(self, asked: int, libraries: set[str]) -> int:
        left = asked
        for library in sorted(libraries):
            share = min(left, _MOST_PER_LIBRARY - self._forgiven[library])
            self._forgiven[library] += share
            left -= share
        return asked - left
