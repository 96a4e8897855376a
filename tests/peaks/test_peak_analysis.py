"""From a log of allocations to a peak and its sites."""

import random

import pytest
from captures import IMPORTING, IN_THE_RUNTIME, analysed, at, capture_of, log_of, shares_of, warm_up
from harness import MiB

from pytest_hostmem._model.allocations import Allocation, AllocationLog, BlockKind
from pytest_hostmem._model.place import Blocks, NativeFunction
from pytest_hostmem._model.stack import NOWHERE, Stack
from pytest_hostmem._peaks.live_set import highest_by, live_at
from pytest_hostmem._peaks.sites import explain_size

INPUT, COPY, COMPARISON = at(1, "input"), at(2, "copy"), at(3, "comparison")
PIPELINE = log_of({INPUT: 8, COPY: 16}, {COPY: 0, COMPARISON: 32}, {INPUT: 0, COMPARISON: 0})


@pytest.mark.parametrize("seed", range(10))
def test_the_replay_agrees_with_whole_snapshots(seed):
    chance = random.Random(seed)
    held, snapshots, moments = [0] * 6, [], []
    for _ in range(30):
        changed = chance.sample(range(6), 2)
        for row in changed:
            held[row] = chance.choice([0, chance.randrange(MiB)])
        moments.append(tuple((row, 1, held[row]) for row in changed))
        snapshots.append(list(held))
    log = AllocationLog(moments=tuple(moments))
    highest = highest_by(log, [("all", row % 2) for row in range(6)])
    for key, rows in {"all": slice(None), 0: slice(0, None, 2), 1: slice(1, None, 2)}.items():
        totals = [sum(snapshot[rows]) for snapshot in snapshots]
        assert highest[key] == (max(totals), totals.index(max(totals)))
    for moment, snapshot in enumerate(snapshots):
        live = {each.row: each.bytes for each in live_at(log, moment)}
        assert live == {row: size for row, size in enumerate(snapshot) if size}


def test_sites_are_what_was_live_at_the_peak():
    record = analysed(capture_of(PIPELINE, 40))
    assert (record.peak, record.live_peak, record.lower_bounds) == (40 * MiB, 40 * MiB, {})
    assert shares_of(record.sites) == [("comparison", 3, 32), ("input", 1, 8)]


def test_a_category_has_its_own_highest_and_with_a_budget_its_own_sites():
    record = analysed(capture_of(PIPELINE, 40), budgets={"copy": MiB})
    assert record.category_peaks == {"input": 8 * MiB, "copy": 16 * MiB, "comparison": 32 * MiB}
    assert shares_of(record.category_sites) == [("copy", 2, 16)]


def test_reusing_older_memory_does_not_hide_a_peak():
    assert analysed(capture_of(PIPELINE, 0)).peak == 40 * MiB


def test_blocks_of_unknown_residency_do_not_raise_the_peak():
    record = analysed(capture_of(PIPELINE, 10, is_residency_exact=False))
    assert (record.peak, record.live_peak) == (10 * MiB, None)
    assert shares_of(record.sites) == [("comparison", 3, 8), ("input", 1, 2)]


@pytest.mark.parametrize(
    ("touched", "rest"),
    [(56, {"allocator": 16}), (50, {"allocator": 10, "unattributed": 6}), (40, {"unattributed": 16})],
)
def test_free_heap_is_at_most_what_the_blocks_have_left(touched, rest):
    record = analysed(capture_of(PIPELINE, 56, reusable=touched * MiB))
    assert {site.category: site.bytes / MiB for site in record.sites if site.place is None} == rest


def test_a_rise_that_no_block_explains_goes_to_the_running_line():
    rises = log_of({Stack(running=at(7).frames): 24}, kind=BlockKind.RISE)
    (site,) = analysed(capture_of(log_of({}), 24, rises=rises)).sites
    assert (site.line, site.bytes, site.approximate) == (7, 24 * MiB, True)


def test_a_rise_beside_a_lines_own_blocks_is_first_taken_for_the_heaps_holes():
    rises = log_of({Stack(running=INPUT.frames): 24}, kind=BlockKind.RISE)
    record = analysed(capture_of(log_of({INPUT: 20}), 24, rises=rises, reusable=30 * MiB))
    assert shares_of(record.sites) == [("input", 1, 20), ("allocator", None, 4)]


