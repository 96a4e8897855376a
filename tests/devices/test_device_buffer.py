"""The C callback and its buffer, called as CUPTI calls it. No GPU is needed."""

import ctypes
import gc
import subprocess
import sys
import threading
from collections import Counter

import pytest
from harness import ROOT, import_extension

from pytest_hostmem._devices.cuda.cupti import drain as drained
from pytest_hostmem._devices.cuda.events import CallKind
from pytest_hostmem._devices.early import has_driver

core = import_extension()
pytestmark = pytest.mark.skipif(has_driver(), reason="its stand-in for the driver must be the only one")
CAPACITY = 32768

WITH_ATTRIBUTES, BATCH_3D, ONE_3D = 837, 798, 839
HOST_ALLOC, COPY, COPY_TO_HOST, COPY_BATCH, FREE = 39, 306, 279, 796, 245
PAGEABLE, PINNED, DEVICE = 1 << 32, 2 << 32, 3 << 32  # how cuda_caller.c tells addresses apart


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("caller") / "caller.so"
    source = ROOT / "tests" / "data" / "cuda_caller.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-pthread", source, "-o", path, "-Wl,-soname,libcuda.so.1"], check=True
    )
    return str(path)


class Caller:
    def __init__(self, library):
        self.library = library
        ctypes.c_void_p.in_dll(library, "callback").value = core.driver_callback_address()
        core.reset(-1)  # this thread is the test's
        drained()

    def call(self, function, *arguments, times=1, result=0, threads=0):
        slots = (ctypes.c_uint64 * len(arguments))(*arguments)
        self.library.call(function, slots, result, times, threads)


@pytest.fixture
def driver(built):
    return Caller(ctypes.CDLL(built))


@pytest.mark.parametrize(
    ("to", "source", "expected"),
    [
        (PAGEABLE, DEVICE, [(CallKind.DEVICE_TO_HOST, True)]),
        (PINNED, DEVICE, [(CallKind.DEVICE_TO_HOST, False)]),
        (DEVICE, PAGEABLE, [(CallKind.HOST_TO_DEVICE, True)]),
        (DEVICE, PINNED, [(CallKind.HOST_TO_DEVICE, False)]),
        (DEVICE, DEVICE, [(CallKind.DEVICE_TO_DEVICE, False)]),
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
        (CallKind.DEVICE_TO_HOST, 5),
        (CallKind.HOST_TO_DEVICE, 7),
    ]


def test_the_newest_kinds_of_copy(driver):
    operand = [1, 0, 0, 0, 0]
    operation = (ctypes.c_uint64 * 14)(*operand, *operand, 2, 3, 5)
    operation[1], operation[6] = DEVICE, PAGEABLE
    driver.call(WITH_ATTRIBUTES, PAGEABLE, DEVICE, 1000)
    driver.call(BATCH_3D, 1, ctypes.addressof(operation))
    driver.call(ONE_3D, ctypes.addressof(operation))
    assert [(event.kind, event.bytes) for event in drained()[0]] == [
        (CallKind.DEVICE_TO_HOST, size) for size in (1000, 30, 30)
    ]


def test_a_free_has_the_size_that_the_driver_knew_before_it(driver):
    driver.call(FREE, DEVICE + 4096)
    assert [(event.kind, event.bytes) for event in drained()[0]] == [(CallKind.DEVICE_FREE, 4096)]


def test_failed_and_unknown_calls_do_not_count(driver):
    driver.call(COPY_TO_HOST, PAGEABLE, DEVICE, 100, result=2)
    driver.call(307, 0)
    driver.call(1_000_000, 0)
    assert drained() == ([], 0)


@pytest.mark.skipif(
    sys.version_info >= (3, 16) or "t" in sys.abiflags, reason="the frames cannot be read there"
)
def test_a_call_has_its_own_threads_line_and_a_loop_takes_one_slot(driver):
    line = sys._getframe().f_lineno + 1
    driver.call(COPY_TO_HOST, PAGEABLE, DEVICE, 8, times=100_000)
    (event,), dropped = drained()
    assert (event.calls, event.bytes, event.running, dropped) == (100_000, 800_000, (), 0)
    assert (event.stack[1].file, event.stack[1].line) == (__file__, line)


def test_code_that_is_freed_before_the_drain_keeps_its_name(driver):
    for number in range(50):
        source = f"driver.call({COPY_TO_HOST}, {PAGEABLE}, {DEVICE}, 1)"
        exec(compile(source, f"<short-lived {number}>", "exec"), {"driver": driver})
    gc.collect()
    events, _ = drained()
    assert sum(event.calls for event in events) == 50
    assert [event.stack[1].file for event in events] == [f"<short-lived {number}>" for number in range(50)]


def test_workers_record_while_their_caller_holds_the_gil(built):
    Caller(ctypes.PyDLL(built)).call(COPY_TO_HOST, PAGEABLE, DEVICE, 3, times=5_000, threads=4)
    (event,), _ = drained()
    assert (event.calls, event.bytes, event.stack) == (20_000, 60_000, ())
    assert event.running[1].function == "test_workers_record_while_their_caller_holds_the_gil"


def test_a_full_buffer_counts_what_it_drops(driver):
    block, each = ctypes.c_uint64(PINNED), CAPACITY // 2
    driver.call(HOST_ALLOC, ctypes.addressof(block), 1000, times=each, threads=4)
    events, dropped = drained()
    assert (len(events), dropped) == (CAPACITY + 1, CAPACITY)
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
    assert totals == {CallKind.PINNED_ALLOCATION: 7 * 40_000, CallKind.DEVICE_TO_HOST: 5 * 80_000}
