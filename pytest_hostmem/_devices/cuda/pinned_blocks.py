"""cudaHostAlloc's memory, for a snapshot without the ledger. It moves neither VmLck nor VmPin."""

from __future__ import annotations

import re

from ..._host.procfs import read_bytes
from ..._model.sizes import KiB, MiB
from .driver import Driver, round_up

SCALAR = 16  # a pinned block this small is a library's slot for `.item()` and the like

_SHARED_ZERO = re.compile(rb"(?m)^(\w+)-(\w+) .* /dev/zero \(deleted\)$")
_PAGE = 2 * MiB  # the driver packs smaller blocks into one mapping of this size
_ALIGNMENT, _STRIDE = 512, 64 * KiB  # of a block that follows another, and of one after a gap


def pinned_bytes(driver: Driver) -> int:
    """The bytes from cudaHostAlloc. They look like any shared mapping, so the driver is asked about each."""
    total = 0
    for low, high in _SHARED_ZERO.findall(read_bytes("/proc/self/maps")):
        address, end = int(low, 16), int(high, 16)
        last = min(end, address + _PAGE)
        while address < last:
            size = driver.pinned_size_at(address)
            total += size * (size > SCALAR)
            address = round_up(address + max(size, 1), _ALIGNMENT if size else _STRIDE)
    return total
