"""Most tests take the short way, which gives the same record and hides nothing."""

import dataclasses
import json
import os
import sys
from pathlib import Path

import pytest
from captures import analysed
from harness import KiB, MiB, Suite, about

from pytest_hostmem._model.allocations import AllocationLog
from pytest_hostmem._model.capture import Capture, DeviceFigures, QuietCapture
from pytest_hostmem._model.lifetimes import Lifetimes
from pytest_hostmem._model.readings import Reading
from pytest_hostmem._model.records import Run
from pytest_hostmem._model.retained import RetainedMemory
from pytest_hostmem._peaks.quiet import quiet_record
from pytest_hostmem._storage.entries import Start, from_line, quiet_line, start_line
from pytest_hostmem._storage.files import load_run, save_run

FIRST = Reading.of(100 * MiB, 2 * MiB, 30 * MiB, MiB, 132 * MiB, 0, 0, 1)
AWKWARD = 'test_é.py::test_it["a\\b"-\n-\udcff-{}]'


def quiet(rise, gpu_peak):
    last = Reading.of(FIRST.anonymous + rise, *FIRST[1:8])
    return QuietCapture(1000.123456, 0.000789, FIRST.host, FIRST.rss, last, rise, gpu_peak, 6)


@pytest.mark.parametrize(("rise", "gpu_peak"), [(0, None), (0, 0), (12 * KiB, None)])
def test_the_record_is_that_of_the_full_analysis(rise, gpu_peak):
    short = quiet(rise, gpu_peak)
    full = Capture(
        FIRST, short.last, started=short.started, duration=short.duration, rise=rise, source="tracker",
        log=AllocationLog(), epoch=6, retained=RetainedMemory(pytest=rise), device=DeviceFigures(0, gpu_peak),
    )  # fmt: skip
    expected = analysed(full)
    names = {"nodeid": expected.nodeid, "sweep": expected.sweep, "outcome": "passed"}
    assert dataclasses.asdict(quiet_record(short, names)) == dataclasses.asdict(expected)


@pytest.mark.parametrize(("rise", "gpu_peak"), [(0, None), (12 * KiB, 0)])
def test_the_lines_read_back_whole(rise, gpu_peak):
    capture = quiet(rise, gpu_peak)
    fields = {"nodeid": AWKWARD, "sweep": "s", "outcome": "skipped", "params": {"text": AWKWARD}}
    fields |= {"worker": "gw1", "budgets": {"peak": 5}, "waived": ("growth",)}
    assert from_line(quiet_line(capture, fields).encode()) == quiet_record(capture, fields)
    assert from_line(start_line(AWKWARD, "s", 1000.25).encode()) == Start(AWKWARD, "s", 1000.25)


