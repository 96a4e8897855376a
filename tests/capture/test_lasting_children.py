"""A forked worker that outlives a case is charged with what it takes, and not with what its parent does."""

import platform

import pytest
from harness import MiB, Suite, mib

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux and glibc")

SOURCE = """
    import ctypes, mmap, multiprocessing
    pytestmark = pytest.mark.parametrize("n", range(4))
    KEPT = []

    def region():
        made = mmap.mmap(-1, 16 * MiB, flags=mmap.MAP_PRIVATE)
        np.frombuffer(made, np.uint8).fill(1)
        return made

    def write(n): np.frombuffer(REGIONS[n], np.uint8).fill(2)
    def keep(): KEPT.append(region())

    def glance():
        with mmap.mmap(-1, 4096) as page:
            page[0] = 1

    @pytest.fixture(scope="class")
    def pool():
        global REGIONS
        REGIONS = [region() for _ in range(4)]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(glance)
            yield pool

    class TestParentWrites:
        def test_parent_writes(self, n, pool):
            write(n)
            pool.apply(glance)

    class TestParentFrees:
        def test_parent_frees(self, n, pool):
            REGIONS[n].close()
            pool.apply(glance)

    def job(n, keeps):
        KEPT.append(np.ones(16 * MiB + n * MiB // 8, np.uint8))
        if not keeps: KEPT.clear()

    @pytest.fixture(scope="class")
    def holes():
        # Each job has a free chunk of its own that fits it best.
        ctypes.CDLL(None).mallopt(-3, 32 * MiB)  # M_MMAP_THRESHOLD
        chunks = [np.empty(16 * MiB + (n + 1) * MiB // 16, np.uint8) for n in range(8)]
        del chunks[::2]
        yield

    @pytest.mark.usefixtures("holes")
    class TestFreeChunks:
        def test_worker_frees(self, n, pool): pool.apply(job, [n, False])

    @pytest.mark.usefixtures("holes")
    class TestBoth:
        def test_parent_writes_meanwhile(self, n, pool):
            pool.apply(job, [n, False])
            write(n)

    @pytest.mark.usefixtures("holes")
    class TestFilledChunks:
        def test_worker_fills(self, n, pool): pool.apply(job, [n, True])

    class TestWorkerWrites:
        def test_worker_writes(self, n, pool): pool.apply(write, [n])

    class TestWorkerKeeps:
        def test_worker_keeps(self, n, pool): pool.apply(keep)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("children"))
    suite.write(SOURCE)
    result = suite.measure(env={"NUMPY_MADVISE_HUGEPAGE": "0"})  # or a chunk's edges move by 2 MiB
    assert result.counts == {"passed": 28}, result.out
    return result


def kept(run, sweep):
    return [run.test(f"{sweep}[{n}]")["kept"]["children"] for n in range(4)]


@pytest.mark.parametrize("sweep", ["test_parent_writes", "test_parent_frees"])
def test_pages_that_the_parent_stops_sharing_are_not_the_workers_growth(run, sweep):
    assert max(kept(run, sweep)) < MiB
    assert sweep not in run.by_sweep()
    assert run.test(f"{sweep}[2]")["children_peak"] == mib(16)


def test_inherited_free_chunks_that_the_worker_uses_in_turn_are_no_growth(run):
    assert run.test("test_worker_frees[2]")["children_peak"] == mib(16)
    assert max(kept(run, "test_worker_frees")[1:]) < MiB
    assert kept(run, "test_worker_frees")[0] < 8 * MiB  # its first job also copies pages of Python's
    assert "test_worker_frees" not in run.by_sweep()
    assert max(kept(run, "test_parent_writes_meanwhile")[1:]) < MiB


@pytest.mark.parametrize("sweep", ["test_worker_writes", "test_worker_keeps", "test_worker_fills"])
def test_pages_that_the_worker_copies_or_keeps_are_its_growth(run, sweep):
    *others, with_the_search = sorted(kept(run, sweep))  # for the holder, which takes some MiB in the worker
    assert (others, with_the_search) == ([mib(16)] * 3, mib(20, within=6))
    findings = run.findings("growth", memory="children")
    assert any(name.endswith(sweep) for each in findings for name in (each["subject"], *each["also"]))
