"""The ledger, between this process and real others."""

import os
import subprocess
import sys

import pytest
from harness import MiB

from pytest_hostmem._fit import waiting
from pytest_hostmem._fit.ledger import Ledger
from pytest_hostmem._host import neighbours

NEIGHBOUR = """
import sys
from pytest_hostmem._fit.ledger import Ledger
from pytest_hostmem._fit.policy import State
ledger = Ledger(sys.argv[1])
ledger.settle_in()
held = b"x" * (int(sys.argv[4]) << 20)
ledger.mark(State[sys.argv[2]], int(sys.argv[3]) << 20)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    ledger.settle_in()
    return ledger


@pytest.fixture
def neighbour(tmp_path):
    processes = []

    def start(state, need=0, holds=0):
        command = [sys.executable, "-c", NEIGHBOUR, tmp_path / "ledger", state, str(need), str(holds)]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        processes[-1].stdout.readline()
        return processes[-1]

    yield start
    for process in processes:
        process.communicate()


def turn(ledger, need, room=300):
    return waiting.wait_for_turn(ledger, need * MiB, neighbours.own_memory() + room * MiB)


def test_a_worker_that_died_gives_its_share_back_before_it_is_reaped(ledger, neighbour):
    neighbour("RUNNING", need=250).kill()
    assert turn(ledger, 200).room is None


def test_a_case_is_refused_once_an_idle_worker_has_kept_the_room_for_good(ledger, neighbour, monkeypatch):
    monkeypatch.setattr(waiting, "BETWEEN_CASES", 0.1)
    neighbour("IDLE", holds=150)
    refused = turn(ledger, 200)
    assert refused.waited >= 0.1
    assert refused.room < 150 * MiB


@pytest.mark.parametrize(("holds", "starts"), [(0, True), (200, False)])
def test_a_case_that_is_blocked_on_us_keeps_nobody_waiting_for_ever(
    ledger, neighbour, monkeypatch, holds, starts
):
    monkeypatch.setattr(waiting, "ASLEEP", 0.2)
    monkeypatch.setattr(waiting, "GIVEN_UP", 0.4)
    neighbour("RUNNING", need=200, holds=holds)
    ended = turn(ledger, 200)
    assert ended.waited >= 0.2
    assert (ended.room is None) == starts


def test_the_others_are_read_again_only_for_a_close_call(ledger, neighbour):
    neighbour("RUNNING", holds=150)
    turn(ledger, 10)
    first = ledger.looked
    assert (turn(ledger, 10, room=1 << 40), ledger.looked) == ((0, None), first)
    assert turn(ledger, 400).room is not None
    assert ledger.looked > first


def test_notes_are_read_once_and_the_last_to_leave_removes_all(ledger, tmp_path):
    descriptors, other = os.listdir("/dev/fd"), Ledger(tmp_path / "ledger")
    other.tell("one")
    other.tell("two")
    assert (ledger.new_notes(), ledger.new_notes()) == ([b"one", b"two"], [])
    other.leave()
    assert os.listdir(tmp_path) and os.listdir("/dev/fd") == descriptors
    ledger.leave()
    assert not os.listdir(tmp_path)
