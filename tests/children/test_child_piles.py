"""What piles up in a child has its line and its holder. One real run serves all."""

import os

import pytest
from harness import MiB, Suite, import_extension, mib, with_startup_file

import_extension()

SUITE = """
    import collections, ctypes, multiprocessing, signal, subprocess

    KEPT, RECENT = [], collections.deque(maxlen=20)

    def block():
        return np.ones(MiB // 2, "u1")  # the block

    def run(target, *arguments, method="fork"):
        process = multiprocessing.get_context(method).Process(target=target, args=arguments)
        process.start()
        process.join()
        return process.exitcode

    class Cache:
        def __init__(self):
            self.entries = {}

        def get(self, key):
            self.entries[key] = block()  # into the cache

    def fill(cache):
        for key in range(60):
            cache.get(key)

    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_argument(method):
        assert run(fill, Cache(), method=method) == 0

    def keep(count):
        for _ in range(count):
            KEPT.append(block())  # kept here

    def test_terminated():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(keep, (60,))

    def keep_objects():
        for number in range(300_000):
            KEPT.append(str(number) * 8)

    def test_objects(): run(keep_objects)

    def lose():
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.c_void_p
        for _ in range(60):
            ctypes.memset(malloc(MiB // 2), 1, MiB // 2)  # lost here

    def test_native(): run(lose)

    def collect(then):
        results = [block() for _ in range(60)]
        then()

    def bounded():
        for _ in range(200):
            RECENT.append(block())

    def temporaries():
        for _ in range(200):
            block()

    CLEAN = {
        "results": (collect, int),
        "killed": (collect, lambda: os.kill(os.getpid(), signal.SIGKILL)),
        "bounded": (bounded,),
        "temporaries": (temporaries,),
    }

    @pytest.mark.parametrize("name", CLEAN)
    def test_clean(name): run(*CLEAN[name])

    def interrupted():
        def ring(*arguments):
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        keep(5)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        with pytest.raises(TimeoutError):
            keep(4)
            time.sleep(20)
        assert signal.getsignal(signal.SIGALRM) is ring

    def test_a_handler_that_raises_while_we_look():
        assert run(interrupted, method="spawn") == 0

    def test_a_thread_with_the_smallest_stack(tmp_path):
        (script := tmp_path / "script.py").write_text(f'''if True:
            import threading
            threading.stack_size({32768 if sys.version_info < (3, 14) else 65536})
            threading.Thread(target=lambda: [bytearray(b"1") * (1 << 20) for _ in range(60)]).start()
        ''')
        subprocess.run([sys.executable, script], check=True)

    JOBS = []

    def job():
        np.ones(64 * MiB, "u1")
        JOBS.append(np.ones(16 * MiB, "u1"))  # the job's leak

    @pytest.fixture(scope="module", params=["fork", "spawn"])
    def pool(request):
        with multiprocessing.get_context(request.param).Pool(1) as pool:
            pool.apply(temporaries)
            yield pool

    @pytest.mark.parametrize("n", range(5))
    def test_lasting(pool, n):
        pool.apply(job)
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("suite"))
    suite.write(SUITE)
    result = suite.measure(env=with_startup_file(suite.path))
    result.line_of = suite.line_of
    return result


def pile_in(result, name):
    (pile,) = result.test(name)["accumulations"]
    return pile, pile["sites"][0]


@pytest.mark.parametrize(
    ("name", "holder", "line"),
    [
        ("test_argument[fork]", "cache.entries", "# into the cache"),
        ("test_argument[spawn]", "cache.entries", "# into the cache"),
        ("test_terminated", "test_it.KEPT", "# kept here"),
    ],
)
def test_its_holder_and_lines(result, name, holder, line):
    pile, site = pile_in(result, name)
    assert (pile["bytes"], pile["stays"]) == (mib(30), 0)
    assert (site["holders"][0]["group"], site["holders"][0]["stored_at"]["line"]) == (
        holder,
        result.line_of(line),
    )
    assert site["origin"]["line"] == result.line_of("# the block")


def test_the_finding_says_that_it_is_a_childs(result):
    (finding,) = (each for each in result.findings("accumulation") if "test_argument" in each["subject"])
    assert (finding["memory"], finding["cause"], finding["failed"]) == ("children", "live", False)
    assert "in a child process" in finding["message"]


def test_small_objects(result):
    pile, site = pile_in(result, "test_objects")
    assert (pile["bytes"] > 20 * MiB, site["holders"][0]["group"]) == (True, "test_it.KEPT")


def test_memory_that_no_object_holds(result):
    _, site = pile_in(result, "test_native")
    assert (site["cause"], site["origin"]["line"]) == ("unknown", result.line_of("# lost here"))


@pytest.mark.parametrize("name", ["results", "killed", "bounded", "temporaries"])
def test_clean_twins(result, name):
    assert result.test(f"test_clean[{name}]")["accumulations"] == []


def test_no_child_is_harmed(result):
    assert (set(result.counts), result.run["warnings"]) == ({"passed"}, []), result.out


def test_growth_in_a_worker_that_outlives_its_tests(result):
    finding, line = result.finding("growth", memory="children"), result.line_of("# the job's leak")
    assert (finding["site"]["line"], finding["stored_at"]["line"]) == (line, line)
    assert finding["holder"].startswith("test_it.JOBS[")


def test_persistent_workers_with_few_batches(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch

        class Images(torch.utils.data.Dataset):
            def __init__(self, most):
                self.cache, self.most = [], most
            def __len__(self):
                return 12
            def __getitem__(self, index):
                self.cache.append(torch.rand(512, 1024))  # the image
                del self.cache[self.most:]
                return index

        def loader_of(most):
            return torch.utils.data.DataLoader(Images(most), 2, num_workers=3, persistent_workers=True)

        def test_epochs():
            loader = loader_of(1000)
            for _ in range(8):
                list(loader)

        @pytest.fixture(scope="class")
        def loader(request):
            return loader_of(request.cls.most)

        class TestClean:
            most = 0

            @pytest.mark.parametrize("epoch", range(8))
            def test_epoch(self, loader, epoch):
                list(loader)

        class TestLeaks(TestClean):
            most = 1000
    """)
    result = suite.measure()
    assert result.finding("accumulation", subject="test_it.py::test_epochs")["holder"].startswith(
        "dataset.cache["
    )
    growth = result.finding("growth")
    assert (growth["subject"], growth["also"]) == ("test_it.py::TestLeaks::test_epoch", [])
    assert growth["site"]["line"] == suite.line_of("# the image")


