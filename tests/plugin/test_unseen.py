"""Our threads take nothing from a test, and show it nothing."""

import re

import pytest
from harness import MiB, Suite

# While a test holds memory and has a child, the poller, the watcher and the limit are all at work.
CASES = """
    import contextlib, gc, signal, subprocess, weakref
    from pytest_hostmem._native import core

    @pytest.fixture(autouse=True)
    def child(request):
        # It takes the extension's thread, with its own table of descriptors, to read a child's files unseen.
        would_show = "descriptor" in request.node.name and core is None
        with contextlib.nullcontext() if would_show else subprocess.Popen(["cat"], stdin=subprocess.PIPE):
            yield

    HELD = []  # past the test's end, since without the tracker only the last reading is sure to be taken

    def moments():
        for _ in range(24):
            HELD.append(np.ones(4 * MiB, np.uint8))
            until = time.monotonic() + 0.004
            while time.monotonic() < until:
                yield
            yield

    def test_blocked_signals_wait_for_sigwait():
        numbers = {signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGALRM, signal.SIGRTMIN + 2}
        before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        for _ in moments():
            for number in numbers:
                os.kill(os.getpid(), number)
                assert signal.sigtimedwait([number], 5).si_signo == number
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def test_no_descriptor_comes_or_goes():
        assert len({frozenset(os.listdir("/proc/self/fd")) for _ in moments()}) == 1

    def test_the_collector_stays_on():
        thresholds = gc.get_threshold()
        assert all(gc.isenabled() and gc.get_threshold() == thresholds for _ in moments())

    def test_a_collector_that_is_off_does_not_run():
        collections = []
        gc.disable()
        gc.callbacks.append(lambda phase, info: collections.append(info))
        try:
            assert not any(gc.isenabled() for _ in moments())
        finally:
            gc.callbacks.pop()
            gc.enable()
        assert collections == []

    def test_a_local_dies_with_its_function():
        def work():
            local = np.ones(16 * MiB, np.uint8)
            time.sleep(0.003)
            return weakref.ref(local)

        assert all(work()() is None for _ in moments())
"""

WAYS = {
    "tracker": ("", []),
    "tracing off": ("", ["--hostmem-trace=off"]),
    "no extension": ("sys.modules['pytest_hostmem._native._core'] = None", []),
}


@pytest.fixture(scope="module", params=WAYS)
def run(request, tmp_path_factory):
    first, options = WAYS[request.param]
    suite = Suite(tmp_path_factory.mktemp("unseen"))
    suite.write(f"import sys\n{first}", "site/sitecustomize.py")
    suite.write(CASES)
    # BLAS's own threads would take the signals.
    environment = {"PYTHONPATH": str(suite.path / "site"), "OPENBLAS_NUM_THREADS": "1"}
    return suite.measure("--hostmem-limit=2GiB", *options, env=environment)


@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", CASES))
def test_it_passes_while_it_is_measured(run, name):
    test = run.test(name)
    assert test["outcome"] == "passed", run.out
    assert test["peak"] >= 90 * MiB


def test_a_worker_thread_crosses_the_limit_under_a_tracer(suite):
    suite.write("""
        import threading
        from concurrent.futures import ThreadPoolExecutor

        def tracer(frame, event, argument):
            if frame.f_code.co_name == "may_stop_at":
                time.sleep(0.02)  # long enough for the watcher to try again
            return tracer

        @pytest.fixture(autouse=True, params=["trace", "profile"])
        def traced(request):
            setters = [getattr(module, f"set{request.param}") for module in (sys, threading)]
            for setter in setters:
                setter(tracer)
            yield
            for setter in setters:
                setter(None)

        def grow():
            held = []
            for _ in range(100):
                held.append(np.ones(4 * MiB, np.uint8))
                time.sleep(0.005)

        def test_joined():
            worker = threading.Thread(target=grow)
            worker.start()
            worker.join()

        def test_in_a_pool():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(grow).result()

        def test_afterwards():
            np.ones(MiB)
    """)
    result = suite.measure("--hostmem-limit=200MiB", timeout=60)
    assert [test["outcome"] for test in result.tests] == ["failed"] * 4 + ["passed"] * 2, result.out
    assert len(result.findings("limit", failed=True)) == 4
