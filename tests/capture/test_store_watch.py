"""The watch names the line that made a container longer, and leaves the test as it was."""

import sys
import threading
import weakref

import pytest

from pytest_hostmem._leaks.stores.line_events import LineEvents
from pytest_hostmem._leaks.stores.store_watch import StoreWatch, may_watch

pytestmark = pytest.mark.skipif(not LineEvents.is_free(), reason="another tool follows the lines")
needs_monitoring = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")


def watched(function, container):
    """The line, counted from the function's first."""
    watch = StoreWatch(container, {__file__})
    watch.start()
    try:
        function(container)
    finally:
        line = watch.stop()
    assert LineEvents.is_free()
    return line and line[1] - function.__code__.co_firstlineno


def after_a_call(rows):
    def made():
        return 1

    rows.append(made())
    made()


def beside_a_passing_entry(rows):
    rows.append(1)
    rows.pop()
    rows.append(2)


def two_lines(rows):
    rows.append(1)
    rows.append(2)


def too_late(rows):
    for _ in range(100_000):
        pass
    assert LineEvents.is_free()
    rows.append(1)


def after_an_exception_and_a_yield(rows):
    def failing():
        yield 1
        raise StopIteration

    def made(items):
        with pytest.raises(RuntimeError):
            next(items)

    items = failing()
    rows.append((next(items), made(items)))


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (after_a_call, 4),
        (after_an_exception_and_a_yield, 10),
        (beside_a_passing_entry, 3),
        (two_lines, None),
        (too_late, None),
    ],
)
def test_the_one_line_whose_entry_stayed(function, line):
    assert watched(function, []) == line


@needs_monitoring
@pytest.mark.parametrize("tracer", [None, lambda *arguments: None], ids=["none", "another"])
def test_the_trace_function_stays_as_it_was(tracer):
    def store(rows):
        rows.append(sys.gettrace())

    rows, before = [], sys.gettrace()
    sys.settrace(tracer)
    try:
        assert may_watch()
        line = watched(store, rows)
    finally:
        sys.settrace(before)
    assert (line, rows) == (1, [tracer])
    assert sys.monitoring.get_local_events(4, store.__code__) == 0


@needs_monitoring
def test_a_busy_thread_is_not_slowed_for_long():
    def work():
        for _ in range(100_000):
            (lambda: None)()
        events.append(sys.monitoring.get_events(4) if sys.monitoring.get_tool(4) else 0)

    def wait(rows):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    events = []
    assert watched(wait, []) is None
    assert events == [0]


def test_a_container_that_the_test_drops_goes_at_once():
    def drop(owner):
        alive = weakref.ref(owner.pop())
        return alive() is None

    owner = [set()]
    watch = StoreWatch(owner[0], {__file__})
    watch.start()
    is_gone = drop(owner)
    watch.stop()
    assert is_gone


def test_a_tracer_that_the_test_sets_stays():
    def tracer(*arguments):
        return None

    rows = []
    watch = StoreWatch(rows, {__file__})
    watch.start()
    sys.settrace(tracer)
    watch.stop()
    left = sys.gettrace()
    sys.settrace(None)
    assert left is tracer


def test_no_watch_beside_a_compiler_whose_way_in_is_not_known(monkeypatch):
    assert may_watch()
    monkeypatch.setitem(sys.modules, "torch._dynamo.eval_frame", sys)
    assert not may_watch()


def test_the_line_is_seen_beside_an_optimizer_and_the_compiler_sees_only_the_users_code(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch
        KEPT, COMPILED = [], []

        def backend(graph, inputs):
            COMPILED.append(graph)
            return graph

        @torch.compile(backend=backend)
        def double(x):
            return x * 2

        def record(value, as_text):
            if as_text:
                KEPT.append(str(value))
            else:
                KEPT.append(value)

        @pytest.mark.parametrize("case", range(8))
        def test_it(case):
            weight = torch.ones(MiB)
            OPTIMIZER.step()
            record(weight, as_text=False)
            assert double(torch.ones(2)).sum() == 4
            assert (len(COMPILED), torch._dynamo.convert_frame.FRAME_COUNTER) == (1, 1)

        OPTIMIZER = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        OPTIMIZER.step()
    """)
    result = suite.measure()
    assert result.code == 0
    assert result.finding("growth")["stored_at"]["line"] == suite.line_of("KEPT.append(value)")


@needs_monitoring
def test_no_case_of_a_leaking_sweep_sees_a_trace_function(suite):
    suite.write("""
        KEPT = []

        def record(value, as_text):
            if as_text:
                KEPT.append(str(value))
            else:
                KEPT.append(value)

        @pytest.mark.parametrize("case", range(8))
        def test_it(case):
            record(np.ones(MiB), as_text=False)
            assert sys.gettrace() is None
    """)
    result = suite.measure()
    assert result.counts == {"passed": 8}
    assert result.finding("growth")["stored_at"]["line"] == suite.line_of("KEPT.append(value)")


def test_numpy_can_resize_an_array_in_the_case_that_is_followed(suite):
    suite.write("""
        KEPT = []
        @pytest.mark.parametrize("n", range(8))
        def test_it(n):
            array = np.ones(MiB)
            array.resize(2 * MiB)
            KEPT.append(array)
    """)
    result = suite.measure()
    assert (result.counts, result.finding("growth")["stored_at"]["code"]) == (
        {"passed": 8},
        "KEPT.append(array)",
    )