def test_what_workers_keep_counts_against_step_growth(suite):
    suite.write("""
        import multiprocessing
        from pytest_hostmem import steps

        KEPT = []

        def job(most):
            KEPT.append(np.ones(4 * MiB, "u1"))  # the job
            del KEPT[:-most]

        @pytest.mark.hostmem(step_growth="256 KiB")
        @pytest.mark.parametrize(
            "workers, before, most", [(1, 0, 100), (3, 0, 100), (1, 20, 20), (1, 0, 5)], ids=list("abcd")
        )
        def test_it(workers, before, most):
            with multiprocessing.get_context("fork").Pool(workers) as pool:
                pool.map(job, [most] * before)
                for _ in steps(range(18)):
                    pool.apply(job, [most])
    """)
    result = suite.measure()
    assert [test["outcome"] for test in result.tests] == ["failed", "failed", "passed", "passed"]
    alone, several = sorted(result.findings("budget"), key=lambda each: each["subject"])
    assert alone["holder"].startswith("test_it.KEPT[")
    assert f"test_it.py:{suite.line_of('# the job')}" in several["message"]


def test_step_growth_in_a_worker_is_the_average_after_the_warm_up(suite):
    suite.write("""
        import multiprocessing
        from pytest_hostmem import steps

        KEPT = []
        LOOPS = {
            "first half": (40, range(18)),
            "second half": (40, range(26, 40)),
            "short": (6, range(6)),
            "warm-up": (40, range(3)),
        }

        def job(step, keeps):
            np.ones((step % 10 + 1) * 3 * MiB, "u1")  # the free heap grows by these
            if keeps:
                KEPT.append(np.ones(4 * MiB, "u1"))

        @pytest.mark.hostmem(step_growth="256 KiB")
        @pytest.mark.parametrize("name", LOOPS)
        def test_it(name):
            count, keeping = LOOPS[name]
            with multiprocessing.get_context("fork").Pool(1) as pool:
                for step in steps(range(count)):
                    pool.apply(job, [step, step in keeping])
                pool.close()
                pool.join()
    """)
    assert [test["outcome"] for test in suite.measure().tests] == ["failed", "failed", "failed", "passed"]


