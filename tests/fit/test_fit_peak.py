"""The run's peak, from made-up records."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
from harness import MiB
from records import case, run_of

from pytest_hostmem._fit.peak import ControllerSample, _summed, with_peak
from pytest_hostmem._model.machine import Admission, WorkerRecord
from pytest_hostmem._model.records import Kept, ScopeRecord
from pytest_hostmem._report.wording.fit import run_lines
from pytest_hostmem._storage.merge import merge

T = 1.8e9


def worker(name, host="here", cap=None):
    return WorkerRecord(name, host, T, 30 * MiB, 100 * MiB, cap and cap * MiB)


def plateau(name, on, since, until, mib, children=0, **fields):
    length, idle, top = until - since, 100 * MiB, (100 + mib) * MiB
    levels = [
        (0, idle, 0),
        (0.1, top, children * MiB),
        (length - 0.1, top, children * MiB),
        (length, idle, 0),
    ]
    timeline = tuple((time, host, None, None, theirs) for time, host, theirs in levels)
    return case(name, mib, worker=on, started=T + since, duration=length, timeline=timeline, **fields)


def measured(*tests, workers=None, samples=None, **fields):
    workers = workers or (worker("gw0"), worker("gw1"))
    samples = [ControllerSample(T, 40 * MiB, 0)] if samples is None else samples
    return with_peak(run_of(*tests, workers=workers, **fields), samples, "here")


def total(mib):
    return pytest.approx(mib * MiB, abs=MiB)


def test_cases_that_meet_add_up_and_are_named():
    run = measured(plateau("a", "gw0", 1, 3, 800), plateau("b", "gw1", 2, 4, 700, children=50))
    assert run.peak == total(40 + 200 + 800 + 700 + 50)
    assert run.peaks[0].running == ("test_it.py::a", "test_it.py::b")
    assert max(level for _, level in run.peaks[0].timeline) == run.peak


def test_the_childrens_peak_counts_where_no_sample_has_it():
    run = measured(plateau("a", "gw0", 1, 3, 10, children=50, children_peak=300 * MiB))
    assert run.peak == total(40 + 200 + 10 + 300)


def test_cases_that_take_turns_do_not():
    run = measured(plateau("a", "gw0", 1, 2, 800), plateau("b", "gw1", 3, 4, 700))
    assert (run.peak, run.peaks[0].running) == (total(40 + 200 + 800), ("test_it.py::a", None))


def test_a_worker_counts_without_a_test_and_after_its_last_but_not_once_dead():
    kept = case("keeps", 50, worker="gw1", started=T + 1, retained=50 * MiB)
    killed = case("dies", 300, "killed", worker="gw2", started=T + 1)
    workers = tuple(worker(f"gw{n}") for n in range(4))
    assert measured(plateau("a", "gw0", 3, 4, 800), kept, killed, workers=workers).peak == total(
        40 + 350 + 800
    )


def test_only_the_workers_that_were_there_at_the_peak_are_named():
    killed = case("dies", 300, "killed", worker="gw1", started=T + 1)
    workers = (*map(worker, ("gw0", "gw1")), replace(worker("gw2"), started=T + 2))
    later = replace(worker("gw3"), started=T + 5)
    run = measured(plateau("a", "gw0", 3, 4, 800), killed, workers=(*workers, later))
    assert run.peaks[0].workers == ("gw0", "gw2")


def test_shards_from_one_machine_go_by_their_names():
    shards = {
        Path(f"{name}.json"): measured(plateau(name, "gw0", 1, 2, mib)) for name, mib in (("a", 9), ("b", 5))
    }
    assert [line.split(" was ")[0][-4:] for line in run_lines(merge(shards), False)] == ["on a", "on b"]


def test_shared_pages_count_once():
    samples = [
        ControllerSample(T + time, 40 * MiB, twice * MiB) for time, twice in ((0, 0), (2, 0), (2.5, 300))
    ]
    run = measured(plateau("a", "gw0", 1, 4, 300), plateau("b", "gw1", 2, 4, 300), samples=samples)
    assert run.peak == total(40 + 200 + 300)


def test_shared_pages_count_once_although_a_sample_was_read_as_they_were_unmapped():
    readings = ((0, 0), (3, 300), (3.8, 150), (5, 0))
    samples = [ControllerSample(T + time, 40 * MiB, twice * MiB, duration=0.3) for time, twice in readings]
    run = measured(plateau("a", "gw0", 1, 4, 300), plateau("b", "gw1", 2, 4, 300), samples=samples)
    assert run.peak == total(40 + 200 + 300)


def test_each_machine_has_its_own():
    workers = (worker("gw0"), worker("gw1", host="there"))
    run = measured(plateau("a", "gw0", 1, 3, 300), plateau("b", "gw1", 1, 3, 700), workers=workers)
    assert [(peak.host, peak.bytes) for peak in run.peaks] == [("there", total(800)), ("here", total(440))]
    assert run_lines(run, False)[0].startswith("the run's host peak on there was 800 MiB")


def test_a_journal_counts_the_controller_as_a_worker_before_collection():
    assert measured(plateau("a", "gw0", 1, 2, 300), samples=[]).peak == total(30 + 200 + 300)


def test_a_spike_between_samples_counts_but_a_live_peak_in_older_memory_does_not():
    test = replace(plateau("a", None, 1, 2, 100), peak=500 * MiB)
    alone = {"workers": (worker(None),), "samples": []}
    assert measured(replace(test, live_peak=100 * MiB), **alone).peak == total(600)
    assert measured(replace(test, live_peak=500 * MiB), **alone).peak == total(200)


def test_a_wide_fixture_and_a_collection_can_be_the_peak():
    alone = {"workers": (worker(None),), "samples": []}
    test = case("a", 10, started=T + 0.9, duration=2)
    fixture = ScopeRecord("model", "session", peak=900 * MiB, retained=200 * MiB, started=T + 1)
    assert measured(test, scopes=(fixture,), **alone).peak == total(1000)
    assert measured(replace(test, peak=800 * MiB), scopes=(fixture,), **alone).peak == total(1100)
    collection = ScopeRecord("test_it.py", "collection", peak=700 * MiB, started=T + 0.5)
    assert measured(test, scopes=(collection,), **alone).peak == total(730)


def test_children_that_stay_count_beside_later_tests():
    pool = case("pool", 0, started=T + 1, children_peak=200 * MiB, kept=Kept(children=200 * MiB))
    later = case("later", 300, started=T + 2)
    assert measured(pool, later, workers=(worker(None),), samples=[]).peak == total(600)


def test_shards_keep_their_own_peaks_and_ranks_add_up():
    def saved(name):
        return measured(plateau("a", name, 1, 3, 300), workers=(worker(name),), samples=[])

    assert merge({Path("a.json"): saved(None), Path("b.json"): saved(None)}).peak == total(400)
    ranks = merge({Path("a.json"): saved("rank0"), Path("b.json"): saved("rank1")})
    assert (ranks.peaks, with_peak(ranks).peak) == ((), total(800))


def test_a_run_that_goes_over_names_the_wrong_prediction_and_not_the_right_one():
    tests = [
        plateau(name, f"gw{n}", 1, 3, mib)
        for n, (name, mib) in enumerate({"a": 300, "b": 600, "c": 90}.items())
    ]
    admissions = tuple(Admission(test.nodeid, test.worker, 300 * MiB, "baseline") for test in tests[:2])
    workers = tuple(worker(f"gw{n}", cap=1000) for n in range(3))
    assert run_lines(measured(*tests, workers=workers, admissions=admissions), False)[1:] == [
        "warning: that is 330 MiB over --hostmem-fit",
        "  test_it.py::b took 600 MiB, and the baseline predicted 300 MiB",
        "  test_it.py::c took 90 MiB, and had no prediction",
    ]


@pytest.mark.parametrize("seed", range(10))
def test_the_sum_is_that_of_each_curve_read_by_itself(seed):
    np, chance = pytest.importorskip("numpy"), random.Random(seed)
    curves = [
        [(time / 8, chance.randrange(1000 * MiB)) for time in [0, *sorted(chance.sample(range(1, 400), 30))]]
        for _ in range(5)
    ]
    for time, level in _summed(curves)[len(curves) * 2 :]:
        if time:
            assert level == pytest.approx(
                sum(np.interp(time, *zip(*c, strict=True)) for c in curves), abs=100
            )
