"""`assert_no_leak`, in a plain script and under the plugin."""

import asyncio
import functools
import json
import os
import sys

import pytest
from harness import Suite

from pytest_hostmem import assert_no_leak

FUNCTIONS = """
    import collections, concurrent.futures, ctypes, functools, gc, itertools, json, re, sys, threading, time
    import numpy as np
    from pytest_hostmem import assert_no_leak

    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    KEPT, RECENT, numbers = [], collections.deque(maxlen=500), itertools.count(1000)
    pool = concurrent.futures.ThreadPoolExecutor(1)

    @functools.lru_cache(maxsize=2000)
    def cached(n): return [n] * 20

    def cycle():
        ring = [bytearray(500)]
        ring.append(ring)

    def in_c(): libc.malloc(16)
    def in_python(): KEPT.append(object())
    def in_a_tuple(): KEPT.append((numbers, numbers))
    class Row:
        def __init__(self): self.a = self.b = self.c = self.d = self.e = self.f = self.g = self.h = None

    def in_an_instance(): KEPT.append(Row())
    def in_a_worker(): pool.submit(in_python).result()

    FUNCTIONS = {
        **{each.__name__: each for each in (in_c, in_python, in_a_tuple, in_an_instance, in_a_worker)},
        "clean cache": lambda: cached(next(numbers)),
        "clean deque": lambda: RECENT.append(np.ones(10)),
        "clean garbage": cycle,
        "clean numpy": lambda: np.fft.fft(np.eye(8) @ np.eye(8)),
        "clean json": lambda: json.loads(json.dumps({"a": [1.5, next(numbers)]})),
        "clean re": lambda: re.compile(str(next(numbers))),
        "clean worker": lambda: pool.submit(list).result(),
    }

    def outcome(function, **options):
        try:
            assert_no_leak(function, **options)
        except AssertionError as error:
            return str(error)

    def busy(stop, log):
        while not stop.wait(0.0002):
            log.append(bytearray(300))

    def outcomes():
        found = {name: outcome(function) for name, function in FUNCTIONS.items()}
        found["clean in few calls"] = outcome(list, calls=10)
        table, keys = collections.OrderedDict(), iter(list(range(3000)))
        found["after a resize"] = outcome(lambda: table.setdefault(next(keys)), calls=3000)
        found["allowed"] = outcome(in_python, allowed=100)
        found["not allowed"] = outcome(lambda: KEPT.append(bytearray(500)), allowed=100, calls=50)
        before = len(KEPT)
        outcome(in_python, calls=77)
        found["calls"] = len(KEPT) - before
        stop = threading.Event()
        threading.Thread(target=busy, args=(stop, [])).start()
        found["clean beside a thread"] = next(filter(None, (outcome(cycle) for _ in range(20))), None)
        stop.set()
        found["state"] = [gc.isenabled(), gc.callbacks, sys.gettrace(), sys.getprofile()]
        return found
"""


@pytest.fixture(scope="module", params=["script", "plugin"])
def outcomes(request, tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("no_leak"))
    suite.write(FUNCTIONS, "functions.py")
    saving = "open('found.json', 'w').write(json.dumps(functions.outcomes()))"
    if request.param == "script":
        result = suite.command(sys.executable, "-c", f"import json, functions; {saving}")
    else:
        suite.write(f"import json, functions\ndef test_it(): {saving}")
        result = suite.measure()
    assert result.code == 0, result.out
    return json.loads((suite.path / "found.json").read_text())


def test_sixteen_bytes_in_c(outcomes):
    assert outcomes["in_c"].startswith("each call keeps 16 bytes") and "libc.malloc(16)" in outcomes["in_c"]


@pytest.mark.parametrize("name", ["in_python", "in_a_tuple", "in_an_instance", "in_a_worker"])
def test_the_holder_and_the_storing_line(outcomes, name):
    assert "held by functions.KEPT" in outcomes[name] and "stored at functions.py:" in outcomes[name]


def test_clean_functions_pass(outcomes):
    assert {name: text for name, text in outcomes.items() if name.startswith("clean") and text} == {}


def test_a_line_that_freed_a_little_at_first_can_still_leak(outcomes):
    assert outcomes["after a resize"].startswith("each call keeps")


def test_allowed_and_calls(outcomes):
    assert (outcomes["allowed"], outcomes["calls"]) == (None, 77)
    assert "over the allowed 100" in outcomes["not allowed"]


def test_nothing_stays_changed(outcomes):
    assert outcomes["state"] == [True, [], None, None]


def test_the_functions_exception_passes_through_and_the_next_call_works(suite):
    suite.write("""
        from pytest_hostmem import assert_no_leak
        def test_it():
            error = KeyError()
            def broken(): raise error
            with pytest.raises(KeyError) as caught:
                assert_no_leak(broken)
            assert caught.value is error
            with pytest.raises(RuntimeError, match="another call"):
                assert_no_leak(lambda: assert_no_leak(list))
            assert_no_leak(list)
    """)
    assert suite.pytest().counts == suite.measure().counts == {"passed": 1}