COUNTING = """
    from pytest_hostmem._capture.quiet import FastPath

    def close(self, window, close=FastPath.close):
        if capture := close(self, window):
            closed.append(1)
        return capture

    FastPath.close, closed = close, []

    def pytest_terminal_summary():
        print("quiet windows:", len(closed))
"""
A_STRING = 8 + -(-sys.getsizeof("100000" * 8) // 16) * 16  # with its slot in a list, and rounded
AMID_QUIET_TESTS = """
    import ctypes, mmap, subprocess
    KEPT, libc = [], ctypes.CDLL(None)
    UNTOUCHED = np.empty(32 * MiB, np.uint8)
    WRITTEN = np.ones(MiB, np.uint8)

    def block(): np.ones(MiB, np.uint8)
    def small_blocks(): KEPT.append([bytes(2000) for _ in range(1000)])
    def objects(): KEPT.append(["100000" * count for count in [8] * 30_000])
    def older_block(): UNTOUCHED[:] = 1
    def child(): subprocess.run([sys.executable, "-c", "import time; x = b'x' * (64 << 20); time.sleep(0.5)"])
    def locked(): assert libc.mlock(ctypes.c_void_p(WRITTEN.ctypes.data), MiB // 32) == 0
    def tmpfs():
        with open(os.environ["FILE"], "wb") as file:
            for _ in range(2048):
                file.write(bytes(4096))

    def sweep_of(last):
        @pytest.mark.parametrize("act", [*[None] * 20, last])
        def test(act):
            act and act()
        return test

    for each in (block, small_blocks, objects, older_block, child, locked, tmpfs):
        globals()[f"test_{each.__name__}"] = sweep_of(each)
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    suite, file = Suite(tmp_path_factory.mktemp("quiet")), Path(f"/dev/shm/hostmem-quiet-{os.getpid()}")
    suite.write(COUNTING, "conftest.py")
    suite.write(AMID_QUIET_TESTS)
    try:
        return suite.measure(env={"FILE": str(file)})
    finally:
        file.unlink(missing_ok=True)


def test_most_windows_are_quiet(result):
    assert 100 <= int(result.out.partition("quiet windows:")[2].split()[0]) <= 140


@pytest.mark.parametrize(
    ("act", "figure", "size"),
    [
        ("block", "peak", MiB),
        ("small_blocks", "retained", 2 * MiB),
        ("objects", "retained", 30_000 * A_STRING),
        ("older_block", "peak", 32 * MiB),
        ("child", "children_peak", 68 * MiB),
        ("locked", "pinned_peak", 36 * KiB),
    ],
)
def test_what_happens_after_quiet_windows_is_measured(result, act, figure, size):
    within = 0.45 if act in ("small_blocks", "objects") else 0.2  # those have a few dozen samples
    assert result.test(f"[{act}]")[figure] == pytest.approx(size, rel=within)


def test_a_file_on_a_tmpfs_is_seen_after_quiet_windows(result):
    assert result.test("[tmpfs]")["kept"]["tmpfs"] == about(8 * MiB)


@pytest.mark.alone  # another process that starts meanwhile sends a window the long way
def test_windows_beside_an_idle_child_are_quiet_until_it_works(suite):
    suite.write(COUNTING, "conftest.py")
    suite.write(r"""
        import subprocess
        WORKER = "kept = []\nwhile True: kept.append(b'x' * (int(input()) << 20)); print(flush=True)"
        CHILD = subprocess.Popen([sys.executable, "-c", WORKER], stdin=-1, stdout=-1, stderr=-3, bufsize=0)

        def ask(size):
            CHILD.stdin.write(b"%d\n" % size), CHILD.stdout.readline()

        def old(): ask(16)
        def new(): subprocess.run([sys.executable, "-c", "import time; x = b'x' * (64 << 20); time.sleep(0.5)"])

        @pytest.mark.parametrize("act", [*[None] * 100, old, *[None] * 100, new])
        def test_it(act):
            act and act()

        ask(0)
    """)
    result = suite.measure()
    assert int(result.out.partition("quiet windows:")[2].split()[0]) > 0
    assert [test["nodeid"][-5:] for test in result.tests if test["children_peak"] > MiB] == ["[old]", "[new]"]
    old = result.test("[old]")
    assert [old["children_peak"], old["kept"]["children"]] == [about(16 * MiB)] * 2
    assert result.test("[new]")["child_sites"][0]["bytes"] == about(64 * MiB)


def test_a_quiet_test_of_a_large_run_has_its_public_keys_and_reads_back_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_hostmem._storage.files.LARGE_RUN", 0)
    record = quiet_record(quiet(0, None), {"nodeid": "t.py::t", "sweep": "t.py::t", "outcome": "passed"})
    save_run(Run(tests=(record,), lifetimes=(Lifetimes(None),)), tmp_path / "run.json")
    (saved,) = json.loads((tmp_path / "run.json").read_bytes())["tests"]
    assert (saved["sites"], saved["gpu_peak"], saved["kept"]["live"]) == ([], None, 0)
    assert "live_blocks" not in saved
    assert load_run(tmp_path / "run.json").tests == (record,)
