"""The lanes' curves, where the samples leave something out."""

from harness import MiB
from records import case

from pytest_hostmem._model.device import DeviceUsage
from pytest_hostmem._report.page_timeline import Timeline


def mib_of(column, *tests):
    return [kib >> 10 for kib in Timeline(tests, ()).lanes[None][column].kib]


def test_a_child_that_was_first_seen_at_its_peak_is_not_drawn_twice_as_high():
    samples = ((0.0, 100 * MiB, None, None, None), (0.05, 100 * MiB, None, None, 233 * MiB))
    assert max(mib_of(3, case("t", 0, children_peak=233 * MiB, timeline=samples))) == 233


def test_gpu_memory_builds_up_over_cases_too_short_to_sample():
    leaking = {"gpu_peak": 64 * MiB, "device": DeviceUsage(gpu_retained=64 * MiB)}
    assert mib_of(2, *(case(f"t[{n}]", 0, **leaking) for n in range(3)))[2::3] == [64, 128, 192]


def test_a_pool_does_not_fall_and_rise_between_two_samples_that_agree():
    def sampled(name, mib):
        return case(name, 0, timeline=((0.0, 100 * MiB, None, mib * MiB, None),))

    short = [case(f"t[{n}]", 0, gpu_peak=peak * MiB) for n, peak in enumerate((640, 64))]
    assert mib_of(2, sampled("before", 600), *short, sampled("after", 1240)) == [600, 600, *[1240] * 6]