def test_a_rise_at_the_line_that_waits_for_threads_is_first_taken_for_their_heaps_holes():
    waiting = Stack(running=at(7).frames)
    log, rises = (
        log_of({INPUT._replace(running=waiting.running): 20}),
        log_of({waiting: 24}, kind=BlockKind.RISE),
    )
    record = analysed(capture_of(log, 24, rises=rises, reusable=30 * MiB))
    assert shares_of(record.sites) == [("input", 1, 20), ("allocator", None, 4)]


def test_a_block_without_a_stack_is_unattributed():
    record = analysed(capture_of(log_of({INPUT: 8, NOWHERE: 4}), 12))
    assert shares_of(record.sites) == [("input", 1, 8), ("unattributed", None, 4)]


def test_an_import_is_set_aside():
    held = {IMPORTING: 30, INPUT: 8}
    stayed = warm_up(30, "imports", IMPORTING)
    rises = log_of(held, {INPUT: 0}, kind=BlockKind.EXPLAINED_RISE)
    record = analysed(capture_of(log_of(held, {INPUT: 0}), 38, rises=rises, retained=stayed))
    assert (record.peak, record.peak_warmup, record.retained) == (8 * MiB, 30 * MiB, 0)
    assert (record.warmup_parts, shares_of(record.sites)) == ({"imports": 30 * MiB}, [("input", 1, 8)])


def test_warm_up_that_came_after_the_peak_takes_nothing_off_it():
    stayed = warm_up(30, "first calls")
    assert analysed(capture_of(PIPELINE, 40, retained=stayed)).peak == 40 * MiB


@pytest.mark.parametrize(("left", "peak"), [(1, 63), (64, 0)])
def test_a_line_that_warms_a_little_up_keeps_the_rest_of_its_rise(left, peak):
    rises = log_of({INPUT: 64}, {INPUT: left}, kind=BlockKind.RISE)
    capture = capture_of(None, 64, rises=rises, retained=warm_up(left, "first calls", INPUT))
    assert analysed(capture).peak == peak * MiB


def test_the_long_tail_keeps_its_category_and_the_sum():
    record = analysed(capture_of(log_of({at(line, "copy"): 1 for line in range(1, 41)}), 40))
    assert len(record.sites) < 20
    assert {site.category for site in record.sites} == {"copy"}
    assert sum(site.bytes for site in record.sites) == 40 * MiB


def test_beneath_a_site_are_the_blocks_and_the_function_that_asked_for_them():
    log = AllocationLog((Allocation(at(5, native=IN_THE_RUNTIME), 8_000_000),), (((0, 4, 32_000_000),),))
    (site,) = analysed(capture_of(log, 0), factors={"count": 1_000_000}).sites
    (part,) = site.beneath
    assert part.native == NativeFunction("libruntime.so", "rt::stage")
    assert part.blocks == (Blocks(4, 8_000_000, "8 bytes × count"),)


@pytest.mark.parametrize(
    ("size", "factors", "code", "explained"),
    [
        (8 * 300 * 70, {"rows": 300, "columns": 70}, "", "8 bytes × rows × columns"),
        (6000, {"nbytes(shape, 1)": 6000}, "", "1 byte × shape"),
        (4 * 300 * 300, {"n": 300}, "np.ones((n, n))", "4 bytes × n × n"),
        (4 * 300 * 300, {"rows": 300}, "make(rows)", None),
        (8 * 300 + 1, {"rows": 300}, "", None),
        (3 * 300, {"rows": 300}, "", None),
        (8, {"seed": 1, "rate": 0.5, "offset": 0}, "", None),
    ],
)
def test_a_size_is_explained_only_where_that_is_exact(size, factors, code, explained):
    assert explain_size(size, factors, code) == explained


@pytest.mark.parametrize(
    ("lost", "bounds"),
    [
        ("dropped_moments", {"categories"}),
        ("dropped_events", {"reallocations"}),
        ("dropped_stacks", {"categories", "reallocations"}),
    ],
)
def test_what_was_dropped_makes_lower_bounds(lost, bounds):
    record = analysed(capture_of(PIPELINE._replace(**{lost: 3}), 40))
    assert (record.dropped, set(record.lower_bounds)) == (3, bounds)


def test_a_peak_that_is_a_lower_bound_makes_its_categories_one():
    record = analysed(capture_of(PIPELINE, 40, lower_bounds={"peak": "why"}))
    assert (record.lower_bound, record.lower_bounds["categories"]) == ("why", "why")


def test_where_an_error_has_cost_the_cohorts_nothing_is_said_of_what_stayed():
    record = analysed(capture_of(log_of({INPUT: 8}), 8, retained=None))
    assert (record.peak, record.retained, record.warmup, record.kept) == (8 * MiB, None, None, None)
