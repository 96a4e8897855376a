"""The blocks of GPU and pinned memory that are in use, each with its stack."""

from __future__ import annotations

from .._host.tracker import blocks_from, log_from
from .._model.allocations import MEMORIES, AllocationLog, Block
from .._model.capture import DeviceEvidence
from .._native import core


class PoolWindow:
    def __init__(self) -> None:
        self.number = core.open_pool_window()

    def pause(self) -> None:
        core.switch_pool_window(0)

    def resume(self) -> None:
        core.switch_pool_window(self.number)

    def close(self) -> DeviceEvidence:
        gpu, pinned = self._log("gpu"), self._log("pinned")
        stays = any(log and _has_blocks_left(log) for log in (gpu, pinned))
        left = tuple(block for block in _blocks() if block.epoch == self.number) if stays else ()
        core.close_pool_window(self.number)
        return DeviceEvidence(gpu, pinned, left)

    def _log(self, memory: str) -> AllocationLog | None:
        rows, changes, _, *dropped = core.read_ledger(self.number, MEMORIES.index(memory))
        return log_from(rows, changes, b"", *dropped) if rows else None


def _has_blocks_left(log: AllocationLog) -> bool:
    return any({row: size for moment in log.moments for row, _, size in moment}.values())


def _blocks() -> list[Block]:
    return blocks_from(core.live_pool_blocks()) if core else []


def blocks_in_use(memory: str) -> list[Block]:
    """The blocks of that memory that are in use, including those of earlier tests."""
    return [block for block in _blocks() if block.memory == memory]
