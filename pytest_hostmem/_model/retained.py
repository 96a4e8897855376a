"""What a window left behind."""

from __future__ import annotations

from typing import NamedTuple

from .accumulation import Accumulation, Steps
from .frozen import frozen
from .holder import Holder
from .lifetimes import AllocationSite
from .stack import Stack


class Share(NamedTuple):
    site: AllocationSite
    bytes: int


@frozen
class RetainedMemory:
    """The first four fields come from the window's cohorts, so they can be recomputed from a saved run."""

    shares: tuple[Share, ...] = ()  # the largest first, on the host and on devices
    warmup: tuple[Share, ...] = ()
    frames: int = 0  # what went with the frames of a test that raised
    freed: int = 0  # older host memory that went, and that its own line did not replace

    device_warmup: tuple[Share, ...] = ()  # `warmup` is the host's
    # One stack can warm up on the host while it takes the test's own memory on a device, and the reverse.
    warmup_stacks: frozenset[Stack] = frozenset()
    device_warmup_stacks: frozenset[Stack] = frozenset()
    pytest: int = 0  # what pytest's own stacks allocated
    output: int = 0  # the part of that which is captured output
    allocator: int = 0  # how far the free heap grew, or would have without trimming; negative if it shrank
    pool: str | None = None  # the library's own allocator that has most of that
    trimmed: int = 0
    from_arrow: int = 0  # the free pages that its pool gave back, which are not in `trimmed`
    device_holders: tuple[Holder, ...] = ()  # in a saved run, the holders of tensors that had no blocks
    accumulations: tuple[Accumulation, ...] = ()
    steps: Steps | None = None

    def on_host(self, *causes: str) -> int:
        return sum(size for site, size in self.shares if site.memory == "host" and site.cause in causes)

    @property
    def warmup_bytes(self) -> int:
        return sum(size for _, size in self.warmup)
