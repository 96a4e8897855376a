"""The allocators that libraries bring along. They take pages from the kernel, so malloc sees none of their blocks."""

from __future__ import annotations

import re
from typing import NamedTuple

from .place import NativeFunction


class Pool(NamedTuple):
    name: str
    pattern: str  # matches "library function" of the code that maps its pages
    setting: str  # how to have it return free pages at once
    mallctl: str | None = None  # the name of jemalloc's function for its counters

    @property
    def is_counted(self) -> bool:
        return self is ARROWS or self.mallctl is not None


_AT_ONCE = "dirty_decay_ms:0,muzzy_decay_ms:0"

ARROWS = Pool("Arrow's pool", "^libarrow", "Set ARROW_DEFAULT_MEMORY_POOL=system")

# The first that matches wins.
POOLS = (
    ARROWS,
    Pool(
        "the jemalloc of Polars or another Rust library",
        "_rjem_",
        f"Set _RJEM_MALLOC_CONF={_AT_ONCE}",
        "_rjem_mallctl",
    ),
    Pool(
        "DuckDB's jemalloc",
        "duckdb_je_",
        "Run `SET allocator_background_threads = true`",
        "duckdb_je_mallctl",
    ),
    Pool("a library's own jemalloc", r" (je_)?(os_)?pages_map$", f"Set MALLOC_CONF={_AT_ONCE}"),
    Pool("a library's own mimalloc", r" (_?mi_|unix_mmap)", "Set MIMALLOC_PURGE_DELAY=0"),
    Pool("a library's own tcmalloc", r" (tcmalloc::|TCMalloc_)", "Set TCMALLOC_AGGRESSIVE_DECOMMIT=1"),
)


def pool_of(native: NativeFunction | None) -> Pool | None:
    name = native.search_text if native else ""
    return next((pool for pool in POOLS if re.search(pool.pattern, name)), None)


def pool_named(name: str | None) -> Pool | None:
    return next((pool for pool in POOLS if pool.name == name), None)