def test_what_pytest_records_of_each_call_is_no_leak_and_the_first_is_kept(suite):
    suite.write("""
        import logging, logging.handlers, warnings
        from pytest_hostmem import assert_no_leak
        log = logging.getLogger("library")

        def test_logs(caplog):
            log.warning("before")
            assert_no_leak(lambda: log.warning("each %s", "call"))
            assert caplog.messages == ["before", "each call"] and caplog.text.count("each call") == 1

        def test_reads_its_own_log(caplog):
            def checked():
                caplog.clear()
                log.warning("once")
                assert caplog.messages == ["once"] and caplog.text.startswith("WARNING")
            assert_no_leak(checked)

        def test_warns():
            assert_no_leak(lambda: warnings.warn("going away", DeprecationWarning))

        def test_a_handler_of_the_users_still_leaks():
            log.addHandler(logging.handlers.BufferingHandler(10**9))
            with pytest.raises(AssertionError, match="A log record keeps"):
                assert_no_leak(lambda: log.warning("kept"), calls=200)
    """)
    result = suite.pytest()
    assert result.counts["passed"] == 4 and result.code == 0, result.out
    assert "DeprecationWarning: going away" in result.out


def test_a_running_loss_is_the_users_and_a_few_clean_steps_pass(suite):
    pytest.importorskip("torch")
    script = """
        import torch
        from pytest_hostmem import assert_no_leak

        layer, data, total = torch.nn.Linear(16, 16), torch.ones(8, 16), 0
        optimizer = torch.optim.Adam(layer.parameters())

        def step():
            optimizer.zero_grad()
            layer(data).sum().backward()
            optimizer.step()

        def add():
            global total
            total = total + layer(data).sum()

        assert_no_leak(step, calls=20)
        assert_no_leak(add, calls=3000)
    """
    out = suite.command(sys.executable, suite.write(script, "steps.py")).out
    assert "held by __main__.total.grad_fn" in out, out


def test_a_leak_is_found_also_while_python_specialises_its_call(suite):
    script = """
        import pytest_hostmem
        for calls in range(4, 16):
            space = {"KEPT": []}
            exec("def leak(): KEPT.append(bytes.upper(b'x' * 100_000))", space)
            try:
                pytest_hostmem.assert_no_leak(space["leak"], calls=calls)
            except AssertionError as error:
                print(error)
    """
    out = suite.command(sys.executable, suite.write(script, "calls.py")).out
    assert out.count("each call keeps 100,") == 12, out


def test_a_failure_leaves_no_garbage_that_keeps_the_callers_locals(suite):
    suite.write("""
        import gc, weakref
        from pytest_hostmem import assert_no_leak
        def fail():
            kept = [np.ones(1)]
            with pytest.raises(AssertionError):
                assert_no_leak(lambda: kept.append(np.ones(MiB, np.uint8)), calls=6)
            return weakref.ref(kept[0])
        def test_it():
            gc.disable()
            assert fail()() is None
    """)
    assert suite.pytest().counts == {"passed": 1}


def test_a_large_leak_stops_at_its_cap_and_is_no_comparison(suite):
    suite.write("""
        from pytest_hostmem import _no_leak, assert_no_leak
        KEPT = []
        def test_it(monkeypatch):
            monkeypatch.setattr(_no_leak, "_MOST_KEPT", 64 * MiB)
            with pytest.raises(AssertionError):
                assert_no_leak(lambda: KEPT.append(np.arange(MiB // 8) * 2))
            assert 64 <= len(KEPT) <= 66
    """)
    test = suite.measure().test("test_it")
    assert (test["outcome"], "comparison" in test["category_peaks"]) == ("passed", False)


def test_a_leak_in_a_worker_process_does_not_pass(suite):
    suite.write("""
        import multiprocessing
        from pytest_hostmem import assert_no_leak

        KEPT = []

        def keep(): KEPT.append(b"x" * MiB)
        def drop(): b"x" * MiB
        def fill_once(): KEPT or keep()

        @pytest.fixture
        def pool():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                yield pool

        def test_clean(pool):
            assert_no_leak(lambda: pool.apply(drop))

        def test_first_jobs():
            with multiprocessing.get_context("fork").Pool(6) as pool:
                assert_no_leak(lambda: pool.apply(fill_once), calls=5, allowed="64 KiB")

        def test_slow_calls_that_reach_one_worker_after_another():
            with multiprocessing.get_context("fork").Pool(4) as pool, pytest.raises(RuntimeError, match="grow by"):
                assert_no_leak(lambda: (pool.apply(keep), time.sleep(0.13)), calls=40)

        def test_leak(pool):
            with pytest.raises(RuntimeError, match="child processes grow by 1(.0)? MiB a call"):
                assert_no_leak(lambda: pool.apply(keep), calls=200)
    """)
    assert suite.pytest().counts == {"passed": 4}


def test_without_the_tracker_it_raises_another_error(suite):
    suite.write("from pytest_hostmem import assert_no_leak\ndef test_it(): assert_no_leak(list)")
    assert "RuntimeError: assert_no_leak cannot measure" in suite.measure("--hostmem-trace=off").out


@pytest.mark.parametrize(
    ("function", "options", "error"),
    [
        ([], {}, TypeError),
        (functools.partial(asyncio.sleep, 0), {}, TypeError),
        (lambda: (yield), {}, TypeError),
        (lambda: asyncio.sleep(0), {}, TypeError),
        (lambda: os.walk("."), {}, TypeError),
        (list, {"calls": 2}, ValueError),
        (list, {"allowed": -1}, ValueError),
    ],
)
def test_bad_arguments(function, options, error):
    with pytest.raises(error):
        assert_no_leak(function, **options)
