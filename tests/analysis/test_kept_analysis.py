"""From what stayed to causes and holders, and from blocks' events to regrown buffers."""

import pytest
from captures import analysed, at, capture_of, log_of, shares_of
from harness import KiB, MiB

from pytest_hostmem._model.allocations import Block, BlockEvent, BlockKind, EventKind
from pytest_hostmem._model.capture import Share
from pytest_hostmem._model.kinds import Cause
from pytest_hostmem._model.records import Holder

HERE = at(4)


def share(size, cause, line=4, **fields):
    return Share(int(size * MiB), BlockKind.HEAP, at(line), cause=cause, **fields)


def keeping(*shares, events=()):
    return analysed(capture_of(log_of({HERE: 8}, events=events), 8, shares=shares))


def taken(size, stack=HERE, kind=EventKind.ALLOCATED):
    """Each size has an address of its own."""
    return BlockEvent(kind, size, size * MiB, stack)


def freed(size):
    return taken(size, kind=EventKind.FREED)


def test_pytests_memory_and_warm_up_are_not_retained():
    causes = {Cause.LIVE: 1, Cause.NATIVE: 2, Cause.UNKNOWN: 4, Cause.CYCLE: 8, Cause.PYTEST: 16}
    shares = [share(size, cause) for cause, size in causes.items()]
    record = keeping(*shares, share(32, Cause.NATIVE, 9, warmup="BLAS buffers"))
    assert {cause: getattr(record.kept, cause) / MiB for cause in causes} == causes
    assert (record.retained, record.warmup) == (15 * MiB, 32 * MiB)


def test_without_settling_nothing_is_said_of_what_stayed():
    record = analysed(capture_of(log_of({HERE: 8}), 8, remains=None))
    assert (record.peak, record.retained, record.warmup, record.kept) == (8 * MiB, None, None, None)


def test_a_holder_sums_its_shares_and_names_the_line_of_the_largest():
    cache, history = Holder("m.CACHE[1]", "m.CACHE", 0), Holder("m.HISTORY[1]", "m.HISTORY", 0)
    record = keeping(
        share(2, Cause.LIVE, 1, holder=cache),
        share(5, Cause.LIVE, 2, holder=history),
        share(4, Cause.LIVE, 3, holder=cache),
    )
    found = [(each.group, each.bytes / MiB, each.allocated_at.line) for each in record.holders]
    assert found == [("m.CACHE", 6, 3), ("m.HISTORY", 5, 2)]


def test_crumbs_get_no_site():
    assert keeping(share(8 * KiB / MiB, Cause.LIVE)).kept_sites == ()
    record = keeping(share(40, Cause.NATIVE, 1), share(1, Cause.NATIVE, 2))
    assert shares_of(record.kept_sites) == [("compute", 1, 40)]


@pytest.mark.parametrize(
    ("events", "regrown"),
    [
        ([taken(1), taken(2), freed(1), taken(3), freed(2)], [(2, 6, 3)]),
        ([taken(1), freed(1), taken(2), freed(2), taken(3)], [(2, 6, 3)]),
        ([taken(2), freed(2), taken(2), freed(2), taken(2)], []),
        ([taken(3), freed(3), taken(2), freed(2), taken(1)], []),
        ([taken(1), taken(2), taken(3)], []),
        ([taken(1, at(1)), freed(1), taken(2, at(2))], []),
    ],
    ids=["freed after", "freed before", "one size", "shrinking", "all are kept", "two lines"],
)
def test_a_regrowth_is_a_larger_block_in_the_place_of_the_same_lines_last(events, regrown):
    found = keeping(events=tuple(events)).regrowths
    assert [(each.count, each.total / MiB, each.largest / MiB) for each in found] == regrown


def test_without_a_log_regrowths_are_not_measured():
    assert analysed(capture_of(None, 8)).regrowths is None


@pytest.mark.parametrize(
    ("events", "regrown_to"),
    [
        ([taken(6, kind=EventKind.OLDER_FREED), taken(8)], 8 * MiB),
        ([taken(6, at(9), EventKind.OLDER_FREED), taken(8)], None),
        ([taken(6, kind=EventKind.OLDER_FREED), taken(8, kind=EventKind.RESIZED)], None),
    ],
    ids=["replaced", "another line's was freed", "added to"],
)
def test_a_block_that_replaces_an_earlier_tests_is_regrown(events, regrown_to):
    block = Block(8, 8 * MiB, 8 * MiB, BlockKind.HEAP, 1, 1, HERE)
    record = keeping(share(2, Cause.NATIVE, blocks=(block,)), events=tuple(events))
    assert record.kept.regrown_to == regrown_to
