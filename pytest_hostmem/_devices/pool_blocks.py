"""The blocks that frameworks hand out of their pools, each with its own stack.

torch tells its profiler of every block, whether or not one is running, and the tracker hooks that call. So torch's own
history, of which a process has one, stays the tests'. CuPy's come from a memory hook.
"""

from __future__ import annotations

from .._host.tracker import blocks_from, log_from
from .._model.allocations import AllocationLog, Block
from .._native import core


class PoolWindow:
    def __init__(self) -> None:
        self.number = core.open_pool_window() if core else 0

    def pause(self) -> None:
        if core:
            core.switch_pool_window(0)

    def resume(self) -> None:
        if core:
            core.switch_pool_window(self.number)

    def close(self) -> tuple[AllocationLog | None, tuple[Block, ...]]:
        """Its log, and those of its blocks that stay."""
        if core is None:
            return None, ()
        rows, changes, _, *dropped = core.read_ledger(self.number, True)
        log = log_from(rows, changes, b"", *dropped) if rows else None
        stays = log and any(size for _, _, size in {c[0]: c for m in log.moments for c in m}.values())
        left = tuple(block for block in live_blocks() if block.epoch == self.number) if stays else ()
        core.close_pool_window(self.number)
        return log, left


def live_blocks() -> list[Block]:
    """Earlier tests' too."""
    return blocks_from(core.live_pool_blocks()) if core else []
