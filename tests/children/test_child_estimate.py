"""Between two readings of the page tables, the children's own counts bound what they hold."""

import sys

import pytest
from harness import MiB, mib

from pytest_hostmem._capture.child_estimate import ChildReading
from pytest_hostmem._host.children import Counts, Pages
from pytest_hostmem._model.children import ProcessMemory

OURS = Pages(anonymous=200 * MiB)


def forked(anonymous, faulted, shared=0):
    return Pages(anonymous * MiB, shared * MiB, faulted=faulted * MiB, is_forked=True)


def reading(private=10, faulted=10, in_common=0):
    """Of two workers that were forked with 200 MiB, and have copied `private` of it."""
    shares = dict.fromkeys((1, 2), ProcessMemory(0, 200 * MiB, private * MiB))
    activity = dict.fromkeys(shares, forked(200, faulted))
    return ChildReading((2 * private + in_common) * MiB, shares, activity, OURS)


def bounds(reading, activity, ours=OURS, last_poll=None, machine=None):
    estimate = reading.estimate(Counts(activity, ours, machine), last_poll or activity)
    return [round(size / MiB) for size in estimate[:3]]


def test_a_new_interpreter_needs_no_reading():
    assert bounds(ChildReading(ours=OURS), {1: Pages(30 * MiB, faulted=90 * MiB)}) == [30, 30, 30]


def test_what_a_new_fork_maps_may_be_ours_as_far_as_we_have_as_much():
    assert bounds(ChildReading(ours=OURS), {1: forked(200, 2)}) == [0, 2, 2]
    assert bounds(ChildReading(ours=OURS), {1: forked(300, 2)}) == [100, 102, 102]
    assert bounds(ChildReading(ours=OURS), {1: forked(300, 2), 2: forked(300, 0)}) == [100, 202, 202]


def test_new_pages_are_sure_and_faults_may_be_copies():
    assert bounds(reading(), {1: forked(250, 10), 2: forked(200, 40)}) == [70, 100, 100]


@pytest.mark.parametrize(("private", "expected"), [(10, [20, 20, 220]), (60, [120, 220, 320])])
def test_faults_are_likely_to_copy_as_much_as_they_did(private, expected):
    later = reading(private, faulted=110).after(reading())
    assert bounds(later, dict.fromkeys((1, 2), forked(200, 210))) == expected


@pytest.mark.parametrize(("rise", "likely"), [(10, 30), (40, 60), (500, 230), (-500, 230)])
def test_faults_are_unlikely_to_be_copies_unless_the_machines_count_has_moved(rise, likely):
    earlier, activity = reading()._replace(machine=1000 * MiB), dict.fromkeys((1, 2), forked(205, 110))
    assert bounds(earlier, activity, machine=(1000 + rise) * MiB) == [30, likely, 230]


def test_workers_keep_what_we_free():
    assert bounds(reading(), reading().activity, Pages(50 * MiB)) == [150, 170, 170]


def test_what_workers_had_in_common_may_have_gone_with_one():
    assert bounds(reading(in_common=150), {1: forked(200, 10)}) == [10, 160, 160]


def test_shared_memory_is_sure_only_once():
    both = dict.fromkeys((1, 2), forked(200, 10, shared=50))
    assert bounds(reading(), both) == [70, 120, 120]
    assert bounds(reading(), both, OURS._replace(shared=50 * MiB)) == [20, 120, 120]
    assert bounds(reading(), both, last_poll=reading().activity) == [70, 20, 120]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("options", [(), ("--hostmem-limit=300MiB",)], ids=["free", "limited"])
def test_copies_are_found_in_a_child_whose_faults_were_none_so_far(suite, options):
    suite.write("""
        import mmap, multiprocessing
        INHERITED = np.ones(160 * MiB, "u1")

        def work():
            for _ in range(100):
                with mmap.mmap(-1, MiB, flags=mmap.MAP_PRIVATE) as passing:
                    passing[::4096] = bytes(256)
            INHERITED.fill(2)
            time.sleep(3)

        def test_it():
            (process := multiprocessing.get_context("fork").Process(target=work)).start()
            process.join()
    """)
    (test,) = suite.measure(*options).tests
    if options:
        assert (test["outcome"], test["reached"] > 300 * MiB) == ("failed", True)
    else:
        assert test["children_peak"] == mib(164)
