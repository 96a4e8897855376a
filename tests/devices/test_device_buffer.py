"""The C callback and its buffer, called as CUPTI calls it. No GPU is needed."""

import ctypes
import gc
import subprocess
import sys
import threading
from collections import Counter

import pytest
from harness import ROOT, import_extension

from pytest_hostmem._devices.cuda.events import Event, Kind
from pytest_hostmem._host.lookout import BELL

buffer = import_extension("pytest_hostmem._devices.cuda._event_buffer")

HOST_ALLOC, COPY, COPY_TO_HOST, COPY_BATCH, FREE = 39, 306, 279, 796, 245
PAGEABLE, PINNED, DEVICE = 1 << 32, 2 << 32, 3 << 32  # how cuda_caller.c tells addresses apart


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("caller") / "caller.so"
    source = ROOT / "tests" / "data" / "cuda_caller.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", source, "-o", path], check=True)
    return str(path)


class Caller:
    def __init__(self, library):
        self.library = library
        query = ctypes.cast(library.pointer_query, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "callback").value = buffer.arm(query, ctypes.addressof(BELL))
        buffer.set_test_thread()
        buffer.drain()

    def call(self, function, *arguments, times=1, result=0, threads=0):
        slots = (ctypes.c_uint64 * len(arguments))(*arguments)
        self.library.call(function, slots, result, times, threads)


@pytest.fixture
def driver(built):
    return Caller(ctypes.CDLL(built))


def drained():
    rows, dropped = buffer.drain()
    return [Event(*row) for row in rows], dropped


def line_in(stack, function):
    ((code, offset),) = [frame for frame in stack if frame[0].co_name == function]
    return next(line for start, end, line in code.co_lines() if start <= offset < end)


@pytest.mark.parametrize(
    ("to", "source", "expected"),
    [
        (PAGEABLE, DEVICE, [(Kind.DEVICE_TO_HOST, True)]),
        (PINNED, DEVICE, [(Kind.DEVICE_TO_HOST, False)]),
        (DEVICE, PAGEABLE, [(Kind.HOST_TO_DEVICE, True)]),
        (DEVICE, PINNED, [(Kind.HOST_TO_DEVICE, False)]),
        (DEVICE, DEVICE, [(Kind.DEVICE_TO_DEVICE, False)]),
        (PINNED, PAGEABLE, []),
    ],
)
def test_a_copys_direction_comes_from_its_addresses(driver, to, source, expected):
    driver.call(COPY, to, source, 100)
    assert [(event.kind, event.pageable) for event in drained()[0]] == expected


def test_a_batch_counts_each_copy(driver):
    arrays = [(ctypes.c_uint64 * 2)(*pair) for pair in ((PAGEABLE, DEVICE), (DEVICE, PINNED), (5, 7))]
    driver.call(COPY_BATCH, *map(ctypes.addressof, arrays), 2)
    assert [(event.kind, event.bytes) for event in drained()[0]] == [
        (Kind.DEVICE_TO_HOST, 5),
        (Kind.HOST_TO_DEVICE, 7),
    ]


def test_a_free_has_the_size_that_the_driver_knew_before_it(driver):
    driver.call(FREE, DEVICE + 4096)
    assert [(event.kind, event.bytes) for event in drained()[0]] == [(Kind.DEVICE_FREE, 4096)]


def test_failed_and_unknown_calls_do_not_count(driver):
    driver.call(COPY_TO_HOST, PAGEABLE, DEVICE, 100, result=2)
    driver.call(307, 0)
    driver.call(1_000_000, 0)
    assert drained() == ([], 0)


@pytest.mark.skipif(
    sys.version_info >= (3, 15) or "t" in sys.abiflags, reason="lines come from the sampler there"
)
def test_a_call_has_its_own_threads_line_and_a_loop_takes_one_slot(driver):
    line = sys._getframe().f_lineno + 1
    driver.call(COPY_TO_HOST, PAGEABLE, DEVICE, 8, times=100_000)
    (event,), dropped = drained()
    assert (event.calls, event.bytes, event.foreign, dropped) == (100_000, 800_000, False, 0)
    assert line_in(event.stack, sys._getframe().f_code.co_name) == line


def test_code_that_is_freed_before_the_drain_is_left_out(driver):
    for number in range(50):
        source = f"driver.call({COPY_TO_HOST}, {PAGEABLE}, {DEVICE}, 1)"
        exec(compile(source, f"<short-lived {number}>", "exec"), {"driver": driver})
    gc.collect()
    events, _ = drained()
    assert sum(event.calls for event in events) == 50
    assert not [code for event in events for code, _ in event.stack if "short-lived" in code.co_filename]


def test_workers_record_while_their_caller_holds_the_gil(built):
    Caller(ctypes.PyDLL(built)).call(COPY_TO_HOST, PAGEABLE, DEVICE, 3, times=5_000, threads=4)
    assert buffer.should_drain()
    (event,), _ = drained()
    assert (event.calls, event.bytes, event.foreign, event.stack) == (20_000, 60_000, True, ())
    assert not buffer.foreign_call_running()


def test_a_full_buffer_counts_what_it_drops(driver):
    block, each = ctypes.c_uint64(PINNED), buffer.CAPACITY // 2
    driver.call(HOST_ALLOC, ctypes.addressof(block), 1000, times=each, threads=4)
    events, dropped = drained()
    assert (len(events), dropped) == (buffer.CAPACITY + 1, buffer.CAPACITY)
    assert sum(event.calls for event in events) == 4 * each
    assert sum(event.bytes for event in events) == 4000 * each
    assert drained() == ([], 0)


def test_nothing_is_lost_or_doubled_while_threads_write_and_one_drains(driver):
    block = ctypes.c_uint64(PINNED)
    jobs = [
        ((HOST_ALLOC, ctypes.addressof(block), 7), {"times": 10_000, "threads": 3}),
        ((HOST_ALLOC, ctypes.addressof(block), 7), {"times": 10_000}),
        ((COPY_TO_HOST, PAGEABLE, DEVICE, 5), {"times": 20_000, "threads": 3}),
        ((COPY_TO_HOST, PAGEABLE, DEVICE, 5), {"times": 20_000}),
    ]
    writers = [threading.Thread(target=driver.call, args=args, kwargs=kwargs) for args, kwargs in jobs]
    for writer in writers:
        writer.start()
    totals, running = Counter(), True
    while running:
        running = any(writer.is_alive() for writer in writers)
        for event in drained()[0]:
            totals[event.kind] += event.bytes
    assert totals == {Kind.PINNED_ALLOCATION: 7 * 40_000, Kind.DEVICE_TO_HOST: 5 * 80_000}
