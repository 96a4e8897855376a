"""The sampler sleeps in C until there is news, and sees the same without the extension."""

import sys

import pytest
from harness import MiB, import_extension, mib

import_extension("pytest_hostmem._host._lookout")

WAITING = """
    import ctypes, mmap, subprocess, threading, time
    from pytest_hostmem._host import lookout
    from pytest_hostmem._host.process import open_process

    MiB, libc = 1 << 20, ctypes.CDLL(None)
    process, watch, page = open_process(), lookout.for_host(), ctypes.create_string_buffer(8192)

    def wait():
        seen = process.read()
        watch.expect(time.perf_counter() + 100, seen.host, seen.file, seen.locked, seen.high)
        watch.wait(0.001)

    for _ in range(5):  # starting a thread moves a little memory the first time
        (thread := threading.Thread(target=wait, daemon=True)).start()
        thread.join(0.2)
        if thread.is_alive():
            break
    assert thread.is_alive(), "it woke without news"
    {news}
    thread.join(30)
    assert not thread.is_alive(), "it slept through the news"
"""
NEWS = {
    "a rise": "kept = b'x' * MiB",
    "a spike that is over": "len(b'x' * (40 * MiB))",
    "locked pages": "assert libc.mlock(page, 4096) == 0",
    "a child": "watch.want_children(True); libc.system(b'sleep 0.2')",
    "the bell": "lookout.BELL.value = 1",
    "the deadline": "watch.expect(0)",
    "an interruption": "watch.interrupt()",
}


@pytest.mark.parametrize("news", NEWS)
def test_it_sleeps_until_there_is_news(suite, news):
    suite.write(WAITING.format(news=NEWS[news]), "wait.py")
    result = suite.command(sys.executable, "wait.py")
    assert result.code == 0, result.out


def test_still_memory_needs_few_samples_and_a_followed_call_keeps_its_bytes(suite):
    counting = """
        from pytest_hostmem._capture.window import Window
        sample, SAMPLES = Window.sample, []
        def counted(self, **how):
            SAMPLES.append(None)
            return sample(self, **how)
        Window.sample = counted
        catch_up, FOLLOWED = Window.catch_up, []
        Window.catch_up = lambda self, calm: (FOLLOWED.append(calm[-1]), catch_up(self, calm))
    """
    suite.write(counting, "conftest.py")
    suite.write("""
        from conftest import FOLLOWED, SAMPLES

        def test_calls_move_nothing():
            time.sleep(0.5)  # the sampler stays alert for a while after the imports
            before, end = len(SAMPLES), time.monotonic() + 0.4
            while time.monotonic() < end:
                pass
            assert len(SAMPLES) - before < 10

        def test_one_call():
            data = np.ones(400 * MiB, np.uint8)
            assert any(FOLLOWED)
            time.sleep(0.02)
    """)
    result = suite.measure()
    assert result.counts == {"passed": 2}, result.out
    largest = result.test("test_one_call")["sites"][0]
    assert (largest["line"], largest["bytes"]) == (suite.line_of("np.ones"), mib(400))


@pytest.mark.parametrize("extension", [True, False], ids=["built", "missing"])
def test_the_figures_do_not_depend_on_the_extension(suite, extension):
    if not extension:
        suite.write("import sys\nsys.modules['pytest_hostmem._host._lookout'] = None", "conftest.py")
    suite.write(f"""
        import subprocess
        from pytest_hostmem._host import lookout

        def test_sites():
            assert bool(lookout.extension) == {extension}
            made = np.ones(64 * MiB, np.uint8)
            staged = made.copy()
            time.sleep(0.02)

        @pytest.mark.parametrize("again", range(2))
        def test_child(again):
            time.sleep(0.05)  # long enough for the thread that watches children to have gone idle
            subprocess.run(["true"])  # gone before anyone looks, and no reason to miss the next
            subprocess.run([sys.executable, "-Sc", "import time; data = b'x' * (64 << 20); time.sleep(0.5)"])
    """)
    result = suite.measure()
    assert result.counts == {"passed": 3}, result.out
    sites = {site["category"]: site["bytes"] for site in result.test("test_sites")["sites"]}
    assert (sites["input"], sites["copy"]) == (mib(64, within=12), mib(64, within=12))
    assert all(64 * MiB <= test["children_peak"] < 80 * MiB for test in result.tests[1:])


def test_a_limit_that_is_crossed_at_the_end_of_a_call_stops_the_next(suite):
    suite.write("""
        @pytest.mark.parametrize("over", range(2, 14, 2))
        def test_it(hostmem, over):
            data = np.ones((240 + over) * MiB - hostmem.snapshot().host, np.uint8)
            time.sleep(0.2)
            print("WENT" + " ON")
    """)
    result = suite.measure("--hostmem-limit=240MiB")
    assert (result.counts, "WENT ON" in result.out) == ({"failed": 6}, False)
