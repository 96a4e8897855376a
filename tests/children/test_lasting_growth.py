"""What a `growth` budget counts of processes that last from case to case."""

import pytest
from harness import with_startup_file

THREADS = """
    import concurrent.futures, multiprocessing, threading
    KEPT = []

    def on_a_thread(is_done):
        np.ones(16 * MiB, "u1")  # After this, glibc serves smaller blocks from its heaps.
        data = np.ones(12 * MiB, "u1")
        KEPT.append(data if os.environ["LEAKS"] else None)
        del data
        is_done.set()
        threading.Event().wait()

    def job():
        threading.Thread(target=on_a_thread, args=[is_done := threading.Event()], daemon=True).start()
        is_done.wait()

    @pytest.fixture(scope="module")
    def worker():
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(job).result()
            yield pool

    @pytest.mark.hostmem(growth="6 MiB")  # A huge page at each end of a heap is in no chunk.
    @pytest.mark.parametrize("n", range(6))
    def test_it(worker, n): worker.submit(job).result()
"""


@pytest.mark.parametrize("leaks", ["", "yes"])
def test_what_its_threads_heaps_keep_free_is_none(suite, leaks):
    suite.write(THREADS)
    result = suite.measure(env={"LEAKS": leaks})
    assert result.code == bool(leaks), result.out


@pytest.mark.parametrize("leaks", [False, True])
def test_a_fixtures_server_may_finish_starting_in_the_first_case(suite, leaks):
    suite.write(f"""
        import subprocess

        SERVER = "input(); import numpy; data = b'x' * ({leaks} << 25); print(flush=True); input()"

        @pytest.fixture(scope="module")
        def server():
            with subprocess.Popen([sys.executable, "-c", SERVER], stdin=-1, stdout=-1, bufsize=0) as process:
                yield process
                process.kill()

        @pytest.mark.hostmem(growth="1 MiB")
        @pytest.mark.parametrize("n", range(4))
        def test_it(server, n):
            if n == 0:
                server.stdin.write(b"\\n")
                server.stdout.readline()
    """)
    result = suite.measure(env=with_startup_file(suite.path))
    assert result.code == leaks, result.out


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_helpers_that_multiprocessing_starts_once_are_none(suite, method):
    suite.write(f"""
        import multiprocessing

        @pytest.mark.hostmem(growth="256 KiB")
        @pytest.mark.parametrize("n", range(4))
        def test_it(n):
            (process := multiprocessing.get_context("{method}").Process(target=int)).start()
            process.join()
    """)
    result = suite.measure()
    assert result.code == 0, result.out
