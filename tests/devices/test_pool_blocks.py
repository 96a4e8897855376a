"""The table of the blocks that frameworks hand out of their pools, fed by hand. No GPU is needed."""

import sys

import pytest
from harness import KiB, MiB, import_extension

from pytest_hostmem._devices.pool_blocks import PoolWindow
from pytest_hostmem._host.tracker import blocks_from

core = import_extension()
BASE = 7 << 40


def test_small_blocks_are_sampled_out_of_step_with_a_loop():
    core.reset(-1)
    window, addresses = PoolWindow(), range(BASE, BASE + 16 * MiB, 4 * KiB)
    for first, second in zip(addresses[::2], addresses[1::2], strict=True):
        core.note_pool_block(first, 4 * KiB)
        core.note_pool_block(second, 4 * KiB)
    _, left = window.close()
    by_line = {}
    for block in left:
        by_line[block.stack.frames[0].line] = by_line.get(block.stack.frames[0].line, 0) + block.resident
    for address in addresses:
        core.note_pool_block(address, 0)
    assert list(by_line.values()) == [pytest.approx(8 * MiB, rel=0.25)] * 2
    assert blocks_from(core.live_pool_blocks()) == []


def test_a_forked_child_starts_without_its_parents_blocks(suite):
    script = """
        import os
        from pytest_hostmem._devices.pool_blocks import PoolWindow, live_blocks
        from pytest_hostmem._native import core

        core.reset(-1)
        PoolWindow(), core.note_pool_block(1 << 40, 1 << 20)
        if os.fork() == 0:
            core.reset(-1)
            PoolWindow(), core.note_pool_block(2 << 40, 2 << 20)
        else:
            os.wait()
        print([block.size >> 20 for block in live_blocks()], flush=True)
    """
    assert suite.command(sys.executable, suite.write(script, "forks.py")).out == "[2]\n[1]\n"
