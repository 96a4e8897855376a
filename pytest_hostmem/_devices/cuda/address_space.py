"""Finds CUDA's allocations, whoever made them, by asking the driver about this process's mappings."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import field

from ..._host.pagemap import PageMap
from ..._host.procfs import read_bytes
from ..._model.frozen import frozen
from ..._model.sizes import GiB, KiB, MiB
from .driver import DEVICE, HOST, Driver, DriverBlock, round_up

PAGE = 2 * MiB  # the driver takes memory in these, and packs smaller blocks into one
SCALAR = 16  # a pinned block this small is a library's slot for `.item()` and the like
_LONGEST_GAP = 16 * GiB

_SHARED_ZERO = b" /dev/zero (deleted)\n"
_RESERVED = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) ---p \S+ \S+ 0 *$", re.MULTILINE)
_VENDOR_CODE = (
    rb"(?m)^(\w+)-(\w+) r-xp .*/lib(cublas|cudnn|cufft|cusolver|cusparse|curand|cutensor|nccl|nvinfer)\S*$"
)
_ITS_RSS = rb"\n(?:.*\n){1,6}?Rss: +(\d+)"


def status_bytes(status: bytes, key: bytes) -> int | None:
    """One figure from the text of /proc/self/status."""
    start = status.find(b"\n" + key + b":")
    return None if start < 0 else int(status[start + len(key) + 2 : status.index(b"kB", start)]) * KiB


def read_maps() -> bytes:
    return read_bytes("/proc/self/maps")


def _blocks(driver: Driver, start: int, end: int, stride: int) -> Iterator[DriverBlock]:
    """Pools reserve hundreds of GiB and fill them from one end, so the middle is passed over."""
    while start < end:
        limit = round_up(start + _LONGEST_GAP, stride)
        blocks = driver.blocks_in(start, min(limit, end), stride)
        yield from blocks
        start = max(limit, blocks[-1].end if blocks else round_up(end - _LONGEST_GAP, stride))


class PinnedBlocks:
    """cudaHostAlloc's memory. It moves neither VmLck nor VmPin, and looks like any shared mapping."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._shared: int | None = None
        self._total = 0
        self._unclaimed: list[int] = []

    def total(self, shared: int | None) -> int:
        """`shared` is RssShmem: while it stands still, the mappings need no second look."""
        # The driver claims a block only after its last page is resident.
        if shared is None or shared != self._shared or any(map(self._driver.block_at, self._unclaimed)):
            self._shared = shared
            self._scan()
        return self._total

    def _scan(self) -> None:
        total, unclaimed = 0, []
        for before in read_maps().split(_SHARED_ZERO)[:-1]:
            span = before[before.rfind(b"\n") + 1 :].split(b" ", 1)[0]
            start, end = (int(edge, 16) for edge in span.split(b"-"))
            if self._driver.block_at(start) is None:
                unclaimed.append(start)
                if end - start > PAGE:  # a larger mapping holds one block or none
                    continue
            blocks = _blocks(self._driver, start, end, 64 * KiB)
            total += sum(block.size for block in blocks if block.memory == HOST and block.size > SCALAR)
        self._total, self._unclaimed = total, unclaimed[:32]


@frozen
class DriverCensus:
    """Splits what the driver charges into what was asked for and what it takes for itself."""

    allocated: int = 0  # device memory that has an address
    large_blocks: int = 0  # each may have been rounded up to a whole page
    async_cache: int = 0
    vendor_code: Counter[str] = field(default_factory=Counter)  # resident; it rises at a library's first call


def vendor_code(pages: PageMap, maps: bytes) -> Counter[str]:
    resident: Counter[str] = Counter()
    if pages.is_readable:
        for low, high, library in re.findall(_VENDOR_CODE, maps):
            resident[library.decode()] += pages.resident(int(low, 16), int(high, 16))
    else:  # this walks every page of the process
        for _, _, library, kilobytes in re.findall(_VENDOR_CODE + _ITS_RSS, read_bytes("/proc/self/smaps")):
            resident[library.decode()] += int(kilobytes) * KiB
    return resident


def take_census(driver: Driver, pages: PageMap) -> DriverCensus:
    """Device addresses lie in ranges that the driver has reserved in the process without access."""
    sizes: dict[int, int] = {}
    has_pool, maps = False, read_maps()
    for low, high in _RESERVED.findall(maps):
        start, end = int(low, 16), int(high, 16)
        has_pool |= end - start > _LONGEST_GAP
        for block in _blocks(driver, round_up(start, PAGE), end, PAGE):
            if block.memory == DEVICE and not block.managed:
                sizes[block.start] = block.size
    # Asking for the pool would set it up, so only where its address range may be there already.
    async_cache = sum(map(driver.async_pool_cache, driver.active_devices())) if has_pool else 0
    large_blocks = sum(size > PAGE // 2 for size in sizes.values())
    return DriverCensus(sum(sizes.values()), large_blocks, async_cache, vendor_code(pages, maps))
