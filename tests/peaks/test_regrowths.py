"""From blocks' events to regrown buffers."""

import pytest
from captures import IN_BLAS, LOADING_KERNELS, analysed, at, capture_of, log_of
from harness import MiB

from pytest_hostmem._model.allocations import BlockEvent, EventKind

HERE = at(4)


def taken(size, stack=HERE, kind=EventKind.ALLOCATED):
    """Each size has an address of its own."""
    return BlockEvent(kind, size, size * MiB, stack)


def freed(size):
    return taken(size, kind=EventKind.FREED)


@pytest.mark.parametrize(
    ("events", "regrown"),
    [
        ([taken(1), taken(2), freed(1), taken(3), freed(2)], [(2, 6, 3)]),
        ([taken(1), freed(1), taken(2), freed(2), taken(3)], [(2, 6, 3)]),
        ([taken(2), freed(2), taken(2), freed(2), taken(2)], []),
        ([taken(3), freed(3), taken(2), freed(2), taken(1)], []),
        ([taken(1), taken(2), taken(3)], []),
        ([taken(1, at(1)), freed(1), taken(2, at(2))], []),
        ([taken(1), freed(1), taken(2, at(4, native=LOADING_KERNELS))], []),
        ([taken(1), freed(1), taken(2, at(4, native=IN_BLAS))], [(1, 3, 2)]),
    ],
    ids=[
        "freed after",
        "freed before",
        "one size",
        "shrinking",
        "all are kept",
        "two lines",
        "CUDA's own",
        "BLAS",
    ],
)
def test_a_regrowth_is_a_larger_block_in_the_place_of_the_same_lines_last(events, regrown):
    found = analysed(capture_of(log_of({HERE: 8}, events=tuple(events)), 8)).regrowths
    assert [(each.count, each.total / MiB, each.largest / MiB) for each in found] == regrown


def test_without_a_log_regrowths_are_not_measured():
    assert analysed(capture_of(None, 8)).regrowths is None