def test_step_growth_follows_one_pool_after_another(suite):
    suite.write("""
        import multiprocessing
        from pytest_hostmem import steps

        KEPT = []
        POOLS = {  # the workers of each, and for how many jobs they keep something
            "leaky, clean": [(1, 18), (1, 0)],
            "leaky, smaller": [(3, 18), (1, 0)],
            "clean, leaky": [(3, 0), (1, 18)],
            "each warms up": [(1, 4)] * 3,
        }

        def job(keeps):
            if keeps:
                KEPT.append(np.ones(4 * MiB, "u1"))

        @pytest.mark.hostmem(step_growth="256 KiB")
        @pytest.mark.parametrize("name", POOLS)
        def test_it(name):
            for workers, keeping in POOLS[name]:
                with multiprocessing.get_context("fork").Pool(workers) as pool:
                    for step in steps(range(18)):
                        pool.apply(job, [step < keeping])
    """)
    assert [test["outcome"] for test in suite.measure().tests] == ["failed", "failed", "failed", "passed"]


def test_a_terminated_worker_has_lost_its_last_temporary_but_not_a_regrown_buffer(suite):
    suite.write("""
        import multiprocessing
        from pytest_hostmem import steps

        MODEL = []

        def load():
            np.ones(16 * MiB, "u1")  # After this, glibc serves smaller blocks from its heap.
            MODEL.append(np.ones(64 * MiB, "u1"))

        def drop(step):
            np.ones(step * 800_000, "u1")

        def regrow(step):
            MODEL[1:] = [np.ones(40 * MiB + step * 800_000, "u1")]

        @pytest.mark.hostmem(step_growth="64 KiB")
        @pytest.mark.parametrize("job", [drop, regrow])
        def test_it(job):
            with multiprocessing.get_context("spawn").Pool(1, load) as pool:
                for step in steps(range(18)):
                    pool.apply(job, [step])
    """)
    result = suite.measure(env=with_startup_file(suite.path))
    assert [test["outcome"] for test in result.tests] == ["passed", "failed"], result.out


def test_a_worker_has_not_kept_a_half_filled_block_that_it_freed(suite):
    suite.write("""
        import multiprocessing, time

        def job():
            half = np.zeros(200 * MiB, "u1")
            half[: 100 * MiB] = 1
            time.sleep(0.3)

        @pytest.fixture(scope="module")
        def pool():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                yield pool

        def test_it(pool):
            pool.apply(job)
    """)
    (worker,) = suite.measure().test("test_it")["child_processes"]
    assert worker["peak"] > 90 * 2**20 and not worker.get("kept_sites")


SERVER = """
    import numpy as np

    KEPT = []

    def handle():
        KEPT.append(np.ones(4 << 20, np.uint8))
"""
SERVING = """
    import asyncio

    async def serve(handle):
        for _ in range(40):
            job = asyncio.get_running_loop().run_in_executor(None, handle)
            while not job.done():
                await asyncio.sleep(0)

    if __name__ == "__main__":
        import app
        asyncio.run(serve(app.handle))
"""


def test_a_server_whose_threads_keep_each_request(suite):
    suite.write(SERVER, "app.py")
    suite.write(SERVING, "site-packages/library.py")
    suite.write("raise SystemExit('a file of the user was run')", "wave.py")  # a standard module's name
    suite.write("""
        import subprocess
        def test_it():
            subprocess.run([sys.executable, "-m", "library"], check=True)
    """)
    folders = [str(suite.path / "site-packages"), *with_startup_file(suite.path).values()]
    result = suite.measure(env={"PYTHONPATH": os.pathsep.join(folders)})
    assert result.finding("accumulation")["holder"].startswith("app.KEPT[")
