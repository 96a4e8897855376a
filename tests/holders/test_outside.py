"""Memory that RSS does not show has its holder or its line, and a remedy that ends it."""

import pytest
from harness import MiB, about

SOURCE = """
    import multiprocessing, tempfile, torch
    from concurrent.futures import ProcessPoolExecutor
    from torch.utils.data import DataLoader, TensorDataset

    multiprocessing.set_start_method("fork")
    CURED = os.environ["CURED"] == "1"
    pytestmark = pytest.mark.parametrize("n", range(4))
    BATCHES, NAMED, TOUCHED, HEADS, FILES, LOADERS, RESULTS = [], [], [], [], [], [], []

    def batches():
        return DataLoader(TensorDataset(torch.ones(2, MiB)), batch_size=2, num_workers=1)

    def test_batch(n):
        for (batch,) in batches():
            BATCHES.append(batch)
        if CURED: BATCHES.clear()

    def test_view(n):
        for (batch,) in batches():
            HEADS.append(batch[0, :8].clone() if CURED else batch[0, :8])

    @pytest.fixture
    def by_name():
        torch.multiprocessing.set_sharing_strategy("file_system")
        yield
        torch.multiprocessing.set_sharing_strategy("file_descriptor")

    def test_named_batch(n, by_name):
        for (batch,) in batches():
            NAMED.append(batch)
        if CURED: NAMED.clear()

    def test_touched(n):
        TOUCHED.append(torch.ones(2, MiB).share_memory_())
        if CURED: TOUCHED.clear()

    def test_open_file(n):
        FILES.append(tempfile.TemporaryFile(dir="/dev/shm"))
        os.posix_fallocate(FILES[-1].fileno(), 0, 8 * MiB)
        if CURED: FILES[-1].close()

    def work():
        RESULTS.append(np.ones(8 * MiB, np.uint8))
        if CURED: RESULTS.clear()

    @pytest.fixture(scope="class")
    def pool():
        with ProcessPoolExecutor(1) as pool:
            pool.submit(work).result()
            yield pool

    class TestPool:
        def test_lasting_worker(self, n, pool):
            pool.submit(work).result()

    def collate(rows):
        global TABLE
        TABLE = np.ones(8 * MiB, np.uint8)
        return rows

    def test_workers(n):
        LOADERS.append(DataLoader([0], collate_fn=collate, num_workers=1, persistent_workers=True))
        assert list(LOADERS[-1]) == [[0]]
        if CURED: LOADERS.clear()
"""


def outside(suite, *, cured):
    pytest.importorskip("torch")
    suite.write(SOURCE)
    result = suite.measure(env={"CURED": str(int(cured))})
    assert result.counts == {"passed": 28}, result.out
    found = (each for each in result.findings() if each["cause"] != "allocator")
    return {each["subject"].rpartition("::test_")[2]: each for each in found}


def test_the_holder_the_line_and_the_remedy(suite):
    found = outside(suite, cured=False)
    expected = {
        "batch": ("tmpfs", "test_it.BATCHES[3]", "BATCHES.append", "Stop adding to test_it.BATCHES,"),
        "view": ("tmpfs", "test_it.HEADS[3]", "HEADS.append", "Keep a copy"),
        "named_batch": ("tmpfs", "test_it.NAMED[3]", "NAMED.append", "Stop adding to test_it.NAMED,"),
        "touched": ("host", "test_it.TOUCHED[3]", "TOUCHED.append", "Stop adding to test_it.TOUCHED,"),
        "lasting_worker": ("children", "test_it.RESULTS[3]", "RESULTS.append", "to test_it.RESULTS,"),
        "open_file": ("tmpfs", None, "posix_fallocate", "Close it"),
        "workers": ("children", None, "DataLoader(", "as long as the loader"),
    }
    assert found.keys() == expected.keys()
    for name, (memory, holder, line, remedy) in expected.items():
        finding = found[name]
        assert (finding["memory"], finding["holder"]) == (memory, holder), finding["message"]
        assert line in finding["stored_at"]["code"] and remedy in finding["remedy"], finding["message"]
        assert memory == "children" or finding["bytes"] == about(8 * MiB)
    assert "written at" in found["open_file"]["message"]


