"""The collection of what is newer than a mark, and objects that no collection looks at."""

import gc
import random
import sys
import weakref

import pytest
from harness import needs_marks

from pytest_hostmem._host.generations import ObjectMark, hidden_from_collector, uncounted_by_collector

pytestmark = needs_marks


class Ring:
    def __init__(self):
        self.me = self


@pytest.fixture(autouse=True)
def _only_our_collections():
    gc.disable()
    yield
    gc.enable()


def aged_garbage(generation):
    ring = Ring()
    gc.collect(generation)
    return weakref.ref(ring)


@pytest.mark.parametrize("generation", [0, 1, 2])
def test_newer_garbage_goes_however_far_it_has_aged(generation):
    mark = ObjectMark()
    newer = aged_garbage(generation)
    mark.collect()
    assert newer() is None


def test_each_of_several_marks_keeps_its_place():
    marks, rings, alive = [], [], []
    for _ in range(6):
        marks.append(ObjectMark())
        rings.append(Ring())
        alive.append(weakref.ref(rings[-1]))
        gc.collect(1)
    for mark in random.Random(0).choices(marks, k=20):
        mark.collect()
    rings.clear()
    for number in reversed(range(6)):
        marks[number].collect()
        assert [each() is not None for each in alive] == [index < number for index in range(6)]


def test_an_object_that_was_finalized_is_not_finalized_again():
    revived = []

    class Phoenix(Ring):
        def __del__(self):
            revived.append(self)

    mark = ObjectMark()
    Phoenix()
    mark.collect()
    assert gc.is_finalized(revived.pop())
    mark.collect()
    assert revived == []


def test_frozen_objects_stay_frozen():
    mark = ObjectMark()
    garbage = aged_garbage(1)
    gc.freeze()
    try:
        assert not mark.make_young()
        mark.collect()
        assert garbage() is not None
    finally:
        gc.unfreeze()


def is_listed(value):
    return any(each is value for each in gc.get_objects())


def test_only_what_is_made_inside_the_block_is_hidden():
    frozen, older = gc.get_freeze_count(), Ring()
    with hidden_from_collector():
        hidden = Ring()
    assert [is_listed(each) for each in (older, hidden, Ring())] == [True, False, True]
    assert gc.get_freeze_count() == frozen


def test_a_hidden_object_keeps_what_it_refers_to_and_goes_with_its_last_reference():
    with hidden_from_collector():
        holder = []
    holder.append(Ring())
    ring = weakref.ref(holder[0])
    gc.collect()
    assert ring() is not None
    del holder
    gc.collect()
    assert ring() is None


def test_nothing_is_hidden_after_a_collection_inside_the_block():
    with hidden_from_collector():
        gc.collect(0)
        ring = Ring()
    assert is_listed(ring)


def test_a_tests_collections_pass_over_the_plugins_modules(suite):
    suite.write("""
        import gc

        def test_it():
            listed = set(map(id, gc.get_objects()))
            assert id(vars(pytest)) in listed
            for name in ("_capture.meter", "_verdicts.judge"):
                assert id(vars(sys.modules[f"pytest_hostmem.{name}"])) not in listed
    """)
    assert suite.pytest("--hostmem").counts == {"passed": 1}


def test_runs_inside_one_process_leave_no_copies_of_the_plugin_behind(suite):
    suite.write("""
        import gc

        BLOCKS = []

        @pytest.mark.parametrize("run", range(5))
        def test_it(pytester, run):
            pytester.makepyfile(test_inner="def test_inner(): pass")
            pytester.inline_run("-p", "pytest_hostmem.plugin", "--hostmem").assertoutcome(passed=1)
            gc.collect()
            BLOCKS.append(sys.getallocatedblocks())

        def test_the_last_runs_added_less_than_a_copy():
            assert BLOCKS[4] - BLOCKS[2] < 60_000, BLOCKS  # A copy has some 66,000 blocks.
    """)
    result = suite.command(sys.executable, "-m", "pytest", "-p", "pytester")
    assert result.counts == {"passed": 6}, result.out


def test_two_threads_that_set_the_count_back_leave_it_usable():
    first, second = uncounted_by_collector(), uncounted_by_collector()
    first.__enter__()
    second.__enter__()
    assert gc.get_count()[0] < 0
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_count()[0] >= 0
