"""The limit covers descendants. It stops the test, ends what that has started, and lets the run go on."""

import pytest
from harness import MiB, Suite, import_extension, with_startup_file

import_extension()

SUITE = """
    import concurrent.futures, multiprocessing, select, subprocess

    FORK = multiprocessing.get_context("fork")
    STARTED = []

    def hog():
        data = np.ones(300 * MiB, "u1")  # the hog
        time.sleep(100)

    @pytest.fixture(scope="module", autouse=True)
    def server():
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
            yield process

    def test_subprocess():
        subprocess.run([sys.executable, "-c", "import test_it; test_it.hog()"], check=True)

    def test_waits_on_a_queue():
        queue = FORK.Queue()
        STARTED.append(FORK.Process(target=hog))
        STARTED[-1].start()
        queue.get()

    def test_pool():
        with FORK.Pool(2) as pool:
            pool.apply(hog)

    def test_executor_that_waits_as_it_ends():
        with concurrent.futures.ProcessPoolExecutor(2, FORK) as pool:
            pool.submit(hog).result()

    def test_not_followed():
        subprocess.run([sys.executable, "-S", "-c", "import time; data = b'x' * (300 << 20); time.sleep(100)"])

    def daemon(work):
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            os.setsid()
            if os.fork() == 0:
                work()
            os._exit(0)
        os.close(writer)
        os.waitpid(pid, 0)
        return reader  # it reads as empty once the daemon has ended

    def wait_for_the_word():
        os.read(WORD[0], 1)
        data = np.ones(8 * MiB, "u1")
        os.read(WORD[0], 1)

    WORD = os.pipe()

    @pytest.fixture(scope="module")
    def older_daemon():
        yield daemon(wait_for_the_word)
        os.write(WORD[1], b"xx")

    def test_daemon(older_daemon):
        os.write(WORD[1], b"x")
        STARTED.append(daemon(hog))
        os.read(STARTED[-1], 1)

    def start_a_worker():
        os.read(ORDER[0], 1)
        if os.fork() == 0:
            data = np.ones(8 * MiB, "u1")
            os.write(READY[1], b"x")
            os.read(ORDER[0], 1)
        else:
            os.wait()

    ORDER, READY = os.pipe(), os.pipe()

    @pytest.fixture(scope="module")
    def supervisor():
        yield daemon(start_a_worker)
        os.write(ORDER[1], b"xx")

    def test_beside_an_older_daemons_worker(supervisor):
        os.write(ORDER[1], b"x")
        os.read(READY[0], 1)
        with concurrent.futures.ProcessPoolExecutor(1, FORK) as pool:
            pool.submit(hog).result()

    def test_imports(tmp_path):
        (tmp_path / "large.py").write_text("TABLES = [bytearray(1 << 20) for _ in range(120)]")
        command = [sys.executable, "-c", "import large, time; time.sleep(1)"]
        processes = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
        assert [process.wait() for process in processes] == [0, 0]

    def test_afterwards(server, older_daemon, supervisor):
        assert select.select([older_daemon, supervisor, STARTED[1]], [], [], 0)[0] == [STARTED[1]]
        assert server.poll() is None
        STARTED[0].join(30)
        assert STARTED[0].exitcode == -9
        subprocess.run([sys.executable, "-c", "data = b'x' * (20 << 20)"], check=True)
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("suite"))
    suite.write(SUITE)
    result = suite.measure("--hostmem-limit=250MiB", env=with_startup_file(suite.path), timeout=90)
    result.line_of = suite.line_of
    return result


@pytest.mark.parametrize(
    "name", ["subprocess", "waits_on_a_queue", "pool", "executor_that_waits_as_it_ends", "daemon"]
)
def test_the_test_fails_with_the_childs_line(result, name):
    finding = result.finding("limit", subject=f"test_it.py::test_{name}")
    assert (finding["failed"], finding["site"]["line"]) == (True, result.line_of("# the hog"))
    assert "this test's children took" in finding["message"]
    assert finding["remedy"] == "Share or shrink the inputs."


def test_a_child_that_is_not_followed_counts_too(result):
    assert result.test("test_not_followed")["reached"] > 250 * MiB


def test_their_imports_do_not_count(result):
    test = result.test("test_imports")
    assert (test["outcome"], test["children_peak"] > 240 * MiB) == ("passed", True)


def test_the_run_goes_on_with_the_fixtures_process(result):
    assert result.test("test_afterwards")["outcome"] == "passed", result.out
    assert result.counts == {"failed": 7, "passed": 2}


def test_report_only_stops_nothing(suite):
    suite.write("""
        import subprocess

        def test_it():
            subprocess.run([sys.executable, "-c", "import time; data = b'x' * (300 << 20); time.sleep(1)"], check=True)
    """)
    result = suite.measure("--hostmem-limit=250MiB", "--hostmem-report-only")
    assert (result.code, result.finding("limit")["failed"]) == (0, False)


def test_the_rest_of_a_stopped_tests_job_fails_no_later_test(suite):
    suite.write("""
        import multiprocessing

        KEPT = []

        def job(count):
            for _ in range(count):
                KEPT.append(np.ones(8 * MiB, "u1"))
                time.sleep(0.005)

        @pytest.fixture(scope="module")
        def pool():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                yield pool

        @pytest.mark.parametrize("count", [40, 0, 2])
        def test_it(pool, count):
            pool.apply(job, [count])
            time.sleep(0.5)
    """)
    result = suite.measure("--hostmem-limit=200MiB")
    assert [test["outcome"] for test in result.tests] == ["failed", "passed", "failed"]