def test_the_remedies_end_the_growth(suite):
    assert outside(suite, cured=True) == {}


def test_reading_an_older_file_on_a_tmpfs_is_no_growth(suite):
    suite.write("""
        import mmap, tempfile

        @pytest.fixture(scope="module")
        def table():
            with tempfile.TemporaryFile(dir="/dev/shm") as file:
                file.write(bytes(60 * MiB))
                file.flush()
                yield np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8).reshape(6, -1)

        @pytest.mark.parametrize("n", range(6))
        def test_it(table, n):
            assert not table[n].any()
    """)
    result = suite.measure("--hostmem-strict")
    assert (result.code, result.findings()) == (0, []), result.out


@pytest.mark.alone  # another test's small file could be taken for a worker's
def test_a_larger_batch_that_each_case_replaces_is_not_the_holder(suite):
    pytest.importorskip("torch")
    suite.write("""
        import torch
        KEPT = []

        def batch(rows):
            (only,) = torch.utils.data.DataLoader(torch.ones(rows, MiB), batch_size=rows, num_workers=1)
            return only

        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            global LAST
            KEPT.append(batch(2))
            LAST = batch(3)
    """)
    assert suite.measure().finding("growth", memory="tmpfs")["holder"] == "test_it.KEPT[4]"


def test_a_strangers_large_files_neither_hide_ours_nor_make_them_new(suite):
    suite.write("""
        import mmap, tempfile
        KEPT = []

        def mapped(size):
            with tempfile.TemporaryFile(dir="/dev/shm") as file:
                os.posix_fallocate(file.fileno(), 0, size)
                return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)

        @pytest.fixture(scope="module")
        def strangers():
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                yield folder

        @pytest.fixture(autouse=True)
        def stranger(strangers):
            # Nothing tells of who has made a file that was neither written nor mapped.
            with tempfile.NamedTemporaryFile(dir=strangers, delete=False) as file:
                os.posix_fallocate(file.fileno(), 0, 24 * MiB)

        @pytest.fixture(scope="module")
        def table():
            return mapped(10 * MiB).reshape(5, -1)

        @pytest.mark.parametrize("n", range(5))
        def test_reads(table, n):
            assert not table[n].any()

        @pytest.mark.parametrize("n", range(5))
        def test_keeps(n):
            KEPT.append(mapped(6 * MiB))
    """)
    findings = suite.measure().by_sweep()
    assert {name: each["holder"] for name, each in findings.items()} == {"test_keeps": "test_it.KEPT[4]"}


def test_a_segment_behind_a_small_view_and_children_left_running(suite):
    suite.write("""
        import mmap, subprocess, tempfile
        VIEWS = []

        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            with tempfile.TemporaryFile(dir="/dev/shm") as segment:
                os.posix_fallocate(segment.fileno(), 0, 8 * MiB)
                VIEWS.append(np.frombuffer(mmap.mmap(segment.fileno(), 0), np.uint8)[:16])
            assert VIEWS[-1].sum() == 0

        @pytest.fixture(scope="module")
        def workers():
            started = []
            yield started
            for worker in started:
                worker.communicate()

        @pytest.mark.parametrize("n", range(4))
        def test_children(n, workers):
            command = [sys.executable, "-c", "import sys; data = b'x' * 2**23; print(flush=True); sys.stdin.read()"]
            workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            workers[-1].stdout.readline()
    """)
    result = suite.measure()
    files, children = (result.finding("growth", memory=memory) for memory in ("tmpfs", "children"))
    assert files["bytes"] == about(8 * MiB)
    assert files["holder"] == "test_it.VIEWS[4]" and "VIEWS.append" in files["stored_at"]["code"]
    assert "started at" in children["message"] and "Popen" in children["stored_at"]["code"]
