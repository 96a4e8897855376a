"""Who may start, alone and replayed over whole suites."""

import random

import pytest
from harness import MiB

from pytest_hostmem._fit.policy import HEADROOM, Decision, Share, State, decide, workers_that_fit
from pytest_hostmem._fit.replay import Case, replay

START, REFUSE, STUCK = Decision
IDLE_MIB = 50


def share(state, need=0, asked=0, held=IDLE_MIB, seen=0):
    return Share(IDLE_MIB * MiB, held * MiB, state, need * MiB, asked, seen * MiB)


def running(*args, **fields):
    return share(State.RUNNING, *args, **fields)


def waiting(*args, **fields):
    return share(State.WAITING, *args, **fields)


def decided(*shares, room=1000):
    """`room` is what the cap leaves beside idle workers."""
    return decide(shares, room * MiB + len(shares) * (IDLE_MIB * MiB + HEADROOM))


def test_a_case_starts_if_it_fits_to_the_byte():
    assert decided(running(600), waiting(400)) == {1: START}
    assert decided(running(600), waiting(401)) == {}


def test_two_that_ask_together_do_not_both_get_the_same_room():
    assert decided(waiting(600, asked=2), waiting(600, asked=1)) == {1: START}


def test_a_case_counts_as_what_it_really_holds_once_that_is_more():
    assert decided(running(0, seen=IDLE_MIB + 700), waiting(400)) == {}
    assert decided(running(700, seen=IDLE_MIB + 10), waiting(400)) == {}


def test_small_cases_pass_a_large_one_only_as_far_as_they_fit_beside_it():
    large = waiting(900, asked=1)
    assert decided(running(300), large, waiting(60, asked=2), waiting(60, asked=3)) == {2: START}
    assert decided(running(300), large, running(60, asked=2), waiting(60, asked=3)) == {}


def test_a_case_that_can_never_fit_is_refused_at_once():
    assert decided(running(10), waiting(1001)) == {1: REFUSE}


def test_a_case_waits_for_another_worker_to_drop_its_fixture_and_holds_nobody_back():
    large = waiting(900, asked=1)
    assert decided(running(held=500), large) == {}
    assert decided(waiting(400, asked=2, held=500), large) == {0: START}


def test_when_nothing_runs_and_nothing_fits_the_first_gives_way():
    assert decided(waiting(700, asked=2, held=250), waiting(700, asked=1, held=250)) == {1: STUCK}
    assert decided(share(State.FINISHED, held=500), waiting(900)) == {1: STUCK}


def test_the_workers_that_fit_leave_room_for_the_largest_case():
    workers = workers_that_fit(1024 * MiB, controller=30 * MiB, held=100 * MiB, largest=500 * MiB)
    cases = [Case("large", 500 * MiB, 1, 100 * MiB)]
    assert [replay(cases, n, 30 * MiB, 1024 * MiB).refused for n in (workers, workers + 1)] == [0, 1]


def test_a_large_case_is_not_starved_by_a_stream_of_small_ones():
    small = [Case("small", 200 * MiB, 1 + n % 7 / 10, 0) for n in range(400)]
    cases = [*small[:8], Case("large", 900 * MiB, 1, 0), *small[8:]]
    assert 0 < replay(cases, 4, cap=1024 * MiB, batches=False).longest_wait <= 1.6 + 1


@pytest.mark.parametrize("batches", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_any_suite_ends_and_stays_under_the_cap(seed, batches):
    chance = random.Random(seed)
    workers, room = chance.randint(1, 12), 1000 * MiB
    cases = [
        Case("case", int(chance.lognormvariate(4, 2) * MiB), chance.random(), 50 * MiB) for _ in range(300)
    ]
    cap = room + workers * (50 * MiB + HEADROOM)
    played = replay(cases, workers, cap=cap, batches=batches)
    fitting = [case for case in cases if case.need <= room]
    assert played.peak <= cap
    assert played.refused == len(cases) - len(fitting)
    serial = sum(case.seconds for case in fitting)
    assert serial / workers - 1e-6 <= played.seconds <= serial + 1e-6
