"""A hold puts handlers off, and changes nothing else about them."""

import faulthandler
import signal
import threading
from functools import partial

import pytest

from pytest_hostmem._capture.faults import Faults
from pytest_hostmem._host.signals import Hold, handler_of


@pytest.fixture(autouse=True)
def restore_handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def fail(number, frame):
    raise TimeoutError


def test_handlers_run_in_order_at_the_end_of_the_outermost_hold_though_one_raises():
    events = []
    signal.signal(signal.SIGUSR1, fail)
    signal.signal(signal.SIGUSR2, lambda number, frame: events.append("handled"))
    with pytest.raises(TimeoutError), Hold():
        with Hold():
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR2)
        events.append(handler_of(signal.SIGUSR1))
    assert events == [fail, "handled"]
    assert signal.getsignal(signal.SIGUSR1) is fail


def test_a_second_ctrl_c_does_not_wait():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sent = 0
    with pytest.raises(KeyboardInterrupt), Hold():
        for sent in (1, 2, 3):  # noqa: B007
            signal.raise_signal(signal.SIGINT)
    assert sent == 2


def test_a_native_handler_keeps_its_place(tmp_path):
    signal.signal(signal.SIGUSR1, lambda number, frame: None)
    with open(tmp_path / "dump", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        with Hold():
            pass
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert "test_a_native_handler_keeps_its_place" in (tmp_path / "dump").read_text()


def test_a_handler_that_is_set_during_a_hold_stays():
    signal.signal(signal.SIGUSR1, fail)
    with Hold():
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def test_another_thread_holds_nothing():
    signal.signal(signal.SIGUSR1, fail)
    seen = []

    def look():
        with Hold():
            seen.append(signal.getsignal(signal.SIGUSR1))

    thread = threading.Thread(target=look)
    thread.start()
    thread.join()
    assert seen == [fail]


@pytest.mark.parametrize("handler", [fail, partial(fail), lambda *arguments: fail(0, None)])
def test_outside_a_hold_a_handlers_exception_is_no_fault_of_ours(handler):
    signal.signal(signal.SIGUSR1, handler)
    warnings = []
    faults = Faults(warnings.append)
    with pytest.raises(TimeoutError), faults.step():
        signal.raise_signal(signal.SIGUSR1)
    assert not warnings
    with faults.step():
        fail(0, None)
    assert len(warnings) == 1
